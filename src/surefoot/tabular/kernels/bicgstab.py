"""Preconditioned BiCGSTAB (van der Vorst, 1992) for (I − γP)·x = b, where the chain P mixes slowly.

The preconditioner is the diagonal incomplete LU factorisation (D-ILU), (D − L)·D⁻¹·(D − U), which is exact
for a birth-death chain. With rows scaled so that D = I, Eisenstat's trick applies the preconditioner and the
matrix together in one forward and one backward substitution. Importing this module imports Numba.
"""

import functools

import numpy as np

from surefoot.tabular.base import CsrArrays, StateVector
from surefoot.tabular.kernels.compilation import compile_function

#: L, U, the row scales, and the scaled diagonal of the matrix minus 2.
type Preconditioner = tuple[CsrArrays, CsrArrays, StateVector, StateVector]

#: Entries of a row of U that are searched for the transpose of an entry of L. Keeps the set-up linear.
MAX_TRANSPOSE_SEARCH = 16
#: A smaller pivot, relative to the diagonal, is cancellation error.
MIN_RELATIVE_PIVOT = 1e-14

_jit = functools.partial(compile_function, reassociate=True)


@_jit
def build_preconditioner(matrix: CsrArrays, diagonal: StateVector, discount: float) -> Preconditioner:
    """Return the D-ILU factors of −discount·`matrix` with its diagonal replaced by `diagonal`."""
    indptr, indices, data = matrix
    size, nonzero_count = len(diagonal), len(data)
    lower_indptr = np.zeros(size + 1, np.uint64)
    lower_indices = np.empty(nonzero_count, np.uint32)
    lower = np.empty(nonzero_count)
    upper_indptr = np.zeros(size + 1, np.uint64)
    upper_indices = np.empty(nonzero_count, np.uint32)
    upper = np.empty(nonzero_count)
    row_scales, shifted_diagonal, lower_count, upper_count = np.empty(size), np.empty(size), 0, 0
    for state in range(size):
        pivot_correction = 0.0
        for entry in range(indptr[state], indptr[state + 1]):
            column, weight = indices[entry], discount * data[entry]
            if column > state:
                upper_indices[upper_count], upper[upper_count] = column, weight
                upper_count += 1
            elif column < state:
                lower_indices[lower_count], lower[lower_count] = column, weight
                lower_count += 1
                end = min(upper_indptr[column + 1], upper_indptr[column] + np.uint64(MAX_TRANSPOSE_SEARCH))
                for upper_entry in range(upper_indptr[column], end):
                    pivot_correction += weight * upper[upper_entry] * (upper_indices[upper_entry] == state)
        lower_indptr[state + 1], upper_indptr[state + 1] = lower_count, upper_count
        row_scales[state] = scale = 1 / max(
            diagonal[state] - pivot_correction, MIN_RELATIVE_PIVOT * diagonal[state]
        )
        shifted_diagonal[state] = diagonal[state] * scale - 2
        for entry in range(lower_indptr[state], lower_indptr[state + 1]):
            lower[entry] *= scale
        for entry in range(upper_indptr[state], upper_indptr[state + 1]):
            upper[entry] *= scale
    return (
        (lower_indptr, lower_indices, lower),
        (upper_indptr, upper_indices, upper),
        row_scales,
        shifted_diagonal,
    )


@_jit
def solve_system(
    preconditioner: Preconditioner,
    right_hand_side: StateVector,
    relative_tolerance: float,
    max_iterations: int,
) -> tuple[StateVector, int]:
    """Run BiCGSTAB from x = 0.

    Args:
        preconditioner: From `build_preconditioner`; it also encodes the matrix.
        right_hand_side: b.
        relative_tolerance: The factor by which the preconditioned residual norm must decrease.
        max_iterations: The iteration limit.

    Returns:
        The approximate solution, which is not finite after a breakdown, and the iteration count.
    """
    size = len(right_hand_side)
    residual, solution, workspace = right_hand_side * preconditioner[2], np.zeros(size), np.empty(size)
    _substitute_forward(preconditioner[0], residual)
    shadow_residual, direction = residual.copy(), residual.copy()
    direction_product, residual_product = np.empty(size), np.empty(size)
    rho = _dot(residual, residual)
    squared_tolerance, iteration_count = rho * relative_tolerance**2, 0
    while iteration_count < max_iterations and rho:
        iteration_count += 1
        _apply_operator(preconditioner, direction, workspace, direction_product)
        alpha = rho / _dot(shadow_residual, direction_product)
        if not _update_iterate(solution, residual, alpha, direction, direction_product) > squared_tolerance:
            break
        _apply_operator(preconditioner, residual, workspace, residual_product)
        omega = _dot(residual_product, residual) / _dot(residual_product, residual_product)
        if not _update_iterate(solution, residual, omega, residual, residual_product) > squared_tolerance:
            break
        previous_rho, rho = rho, _dot(shadow_residual, residual)
        beta = rho / previous_rho * alpha / omega
        for state in range(size):
            direction[state] = residual[state] + beta * (direction[state] - omega * direction_product[state])
    _substitute_backward(preconditioner[1], solution)
    return solution, iteration_count


@_jit
def _apply_operator(
    preconditioner: Preconditioner, vector: StateVector, workspace: StateVector, result: StateVector
) -> None:
    """Write (I − L)⁻¹·A·(I − U)⁻¹·vector to `result`, where A is the row-scaled matrix."""
    lower, upper, _, shifted_diagonal = preconditioner
    for state in range(len(vector)):
        workspace[state] = vector[state]
    _substitute_backward(upper, workspace)
    for state in range(len(vector)):
        result[state] = vector[state] + shifted_diagonal[state] * workspace[state]
    _substitute_forward(lower, result)
    for state in range(len(vector)):
        result[state] += workspace[state]


@_jit
def _substitute_forward(lower: CsrArrays, vector: StateVector) -> None:
    indptr, indices, data = lower
    for state in range(len(vector)):
        total = vector[state]
        for entry in range(indptr[state], indptr[state + 1]):
            total += data[entry] * vector[indices[entry]]
        vector[state] = total


@_jit
def _substitute_backward(upper: CsrArrays, vector: StateVector) -> None:
    indptr, indices, data = upper
    for signed_state in range(len(vector) - 1, -1, -1):
        state = np.uint64(signed_state)
        total = vector[state]
        for entry in range(indptr[state], indptr[state + np.uint64(1)]):
            total += data[entry] * vector[indices[entry]]
        vector[state] = total


@_jit
def _update_iterate(
    solution: StateVector,
    residual: StateVector,
    step_size: float,
    direction: StateVector,
    product: StateVector,
) -> float:
    """Update `solution` and `residual` in place, and return the squared residual norm."""
    for state in range(len(solution)):
        solution[state] += step_size * direction[state]
    for state in range(len(solution)):
        residual[state] -= step_size * product[state]
    return _dot(residual, residual)


@_jit
def _dot(left: StateVector, right: StateVector) -> float:
    total = 0.0
    for state in range(len(left)):
        total += left[state] * right[state]
    return total
