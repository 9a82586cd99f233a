"""The interface of the unconstrained solvers, one for each criterion, that column generation prices with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot.tabular.base import (
    ChoiceMixture,
    ChoicePolicy,
    ChoiceProbabilities,
    FloatArray,
    Real,
    RealArray,
)
from surefoot.tabular.precision import Precision
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.sparse_mdp import SparseMDP, StartDistribution


class Response(NamedTuple):
    """An approximately optimal deterministic policy for some rewards."""

    policy: ChoicePolicy
    estimate: Real  # of the optimal value
    prove_bound: Callable[[], Real]  # returns a proven upper bound on the value of every policy
    guess: FloatArray | None = None  # a warm start for evaluating the policy


class Column(NamedTuple):
    """A deterministic policy or, as a ray, one of its cycles that can be repeated any number of times."""

    policy: ChoicePolicy
    totals: RealArray  # the expected value of each signal; for a ray, per step
    cycle_state: int | None = None  # for a ray, a state of the cycle


type WeightedColumns = list[tuple[Real, Column]]


class Planner(ABC):
    """Solves the unconstrained problems of one model in one precision, each warm-started from the last."""

    def __init__(self, problem: Problem, precision: Precision) -> None:
        self.problem, self.precision = problem, precision
        self.mdp, self.signals = (
            SparseMDP.from_model(problem.model, precision),
            precision.to_array(problem.signals),
        )
        self.start = StartDistribution(precision.to_array(problem.model.start), precision)

    @abstractmethod
    def maximize(self, rewards: RealArray, tolerance: float | None) -> Response | Column:
        """Maximise to within `tolerance`, by default the target gap. Return a ray if it is unbounded."""

    @abstractmethod
    def count_visits(self, policy: ChoicePolicy) -> RealArray:
        """Return the weight of each state in the value of `policy`, in the shape of `policy`."""

    def create_column(self, policy: ChoicePolicy) -> Column:
        visits = self.count_visits(policy).ravel()
        return Column(policy, np.array([(signal[policy.ravel()] * visits).sum() for signal in self.signals]))

    def combine(self, columns: WeightedColumns) -> Iterator[ChoiceMixture]:
        """Yield policies that may have the weighted sum of the columns' totals, the simplest first.

        The columns are in descending order of weight. The occupancy measures of Markov policies are convex.
        """
        occupancy = self.mix_occupancies([(w, x.policy, self.count_visits(x.policy)) for w, x in columns])
        yield [(1.0, self.to_probabilities(occupancy, self.mdp.encode_policy(columns[0][1].policy)))]

    def mix_occupancies(self, terms: list[tuple[Real, ChoicePolicy, RealArray]]) -> RealArray:
        """Return the visits of each choice, from the weight, the policy and the state visits of each term."""
        occupancy = self.precision.create_zeros((*terms[0][1].shape[:-1], self.mdp.choice_count))
        for weight, policy, visits in terms:
            np.put_along_axis(
                occupancy, policy, np.take_along_axis(occupancy, policy, -1) + weight * visits, -1
            )
        return occupancy

    def to_probabilities(self, occupancy: RealArray, default: ChoiceProbabilities) -> ChoiceProbabilities:
        """Return π(a|s) = x(s, a) / Σₐ x(s, a), and `default` in states with zero occupancy."""
        visits = np.add.reduceat(occupancy, self.mdp.offsets[:-1], axis=-1)[..., self.mdp.owners]
        is_visited = visits > 0
        return np.where(is_visited, (occupancy / np.where(is_visited, visits, 1)).astype(float), default)

    def to_mixture(self, columns: WeightedColumns) -> ChoiceMixture:
        return [(float(weight), self.mdp.encode_policy(column.policy)) for weight, column in columns]

    def get_tolerance(self, tolerance: float | None, value: Real) -> float:
        return self.problem.get_target_gap(float(value)) / 2 if tolerance is None else tolerance
