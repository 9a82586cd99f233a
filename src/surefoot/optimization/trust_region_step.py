"""The public solver of CPO's subproblem, for a dense matrix or a Hessian-vector product."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot.core.errors import BadInput
from surefoot.core.validation import PositiveFloat, to_float_array, validate_value
from surefoot.optimization.conjugate_gradient import ConjugateGradient, VectorBatch
from surefoot.optimization.trust_region import GradientMatrix, ParameterVector, Subproblem, TrustRegionStep

type HessianVectorProduct = Callable[[ParameterVector], ArrayLike]

#: Squared residual at which conjugate gradients stop, for right-hand sides of unit maximum norm.
CG_SQUARED_TOLERANCE = 1e-26
#: The iteration limit of conjugate gradients is the base plus this many per parameter.
CG_BASE_ITERATIONS = 1000
CG_ITERATIONS_PER_PARAMETER = 100
#: Maximum of |H − Hᵀ|, relative to the largest entry of H.
SYMMETRY_TOLERANCE = 1e-6
#: Vectors below this maximum norm are exempt from the curvature check, as vᵀHv can underflow.
MIN_CURVATURE_CHECK_NORM = 1e-100


def trust_region_step(
    H: ArrayLike | HessianVectorProduct, g: ArrayLike, B: ArrayLike, c: ArrayLike, delta: float
) -> TrustRegionStep:
    """Maximise g·x subject to c + Bx ≤ 0 and ½xᵀHx ≤ delta, in double precision.

    This is the subproblem of Constrained Policy Optimization (Achiam et al., 2017, section 6.1), for n
    parameters and any number m of constraints.

    Args:
        H: A symmetric positive definite (n, n) matrix, solved by Cholesky factorisation; or a function
            v -> Hv, solved by conjugate gradients.
        g: The objective gradient, (n,).
        B: The constraint gradients, (m, n). May be empty.
        c: The constraint values at x = 0, (m,); positive where violated.
        delta: The trust-region bound, positive.

    Returns:
        The optimal step with its dual variables or, if the constraints are infeasible, the recovery step.

    Raises:
        BadInput: A shape is inconsistent, an entry is not finite, or H is not symmetric positive definite.
    """
    delta = validate_value("delta", delta, PositiveFloat)
    objective, jacobian = _to_finite_array("g", g), _to_finite_array("B", B)
    offsets = np.atleast_1d(_to_finite_array("c", c))
    size = objective.size
    jacobian = np.atleast_2d(jacobian) if jacobian.size else np.zeros((0, size))
    if objective.ndim != 1 or not size or offsets.ndim != 1 or jacobian.shape != (len(offsets), size):
        raise BadInput(
            f"Expected g of shape (n,), B of shape (m, n) and c of shape (m,), "
            f"not {objective.shape}, {jacobian.shape} and {offsets.shape}."
        )
    gradients = np.vstack([objective, jacobian])
    max_norms = np.abs(gradients).max(axis=1, keepdims=True)
    normalized = gradients / np.where(max_norms > 0, max_norms, 1)
    directions, products = _solve_by_cg(H, normalized) if callable(H) else _solve_by_cholesky(H, normalized)
    result = Subproblem(gradients, directions, products, delta).solve(offsets)
    return dataclasses.replace(
        result,
        feasible=bool(result.feasible),
        kl_multiplier=float(result.kl_multiplier),
        fraction=float(result.fraction),
    )


def _solve_by_cholesky(H: ArrayLike, gradients: GradientMatrix) -> tuple[GradientMatrix, GradientMatrix]:
    """Return H⁻¹ times each gradient, and H times each of those directions."""
    from scipy.linalg import cho_factor, cho_solve  # slow to import

    matrix, size = _to_finite_array("H", H), gradients.shape[1]
    if matrix.shape != (size, size):
        raise BadInput(f"H must have shape {(size, size)} to match g, not {matrix.shape}.")
    if (asymmetry := np.abs(matrix - matrix.T).max()) > SYMMETRY_TOLERANCE * np.abs(matrix).max():
        raise BadInput(f"H must be symmetric, but it differs from its transpose by up to {asymmetry:g}.")
    matrix = (matrix + matrix.T) / 2
    try:
        directions = cho_solve(cho_factor(matrix), gradients.T).T
    except np.linalg.LinAlgError:
        raise BadInput("H must be positive definite. Add a small multiple of the identity to it.") from None
    return directions, directions @ matrix


def _solve_by_cg(H: HessianVectorProduct, gradients: GradientMatrix) -> tuple[GradientMatrix, GradientMatrix]:
    """Return H⁻¹ times each gradient, and H times each of those directions."""

    def matvec(batch: VectorBatch) -> GradientMatrix:
        vectors = np.asarray(batch)
        products = _to_finite_array("H(v)", [H(vector.copy()) for vector in vectors])
        if products.shape != vectors.shape:
            raise BadInput(f"H(v) must have the shape of g, {vectors.shape[1:]}, not {products.shape[1:]}.")
        curvatures = (vectors * products).sum(axis=1)
        if ((curvatures <= 0) & (np.abs(vectors).max(axis=1) > MIN_CURVATURE_CHECK_NORM)).any():
            raise BadInput("H must be positive definite, but v·H(v) is not positive for some v.")
        return products

    state = ConjugateGradient.initialize(gradients)
    max_iterations = CG_BASE_ITERATIONS + CG_ITERATIONS_PER_PARAMETER * gradients.shape[1]
    for _ in range(max_iterations):
        if (state.residual**2).sum(axis=1).max() <= CG_SQUARED_TOLERANCE:
            return np.asarray(state.solution), matvec(state.solution)
        state = state.step(matvec, CG_SQUARED_TOLERANCE)
    raise BadInput(
        f"Conjugate gradients did not converge in {max_iterations:,} iterations. "
        "H(v) must be linear, symmetric and well conditioned."
    )


def _to_finite_array(name: str, value: object) -> NDArray[np.float64]:
    array = to_float_array(name, value)
    if not np.isfinite(array).all():
        raise BadInput(f"{name} contains {array[~np.isfinite(array)].flat[0]}; every entry must be finite.")
    return array
