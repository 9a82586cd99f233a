"""Collects rollouts, tracks their episodes and validates their values."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from surefoot.constraints.limit import Limits
from surefoot.core.errors import BadInput
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.core.trajectory import Array, EpisodeStatistics, RolloutBatch, StepAnnotations
from surefoot.data.collectors import Collector, JaxCollector
from surefoot.data.compiled_rollout import RolloutRandomness
from surefoot.data.episode_recorder import EpisodeRecorder
from surefoot.data.episode_tracker import ActiveEpisodes, EpisodeEnds, EpisodeTracker
from surefoot.data.staggering import RunnerState, count_groups, restart_next_group
from surefoot.data.validation import is_batch_valid, validate_batch
from surefoot.envs.base import EnvSpec
from surefoot.jax_utils.arrays import get_array_module
from surefoot.policies.neural import PolicyParameters

if TYPE_CHECKING:
    from surefoot.data.env_profile import EnvProfile

MAX_UNDECLARED_EPISODE_STEPS = 100_000
# Episodes have stopped ending when most are this many times as long as any before, and at least this long.
_TIMEOUT_LENGTH_RATIO, _MIN_TIMEOUT_STEPS = 10, 2000
_MIN_SEGMENT_COUNT = 16


class Rollout(NamedTuple):
    """`batch.signals` is as the environment gave it. Every other cost is in its limit's upper form."""

    batch: RolloutBatch
    annotations: StepAnnotations
    episodes: EpisodeStatistics  # those that ended in this batch
    logged: Array  # (episodes, ·): their totals of the values that are only logged
    sums: Array  # (N, 2 + limits): each environment's count of steps, then its sum of each signal
    logged_sums: Array
    signs: np.ndarray  # (1 + limits,): map `batch.signals` to the upper form
    elapsed: Array  # (N,): the steps of each environment's active episode, after the batch

    @property
    def xp(self) -> ModuleType:
        """`jax.numpy` under a trace, and otherwise NumPy."""
        return get_array_module(self.sums)

    @property
    def steps(self) -> int:
        total = self.sums[:, 0].sum()
        return int(total) if self.xp is np else total.astype(np.int64)

    @property
    def cost_sums(self) -> Array:
        """Each environment's sum of each limited cost, with shape (N, limits)."""
        return self.sums[:, 2:]

    def get_segments(self, signals: Array | None = None) -> EpisodeStatistics:
        """Return each environment's steps as one sample, or as several where the environments are few.

        A segment with no valid step has the length 0. `signals`, in the upper form, replace the batch's.
        """
        xp, (length, count) = self.xp, self.batch.valid.shape
        if signals is None:
            signals = self.signs * xp.asarray(self.batch.signals, np.float64)[..., : len(self.signs)]
        segment_count = min(math.ceil(_MIN_SEGMENT_COUNT / count), length)
        starts = np.arange(1, segment_count) * length // segment_count
        values, lengths = (
            xp.concatenate([part.sum(axis=0) for part in xp.split(xp.asarray(array), starts)])
            for array in (signals, self.batch.valid)
        )
        env_indices, truncated = xp.arange(len(lengths)) % count, np.ones(len(lengths), bool)
        return EpisodeStatistics(values * (lengths > 0)[:, None], lengths, env_indices, truncated, ~truncated)


class RolloutRunner:
    """Turns a collector's batches into validated `Rollout`s.

    Args:
        collector: Steps the environments.
        env_spec: Describes them.
        limits: Decide each episode's statistics.
        discount: Of discounted limits.
        rollout_length: Steps of each environment in a rollout.
        max_observed_length: Of any episode so far.
        max_episode_steps: The declared maximum length of an episode, if there is one.
        is_continuing: Whether episodes never end. It becomes true if a policy learns to survive.
        requirements: What an evaluation on these environments must respect.
        create_evaluation_collector: Makes other environments for the final evaluation, if it needs them.
    """

    profile: EnvProfile | None = None  # of the probe that preceded the runner's creation
    allows_staggering = False
    group_count = 1  # of the staggered episodes since the last restart (see `staggering.py`)

    def __init__(
        self,
        collector: Collector,
        env_spec: EnvSpec,
        limits: Limits,
        discount: float,
        rollout_length: int,
        max_observed_length: int,
        max_episode_steps: int | None,
        is_continuing: bool,
        requirements: SamplingRequirements | None = None,
        create_evaluation_collector: Callable[[], Collector] | None = None,
    ) -> None:
        self.collector, self.env_spec, self.limits, self.discount = collector, env_spec, limits, discount
        self.rollout_length = rollout_length
        self.max_observed_length = max_observed_length
        self.max_episode_steps = max_episode_steps
        self.is_continuing = is_continuing
        self.requirements = requirements or SamplingRequirements()
        self._create_evaluation_collector = create_evaluation_collector
        self._evaluation_runner: RolloutRunner | None = None
        self.scenarios: dict[str, RolloutRunner] = {}  # the parts of a `ScenarioRunner`

    def get_evaluation_runner(self) -> RolloutRunner:
        """Return the runner from which to draw evidence after training. `close` closes it too."""
        if self._create_evaluation_collector and not self._evaluation_runner:
            self._evaluation_runner = RolloutRunner(
                self._create_evaluation_collector(),
                self.env_spec,
                self.limits,
                self.discount,
                self.rollout_length,
                self.max_observed_length,
                self.max_episode_steps,
                self.is_continuing,
                self.requirements,
            )
        return self._evaluation_runner or self

    def create_episode_recorder(self) -> EpisodeRecorder | None:
        """A runner whose rollouts have no steps to plot returns None."""
        return EpisodeRecorder(self.env_spec, self.limits)

    def close(self) -> None:
        self.collector.close()
        if self._evaluation_runner:
            self._evaluation_runner.close()

    @property
    def per_step(self) -> np.ndarray:
        """Which of the return and the limited quantities are rates."""
        return np.array(
            [self.is_continuing, *(limit.constraint.is_per_step for limit in self.limits.values())]
        )

    @property
    def logged(self) -> tuple[str, ...]:
        return self.env_spec.signals.cost_names[len(self.limits) :]

    @property
    def has_episodes(self) -> bool:
        return bool(self.max_episode_steps) or not self.is_continuing

    @property
    def compiled_collector(self) -> JaxCollector:
        assert isinstance(self.collector, JaxCollector)
        return self.collector

    def restart(
        self, rng: np.random.Generator, common_random_numbers: bool = False, may_stagger: bool = False
    ) -> None:
        """Reset every environment. With `common_random_numbers`, 2i and 2i+1 share their seeds.

        Only training passes `may_stagger`, as an evaluation must count every episode that it starts.
        """
        self.collector.restart(
            rng, np.arange(self.collector.env_count) // (2 if common_random_numbers else 1)
        )
        self._tracker = EpisodeTracker(self.limits, self.discount, self.collector.env_count, len(self.logged))
        length = self.max_episode_steps if may_stagger and self.allows_staggering else None
        self.group_count = count_groups(self.collector.env_count, self.rollout_length, length)
        self._next_group = 1 % self.group_count

    @property
    def compiled_state(self) -> RunnerState:
        assert self.collector.carry
        return self.collector.carry, self._tracker.active_episodes, self._next_group

    @property
    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint stores, by key. Active episodes are stored for compiled environments only."""
        return {
            "known": (self.max_observed_length, self.is_continuing),
            "under_way": self.collector.carry and self.compiled_state,
        }

    def restore_state(self, length_statistics: tuple[int, bool], compiled_state: Any) -> None:
        self.max_observed_length, self.is_continuing = length_statistics
        if compiled_state:
            self.collector.carry, self._tracker.active_episodes, self._next_group = compiled_state

    def collect(self, parameters: PolicyParameters | None, rng: np.random.Generator) -> Rollout:
        batch = self.collector.collect(parameters, self.rollout_length, rng)
        annotations, episodes, sums = self._tracker.update(batch)
        validate_batch(batch, annotations, self.env_spec)
        if (failed := self.collector.failed) is not None:
            episodes = episodes._replace(
                failed=failed[np.asarray(batch.terminated) | np.asarray(batch.truncated)]
            )
        is_staggering = self.group_count > 1 and self._next_group
        state = restart_next_group(self.compiled_state, self.group_count) if is_staggering else None
        self.record_rollout(episodes, state)
        active_episodes = self._tracker.active_episodes
        if self.has_overdue_episodes(active_episodes):
            self._handle_overdue_episodes(int(active_episodes.elapsed.max()))
        return self._create_rollout(batch, annotations, episodes, sums, active_episodes)

    def trace_rollout(
        self, parameters: PolicyParameters, state: RunnerState, randomness: RolloutRandomness
    ) -> tuple[RunnerState, Rollout, EpisodeEnds, Array]:
        """The pure form of `collect`, for a compiled environment. Also return whether the batch is valid."""
        carry, active_episodes, group = state
        carry, batch = self.compiled_collector.run_rollout(parameters, carry, randomness, self.rollout_length)
        active_episodes, annotations, ends, sums = self._tracker.track_batch(active_episodes, batch)
        state = carry, active_episodes, group
        if self.group_count > 1:
            state = restart_next_group(state, self.group_count)
        rollout = self._create_rollout(batch, annotations, ends.to_padded(), sums, state[1])
        return state, rollout, ends, is_batch_valid(batch, self.env_spec)

    def record_rollout(self, episodes: EpisodeStatistics, compiled_state: RunnerState | None) -> None:
        """Continue after a rollout in which `episodes` ended."""
        max_length = max(self.max_observed_length, int(episodes.drop_failed().lengths.max(initial=0)))
        self.restore_state((max_length, self.is_continuing), compiled_state)

    def has_overdue_episodes(self, active_episodes: ActiveEpisodes) -> bool:
        """Return whether an episode exceeds its declared length, or else episodes have stopped ending."""
        elapsed = active_episodes.elapsed
        if self.max_episode_steps:
            return bool(elapsed.max() > self.max_episode_steps)
        timeout_steps = max(_TIMEOUT_LENGTH_RATIO * self.max_observed_length, _MIN_TIMEOUT_STEPS)
        return not self.is_continuing and bool(
            np.median(elapsed) > timeout_steps
            or elapsed.max() > max(timeout_steps, MAX_UNDECLARED_EPISODE_STEPS)
        )

    def _handle_overdue_episodes(self, max_elapsed: int) -> None:
        name = self.env_spec.name
        if self.max_episode_steps:
            raise BadInput(
                f"{name} declares episodes of at most {self.max_episode_steps:,} steps, but one has run for "
                f"{max_elapsed:,}. Make `step` end it, or use the setting max_episode_steps."
            )
        refuse_episodic_limits(name, self.limits, max_elapsed, can_restart=False)
        self.is_continuing = True

    def _create_rollout(
        self,
        batch: RolloutBatch,
        annotations: StepAnnotations,
        episodes: EpisodeStatistics,
        sums: Array,
        active_episodes: ActiveEpisodes,
    ) -> Rollout:
        """Separate the values that are only logged."""
        count = 1 + len(self.limits)
        return Rollout(
            batch,
            annotations,
            episodes._replace(values=episodes.values[:, :count]),
            logged=episodes.values[:, count:],
            sums=sums[:, : 1 + count],
            logged_sums=sums[:, 1 + count :],
            signs=self._tracker.signs[:count],
            elapsed=active_episodes.elapsed,
        )


def refuse_episodic_limits(env_name: str, limits: Limits, elapsed: int, *, can_restart: bool) -> None:
    """Raise for a limit that a continuing task does not define, or cannot sample without restarts."""
    for name, limit in limits.items():
        if limit.constraint.needs_episodes or (limit.constraint.needs_fresh_starts and not can_restart):
            raise BadInput(
                f"The limit on {name!r} is per episode, but an episode of {env_name} had not ended after "
                f"{elapsed:,} steps. Limit the cost per step ({name}=VALUE/step, or "
                'sf.Limit(VALUE, "step")), or end the episodes with max_episode_steps.'
            )
