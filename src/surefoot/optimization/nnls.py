"""Non-negative least squares (NNLS): minimise |Ax − b| subject to x ≥ 0.

NumPy arrays go to SciPy. JAX has no such solver, so traced arrays take Lawson and Hanson's algorithm here.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.core.arrays import divide_or_zero
from surefoot.optimization.control_flow import run_while_loop

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from surefoot.core.trajectory import Array

ITERATIONS_PER_VARIABLE = 100
#: A variable enters the passive set if its gradient exceeds this multiple of the rounding error.
GRADIENT_TOLERANCE = 10


class _Iterate(NamedTuple):
    solution: Float[Array, " columns"]
    is_passive: Bool[Array, " columns"]  # the variables that are not held at 0
    is_rejected: Bool[Array, " columns"]  # those that entered at this solution and did not become positive
    is_optimal: Bool[Array, ""]
    count: Int[Array, ""]


def solve_nnls(
    matrix: Float[Array, "rows columns"], target: Float[Array, " rows"]
) -> tuple[Float[Array, " columns"], Float[Array, ""]]:
    """Return x, and the norm of its residual."""
    xp = matrix.__array_namespace__()
    if xp is np:
        from scipy.optimize import nnls  # slow to import, and unused with a single constraint

        solution, _ = nnls(matrix, target, maxiter=ITERATIONS_PER_VARIABLE * matrix.shape[1])
    else:
        solution = _run_lawson_hanson(matrix, target)
    return solution, xp.linalg.norm(matrix @ solution - target)


def _run_lawson_hanson(
    matrix: Float[Array, "rows columns"], target: Float[Array, " rows"]
) -> Float[Array, " columns"]:
    """Each iteration solves one least-squares problem, and then adds a passive variable or removes some."""
    xp, count = matrix.__array_namespace__(), matrix.shape[1]
    tolerance = GRADIENT_TOLERANCE * np.finfo(matrix.dtype).eps * xp.abs(matrix).sum(axis=0).max()

    def advance(iterate: _Iterate) -> _Iterate:
        previous, is_passive = iterate.solution, iterate.is_passive
        unconstrained = xp.linalg.lstsq(matrix * is_passive, target)[0] * is_passive
        is_blocking = is_passive & (unconstrained <= 0)
        fractions = xp.where(is_blocking, divide_or_zero(previous, previous - unconstrained, xp), 1)
        is_leaving = is_blocking & (fractions == fractions.min())
        solution = xp.maximum(previous + fractions.min() * (unconstrained - previous), 0) * ~is_leaving
        is_stalled = fractions.min() == 0  # by rounding, the variable that entered is not positive
        is_rejected = is_stalled & (iterate.is_rejected | is_leaving)
        is_stationary = is_stalled | ~is_blocking.any()
        gradients = xp.where(is_passive | is_rejected, 0, (target - matrix @ solution) @ matrix)
        can_enter = is_stationary & (gradients.max() > tolerance)
        return _Iterate(
            solution=solution,
            is_passive=(is_passive & ~is_leaving) | (can_enter & (xp.arange(count) == gradients.argmax())),
            is_rejected=is_rejected,
            is_optimal=is_stationary & ~can_enter,
            count=iterate.count + 1,
        )

    nothing = xp.zeros(count, bool)
    return run_while_loop(
        xp,
        lambda iterate: ~iterate.is_optimal & (iterate.count < ITERATIONS_PER_VARIABLE * count),
        advance,
        _Iterate(xp.zeros(count), nothing, nothing, is_optimal=np.False_, count=0),
    ).solution
