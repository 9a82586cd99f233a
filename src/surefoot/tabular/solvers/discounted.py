"""The discounted criterion."""

import numpy as np

from surefoot.tabular import markov_chain
from surefoot.tabular.base import ChoicePolicy, FloatArray, Real, RealArray
from surefoot.tabular.linear_system import LinearSystem
from surefoot.tabular.precision import Precision
from surefoot.tabular.solvers.planner import Planner, Response
from surefoot.tabular.solvers.policy_iteration import (
    ModifiedPolicyIteration,
    prove_upper_bound,
    run_policy_iteration,
)
from surefoot.tabular.solvers.problem import Problem


class DiscountedPlanner(Planner):
    """Policy iteration, modified if the precision is inexact.

    Its bounds are MacQueen's, which hold for any V: V* − V lies within the range of (TV − V)/(1 − γ).
    """

    def __init__(self, problem: Problem, precision: Precision) -> None:
        super().__init__(problem, precision)
        self._inexact_solver, self._values = ModifiedPolicyIteration(self.mdp), np.zeros(self.mdp.state_count)
        self._policy: ChoicePolicy | None = None
        self._visits: RealArray | None = None

    def maximize(self, rewards: RealArray, tolerance: float | None) -> Response:
        mdp, start, result = self.mdp, self.start, None
        if self.precision.is_inexact:
            tail_weight = float(mdp.discount / (1 - mdp.discount))

            def get_target_span(backup: FloatArray, change: float) -> float:
                value = start.compute_mean(backup) + tail_weight * change
                return self.get_tolerance(tolerance, value) * float(1 - mdp.discount)

            result = self._inexact_solver.run(rewards, self._values, get_target_span)
            policy = result.policy
            values = result.backup + tail_weight * (result.low + result.high) / 2
            estimate = start.compute_mean(result.backup) + tail_weight * result.high
        else:
            policy = mdp.find_best_choices(rewards) if self._policy is None else self._policy
        if not (result and result.is_converged):
            policy, values = run_policy_iteration(mdp, rewards, policy)
            estimate = start.compute_mean(values)
        self._policy, self._values = policy, values

        def prove_bound() -> Real:
            max_looseness = self.get_tolerance(tolerance, estimate) / 2
            if result and result.is_converged:  # the last backup already evaluated Bellman's inequality
                error = mdp.bound_backup_error(result.values, result.backup) / (1 - mdp.discount)
                if (error := error + start.compute_rounding_error(result.backup)) <= max_looseness / 8:
                    return estimate + error
            residuals, errors = mdp.compute_residuals(rewards, values)
            excess = np.add(residuals, errors, out=residuals).max() / (1 - mdp.discount)
            bound = start.compute_upper_mean(values) + excess + 2 * self.precision.epsilon * abs(excess)
            if bound - estimate <= max_looseness:
                return bound
            return min(bound, prove_upper_bound(mdp, start, rewards, policy, values))

        return Response(policy, estimate, prove_bound, guess=values)

    def count_visits(self, policy: ChoicePolicy) -> RealArray:
        system = LinearSystem(self._inexact_solver.chains.select_chain(policy))
        self._visits = markov_chain.count_visits(system, self.start, self._visits)
        return self._visits
