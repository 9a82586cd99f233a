"""`solve`: the optimal policy of a finite CMDP."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from surefoot.constraints.limit import (
    Limit,
    Limits,
    get_cost_names,
    get_limit_values,
    get_signs,
    normalize_limits,
)
from surefoot.core.errors import BadInput, Infeasible, RunFailed, Unbounded, make_unknown_name_error
from surefoot.tabular.base import (
    ChoiceVector,
    LimitVector,
    PolicyArray,
    PolicyMixture,
    Signals,
    StateVector,
    TabularPolicy,
)
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.policy_evaluation import evaluate_signals
from surefoot.tabular.progress import show_progress
from surefoot.tabular.solvers.column_generation import LimitsInfeasibleError
from surefoot.tabular.solvers.escalation import solve_problem
from surefoot.tabular.solvers.problem import Problem, get_signal_rows
from surefoot.tabular.solvers.total import NoProperPolicy

MAX_POLICY_ENTRIES = 500_000_000
METHODS = ("auto", "columns", "highs")
#: With limits, method="auto" first solves the full linear program up to this many choices.
MAX_LINEAR_PROGRAM_CHOICES = 600


@dataclass(frozen=True)
class Solution:
    """An optimal policy, with its verified evaluation and duality gap.

    Attributes:
        policy: (S, A) action probabilities; with a horizon, (T, S, A). It is a SciPy sparse array if few of
            very many actions are available in each state, and a `PolicyMixture` if the optimum needs one
            random choice at the start. `FiniteCMDP.evaluate` accepts each form.
        value: The policy's value from the start distribution.
        costs: The policy's expected costs, by name.
        multipliers: The dual variable of each limit: the value gained per unit by which it is relaxed.
        gap: No feasible policy improves on `value` by more than this. It also bounds the error of `value`.
        state_values: The policy's value from each state.
        limits: The value of each limit, by name.
        at_least: The names of the limits that are from below.
    """

    policy: PolicyArray | PolicyMixture = field(repr=False)
    value: float
    costs: dict[str, float]
    multipliers: dict[str, float]
    gap: float
    state_values: StateVector = field(repr=False)
    limits: dict[str, float] = field(repr=False)
    at_least: tuple[str, ...] = field(default=(), repr=False)


def solve(
    model: FiniteCMDP,
    limits: Mapping[str, float | Limit] | None = None,
    *,
    method: Literal["auto", "columns", "highs"] = "auto",
    progress: bool | None = None,
) -> Solution:
    """Compute an optimal, possibly randomised, policy of a finite CMDP, and verify it.

    Args:
        model: The model, which defines the optimality criterion.
        limits: Maps cost names to bounds on their expectations under that criterion.
        method: "columns" uses dynamic programming, with column generation for the limits. "highs" first tries
            the linear program over occupancy measures, and does not support a horizon. "auto" is "highs" for
            small models with limits, and "columns" otherwise.
        progress: Whether a long solve prints its progress. None means only on a terminal or in a notebook.

    Returns:
        The policy, with its value, costs, dual variables and duality gap.

    Raises:
        Infeasible: No policy satisfies the limits.
        Unbounded: The total reward is unbounded.
        BadInput: An argument is invalid.
        RunFailed: The model is too ill-conditioned for any solution to be verified.
    """
    if not isinstance(model, FiniteCMDP):
        raise BadInput(f"solve takes a FiniteCMDP, not {type(model).__name__}. FiniteCMDP.read reads a file.")
    if method not in METHODS:
        raise make_unknown_name_error("method", method, METHODS)
    if method == "highs" and model.horizon:
        raise BadInput(f"The method {method!r} does not support the horizon criterion.")
    choice_count = len(model.choice_states)
    if (model.horizon or 1) * (
        choice_count if model.has_sparse_policy else model.states * model.actions
    ) > MAX_POLICY_ENTRIES:
        raise BadInput(
            f"The policy for horizon={model.horizon} would have more than {MAX_POLICY_ENTRIES:,} entries."
        )
    named_limits = normalize_limits({} if limits is None else limits)
    if named_limits:
        model = model.match_cost_name_case(get_cost_names(named_limits))
    problem = Problem.from_limits(model, named_limits)
    is_small = bool(named_limits) and not model.horizon and choice_count <= MAX_LINEAR_PROGRAM_CHOICES
    if progress is None:
        progress = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    with show_progress(progress):
        try:
            result = solve_problem(problem, tries_highs=method == "highs" or (method == "auto" and is_small))
        except LimitsInfeasibleError:
            raise _make_infeasible_error(problem, named_limits) from None
        except Unbounded as error:
            if named_limits and not _can_meet_limits(
                relaxed := replace(problem, idle=~problem.signals[1:].any(axis=0))
            ):
                raise _make_infeasible_error(relaxed, named_limits) from None
            raise Unbounded(str(error)) from None
        rows, signs = get_signal_rows(model, named_limits)
        totals = np.empty(len(model.choice_signals))
        totals[rows] = signs * result.bounds.values + 0.0  # never −0.0
        if others := sorted(set(range(len(totals))) - set(rows.tolist())):
            totals[others] = evaluate_signals(model, result.mixture, model.choice_signals[others]).values
    weights, policies = zip(
        *((weight, model.to_policy_array(x)) for weight, x in result.mixture), strict=True
    )
    return Solution(
        policy=policies[0] if len(policies) == 1 else PolicyMixture(weights, policies),
        value=float(totals[0]),
        costs=dict(zip(model.cost_names, totals[1:].tolist(), strict=True)),
        multipliers=dict(zip(named_limits, result.multipliers.tolist(), strict=True)),
        gap=result.gap,
        state_values=signs[0] * result.bounds.state_values + 0.0,
        limits={name: float(limit.value) for name, limit in named_limits.items()},
        at_least=tuple(name for name, limit in named_limits.items() if limit.at_least),
    )


def bound_suboptimality(model: FiniteCMDP, optimum: Solution, policy: TabularPolicy) -> float:
    """Return a proven bound on the amount by which `policy` is worse than the exact `optimum`."""
    bounds = evaluate_signals(model, [(1.0, model.to_choice_probabilities(policy))], model.choice_signals[:1])
    loss = (-1 if model.minimise else 1) * (optimum.value - bounds.values[0])
    return max(float(loss + optimum.gap + bounds.errors[0]), 0.0)


def get_limited_signals(model: FiniteCMDP, limits: Limits) -> tuple[Signals, LimitVector]:
    """Return the objective to maximise and each limit's cost, per state-action pair, and the upper bounds."""
    rows, signs = get_signal_rows(model, limits)
    return model.signals[rows] * signs[:, None], get_limit_values(limits)


def _can_meet_limits(problem: Problem) -> bool:
    """Under the total criterion, return False if it is proven that no policy is within the limits."""
    problem = replace(problem, signals=np.vstack([np.zeros_like(problem.signals[0]), problem.signals[1:]]))
    try:
        try:
            solve_problem(problem)
        except NoProperPolicy:  # a total is +inf unless the long-run average is at most 0
            average_model = copy.copy(problem.model)
            average_model.criterion = "average"
            solve_problem(replace(problem, model=average_model, limits=np.zeros_like(problem.limits)))
    except LimitsInfeasibleError:
        return False
    return True


def _make_infeasible_error(problem: Problem, limits: Limits) -> Infeasible:
    """Minimise each cost separately, to distinguish an unattainable limit from conflicting limits."""
    min_costs = np.array([_minimize_cost(problem, cost) for cost in problem.signals[1:]])
    best_costs = dict(zip(limits, (get_signs(limits) * min_costs + 0.0).tolist(), strict=True))
    summary = "; ".join(f"{name} {best_costs[name]:.7g} (limit {limit})" for name, limit in limits.items())
    if len(limits) > 1 and (min_costs <= problem.limits + problem.tolerances).all():
        cause = "The limits conflict: each can be met, but not all together"
    else:
        cause = "No policy meets the limits"
    extreme = "best" if any(limit.at_least for limit in limits.values()) else "least"
    return Infeasible(f"{cause}. The {extreme} attainable costs, one at a time: {summary}.", best_costs)


def _minimize_cost(problem: Problem, cost: ChoiceVector) -> float:
    try:
        return -solve_problem(replace(problem, signals=-cost[None], limits=np.zeros(0))).bounds.values[0]
    except NoProperPolicy:
        return np.inf
    except Unbounded:
        return -np.inf
    except RunFailed:  # the infeasibility is proven even so
        return np.nan
