"""Tries methods and precisions, cheapest first, until a solution passes verification."""

import contextlib
from collections.abc import Iterator

import numpy as np

from surefoot.core.errors import RunFailed
from surefoot.tabular.base import Criterion
from surefoot.tabular.linear_system import ILL_CONDITIONED
from surefoot.tabular.precision import (
    DIRECT,
    INEXACT,
    ITERATIVE,
    Precision,
    PrecisionError,
    get_precisions,
    is_escalation_cheap,
)
from surefoot.tabular.solvers.average import AveragePlanner
from surefoot.tabular.solvers.column_generation import ColumnGeneration
from surefoot.tabular.solvers.discounted import DiscountedPlanner
from surefoot.tabular.solvers.horizon import HorizonPlanner
from surefoot.tabular.solvers.planner import Column, Planner
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.solvers.topological import solve_topologically
from surefoot.tabular.solvers.total import TotalPlanner, make_unbounded_error
from surefoot.tabular.solvers.verification import Verification, prove_dual_bound, verify_policy

PLANNERS: dict[Criterion, type[Planner]] = {
    "discounted": DiscountedPlanner,
    "total": TotalPlanner,
    "horizon": HorizonPlanner,
    "average": AveragePlanner,
}
#: If rounding leaves a cost above its limit, the limit is lowered by this multiple of the excess.
TIGHTENING_RATIO = 4


def solve_problem(problem: Problem, *, tries_highs: bool = False) -> Verification:
    """Return the first solution with the target gap or, failing that, the best acceptable one.

    Raises:
        LimitsInfeasibleError: No policy is within the limits.
        Unbounded: The total is unbounded.
        RunFailed: No solution could be verified.
    """
    precisions = get_precisions(problem.model)
    if precisions[0] == ITERATIVE and problem.model.criterion in ("discounted", "average"):
        precisions.insert(0, INEXACT)
    run_planner = _run_column_generation if len(problem.limits) else _run_planner
    attempts = [(precision, run_planner) for precision in precisions]
    if tries_highs:
        attempts.insert(0, (precisions[0], _run_highs))
    elif precisions[0] == ITERATIVE and problem.model.criterion == "total" and not len(problem.limits):
        attempts.insert(0, (DIRECT, _run_topological))
    best, cause = None, ILL_CONDITIONED
    for precision, generate_candidates in attempts:
        try:
            with precision.activate():
                for candidate in generate_candidates(problem, precision):
                    value = candidate.bounds.values[0]
                    if not candidate.is_feasible:
                        cause = f"rounding leaves a cost {candidate.excesses.max():.2g} above its limit"
                    elif candidate.gap <= problem.get_target_gap(value) < np.inf:
                        return candidate
                    elif not candidate.gap <= problem.get_max_gap(value) < np.inf:
                        cause = f"rounding leaves a gap of {candidate.gap:.2g} at the value {value:.7g}"
                    elif best is None or candidate.gap < best.gap / 2:
                        best = candidate
        except PrecisionError as error:
            cause = str(error)
        if best and generate_candidates is run_planner and not is_escalation_cheap(problem.model):
            break
    if best is None:
        raise RunFailed(
            f"No solution could be verified: {cause}. A model is ill-conditioned if it has very small "
            "probabilities, a discount very near 1, or rewards or costs of very different sizes."
        )
    return best


def _create_planner(problem: Problem, precision: Precision) -> Planner:
    return PLANNERS[problem.model.criterion](problem, precision)


def _run_topological(problem: Problem, precision: Precision) -> Iterator[Verification]:
    yield solve_topologically(problem)


def _run_planner(problem: Problem, precision: Precision) -> Iterator[Verification]:
    planner = _create_planner(problem, precision)
    response = planner.maximize(planner.signals[0], tolerance=None)
    if isinstance(response, Column):
        raise make_unbounded_error(problem.model, response.cycle_state or 0)
    dual_bound = prove_dual_bound(np.zeros(0), response, np.zeros(0), precision)
    yield verify_policy(
        problem, [(1.0, planner.mdp.encode_policy(response.policy))], dual_bound, precision, response.guess
    )


def _run_column_generation(problem: Problem, precision: Precision) -> Iterator[Verification]:
    solver = ColumnGeneration(_create_planner(problem, precision))
    for is_tightened in (False, True):
        (mixtures, dual_bound), min_excesses = solver.optimize(), np.full(len(problem.limits), np.inf)
        for mixture in mixtures:
            with contextlib.suppress(PrecisionError):  # a later candidate may be better conditioned
                yield (candidate := verify_policy(problem, mixture, dual_bound, precision))
                min_excesses = np.fmin(min_excesses, candidate.excesses)
        is_violated = min_excesses > problem.tolerances
        if is_tightened or not is_violated.any() or not np.isfinite(min_excesses).all():
            return
        if not solver.tighten(TIGHTENING_RATIO * min_excesses * is_violated):
            return


def _run_highs(problem: Problem, precision: Precision) -> Iterator[Verification]:
    from surefoot.tabular.solvers.linear_program import solve_linear_program  # SciPy's is slow to import

    policy, dual_bound = solve_linear_program(_create_planner(problem, precision))
    yield verify_policy(problem, [(1.0, policy)], dual_bound, precision)
