"""CPO's trust-region subproblem: maximise g·x subject to c + Bx ≤ 0 and ½xᵀHx ≤ δ.

The solution lies in the span of H⁻¹g and each H⁻¹bᵢ (Achiam et al., 2017, section 6.1). Solving in that
subspace, with the exact products of g and B with its basis, satisfies the linear constraints exactly even
if conjugate gradients stopped before convergence. Like `qcqp.py`, it runs in NumPy and under a JAX trace.

Shapes: P parameters, L constraints, K = 1 + L.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.arrays import divide_or_zero
from surefoot.optimization import qcqp
from surefoot.optimization.control_flow import select_case
from surefoot.optimization.qcqp import ConstraintVector, Point, Scalar

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.core.trajectory import Array

type ParameterVector = Float[Array, " P"]
#: One row for the objective, then one per constraint.
type GradientMatrix = Float[Array, "K P"]

#: A normalised offset below −1 is inactive throughout the unit ball; clipping keeps the QCQP well scaled.
MIN_NORMALIZED_OFFSET = -2.0
#: Exceeds the diameter of the unit ball, which bounds the distance of a projection.
MAX_PROJECTION_DISTANCE = 2.001
#: Bisection steps for the compatibility of violated constraints: a resolution of 1/64.
COMPATIBILITY_BISECTION_STEPS = 6


@dataclass(frozen=True)
class TrustRegionStep:
    """The primal-dual solution of the subproblem: g = kl_multiplier·H·step + Bᵀ·multipliers.

    Attributes:
        step: The optimal x. If the subproblem is infeasible, the recovery step: the x of minimum H-norm
            that removes `fraction` of every violation and violates no other constraint.
        feasible: Whether some x in the trust region satisfies all constraints.
        kl_multiplier: The dual variable λ of the trust region; 0 if infeasible.
        multipliers: The dual variables ν of the linear constraints; 0 if infeasible.
        fraction: The largest fraction of every violation that one step can remove.
    """

    step: ParameterVector
    feasible: bool
    kl_multiplier: float
    multipliers: ConstraintVector
    fraction: float = 1.0


class Subproblem:
    """The subproblem for fixed g, B, H and δ, reduced to a QCQP on the unit ball and solvable for any c.

    With the directions as the rows of V and the eigendecomposition VHVᵀ = QΛQᵀ, the substitution
    x = √(2δ)·VᵀQΛ^(−½)·y maps the trust region to |y| ≤ 1.

    Args:
        gradients: g, then the rows of B.
        directions: H⁻¹ times each gradient, approximately and at any scale.
        products: H times each direction.
        delta: The trust-region bound δ.
        rank_tolerance: Eigenvalues below this fraction of the largest are discarded.
    """

    def __init__(
        self,
        gradients: GradientMatrix,
        directions: GradientMatrix,
        products: GradientMatrix,
        delta: float,
        rank_tolerance: float = 1e-14,
    ) -> None:
        xp = self._xp = gradients.__array_namespace__()
        self._delta = delta
        gram = directions @ products.T
        scale = divide_or_zero(1, xp.sqrt(xp.maximum(gram.diagonal(), 0)), xp)
        eigenvalues, eigenvectors = xp.linalg.eigh((gram + gram.T) / 2 * xp.outer(scale, scale))
        retained = xp.where(eigenvalues > rank_tolerance * eigenvalues[-1], eigenvalues, 0)
        whitening = eigenvectors * xp.sqrt(divide_or_zero(2 * delta, retained, xp)) * scale[:, None]
        self._basis = whitening.T @ directions  # x = y @ basis; a discarded direction has a row of zeros
        reduced_gradients = gradients @ self._basis.T
        max_entries = xp.abs(reduced_gradients).max(axis=1)  # the squares of raw entries could overflow
        norms = max_entries * xp.linalg.norm(divide_or_zero(reduced_gradients.T, max_entries, xp), axis=0)
        unit_gradients = divide_or_zero(reduced_gradients, norms[:, None], xp)
        #: The maximum of |bᵢ·x| over the trust region, √(2δ·bᵢᵀH⁻¹bᵢ).
        self.max_cost_change: ConstraintVector = norms[1:]
        self._objective_norm, self._objective, self._normals = norms[0], unit_gradients[0], unit_gradients[1:]

    def solve(self, c: ConstraintVector) -> TrustRegionStep:
        """Return the optimal step for the constraint values `c`, or the recovery step if infeasible."""
        xp, offsets = self._xp, self._normalize_offsets(c)
        optimum, is_feasible = qcqp.solve_qcqp(self._objective, self._normals, offsets)
        is_feasible &= ((c <= 0) | (self.max_cost_change > 0)).all()

        def recover() -> tuple[Point, Scalar]:
            fraction = qcqp.find_attainable_fraction(self._normals, offsets)
            point, _ = qcqp.find_minimum_norm_point(self._normals, qcqp.scale_violations(offsets, fraction))
            return point, fraction

        point, fraction = select_case(xp, [(is_feasible, (optimum.point, 1.0))], recover)
        multipliers = divide_or_zero(optimum.multipliers * self._objective_norm, self.max_cost_change, xp)
        kl_multiplier = optimum.ball_multiplier * self._objective_norm / (2 * self._delta)
        return TrustRegionStep(
            step=point @ self._basis,
            feasible=is_feasible,
            kl_multiplier=xp.where(is_feasible, kl_multiplier, 0),
            multipliers=xp.where(is_feasible, multipliers, 0),
            fraction=fraction,
        )

    def solve_minimum_norm(self, c: ConstraintVector) -> ParameterVector:
        """Return the x of minimum H-norm with c + Bx ≤ 0, or zero if it is outside the trust region."""
        point, is_feasible = qcqp.find_minimum_norm_point(self._normals, self._normalize_offsets(c))
        return (is_feasible * point) @ self._basis

    def solve_projection(self, c: ConstraintVector) -> ParameterVector:
        """Return PCPO's step (Yang et al., 2020): the TRPO step, projected on c + Bx ≤ 0 in the H-norm.

        Violations are first scaled to their attainable fraction. The result is clipped to the trust region.
        """
        xp, offsets = self._xp, self._normalize_offsets(c)
        offsets = qcqp.scale_violations(offsets, qcqp.find_attainable_fraction(self._normals, offsets))
        correction, is_feasible = qcqp.find_minimum_norm_point(
            self._normals, (offsets + self._normals @ self._objective) / MAX_PROJECTION_DISTANCE
        )
        point = self._objective + is_feasible * MAX_PROJECTION_DISTANCE * correction
        return point / xp.maximum(xp.linalg.norm(point), 1) @ self._basis

    def solve_with_barrier_hessian(self, curvatures: ConstraintVector) -> ParameterVector:
        """Return C-TRPO's step (Milosevic et al., 2025): the TRPO step for H + Σᵢ curvaturesᵢ·bᵢbᵢᵀ."""
        xp, weights = self._xp, curvatures * self.max_cost_change**2 / (2 * self._delta)
        direction = xp.linalg.solve(
            np.eye(len(self._objective)) + self._normals.T * weights @ self._normals, self._objective
        )
        norm = xp.sqrt(xp.maximum(direction @ self._objective, 0))
        return divide_or_zero(direction, norm, xp) @ self._basis

    def clip_violations(
        self, c: ConstraintVector, radius_fraction: Scalar, bisection_steps: int = qcqp.BISECTION_STEPS
    ) -> ConstraintVector:
        """Reduce the violations in `c` until `radius_fraction` of the trust-region radius removes them all.

        Each is first clipped to its own `max_cost_change`, so that a constraint with a small gradient does
        not reduce the common fraction.
        """
        c = self._xp.minimum(c, self.max_cost_change)
        offsets = qcqp.scale_violations(self._normalize_offsets(c), 1 / radius_fraction)
        return qcqp.scale_violations(
            c, qcqp.find_attainable_fraction(self._normals, offsets, bisection_steps)
        )

    def compute_constraint_compatibility(self, c: ConstraintVector) -> Scalar:
        """Return the compatibility of the violated constraints: 1 if aligned, 0 if in conflict.

        It is the largest τ for which one x in the trust region has bᵢ·x ≤ −τ·max_cost_changeᵢ for every
        violated constraint and violates no other.
        """
        offsets = self._normalize_offsets(c)
        return qcqp.find_attainable_fraction(
            self._normals,
            self._xp.where(offsets > 0, 1, offsets),
            bisection_steps=COMPATIBILITY_BISECTION_STEPS,
        )

    def _normalize_offsets(self, c: ConstraintVector) -> ConstraintVector:
        """Return the QCQP's offsets e. A constraint without a gradient is inactive."""
        xp, scales = self._xp, self.max_cost_change
        offsets = xp.where(scales > 0, divide_or_zero(c, scales, xp), MIN_NORMALIZED_OFFSET)
        return xp.maximum(offsets, MIN_NORMALIZED_OFFSET)
