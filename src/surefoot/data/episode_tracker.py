"""Running totals of each episode, across batches and in double precision."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from surefoot.constraints.limit import (
    Limits,
    get_constraints,
    get_exceedance_thresholds,
    get_signs,
    to_upper_form,
)
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import EpisodeStatistics, RolloutBatch, StepAnnotations
from surefoot.inference.arrays import get_namespace
from surefoot.jax_utils.arrays import accumulate_segments, flatten_time_axis, is_on_accelerator
from surefoot.jax_utils.compiled_function import CompiledFunction, jit_if_large

ArrayLike = Array | np.ndarray


@stored_as(elapsed="elapsed", totals="totals", values="scores")
class ActiveEpisodes(NamedTuple):
    """The episodes that have not ended."""

    elapsed: Int[ArrayLike, " N"]
    totals: Float[ArrayLike, "N K"]  # the plain sum of each signal
    values: Float[ArrayLike, "N K"]  # its episode statistic so far: a sum, a discounted sum or an indicator


class EpisodeEnds(NamedTuple):
    """For each step, the statistics of its episode if that ended there, and otherwise zeros."""

    values: Float[ArrayLike, "... T N K"]  # in the upper form
    lengths: Int[ArrayLike, "... T N"]
    truncated: Bool[ArrayLike, "... T N"]

    def to_padded(self) -> EpisodeStatistics:
        """Return one entry for each step of one rollout, under a trace."""
        values, lengths, truncated = jax.tree.map(flatten_time_axis, self)
        env_indices = lengths.__array_namespace__().arange(len(lengths)) % self.lengths.shape[1]
        return EpisodeStatistics(values, lengths, env_indices, truncated, failed=np.zeros(len(lengths), bool))

    def fetch_by_rollout(self) -> list[EpisodeStatistics]:
        """Return the episodes of each rollout along the leading axes, by time and then by environment."""
        has_ended = np.asarray(_find_ends(self.lengths) if is_on_accelerator() else self.lengths)
        flat_indices = np.flatnonzero(has_ended)  # 15 times as fast as `nonzero` of several axes
        positions = np.unravel_index(flat_indices, has_ended.shape)
        values, lengths, truncated = _fetch_rows(positions, self)
        episodes = EpisodeStatistics(
            values, lengths.astype(np.int64), positions[-1], truncated, failed=np.zeros_like(truncated)
        )
        rollout_starts = np.arange(0, has_ended.size + 1, math.prod(has_ended.shape[-2:]))
        bounds = np.searchsorted(flat_indices, rollout_starts)
        return [episodes.select(slice(start, end)) for start, end in itertools.pairwise(bounds)]


class _StatisticRules(NamedTuple):
    """For each signal, the parameters of its `Constraint`'s episode statistic."""

    is_indicator: Bool[ArrayLike, " K"]
    thresholds: Float[ArrayLike, " K"]
    discounts: Float[ArrayLike, " K"]
    signs: Float[ArrayLike, " K"]
    offsets: Float[ArrayLike, " K"]  # the upper form of a statistic X is offset + sign·X


class EpisodeTracker:
    """Tracks the reward, one signal for each limit and then `logged_count` signals that are only summed.

    This is where the costs of limits from below change sign. The annotations' `increments`, the episodes'
    `values` and the sums are in the upper form (see `Constraint`). The annotations' running totals, which an
    indicator compares with its threshold, are not.
    """

    def __init__(self, limits: Limits, discount: float, env_count: int, logged_count: int = 0) -> None:
        constraints, self._learned_count = get_constraints(limits), 1 + len(limits)
        self.signs = np.concatenate([[1.0], get_signs(limits), np.ones(logged_count)])
        self._rules = _StatisticRules(
            is_indicator=np.array([False, *(x.is_indicator for x in constraints), *[False] * logged_count]),
            thresholds=np.append(get_exceedance_thresholds(limits), np.zeros(logged_count)),
            discounts=np.array(
                [1.0, *(x.get_step_discount(discount) for x in constraints), *[1.0] * logged_count]
            ),
            signs=self.signs,
            offsets=to_upper_form(limits, np.zeros(len(self.signs)), first_column=1),
        )
        zeros = np.zeros((2, env_count, self._learned_count + logged_count))
        self.active_episodes = ActiveEpisodes(np.zeros(env_count, np.int64), *zeros)

    def update(self, batch: RolloutBatch) -> tuple[StepAnnotations, EpisodeStatistics, np.ndarray]:
        """Add `batch` to the active episodes.

        Returns:
            Each step's annotations; the episodes that ended, by time and then by environment; and (N, 1 + K),
            each environment's count of steps and sum of each signal.
        """
        active, annotations, ends, sums = self.track_batch(self.active_episodes, batch)
        self.active_episodes = ActiveEpisodes(*map(np.asarray, active))
        return annotations, ends.fetch_by_rollout()[0], np.asarray(sums)

    def track_batch(
        self, active: ActiveEpisodes, batch: RolloutBatch
    ) -> tuple[ActiveEpisodes, StepAnnotations, EpisodeEnds, Float[Array, "N 1+K"]]:
        """The pure form of `update`."""
        return _track_episodes(
            active,
            batch.signals,
            batch.terminated,
            batch.truncated,
            batch.valid,
            self._rules,
            self._learned_count,
        )


def _fetch_rows(positions: tuple[np.ndarray, ...], arrays: tuple[ArrayLike, ...]) -> list[np.ndarray]:
    if not is_on_accelerator():
        return [np.asarray(array)[positions] for array in arrays]
    # Fetch only these rows. Their number is rounded up to a power of 8, as each size is compiled.
    count = len(positions[0])
    padded = tuple(
        np.pad(axis, (0, 8 ** max(math.ceil(count.bit_length() / 3), 2) - count)) for axis in positions
    )
    return [np.asarray(array)[:count] for array in _gather_rows(arrays, padded)]


@CompiledFunction
def _find_ends(lengths: Int[Array, "..."]) -> Bool[Array, "..."]:
    return lengths > 0


@functools.partial(CompiledFunction, is_64_bit=True)
def _gather_rows(arrays: tuple[Array, ...], positions: tuple[Array, ...]) -> list[Array]:
    return [array[positions] for array in arrays]


@functools.partial(jit_if_large, static=(6,))
def _track_episodes(
    active: ActiveEpisodes,
    signals: Float[Array, "T N K"],
    terminated: Bool[Array, "T N"],
    truncated: Bool[Array, "T N"],
    valid: Bool[Array, "T N"],
    rules: _StatisticRules,
    learned_count: int,
) -> tuple[ActiveEpisodes, StepAnnotations, EpisodeEnds, Float[Array, "N 1+K"]]:
    xp = get_namespace(signals)
    signals, ended, is_valid = signals.astype(np.float64), terminated | truncated, valid[..., None]
    elapsed = accumulate_segments(active.elapsed, valid.astype(np.int64), ended)
    discounted = xp.exp(elapsed[:-1, :, None] * xp.log(rules.discounts)) * signals
    totals, discounted_totals = xp.split(
        accumulate_segments(
            xp.concatenate([active.totals, active.values], axis=-1),
            xp.concatenate([signals, discounted], axis=-1),
            ended,
        ),
        2,
        axis=-1,
    )
    totals_after = totals[:-1] + signals
    values = xp.where(
        rules.is_indicator, (totals_after > rules.thresholds) & is_valid, discounted_totals[:-1] + discounted
    )
    carried_values = xp.concatenate([active.values[None], xp.where(ended[..., None], 0, values)])
    increments = rules.signs * xp.where(rules.is_indicator, values - carried_values[:-1], signals)
    annotations = StepAnnotations(
        elapsed[:-1].astype(np.int32),
        *(x[..., :learned_count].astype(np.float32) for x in (totals[:-1], totals_after, increments)),
    )
    sums = xp.column_stack([valid.sum(axis=0), rules.signs * signals.sum(axis=0)])
    ends = EpisodeEnds(
        values=xp.where(ended[..., None], rules.offsets + rules.signs * values, 0),
        lengths=xp.where(ended, annotations.elapsed + 1, 0),
        truncated=truncated,
    )
    return ActiveEpisodes(elapsed[-1], totals[-1], carried_values[-1]), annotations, ends, sums
