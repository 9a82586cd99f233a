"""The number of environments and the rollout length, from the task and the budget. Timing plays no part."""

import math
from dataclasses import dataclass

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.run_config import RunConfig
from surefoot.data.staggering import count_groups
from surefoot.envs.factory import BatchingTraits

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 256, 32_768
MAX_BATCH_BYTES = 2**33
# On an accelerator, thousands of environments step in about the time of one.
ACCELERATOR_BATCHING = BatchingTraits(max_env_count=16_384, is_on_accelerator=True, allows_staggering=True)

# Of the observations in a batch that is chosen automatically.
_CPU_BATCH_BYTES, _ACCELERATOR_BATCH_BYTES = 2**26, 2**31
# A run of S steps makes 3·S^0.29 updates: about 85 in 100,000 steps and 320 in 10 million.
_UPDATE_COUNT_FACTOR, _UPDATE_COUNT_EXPONENT = 3, 0.29
# On an accelerator the number of updates is interpolated between these: (steps, updates).
_ACCELERATOR_UPDATE_COUNTS = (1e8, 5e8), (250, 120)
# A limit is held by measuring episodes, so a batch has this many if that leaves enough updates.
_MIN_EPISODES_PER_BATCH, _MIN_UPDATE_COUNT = 8, 25
_SUFFICIENT_EPISODES_PER_BATCH = 64
_CONTINUING_SEGMENT_STEPS = 128  # stands for the episode length where episodes never end
_SIMD_WIDTH = 16
# A staggered rollout covers the default discount's horizon, and the first episodes end within this fraction
# of the run.
_MIN_STAGGERED_LENGTH, _MAX_STAGGERING_FRACTION = 100, 0.1
_MAX_CPU_EVALUATION_ENVS, _MAX_ACCELERATOR_EVALUATION_ENVS = 256, 4096
_EVALUATION_EPISODES_PER_ENV, _CONTINUING_EVALUATION_ENVS = 16, 8


@dataclass(frozen=True)
class BatchShape:
    num_envs: int
    rollout_length: int

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_length


def plan_batches(
    run_config: RunConfig,
    observations: ObservationSpec,
    episode_length: int | None,
    has_fixed_length: bool,
    num_envs: int | None,
    batching: BatchingTraits,
) -> BatchShape:
    """Return the shape of training's batches.

    Args:
        run_config: Its `steps`, and its `batch_size` if the user set one.
        observations: For the memory that a step takes.
        episode_length: The maximum expected, or None for a continuing task.
        has_fixed_length: Whether every episode has that length. A batch then holds whole episodes if it can.
        num_envs: The number of environments, if it is not to be chosen.
        batching: Of the environment.
    """
    length, step_bytes = episode_length or _CONTINUING_SEGMENT_STEPS, _get_step_bytes(observations)
    batch_size = run_config.batch_size or _choose_batch_size(run_config.steps, length, step_bytes, batching)
    shape = None
    if batching.is_on_accelerator and batching.allows_staggering and has_fixed_length and not num_envs:
        shape = _plan_staggered_batches(run_config, batch_size, length, batching)
    if not shape:
        num_envs = num_envs or _choose_env_count(batch_size, length, has_fixed_length, batching)
        rollout_length = max(batch_size // num_envs, 1)
        if has_fixed_length and not run_config.batch_size and 1.25 * rollout_length >= length:
            rollout_length = max(round(rollout_length / length), 1) * length
        shape = BatchShape(num_envs, rollout_length)
    if run_config.steps < shape.batch_size:
        raise BadInput(
            f"steps={run_config.steps:,} is fewer than one update, which takes {shape.batch_size:,}. "
            f"Use at least that many steps, or a smaller batch_size."
        )
    if shape.batch_size * (step_bytes + 256) > MAX_BATCH_BYTES:  # 256 bytes for a step's other arrays
        raise BadInput(
            f"A batch of {shape.batch_size:,} steps would take more than {MAX_BATCH_BYTES // 2**30} GiB. "
            "Use a smaller batch_size."
        )
    return shape


def plan_evaluation(
    episodes: int,
    steps: int,
    observations: ObservationSpec,
    episode_length: int | None,
    num_envs: int | None,
    batching: BatchingTraits,
) -> BatchShape:
    """Return the shape for drawing `episodes` episodes or, from a continuing task, about `steps` steps.

    Rollouts are short, so that an early decision wastes few steps. See `plan_batches` for the arguments.
    """
    if episode_length is None:  # few environments, so that each runs for long
        num_envs = num_envs or min(_CONTINUING_EVALUATION_ENVS, batching.max_env_count)
        return BatchShape(num_envs, int(np.clip(steps / (80 * num_envs), 1, 1000)))
    if batching.is_on_accelerator:
        preferred_count = min(episodes, _MAX_ACCELERATOR_EVALUATION_ENVS)
    else:
        preferred_count = min(max(episodes // _EVALUATION_EPISODES_PER_ENV, 1), _MAX_CPU_EVALUATION_ENVS)
    num_envs = num_envs or min(preferred_count, batching.max_env_count)
    max_length = _CPU_BATCH_BYTES // (num_envs * _get_step_bytes(observations))
    preferred_length = min(episodes * episode_length / (16 * num_envs), max(100, 4096 / num_envs))
    return BatchShape(num_envs, max(int(min(preferred_length, max_length)), 1))


def _choose_batch_size(steps: int, episode_length: int, step_bytes: int, batching: BatchingTraits) -> int:
    min_episode_steps = _MIN_EPISODES_PER_BATCH * episode_length
    preferred = max(
        steps / (_UPDATE_COUNT_FACTOR * steps**_UPDATE_COUNT_EXPONENT),
        min(min_episode_steps, steps / _MIN_UPDATE_COUNT),
        MIN_BATCH_SIZE,
    )
    sufficient = max(
        min(_SUFFICIENT_EPISODES_PER_BATCH * episode_length, MAX_BATCH_SIZE),
        MAX_BATCH_SIZE // 2,
        min_episode_steps,
    )
    maximum = max(min(sufficient, _CPU_BATCH_BYTES // step_bytes), MIN_BATCH_SIZE)
    if batching.is_on_accelerator:
        preferred = max(preferred, steps / np.interp(steps, *_ACCELERATOR_UPDATE_COUNTS))
        maximum = max(maximum, _ACCELERATOR_BATCH_BYTES // (step_bytes + 16))
    return int(min(preferred, maximum))


def _plan_staggered_batches(
    run_config: RunConfig, batch_size: int, episode_length: int, batching: BatchingTraits
) -> BatchShape | None:
    """Return the shape with the shortest rollouts, or None if its episodes cannot be staggered."""
    max_env_count = min(_MAX_STAGGERING_FRACTION * run_config.steps / episode_length, batching.max_env_count)
    min_length = max(_MIN_STAGGERED_LENGTH, batch_size / max_env_count)
    # The groups' rollouts add up to one episode, so that each phase has the same weight in a batch.
    rollout_length = math.ceil(episode_length / max(episode_length // min_length, 1))
    env_count = batch_size // rollout_length // 2 * 2  # whole pairs
    if count_groups(env_count, rollout_length, episode_length) == 1:
        return None
    return BatchShape(env_count, batch_size // env_count if run_config.batch_size else rollout_length)


def _choose_env_count(
    batch_size: int, episode_length: int, has_fixed_length: bool, batching: BatchingTraits
) -> int:
    """Give each environment one episode per batch, or two of the longest where their lengths vary."""
    count = batch_size // (episode_length if has_fixed_length else 2 * episode_length)
    if batching.has_call_overhead:
        count = max(count, 16 if has_fixed_length else min(batch_size // 256, 64))
    min_count = 4 if has_fixed_length and batch_size < _MIN_EPISODES_PER_BATCH * episode_length else 8
    count = min(max(count, min_count), batching.max_env_count, batch_size)
    return round(count / _SIMD_WIDTH) * _SIMD_WIDTH if count >= 1.5 * _SIMD_WIDTH else count


def _get_step_bytes(observations: ObservationSpec) -> int:
    return observations.size * np.dtype(observations.dtype).itemsize
