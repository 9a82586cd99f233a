"""The optimal gain of each maximal end component. All the components are solved at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot.tabular.base import ChoicePolicy, IndexArray, Real, RealArray
from surefoot.tabular.end_components import EndComponents
from surefoot.tabular.linear_system import LinearSystem
from surefoot.tabular.markov_chain import RecurrentClasses, find_group_maxima
from surefoot.tabular.progress import report_progress
from surefoot.tabular.solvers.policy_iteration import SWITCH_THRESHOLD
from surefoot.tabular.solvers.slow_mixing import SlowMixingSolver
from surefoot.tabular.sparse_mdp import SparseMDP


class CommunicatingSolution(NamedTuple):
    policy: ChoicePolicy  # has one recurrent class in each component
    references: IndexArray  # a frequently visited state of each class
    upper_gains: RealArray  # a proven bound on the gain of each component


class CommunicatingSolver:
    """Solves the disjoint union of a model's maximal end components.

    Attributes:
        states: The original index of each state of the union. They are grouped by component.
        choices: The original index of each choice of the union.
        labels: The component of each state of the union.
        count: The number of components.
    """

    def __init__(self, mdp: SparseMDP, components: EndComponents) -> None:
        states, choices = np.flatnonzero(components.states), np.flatnonzero(components.choices)
        self.states = states[np.argsort(components.labels[states], kind="stable")].astype(np.int32)
        ranks = np.empty(mdp.state_count, np.int32)
        ranks[self.states] = np.arange(len(states))
        self.choices = choices[np.argsort(ranks[mdp.owners[choices]], kind="stable")].astype(np.int32)
        _, self._firsts, self.labels = np.unique(
            components.labels[self.states], return_index=True, return_inverse=True
        )
        self.count, self._mdp = len(self._firsts), mdp
        if self.count > 1 or len(choices) < mdp.choice_count:
            offsets = np.searchsorted(ranks[mdp.owners[self.choices]], np.arange(len(states) + 1))
            self._mdp = mdp.select_rows(self.choices, offsets, ranks)
        self._policy: ChoicePolicy | None = None
        self._inexact_solver = SlowMixingSolver(self._mdp, self.labels)

    def solve(self, rewards: RealArray, get_tolerance: Callable[[Real], float]) -> CommunicatingSolution:
        """Maximise each gain. If the precision is inexact, do so to within `get_tolerance(gain)`."""
        rewards = rewards[self.choices]
        if self._mdp.precision.is_inexact:
            policy, references, biases = self._inexact_solver.solve(rewards, get_tolerance)
        else:
            policy, references, biases = self._run_policy_iteration(rewards)
        bounds = np.add(*self._mdp.compute_residuals(rewards, biases))
        return CommunicatingSolution(
            policy, references, np.maximum.reduceat(bounds, self._mdp.offsets[self._firsts])
        )

    def _run_policy_iteration(self, rewards: RealArray) -> tuple[ChoicePolicy, IndexArray, RealArray]:
        """Run Howard's algorithm, directing each component's states to its best recurrent class."""
        mdp, seen = self._mdp, set()
        policy = mdp.find_best_choices(rewards) if self._policy is None else self._policy
        noise = SWITCH_THRESHOLD * mdp.precision.epsilon
        while (key := hash(policy.tobytes())) not in seen:
            seen.add(key)
            classes = RecurrentClasses(mdp.select_rows(policy))
            if classes.count > self.count:
                best = find_group_maxima(
                    classes.compute_gains(rewards[policy])[0], self.labels[classes.references]
                )
                is_best = np.isin(classes.labels, best)
                policy = mdp.route_to(is_best, policy)
                classes = RecurrentClasses(mdp.select_rows(policy))
            references = classes.references[np.argsort(self.labels[classes.references])]
            gains = classes.compute_gains(rewards[policy])[0][classes.labels[references]]
            relative_rewards = rewards - gains[self.labels[mdp.owners]]
            system = LinearSystem(classes.chain.stop_at(is_reference := np.isin(mdp.states, references)))
            biases = system.solve(np.where(is_reference, 0 * gains[0], relative_rewards[policy]))
            self._policy = evaluated = policy
            policy = policy.copy()
            relative_rewards -= noise * abs(gains)[self.labels[mdp.owners]]
            relative_rewards[policy] = (rewards - gains[self.labels[mdp.owners]])[policy]
            mdp.apply_sweep(
                relative_rewards,
                biases.copy(),
                policy,
                mdp.states,
                relative_noise=noise,
                absolute_noise=2 * system.residual_norm,
            )
            report_progress(policy_iterations=len(seen))
        return evaluated, references, biases
