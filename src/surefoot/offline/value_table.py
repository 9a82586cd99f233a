"""The action values of a policy, fitted to logged episodes with discrete observations and actions.

Shapes: K signals, N steps, S states, J actions, O coefficients (see `distributions`).
"""

from typing import TYPE_CHECKING, Protocol

import numpy as np
import scipy.sparse

from surefoot.offline.dataset import Batch, Dataset, EpisodeIndices
from surefoot.offline.distributions import ActionModel, CategoricalSteps
from surefoot.offline.kernels import compute_reverse_sums
from surefoot.offline.log_spaces import count_joint_actions
from surefoot.offline.logging_policy import get_batch_rows
from surefoot.offline.signals import Signal

if TYPE_CHECKING:
    from jaxtyping import Float

#: Policy evaluation stops at this many sweeps, or at this change relative to the returns' deviation.
MAX_SWEEPS, SWEEP_TOLERANCE = 300, 1e-3
#: The range of the prior's weight, in visits. Above 0, the evaluation of every policy converges.
MIN_PRIOR_VISITS, MAX_PRIOR_VISITS = 0.5, 1e4
#: The mean return from step t is smoothed towards that of all steps with this weight, in episodes.
TIME_PRIOR_EPISODES = 3


class ValueModel(Protocol):
    """Q for each signal: the discounted sum of its increments from a step on. Bounds hold for any model."""

    def fit(self, episodes: EpisodeIndices, policy: ActionModel) -> None:
        """Fit the values of `policy` to `episodes`, which must not be evaluated afterwards."""

    def predict(self, batch: Batch) -> Float[np.ndarray, "K N O"]: ...


class TimeBaseline:
    """The mean return from each time step, which carries the effect of a time limit on the values.

    Attributes:
        residual_returns: Each logged step's return, less the baseline.
        shaped_increments: Increments whose return is that residual (potential-based shaping).
    """

    def __init__(self, signals: list[Signal], batch: Batch) -> None:
        increments = np.array([signal.compute_increments(batch) for signal in signals])
        discounts = np.array([signal.discount for signal in signals])
        returns = np.array(
            [
                compute_reverse_sums(batch.offsets, row, np.full(len(row), discount))
                for row, discount in zip(increments, discounts, strict=True)
            ]
        )
        sums = np.array([np.bincount(batch.times, row) for row in returns])
        prior = TIME_PRIOR_EPISODES * returns.mean(axis=1, keepdims=True)
        self._means = (sums + prior) / (np.bincount(batch.times) + TIME_PRIOR_EPISODES)
        baselines = self.predict(batch)
        self.residual_returns = returns - baselines
        self.shaped_increments = (
            increments + discounts[:, None] * shift_to_next_step(baselines, batch) - baselines
        )

    def predict(self, batch: Batch) -> Float[np.ndarray, "K N"]:
        return self._means[:, np.minimum(batch.times, self._means.shape[1] - 1)]


def shift_to_next_step(values: Float[np.ndarray, "... N"], batch: Batch) -> Float[np.ndarray, "... N"]:
    """Return each step's successor's value, or 0 at the end of an episode."""
    shifted = np.roll(values, -1, axis=-1)
    shifted[..., batch.last_steps] = 0
    return shifted


class ValueTable:
    """Policy evaluation in the empirical model, with each Q(s, a) shrunk towards the state's logged mean.

    The shrinkage is empirical Bayes: the prior's weight is the variance of the targets within a state and
    action, divided by the variance of the true values between actions.

    Attributes:
        table: Q, less the time baseline.
    """

    def __init__(self, data: Dataset, signals: list[Signal]) -> None:
        self._data, self._signals = data, signals
        self._shape = (data.observation_spec.state_count or 0, count_joint_actions(data.action_spec))

    def fit(self, episodes: EpisodeIndices, policy: ActionModel) -> None:
        data, (state_count, action_count) = self._data, self._shape
        batch = data.select_batch(episodes)
        self._baseline = baseline = TimeBaseline(self._signals, batch)
        states = data.get_state_indices(batch.rows)
        pairs = states * action_count + data.get_action_indices(batch.rows)
        continuing = np.flatnonzero(batch.times[1:] > 0)
        transitions = scipy.sparse.csr_array(
            (np.ones(len(continuing)), (pairs[continuing], states[continuing + 1])),
            shape=(state_count * action_count, state_count),
        )
        counts = self._sum_pairs(pairs, None)
        visits = np.maximum(counts.sum(axis=1), 1)
        policy_table = self.sum_policy(episodes, policy) / visits[:, None]
        tables = []
        for signal, increments, returns in zip(
            self._signals, baseline.shaped_increments, baseline.residual_returns, strict=True
        ):
            values, increment_sums = (
                np.bincount(states, returns, state_count) / visits,
                self._sum_pairs(pairs, increments),
            )
            targets = increments + signal.discount * shift_to_next_step(values[states], batch)
            prior_visits = _estimate_prior_visits(counts, self._sum_pairs(pairs, targets), targets @ targets)
            tolerance = SWEEP_TOLERANCE * returns.std()
            for _ in range(MAX_SWEEPS):
                sums = increment_sums + signal.discount * (transitions @ values).reshape(self._shape)
                table = (sums + (prior_visits * sums.sum(axis=1) / visits)[:, None]) / (counts + prior_visits)
                previous_values, values = values, np.einsum("sj,sj->s", policy_table, table)
                if np.abs(values - previous_values).max() <= tolerance:
                    break
            tables.append(table)
        self.table: Float[np.ndarray, "K S J"] = np.array(tables)
        del baseline.shaped_increments, baseline.residual_returns

    def predict(self, batch: Batch) -> Float[np.ndarray, "K N J"]:
        values = self.table.take(self._data.get_state_indices(batch.rows), axis=1)
        values += self._baseline.predict(batch)[:, :, None]
        return values

    def _sum_pairs(self, pairs: np.ndarray, values: np.ndarray | None) -> Float[np.ndarray, "S J"]:
        return np.bincount(pairs, values, self._shape[0] * self._shape[1]).reshape(self._shape)

    def sum_policy(self, episodes: EpisodeIndices, policy: ActionModel) -> Float[np.ndarray, "S J"]:
        """Return the sum of the policy's probabilities over the visits to each state."""
        sums = np.zeros(self._shape)
        for batch in self._data.iterate_batches(episodes, get_batch_rows(self._data)):
            distribution, states = policy(batch), self._data.get_state_indices(batch.rows)
            assert isinstance(distribution, CategoricalSteps)
            entries = np.ones(len(states)), states, np.arange(len(states) + 1)
            sums += scipy.sparse.csc_array(entries, (len(sums), len(states))) @ distribution.probabilities
        return sums


def _estimate_prior_visits(
    counts: Float[np.ndarray, "S J"], sums: Float[np.ndarray, "S J"], sum_of_squares: float
) -> float:
    """Return σ² / τ² from a one-way analysis of variance of the targets within each state."""
    visits, pair_count = np.maximum(counts.sum(axis=1), 1), np.count_nonzero(counts)
    explained = (sums**2 / np.maximum(counts, 1)).sum()
    noise_variance = max(sum_of_squares - explained, 0) / max(counts.sum() - pair_count, 1)
    between = explained - (sums.sum(axis=1) ** 2 / visits).sum()
    excess = between - noise_variance * (pair_count - np.count_nonzero(counts.any(axis=1)))
    if excess <= 0:
        return MAX_PRIOR_VISITS
    action_variance = excess / max(counts.sum() - ((counts**2).sum(axis=1) / visits).sum(), 1)
    return float(np.clip(noise_variance / action_variance, MIN_PRIOR_VISITS, MAX_PRIOR_VISITS))
