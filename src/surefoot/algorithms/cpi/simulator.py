"""The environments that CPI steps itself, with its budget and the ranges of the signals."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from surefoot.algorithms.cpi.loop import BudgetExhausted
from surefoot.core.errors import BadInput
from surefoot.envs.base import EnvSpec, ObservationBatch, ResettableVectorEnv, draw_distinct_seeds

#: The relative amount by which a signal may exceed its declared range, for 32-bit rounding.
RANGE_TOLERANCE = 1e-6


class StepResult(NamedTuple):
    signals: Float[np.ndarray, "N K"]  # as the environment gave them
    episode_ended: Bool[np.ndarray, " N"]
    failed_rows: Int[np.ndarray, " failures"]  # in which the simulator raised or timed out


class MeteredSimulator:
    """Resets and steps chosen environments, validates what they return, and counts against the budget.

    Args:
        vector_env: The environments.
        env_spec: Their spaces and signals.
        declared_ranges: Each signal's minimum and maximum at one step, or NaN where it is not declared.
        max_samples: The budget of restarts.
        max_steps: The budget of environment steps.
        seeds_episodes: Whether an episode may be started from a seed. False if that restarts a data set.

    Attributes:
        low, high: (K,) ranges, which include 0 and expand to cover the observed values.
        on_progress: Called after each change of the counts.
    """

    def __init__(
        self,
        vector_env: ResettableVectorEnv,
        env_spec: EnvSpec,
        *,
        declared_ranges: Float[np.ndarray, "2 K"],
        max_samples: float,
        max_steps: float,
        seeds_episodes: bool = True,
    ) -> None:
        self._vector_env, self.env_spec, self.declared_ranges = vector_env, env_spec, declared_ranges
        self.low, self.high = np.fmin(declared_ranges[0], 0), np.fmax(declared_ranges[1], 0)
        self.max_samples, self.max_steps, self._seeds_episodes = max_samples, max_steps, seeds_episodes
        self.sample_count = self.step_count = self.failure_count = self.truncation_count = 0
        self.on_progress: Callable[[], None] = lambda: None
        self._is_seeded = self._is_stopped = False

    @property
    def env_count(self) -> int:
        return self._vector_env.env_count

    @property
    def signal_count(self) -> int:
        return len(self.low)

    @property
    def has_reward_range(self) -> bool:
        return not np.isnan(self.declared_ranges[0, 0])

    @property
    def reward_width(self) -> float:
        return float(self.high[0] - self.low[0])

    @property
    def remaining_samples(self) -> float:
        return self.max_samples - self.sample_count

    @property
    def remaining_steps(self) -> float:
        return self.max_steps - self.step_count

    def stop(self) -> None:
        """Make all later sampling raise `BudgetExhausted`."""
        self._is_stopped = True

    def require_samples(self, count: int) -> None:
        """Raise `BudgetExhausted` unless `count` more restarts are within the budget."""
        if self._is_stopped or count > self.remaining_samples:
            raise BudgetExhausted

    def record_usage(self, *, steps: int = 0, samples: int = 0) -> None:
        self.step_count += steps
        self.sample_count += samples
        self.on_progress()

    def start_episodes(self, count: int, rng: np.random.Generator) -> None:
        """Start an episode in each of the first `count` environments, with seeds from `rng`."""
        seeds = draw_distinct_seeds(rng, self.env_count).tolist()
        if self._seeds_episodes:
            self._vector_env.reset(seeds[:count])
        elif self._is_seeded:
            self._vector_env.reset_envs(range(count))
        else:
            self._vector_env.reset(seeds)
        self._is_seeded = True
        self.record_usage(samples=count)

    def restart_envs(self, env_indices: Int[np.ndarray, " N"]) -> None:
        """Start the next episode of each environment's own sequence of seeds."""
        if len(env_indices):
            self._vector_env.reset_envs(env_indices.tolist())
            self.record_usage(samples=len(env_indices))

    def get_observations(self, env_indices: Int[np.ndarray, " N"]) -> ObservationBatch:
        """Return the observations to act on. `env_indices` must be sorted."""
        batch = self._vector_env.get_observations()
        batch = batch if len(env_indices) == self.env_count else batch.select(env_indices)
        if invalid_row := self.env_spec.observations.find_invalid_row(batch.obs):
            raise BadInput(f"{self.env_spec.name}: {invalid_row[1]}.")
        if batch.masks is not None and not self.env_spec.actions.has_valid_action(batch.masks).all():
            raise BadInput(f"{self.env_spec.name}: the action mask allows no action.")
        return batch

    def get_next_observations(self, env_indices: Int[np.ndarray, " N"]) -> Shaped[np.ndarray, "N D"]:
        """Return the packed observations without validation, as a final one may be outside the space."""
        return self._vector_env.get_observations().obs[env_indices]

    def step_envs(
        self, env_indices: Int[np.ndarray, " N"], actions: Shaped[np.ndarray, "N ..."]
    ) -> StepResult:
        """Step the environments `env_indices`, which must be sorted, or raise `BudgetExhausted`."""
        if len(env_indices) > self.remaining_steps:
            raise BudgetExhausted
        signals, terminated, truncated = self._vector_env.step_envs(env_indices.tolist(), actions)
        failed = self._vector_env.failed  # a subset of `truncated`
        self.record_usage(steps=len(env_indices))
        if not ((signals >= self.low) & (signals <= self.high)).all():
            self._expand_ranges(signals[~np.isin(env_indices, failed)])
        self.failure_count += len(failed)
        self.truncation_count += len(truncated) - len(failed)
        episode_ended = np.zeros(len(env_indices), bool)
        if terminated or truncated:
            episode_ended[np.searchsorted(env_indices, terminated + truncated)] = True
        failed_rows = np.searchsorted(env_indices, failed) if failed else env_indices[:0]
        return StepResult(signals, episode_ended, failed_rows)

    def _expand_ranges(self, signals: Float[np.ndarray, "N K"]) -> None:
        """Expand `low` and `high` to cover `signals`, which must be finite and in their declared ranges."""
        low, high = self.declared_ranges
        tolerance = RANGE_TOLERANCE * np.abs(self.declared_ranges).max(axis=0)
        is_invalid = ~np.isfinite(signals) | (signals < low - tolerance) | (signals > high + tolerance)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            message = f"{self.env_spec.signals.labels[column]} is {signals[row, column]:g}"
            if not np.isnan(low[column]):
                message += f", outside its range ({low[column]:g}, {high[column]:g})"
            raise BadInput(f"{self.env_spec.name}: {message}.")
        self.low = np.minimum(self.low, signals.min(axis=0, initial=0))
        self.high = np.maximum(self.high, signals.max(axis=0, initial=0))
