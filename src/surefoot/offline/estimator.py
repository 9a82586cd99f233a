"""The off-policy estimator: it weights logged episodes for a policy, and accumulates estimates and bounds.

Cross-fitting runs forward. The shuffled episodes are cut into a pilot and then blocks, and each block is
scored with models that were fitted to the earlier ones only. Each score then has the right conditional mean
given all earlier scores, which a betting bound needs. With K-fold cross-fitting every fold would depend on
every other, and the product of their bets would not be a supermartingale.

Shapes: K signals, N steps, n episodes.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from surefoot.constraints.base import Range
from surefoot.core.errors import BadInput
from surefoot.offline.action_models import is_tabular
from surefoot.offline.bound_tests import (
    BoundAccumulator,
    BoundTest,
    ControlVariateInputs,
    RunningMean,
    WeightedBatch,
)
from surefoot.offline.dataset import Batch, Dataset, EpisodeIndices
from surefoot.offline.distributions import MAX_LOG_RATIO, ActionModel
from surefoot.offline.kernels import compute_weights
from surefoot.offline.logging_policy import MAX_TRAINING_ROWS, LoggingPolicy, get_batch_rows
from surefoot.offline.signals import Signal, SignalSteps
from surefoot.offline.value_table import ValueModel, ValueTable

if TYPE_CHECKING:
    from jaxtyping import Float

MIN_EPISODES = 4
#: The pilot is this fraction of the episodes, and at least the count, unless that is over a third of them.
PILOT_FRACTION, MIN_PILOT_EPISODES = 0.1, 20
#: The models are refitted when the pilot and the scored episodes reach these multiples of the pilot.
REFIT_MULTIPLES = (2, 4)
#: The reserves are chosen on at most this many of the pilot's rows.
MAX_TUNING_ROWS = 100_000
#: The most predictions that `freeze_values` keeps.
MAX_CACHED_PREDICTIONS = 2**24


class Evaluation:
    """The estimates and bounds of one policy.

    Args:
        ranges: The range to which each signal is clipped.
        reserves: The quantities to bound, each with the `reserve` of its `BoundAccumulator`.
        episode_count: The number of episodes that will be scored.

    Attributes:
        means: The doubly robust estimate of each signal's mean.
        gains: The estimate of each signal's mean less the logging policy's.
        model_values: The value model's own estimate of each signal's mean, which is not evidence.
        weights: The episodes' importance weights.
        overlaps: Their minimum with 1.
        weight_cap: Estimates, but not bounds, truncate weights here (Ionides, 2008).
    """

    def __init__(
        self, ranges: list[Range], reserves: Mapping[BoundTest, float | None], episode_count: int
    ) -> None:
        self.ranges, self.episode_count, self.weight_cap = ranges, episode_count, math.sqrt(episode_count)
        self.bounds = {x: BoundAccumulator(x, ranges[x.signal], reserve) for x, reserve in reserves.items()}
        self.means, self.gains, self.model_values = ([RunningMean() for _ in ranges] for _ in range(3))
        self.weights, self.overlaps = RunningMean(), RunningMean()
        self.squared_weight_sum, self.max_weight, self.step_count = 0.0, 0.0, 0

    def compute_bound(self, test: BoundTest, alpha: float) -> float:
        return self.bounds[test].compute_bound(alpha, self.episode_count)

    def add_batch(self, weighted: WeightedBatch) -> None:
        for accumulator in self.bounds.values():
            accumulator.add_batch(weighted)
        weights = weighted.weights[weighted.batch.last_steps]
        self.weights.add_values(weights)
        self.overlaps.add_values(np.minimum(weights, 1))
        self.squared_weight_sum += float(weights @ weights)
        self.max_weight = max(self.max_weight, float(weights.max()))
        self.step_count += len(weighted.weights)


class OffPolicyEstimator:
    """Scores episodes of one log, with the models that were last fitted.

    Args:
        logging: The logging policy and its log.
        signals: The quantities to estimate.
        pilot: Episodes that are never scored for a certificate. They set the signals' ranges.
        rng: For fitting, and for the draws from a continuous policy.
    """

    def __init__(
        self,
        logging: LoggingPolicy,
        signals: list[Signal],
        pilot: EpisodeIndices,
        rng: np.random.Generator,
    ) -> None:
        self.logging, self.signals, self.data = logging, signals, logging.data
        self.pilot, self._rng = pilot, rng
        self.values = _create_value_model(self.data, signals, rng)
        self._predictions: dict[bytes, np.ndarray] = {}  # by the first row of each episode of a batch
        self._cache_capacity = 0
        self.pilot_totals: Float[np.ndarray, "K n"] = np.concatenate(
            [self.compute_signal_steps(batch).totals for batch in self.iterate_batches(pilot)], axis=1
        )
        self.ranges = list(map(Signal.choose_range, signals, self.pilot_totals, strict=True))

    def freeze_values(self) -> None:
        """Reuse the predictions of `values` for every later policy. It must not be fitted again."""
        self._cache_capacity = MAX_CACHED_PREDICTIONS

    def iterate_batches(self, episodes: EpisodeIndices) -> Iterable[Batch]:
        max_rows = max(get_batch_rows(self.data) // math.ceil(len(self.signals) / 4), 1)
        return self.data.iterate_batches(episodes, max_rows)

    def compute_signal_steps(self, batch: Batch) -> SignalSteps:
        steps = SignalSteps.compute(self.signals, batch)
        for signal, totals in zip(self.signals, steps.totals, strict=True):
            signal.validate_totals(totals, batch, self.data)
        return steps

    def run_pilot(
        self,
        policy: ActionModel | None,
        tests: Iterable[BoundTest],
        episode_count: int,
        max_rows: int = MAX_TUNING_ROWS,
    ) -> Evaluation:
        """Return an evaluation of pilot episodes, whose bounds predict those of `episode_count` episodes."""
        evaluation = Evaluation(self.ranges, dict.fromkeys(tests), episode_count)
        self.score_episodes(self.data.take_episodes(self.pilot, max_rows), policy, evaluation)
        return evaluation

    def start_evaluation(
        self, policy: ActionModel | None, tests: Iterable[BoundTest], episode_count: int, alpha: float
    ) -> Evaluation:
        """Return an empty evaluation, with its bets tuned on the pilot for bounds at about `alpha`."""
        pilot = self.run_pilot(policy, tests, episode_count)
        reserves = {test: bound.choose_reserve(alpha, episode_count) for test, bound in pilot.bounds.items()}
        return Evaluation(self.ranges, reserves, episode_count)

    def cross_fit(
        self, policy: ActionModel, tests: Iterable[BoundTest], episodes: EpisodeIndices, alpha: float
    ) -> Evaluation:
        """Score `episodes`, which exclude the pilot, by forward cross-fitting."""
        pilot_size, order = len(self.pilot), np.concatenate([self.pilot, episodes])
        ends = [
            multiple * pilot_size for multiple in REFIT_MULTIPLES if 2 * multiple * pilot_size <= len(order)
        ]
        evaluation, training_size = None, 0
        for start, end in itertools.pairwise([pilot_size, *ends, len(order)]):
            if len(training := self.data.take_episodes(order[:start], MAX_TRAINING_ROWS)) > training_size:
                self.logging.fit(training)
                self.values.fit(training, policy)
                training_size = len(training)
            evaluation = evaluation or self.start_evaluation(policy, tests, len(episodes), alpha)
            self.score_episodes(order[start:end], policy, evaluation)
        assert evaluation
        return evaluation

    def score_episodes(
        self, episodes: EpisodeIndices, policy: ActionModel | None, evaluation: Evaluation
    ) -> None:
        """Add `episodes` to `evaluation`. A `policy` of None is the logging policy, whose weights are 1."""
        for batch in self.iterate_batches(episodes):
            steps = self.compute_signal_steps(batch)
            if policy:
                evaluation.add_batch(self._weight_batch(batch, steps, policy, evaluation))
                continue
            for mean, totals in zip(evaluation.means, steps.totals, strict=True):
                mean.add_values(totals)
            weights = np.ones(len(batch.rows))
            evaluation.add_batch(WeightedBatch(batch, steps, weights, weights[batch.last_steps], None))

    def _predict_values(self, batch: Batch) -> Float[np.ndarray, "K N O"]:
        if (key := batch.rows[batch.offsets[:-1]].tobytes()) in self._predictions:
            return self._predictions[key]
        if (predictions := self.values.predict(batch)).size <= self._cache_capacity:
            self._predictions[key] = predictions
            self._cache_capacity -= predictions.size
        return predictions

    def _weight_batch(
        self, batch: Batch, steps: SignalSteps, policy: ActionModel, evaluation: Evaluation
    ) -> WeightedBatch:
        """Return the inputs of the bounds, and add the batch to the point estimates of `evaluation`."""
        logged, distribution, coefficients = (
            self.logging.read_actions(batch),
            policy(batch),
            self._predict_values(batch),
        )
        log_ratios = distribution.compute_log_probabilities(logged.actions) - logged.log_probabilities
        weights = compute_weights(batch.offsets, np.exp(np.minimum(log_ratios, MAX_LOG_RATIO)))
        action_values = np.array(
            [distribution.compute_action_values(x, logged.actions) for x in coefficients]
        )
        state_values = np.array([distribution.compute_state_values(x) for x in coefficients])

        capped = np.minimum(weights, evaluation.weight_cap)
        previous = np.where(batch.times > 0, np.roll(capped, 1), 1.0)
        terms = steps.discounts * (previous * state_values + capped * (steps.increments - action_values))
        gain_terms = terms
        if self.logging.source != "estimated":  # V in place of Q cancels the noise of the logged actions
            gain_terms = terms + steps.discounts * capped * (action_values - state_values)
        for index, totals in enumerate(steps.totals):
            evaluation.means[index].add_values(batch.sum_episodes(terms[index]))
            evaluation.gains[index].add_values(batch.sum_episodes(gain_terms[index]) - totals)
            evaluation.model_values[index].add_values(state_values[index, batch.offsets[:-1]])

        control = None
        if logged.distribution and evaluation.bounds:
            points = distribution.draw_points(logged.distribution, self._rng)
            is_supported = logged.distribution.compute_log_probabilities(logged.actions) > -np.inf
            point_values = [points.compute_values(x) for x in coefficients]
            control = ControlVariateInputs(points, is_supported, point_values, action_values, state_values)
        return WeightedBatch(batch, steps, weights, capped[batch.last_steps], control)


def split_episodes(
    data: Dataset, rng: np.random.Generator, fraction: float = PILOT_FRACTION
) -> tuple[EpisodeIndices, EpisodeIndices]:
    """Return a random `fraction` of the episodes for fitting, and the rest for testing."""
    if (count := data.episode_count) < MIN_EPISODES:
        raise BadInput(
            f"The log has {count} episode{'s' * (count != 1)}, and at least {MIN_EPISODES} are needed. "
            "Episodes are the independent samples, so check the column of episode ids."
        )
    order, size = rng.permutation(count), max(int(fraction * count), min(MIN_PILOT_EPISODES, count // 3))
    return order[:size], order[size:]


def _create_value_model(data: Dataset, signals: list[Signal], rng: np.random.Generator) -> ValueModel:
    if is_tabular(data):
        return ValueTable(data, signals)
    from surefoot.offline.value_network import ValueNetwork  # imports JAX

    return ValueNetwork(data, signals, rng)
