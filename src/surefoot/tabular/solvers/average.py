"""The average criterion, for multichain models too.

Within a maximal end component every state has the same optimal gain, which is at most the largest entry of
r + P·h − h for any h. Choosing the component to remain in is a stopping problem on the quotient.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from surefoot.tabular.base import ChoiceMixture, ChoicePolicy, FloatArray, Real, RealArray, StateMask
from surefoot.tabular.end_components import EndComponents, Quotient, find_end_components
from surefoot.tabular.markov_chain import RecurrentClasses, iterate_distribution
from surefoot.tabular.precision import Precision
from surefoot.tabular.solvers.communicating import CommunicatingSolver
from surefoot.tabular.solvers.planner import Planner, Response, WeightedColumns
from surefoot.tabular.solvers.policy_iteration import (
    ModifiedPolicyIteration,
    prove_upper_bound,
    run_policy_iteration,
)
from surefoot.tabular.solvers.problem import Problem

#: Two long-run distributions that share less mass are not joined into one chain of a large model. It would
#: pass between them so rarely that its long-run average would depend on rounding.
MIN_OVERLAP = 1e-6


class AveragePlanner(Planner):
    """Relative value iteration if the model mixes fast, and otherwise policy iteration in each component."""

    def __init__(self, problem: Problem, precision: Precision) -> None:
        super().__init__(problem, precision)
        self._inexact_solver, self._biases = ModifiedPolicyIteration(self.mdp), np.zeros(self.mdp.state_count)
        self._tries_backups = self._tries_power_iteration = precision.is_inexact
        #: For each policy that was returned, by its hash, the frequently visited states.
        self._references: dict[int, np.ndarray] = {}

    @functools.cached_property
    def _components(self) -> EndComponents:
        return find_end_components(self.mdp, np.ones(self.mdp.choice_count, bool))

    @functools.cached_property
    def _component_solver(self) -> CommunicatingSolver:
        return CommunicatingSolver(self.mdp, self._components)

    @functools.cached_property
    def _quotient(self) -> Quotient:
        return Quotient(self.mdp, self._components, ~self._components.choices, self._components.states)

    def maximize(self, rewards: RealArray, tolerance: float | None) -> Response:
        if self._tries_backups and (response := self._iterate_backups(rewards, tolerance)):
            return response
        solver = self._component_solver
        solution = solver.solve(rewards, functools.partial(self.get_tolerance, tolerance))
        policy = self.mdp.find_best_choices(rewards)
        policy[solver.states] = solver.choices[solution.policy]
        if solver.count == 1:
            response = Response(policy, solution.upper_gains[0], prove_bound=lambda: solution.upper_gains[0])
        else:
            quotient, gains = self._quotient, self.precision.create_zeros(self.mdp.state_count)
            gains[solver.states] = solution.upper_gains[solver.labels]
            node_rewards, start = (
                quotient.project_rewards(0 * rewards, gains),
                quotient.project_start(self.start),
            )
            node_policy, values = run_policy_iteration(
                quotient.mdp, node_rewards, quotient.find_proper_policy()
            )
            response = Response(
                quotient.lift_policy(node_policy, policy),
                start.compute_mean(values),
                functools.partial(prove_upper_bound, quotient.mdp, start, node_rewards, node_policy, values),
            )
        self._references[hash(response.policy.tobytes())] = solver.states[solution.references]
        return response

    def count_visits(self, policy: ChoicePolicy) -> RealArray:
        if self._tries_backups and self._tries_power_iteration:
            chain = self._inexact_solver.chains.select_chain(policy)
            if (frequencies := iterate_distribution(chain, self.start)) is not None:
                return frequencies
            self._tries_power_iteration = False
        return self._find_classes(policy).compute_limiting_distribution(self.start)

    def combine(self, columns: WeightedColumns) -> Iterator[ChoiceMixture]:
        """Mix the long-run frequencies and, elsewhere, the transient visits (Puterman, section 9.3).

        The result has the columns' totals if it divides the start among its classes as they do.
        """
        frequencies, supports, class_counts = zip(
            *(self._summarize_chain(x.policy) for _, x in columns), strict=True
        )
        is_overlapping = all(
            np.minimum(*pair).sum() > MIN_OVERLAP for pair in itertools.pairwise(frequencies)
        )
        is_unichain = is_overlapping and max(class_counts) == 1
        if is_overlapping or np.sum(supports, axis=0).max() == 1 or self.precision.is_direct:
            probabilities, layers = self.mdp.encode_policy(columns[0][1].policy), [frequencies]
            if self.precision.is_direct or not is_unichain:
                layers.insert(
                    0,
                    tuple(
                        self._find_classes(x.policy).count_transient_visits(self.start) for _, x in columns
                    ),
                )
            for visits in layers:
                terms = [
                    (weight, x.policy, count) for (weight, x), count in zip(columns, visits, strict=True)
                ]
                probabilities = self.to_probabilities(self.mix_occupancies(terms), probabilities)
            yield [(1.0, probabilities)]
        if not (is_unichain and self.precision.is_direct):
            yield self.to_mixture(columns)

    def _iterate_backups(self, rewards: FloatArray, tolerance: float | None) -> Response | None:
        """A bias whose residuals have a small span needs no decomposition: it bounds every policy's gain."""
        result = self._inexact_solver.run(
            rewards, self._biases, lambda _, gain: self.get_tolerance(tolerance, gain)
        )
        is_precise = result.high - result.low <= 2 * self.get_tolerance(tolerance, result.high)
        if not (result.is_converged and is_precise):
            self._tries_backups = False
            return None
        self._biases = result.values

        def prove_bound() -> Real:
            return np.add(*self.mdp.compute_residuals(rewards, result.values)).max()

        return Response(result.policy, result.high, prove_bound, guess=result.backup)

    def _summarize_chain(self, policy: ChoicePolicy) -> tuple[RealArray, StateMask, int]:
        """Return the long-run distribution, its support and the number of classes, and free the systems."""
        frequencies, classes = self.count_visits(policy), self._find_classes(policy)
        frequencies = np.where(classes.mask, frequencies, 0 * frequencies)
        return frequencies, np.isin(classes.labels, classes.labels[frequencies > 0]), classes.count

    def _find_classes(self, policy: ChoicePolicy) -> RecurrentClasses:
        visits = None
        if (references := self._references.get(hash(policy.tobytes()))) is not None:
            visits = np.bincount(references, minlength=len(policy)).astype(float)
        return RecurrentClasses(self.mdp.select_rows(policy), visits)
