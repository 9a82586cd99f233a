"""The finite-horizon criterion."""

import numpy as np

from surefoot.tabular.base import ChoicePolicy, RealArray
from surefoot.tabular.progress import report_progress
from surefoot.tabular.solvers.planner import Planner, Response


class HorizonPlanner(Planner):
    """Backward induction. Every term is rounded upwards, so the values are proven upper bounds."""

    def maximize(self, rewards: RealArray, tolerance: float | None) -> Response:
        mdp, values = self.mdp, self.precision.create_zeros(self.mdp.state_count)
        rounding = (int(np.diff(mdp.indptr).max()) + 3) * self.precision.epsilon
        rewards = rewards + 2 * self.precision.epsilon * abs(rewards)
        policy = np.empty((self.problem.model.horizon or 0, mdp.state_count), np.int32)
        for step in reversed(range(len(policy))):
            values = values + rounding * abs(values)
            if self.precision.digits:
                choice_values = rewards + mdp.discount * mdp.multiply(values)
                policy[step] = mdp.find_best_choices(choice_values)
                values = choice_values[policy[step]]
            else:
                values, policy[step], *_ = mdp.apply_backup(rewards, values)
            report_progress(remaining_steps=step)
        bound = self.start.compute_upper_mean(values)
        return Response(policy, bound, prove_bound=lambda: bound)

    def count_visits(self, policy: ChoicePolicy) -> RealArray:
        visits = self.precision.create_zeros(policy.shape)
        visits[0] = self.start.probabilities
        for step, choices in enumerate(policy[:-1]):
            occupancy = self.precision.create_zeros(self.mdp.choice_count)
            occupancy[choices] = self.mdp.discount * visits[step]
            visits[step + 1] = self.mdp.multiply_transposed(occupancy)
            report_progress()
        return visits
