"""CPI updates on a known model that satisfy the limits exactly.

A cost is not linear in the α of a plain mixture. It is linear in the occupancy measure d(s)·π(a|s), so α is
set per state to move the occupancy measure along a straight line.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from surefoot.algorithms.cpi.loop import CPIUpdate
from surefoot.algorithms.cpi.result import PolicyTable, UpdateKind
from surefoot.constraints.limit import Limits, from_upper_form
from surefoot.core.errors import BadInput
from surefoot.tabular import markov_chain
from surefoot.tabular.advantages import PolicyEvaluation
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.solvers.column_generation import occupancy_to_policy
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.solvers.solve import Solution, bound_suboptimality, solve
from surefoot.tabular.solvers.verification import verify_feasibility

if TYPE_CHECKING:
    from jaxtyping import Float

#: A local step must close this fraction of the optimality gap, or a direct step replaces it.
MIN_LOCAL_GAP_FRACTION = 0.1
#: With more state-action pairs, the local step's linear program is slower than solving the model.
MAX_LOCAL_PAIR_COUNT = 20_000
#: The primal and dual feasibility tolerance of the linear program.
LINEAR_PROGRAM_TOLERANCE = 1e-10
#: A gain below this fraction of the expected absolute reward is rounding error.
MIN_RELATIVE_GAIN = 1e-12
#: A state with a smaller d(s) counts as unvisited.
MIN_VISIT_PROBABILITY = 1e-15


class _OccupancyStep(NamedTuple):
    policy: PolicyTable
    kind: UpdateKind
    step_size: float  # t, in [0, 1]


class ConstrainedUpdater:
    """Computes feasible, improving updates. `signals` and `limit_values` are from `get_limited_signals`."""

    def __init__(
        self,
        model: FiniteCMDP,
        limits: Limits,
        signals: Float[np.ndarray, "K S*A"],
        limit_values: Float[np.ndarray, " C"],
        evaluate_policy: Callable[[PolicyTable], PolicyEvaluation],
    ) -> None:
        self._model, self._limits, self._limit_values = model, limits, limit_values
        self._signals, self._evaluate_policy = signals, evaluate_policy
        max_magnitudes = np.abs(signals).max(axis=1)
        self._scales = np.where(max_magnitudes > 0, max_magnitudes, 1)
        self._problem = Problem.from_limits(model, limits)

    def is_feasible(self, policy: PolicyTable) -> bool:
        return verify_feasibility(self._problem, policy)

    def get_feasible_start(self, policy: PolicyTable, *, is_replaceable: bool) -> PolicyTable:
        """Return `policy` if it is feasible, or else the feasible policy of minimum total scaled cost.

        Raises:
            BadInput: If `policy` is infeasible and `is_replaceable` is False.
        """
        if self.is_feasible(policy):
            return policy
        if not is_replaceable:
            costs = from_upper_form(self._limits, self._evaluate_policy(policy).totals[1:])
            violations = "; ".join(
                f"{name} is {cost:.7g} (limit {limit})"
                for (name, limit), cost in zip(self._limits.items(), costs, strict=True)
                if limit.constraint.compute_violation(cost) > 0
            )
            raise BadInput(
                f"start_policy must be within the limits, but {violations}. "
                "Omit start_policy to start from a feasible policy."
            )
        total_cost = ((1 / self._scales[1:]) @ self._signals[1:]).reshape(policy.shape)
        model = self._model.with_objective(total_cost, minimise=True)
        return model.validate_policy(solve(model, self._limits).policy)

    def compute_optimality_gap(self, policy: PolicyTable) -> float:
        """Return a proven bound on η(π*) − η(policy), where π* is the optimal feasible policy."""
        return (1 - self._model.discount) * bound_suboptimality(self._model, self._optimum, policy)

    def compute_update(
        self, policy: PolicyTable, *, candidate: PolicyTable | None, min_gain: float
    ) -> CPIUpdate[PolicyTable] | None:
        """Return a feasible update that increases η by more than `min_gain`, or None if none is found.

        The default `candidate` is the solution of the linearised problem.
        """
        evaluation = self._evaluate_policy(policy)
        magnitudes = (policy * np.abs(self._model.rewards)).sum(axis=1)
        min_gain = max(min_gain, MIN_RELATIVE_GAIN * evaluation.state_distribution @ magnitudes)
        if candidate is not None:
            return self._verify_step(evaluation, self._compute_local_step(policy, candidate), min_gain)
        shortfall = (-1 if self._model.minimise else 1) * self._optimum.value - evaluation.totals[0]
        min_local_gain = max(MIN_LOCAL_GAP_FRACTION * (1 - self._model.discount) * shortfall, min_gain)
        update = None
        if policy.size <= MAX_LOCAL_PAIR_COUNT and (candidate := self._solve_linearized(policy)) is not None:
            update = self._verify_step(
                evaluation, self._compute_local_step(policy, candidate), min_local_gain
            )
        # The local step has no gradient through an unvisited state, and is short near a rarely visited one.
        direct_step = _OccupancyStep(self._model.validate_policy(self._optimum.policy), "direct", 1.0)
        return update or self._verify_step(evaluation, direct_step, min_gain)

    @functools.cached_property
    def _optimum(self) -> Solution:
        return solve(self._model, self._limits)

    @functools.cached_property
    def _state_sum_matrix(self) -> sparse.sparray:
        """Sums a vector over the state-action pairs by state."""
        return sparse.kron(sparse.eye_array(self._model.states), np.ones((1, self._model.actions)))

    def _solve_linearized(self, policy: PolicyTable) -> PolicyTable | None:
        """Maximise 𝔸(π′) subject to η_C + 𝔸_C(π′)/(1 − γ) ≤ limit for each cost C.

        This is a linear program in d(s)·π′(a|s). Returns None if the solver fails.
        """
        model, (totals, advantages, state_distribution) = self._model, self._evaluate_policy(policy)
        gradients = advantages.reshape(len(totals), -1) / self._scales[:, None]
        result = linprog(
            c=-gradients[0],
            A_ub=gradients[1:],
            b_ub=(1 - model.discount) * np.maximum(self._limit_values - totals[1:], 0) / self._scales[1:],
            A_eq=self._state_sum_matrix,
            b_eq=state_distribution,
            bounds=np.column_stack([np.zeros(policy.size), model.available.ravel()]),
            options={
                "primal_feasibility_tolerance": LINEAR_PROGRAM_TOLERANCE,
                "dual_feasibility_tolerance": LINEAR_PROGRAM_TOLERANCE,
            },
        )
        if not result.success:
            return None
        return occupancy_to_policy(np.maximum(result.x, 0).reshape(policy.shape), policy)

    def _compute_local_step(self, policy: PolicyTable, candidate: PolicyTable) -> _OccupancyStep:
        """Mix in `candidate` per state, so that η and every cost change by exactly t·𝔸/(1 − γ).

            ḋ = γ·(I − γ·P_πᵀ)⁻¹·(P_π′ − P_π)ᵀ·d     the derivative of d towards π′
            t = 1/max(1, max_s(1 − ḋ(s)/d(s)))       reduced further to satisfy the limits
            α(s) = t·d(s)/(d(s) + t·ḋ(s))

        Where d + t·ḋ is 0, the state stays unvisited and takes the candidate's actions.
        """
        model, evaluation = self._model, self._evaluate_policy(policy)
        distribution, discount = evaluation.state_distribution, model.discount
        occupancy_shift = distribution[:, None] * (candidate - policy)
        chain = markov_chain.build_induced_chain(model.transitions, policy)
        derivative = markov_chain.solve_discounted_system(
            chain.T, discount, discount * (occupancy_shift.ravel() @ model.transitions)[None]
        )[0]
        is_visited = distribution > MIN_VISIT_PROBABILITY
        cost_changes = evaluation.compute_expected_advantages(candidate)[1:] @ distribution / (1 - discount)
        step_size = min(
            1 / max(1, (1 - derivative[is_visited] / distribution[is_visited]).max()),
            self._get_max_feasible_step_size(evaluation, cost_changes),
        )
        occupancy = (distribution + step_size * derivative)[:, None] * policy + step_size * occupancy_shift
        return _OccupancyStep(occupancy_to_policy(np.maximum(occupancy, 0), candidate), "local", step_size)

    def _get_max_feasible_step_size(
        self, evaluation: PolicyEvaluation, cost_changes: Float[np.ndarray, " C"]
    ) -> float:
        """Return the largest t ≤ 1 for which the costs plus t·`cost_changes` satisfy the limits."""
        slack = np.maximum(self._limit_values + self._problem.tolerances / 2 - evaluation.totals[1:], 0)
        is_binding = cost_changes > slack
        return float((slack[is_binding] / cost_changes[is_binding]).min(initial=1))

    def _verify_step(
        self, old: PolicyEvaluation, step: _OccupancyStep, min_gain: float
    ) -> CPIUpdate[PolicyTable] | None:
        """Return `step` as an update if its policy is feasible and gains more than `min_gain`."""
        new, scale = self._evaluate_policy(step.policy), 1 - self._model.discount
        gain = float(scale * (new.totals[0] - old.totals[0]))
        if gain <= min_gain or not self.is_feasible(step.policy):
            return None
        advantage = float(scale * old.state_distribution @ old.compute_expected_advantages(step.policy)[0])
        return CPIUpdate(step.policy, step.kind, alpha=float(step.step_size), gain=gain, advantage=advantage)
