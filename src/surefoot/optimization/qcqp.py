"""The QCQP on the unit ball: maximise a·y subject to e + Cy ≤ 0 and |y| ≤ 1.

This is CPO's subproblem in the whitened coordinates of `trust_region.py`. The objective a and each row of C
have unit norm, or are zero. The KKT stationarity condition is a = λy + Cᵀν.

The arrays are NumPy's, or are traced by JAX in 64-bit mode. No shape depends on a value, so a set of
constraints is a mask.

Shapes: D dimensions, L constraints.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.core.arrays import divide_or_zero
from surefoot.optimization.control_flow import run_while_loop, select_case, select_tree
from surefoot.optimization.nnls import solve_nnls

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from surefoot.core.trajectory import Array

type Point = Float[Array, " D"]
type ConstraintMatrix = Float[Array, "L D"]
type ConstraintVector = Float[Array, " L"]
type Scalar = Float[Array, ""] | float
type Flag = Bool[Array, ""]

#: Absolute tolerance of primal feasibility and of the KKT residual.
TOLERANCE = 1e-9
#: A component of the objective with at most this norm counts as zero.
ZERO_NORM_TOLERANCE = 1e-10
#: Default number of bisection steps for the attainable fraction: a resolution of 1.5e-11.
BISECTION_STEPS = 36
#: The active-set search stops after this many iterations, or at this relative width of its bracket.
MAX_ACTIVE_SET_ITERATIONS = 100
MIN_BRACKET_WIDTH = 1e-14
#: Maximum factor by which the active-set search increases 1/λ without a closed-form proposal.
BRACKET_GROWTH_FACTOR = 4
#: Relaxes each constraint, so that rounding cannot make two rows that encode an equality infeasible.
PROJECTION_SLACK = 1e-13
#: The NNLS residual is 1/√(1 + distance²), and a point of the ball is at a scaled distance of at most 2.
MIN_FEASIBLE_NNLS_RESIDUAL = 0.3


class QCQPSolution(NamedTuple):
    """A primal-dual solution."""

    point: Point  # y
    ball_multiplier: Scalar  # λ; infinite where the feasible set is tangent to the ball
    multipliers: ConstraintVector  # ν


class _ActiveSetSearch(NamedTuple):
    best_point: Point
    low: Scalar  # the bracket of t
    high: Scalar
    trial: Scalar  # the next t
    count: Int[Array, ""]
    is_done: Flag


def solve_qcqp(a: Point, C: ConstraintMatrix, e: ConstraintVector) -> tuple[QCQPSolution, Flag]:
    """Return the optimum (of minimum norm among ties), and whether the problem is feasible."""
    xp, zeros = C.__array_namespace__(), np.zeros(len(e))
    nearest, is_feasible = find_minimum_norm_point(C, e)
    tangent_multipliers = xp.where(e + C @ nearest > -TOLERANCE, np.inf, zeros)
    special_cases = [
        (~(is_feasible & a.any()), QCQPSolution(nearest, 0.0, zeros)),
        ((e + C @ a <= 0).all(), QCQPSolution(a, 1.0, zeros)),
        (nearest @ nearest >= 1, QCQPSolution(nearest, np.inf, tangent_multipliers)),
    ]

    def solve_with_active_constraints() -> QCQPSolution:
        return _solve_single_constraint(a, C, e) if len(e) <= 1 else _solve_by_active_set(a, C, e, nearest)

    return select_case(xp, special_cases, solve_with_active_constraints), is_feasible


def find_minimum_norm_point(C: ConstraintMatrix, e: ConstraintVector) -> tuple[Point, Flag]:
    """Return argmin |y| subject to e + Cy ≤ 0, and whether it exists and lies in the unit ball."""
    xp, origin = C.__array_namespace__(), np.zeros(C.shape[1])
    max_offset = e.max(initial=0)
    if len(e) <= 1:
        return -xp.maximum(e, 0) @ C, max_offset <= 1 + TOLERANCE

    def project_origin() -> tuple[Point, Flag]:
        is_active, is_near = _find_active_set(origin, C, e)
        point = xp.linalg.lstsq(C * is_active[:, None], -e * is_active)[0]
        return point, is_near & (point @ point <= 1 + TOLERANCE) & ((e + C @ point).max() <= TOLERANCE)

    is_decided = (max_offset == 0) | (max_offset > 1 + TOLERANCE)
    return select_case(xp, [(is_decided, (origin, max_offset == 0))], project_origin)


def find_attainable_fraction(
    C: ConstraintMatrix, e: ConstraintVector, bisection_steps: int = BISECTION_STEPS
) -> Scalar:
    """Return the largest τ ≤ 1 for which `scale_violations(e, τ)` + Cy ≤ 0 is feasible in the unit ball."""
    xp, upper_bound = C.__array_namespace__(), 1 / e.max(initial=1)
    if len(e) <= 1:
        return upper_bound

    def bisect(bracket: tuple[Scalar, Scalar, int]) -> tuple[Scalar, Scalar, int]:
        low, high, count = bracket
        trial = select_tree(xp, count == 0, high, (low + high) / 2)
        _, is_feasible = find_minimum_norm_point(C, scale_violations(e, trial))
        return *select_tree(xp, is_feasible, (trial, high), (low, trial)), count + 1

    return run_while_loop(
        xp,
        lambda bracket: (bracket[0] < bracket[1]) & (bracket[2] <= bisection_steps),
        bisect,
        (0.0, upper_bound, 0),
    )[0]


def scale_violations(e: ConstraintVector, fraction: Scalar) -> ConstraintVector:
    """Multiply the positive entries of `e` by `fraction`."""
    return e.__array_namespace__().where(e > 0, fraction * e, e)


def _solve_single_constraint(a: Point, C: ConstraintMatrix, e: ConstraintVector) -> QCQPSolution:
    """Solve in closed form for one active constraint (Achiam et al., 2017, Theorem 2).

    With p the component of a orthogonal to the normal n: y = −offset·n + √(1 − offset²)·p/|p|.
    """
    xp, normal, offset = C.__array_namespace__(), C.sum(axis=0), e.sum()
    tangent, tangent_norm = _drop_if_negligible(a - (a @ normal) * normal)
    ball_multiplier = divide_or_zero(tangent_norm, xp.sqrt(xp.maximum(1 - offset**2, 0)), xp)
    point = divide_or_zero(tangent, ball_multiplier, xp) - offset * normal
    return QCQPSolution(point, ball_multiplier, xp.maximum(ball_multiplier * e + C @ a, 0))


def _solve_by_active_set(
    a: Point, C: ConstraintMatrix, e: ConstraintVector, feasible_point: Point
) -> QCQPSolution:
    """Solve for several constraints by a parametric active-set search over t = 1/λ.

    The optimum is the projection of t·a on the polyhedron, whose norm increases with t. Each t determines
    an active set, and each active set has a closed-form candidate. A safeguarded bisection on t stops at
    the first candidate that satisfies the KKT conditions, in a few iterations for any L.
    """
    xp = C.__array_namespace__()

    def advance(search: _ActiveSetSearch) -> _ActiveSetSearch:
        t = search.trial
        is_active, is_near = _find_active_set(t * a, C, e)
        right_hand_sides = xp.stack([-e, C @ a], axis=1) * is_active[:, None]
        particular, row_space_component = xp.linalg.lstsq(C * is_active[:, None], right_hand_sides)[0].T
        tangent, tangent_norm = _drop_if_negligible(a - row_space_component)
        squared_radius = 1 - particular @ particular
        t_at_boundary = divide_or_zero(xp.sqrt(xp.maximum(squared_radius, 0)), tangent_norm, xp)
        candidate = particular + t_at_boundary * tangent
        is_feasible = is_near & (squared_radius >= -TOLERANCE) & ((e + C @ candidate).max() <= TOLERANCE)
        is_optimal = is_feasible & (_fit_dual_variables(candidate, a, C, e)[1] <= TOLERANCE)
        is_best = is_optimal | (is_feasible & (a @ candidate > a @ search.best_point))

        is_inside = xp.linalg.norm(particular + t * tangent) < 1
        low, high = select_tree(xp, is_inside, (t, search.high), (search.low, t))
        # The projection at t is suboptimal by at most 1/(2t), so t need not exceed 1/TOLERANCE.
        is_exhausted = (low > 1 / TOLERANCE) | (high - low <= MIN_BRACKET_WIDTH * low)
        safeguard = xp.minimum(BRACKET_GROWTH_FACTOR * t, (low + high) / 2)
        return _ActiveSetSearch(
            best_point=select_tree(xp, is_best, candidate, search.best_point),
            low=low,
            high=high,
            trial=select_tree(xp, (low < t_at_boundary) & (t_at_boundary < high), t_at_boundary, safeguard),
            count=search.count + 1,
            is_done=is_optimal | is_exhausted | ~is_near,
        )

    search = run_while_loop(
        xp,
        lambda search: ~search.is_done & (search.count < MAX_ACTIVE_SET_ITERATIONS),
        advance,
        _ActiveSetSearch(feasible_point, low=0.0, high=np.inf, trial=1.0, count=0, is_done=np.False_),
    )
    return _fit_dual_variables(search.best_point, a, C, e)[0]


def _drop_if_negligible(vector: Point) -> tuple[Point, Scalar]:
    """Return `vector` and its norm, or zeros if the norm is at most `ZERO_NORM_TOLERANCE`."""
    norm = (vector @ vector) ** 0.5
    return vector * (norm > ZERO_NORM_TOLERANCE), norm * (norm > ZERO_NORM_TOLERANCE)


def _find_active_set(
    target: Point, C: ConstraintMatrix, e: ConstraintVector
) -> tuple[Bool[Array, " L"], Flag]:
    """Return the constraints that are active at the projection of `target` on the polyhedron.

    Uses Lawson and Hanson's reduction of least-distance programming to non-negative least squares (NNLS).
    The flag is false if the polyhedron is empty or too distant to intersect the ball.
    """
    xp = C.__array_namespace__()
    violations = (e + C @ target) / xp.maximum(target @ target, 1) ** 0.5 - PROJECTION_SLACK
    weights, residual = solve_nnls(xp.vstack([-C.T, violations]), np.eye(C.shape[1] + 1)[-1])
    return weights > 0, residual > MIN_FEASIBLE_NNLS_RESIDUAL


def _fit_dual_variables(
    point: Point, a: Point, C: ConstraintMatrix, e: ConstraintVector
) -> tuple[QCQPSolution, Scalar]:
    """Fit λ, ν ≥ 0 under complementary slackness. Also return the residual |a − λy − Cᵀν|."""
    xp = C.__array_namespace__()
    is_active = xp.append(point @ point >= 1 - TOLERANCE, e + C @ point >= -TOLERANCE)
    multipliers, residual = solve_nnls(xp.column_stack([point, C.T]) * is_active, a)
    return QCQPSolution(point, multipliers[0], multipliers[1:]), residual
