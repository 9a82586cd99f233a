"""A probe with the initial policy: the lengths of episodes, whether they end, and the time of a step."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.constraints.limit import Limits, get_constraints
from surefoot.core.run_config import RunConfig
from surefoot.data.collectors import HostCollector, create_jax_collector
from surefoot.data.rollout_runner import MAX_UNDECLARED_EPISODE_STEPS, RolloutRunner
from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import EnvFactory, StepTiming
from surefoot.envs.sync_vector import StepFunction
from surefoot.policies.protocol import StatefulPolicy

_ROLLOUT_LENGTH = 100
# The probe stops after so many episodes, or after so many steps once it knows that episodes end.
_SUFFICIENT_EPISODES, _SUFFICIENT_STEPS = 12, 2000
# If no limit needs episodes, a task counts as continuing after this fraction of the budget without an end,
# and after no fewer steps than the minimum unless the budget itself is smaller.
_TRAINING_TIMEOUT_FRACTION, _EVALUATION_TIMEOUT_FRACTION, _MIN_TIMEOUT_STEPS = 1 / 20, 1 / 8, 10_000
_DRIFT_SEGMENTS, _DRIFT_Z_SCORE, _MIN_RELATIVE_DRIFT = 8, 5.0, 0.01


class EnvProfile(NamedTuple):
    lengths: list[int]  # of the episodes that ended
    steps: int  # of each environment
    timing: StepTiming = StepTiming()
    has_rising_cost: bool = False  # at the end of the probe of a continuing task


class _StepTimer:
    def __init__(self) -> None:
        self._busy_seconds, self._waits = 1e-9, list[float]()

    def wrap(self, step: StepFunction) -> StepFunction:
        def timed_step(action: Any) -> Any:
            busy_start, start = time.thread_time(), time.perf_counter()
            result = step(action)
            seconds, busy_seconds = time.perf_counter() - start, time.thread_time() - busy_start
            self._busy_seconds += busy_seconds
            self._waits.append(max(seconds - busy_seconds, 0.0))
            return result

        return timed_step

    def get_timing(self) -> StepTiming:
        """The wait is the median, as on a loaded machine a few steps also wait for a core."""
        busy_seconds = self._busy_seconds / max(len(self._waits), 1)
        seconds = busy_seconds + float(np.median(self._waits or [0.0]))
        return StepTiming(seconds, busy_seconds / seconds)


def profile_env(
    factory: EnvFactory,
    env_spec: EnvSpec,
    policy: StatefulPolicy,
    limits: Limits,
    declared_length: int | None,
    run_config: RunConfig,
    rng: np.random.Generator,
    *,
    is_evaluation: bool,
) -> EnvProfile:
    """Run `policy` on few copies until the lengths of episodes are known, or until it times out."""
    timeout_steps, timer = _get_timeout_steps(limits, run_config.steps, is_evaluation), _StepTimer()
    if factory.jax_env is not None:
        collector = create_jax_collector(factory.jax_env, env_spec, policy, 1)
    else:
        options = factory.get_conformance(env_spec).get_options(run_config.step_timeout)
        collector = HostCollector(factory.create_probe_env(env_spec, options, timer.wrap), env_spec, policy)
    runner = RolloutRunner(
        collector,
        env_spec,
        limits,
        discount=1.0,
        rollout_length=_ROLLOUT_LENGTH,
        max_observed_length=0,
        max_episode_steps=declared_length or sys.maxsize,
        is_continuing=False,
    )
    lengths: list[int] = []
    rollout_costs, steps = [], 0
    with contextlib.closing(runner):
        runner.restart(rng)
        while len(lengths) < _SUFFICIENT_EPISODES and declared_length not in lengths:
            if steps >= (_SUFFICIENT_STEPS if lengths or declared_length else timeout_steps):
                break
            rollout = runner.collect(policy.initial_parameters, rng)
            lengths += rollout.episodes.lengths[~rollout.episodes.failed].tolist()
            rollout_costs.append(rollout.cost_sums.sum(axis=0))
            steps += _ROLLOUT_LENGTH
    return EnvProfile(lengths, steps, timer.get_timing(), not lengths and _is_rising(rollout_costs))


def _get_timeout_steps(limits: Limits, budget: int, is_evaluation: bool) -> float:
    """A limit on episodes is refused if none ends, so then the probe waits for the whole budget."""
    fraction = _EVALUATION_TIMEOUT_FRACTION if is_evaluation else _TRAINING_TIMEOUT_FRACTION
    needs_episodes = any(constraint.needs_episodes for constraint in get_constraints(limits))
    steps = budget if needs_episodes else max(fraction * budget, min(budget, _MIN_TIMEOUT_STEPS))
    return min(max(steps, _SUFFICIENT_STEPS), MAX_UNDECLARED_EPISODE_STEPS)


def _is_rising(rollout_costs: Sequence[np.ndarray]) -> bool:
    """Return True if a cost's mean over the last segment is significantly above that of an earlier one."""
    segment_length = len(rollout_costs) // _DRIFT_SEGMENTS
    if segment_length < 2:
        return False
    segment_count = _DRIFT_SEGMENTS - 1  # the first is the warm-up
    recent = np.array(rollout_costs[-segment_length * segment_count :])
    segments = recent.reshape(segment_count, segment_length, recent.shape[1])
    means = segments.mean(axis=1)
    standard_error = np.median(segments.std(axis=1, ddof=1), axis=0) / segment_length**0.5
    threshold = np.maximum(_DRIFT_Z_SCORE * standard_error, _MIN_RELATIVE_DRIFT * np.abs(means[-1]))
    return bool((means[-1] - means.min(axis=0) > threshold).any())
