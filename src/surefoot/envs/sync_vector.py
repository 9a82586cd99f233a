"""Single environments stepped in this process. Its `step_envs` is the inner loop of every Python run."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.object_graph import RandomGenerator
from surefoot.core.observation_spec import ObservationLeafSpec
from surefoot.core.random_generators import get_global_generators, seed_generators
from surefoot.envs.base import EnvSpec, ObservationBatch, VectorStepResult, step_with_autoreset
from surefoot.envs.failures import SIMULATOR_ERRORS, FailureTracker
from surefoot.envs.instance import EnvInstance
from surefoot.envs.reward_cost import (
    Step,
    add_error_context,
    format_step_location,
    get_action_mask,
    parse_reset_result,
    parse_step_result,
    to_flag,
)
from surefoot.envs.watchdog import StepTimeout, Watchdog

type StepFunction = Callable[[Any], Any]

# A search for generators traverses the whole simulator, which is too slow for a caller that seeds every
# episode. After this many searches of one instance, the generators of the last are reused.
_MAX_GENERATOR_SEARCH_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class VectorEnvOptions:
    """How a vector environment resets and guards its copies.

    Attributes:
        step_timeout: Seconds after which a step or a reset is a failure, or None for the default.
        seed_every_reset: If False, only `reset` passes a seed, and later episodes continue from it.
        seed_global_generators: Whether `reset` seeds the global generators of NumPy and `random` too.
        generator_offset: Added to a copy's index where its generators are seeded, so that no two are alike.
        rebuild_every_reset: Whether each episode runs on a new instance.
        period: The number of resets after which the simulator's data repeats, if resets alone move it on.
        random_access: Whether each episode starts at a uniformly random position in that period.
        log_failures: Whether the first failure is logged.
    """

    step_timeout: float | None = None
    seed_every_reset: bool = True
    seed_global_generators: bool = False
    generator_offset: int = 0
    rebuild_every_reset: bool = False
    period: int | None = None
    random_access: bool = False
    log_failures: bool = True


class InProcessVectorEnv:
    """Steps `instances` in turn. A copy that raises or times out ends its episode and is rebuilt.

    Args:
        instances: The copies.
        env_spec: How to read and drive them.
        options: How to reset and guard them.
        owned: The instances that `close` closes.
        first_index: The index of the first copy among all copies, for messages.
        wrap_step: A decorator for each copy's `step`.
        on_unresponsive: Called if a call that timed out cannot be interrupted.
    """

    def __init__(
        self,
        instances: Sequence[EnvInstance],
        env_spec: EnvSpec,
        options: VectorEnvOptions,
        *,
        owned: Sequence[EnvInstance] = (),
        first_index: int = 0,
        wrap_step: Callable[[StepFunction], StepFunction] = lambda step: step,
        on_unresponsive: Callable[[], object] | None = None,
    ) -> None:
        self.env_count, self.instances, self._env_spec, self._options = (
            len(instances),
            instances,
            env_spec,
            options,
        )
        self._owned, self._first_index, self._wrap_step = owned, first_index, wrap_step
        self._leaves = env_spec.observations.leaves
        # Writing here copies, so an environment may reuse its own arrays.
        self._buffers = [
            np.zeros((self.env_count, *leaf.shape), _get_buffer_dtype(leaf)) for leaf in self._leaves
        ]
        self._masks = (
            np.ones((self.env_count, env_spec.actions.noise_size), bool) if env_spec.uses_masks else None
        )
        self._elapsed, self._episode_counts = [0] * self.env_count, [0] * self.env_count
        self._raw_obs: list[Any] = [None] * self.env_count
        self._step_functions: list[StepFunction] = [instance.env.step for instance in instances]
        self._seed_streams = [random.Random(0) for _ in instances]
        self._watchdog = Watchdog(env_spec.name, options.step_timeout, on_unresponsive)
        self._failures = FailureTracker(self.env_count, quiet=not options.log_failures)
        self._needs_rebuild: set[int] = set()
        self._generators: dict[int, list[RandomGenerator]] = {}
        self._generator_search_counts = [0] * self.env_count
        self._unreported_reset_failures = [0] * self.env_count
        # The result of a successful reset, whose episode starts after the failed ones have been reported.
        self._deferred_resets: dict[int, object] = {}
        self.failed: list[int] = []  # the copies that failed in the last `step_envs`; they are truncated too

    def reset(self, seeds: list[int]) -> ObservationBatch:
        for index, seed in enumerate(seeds):
            self._seed_streams[index].seed(seed)
            self._episode_counts[index] = 0
            self._restart(index, seed)
        return self.get_observations()

    def step(self, actions: np.ndarray) -> VectorStepResult:
        return step_with_autoreset(self, actions)

    def step_envs(
        self, indices: Sequence[int], actions: np.ndarray
    ) -> tuple[np.ndarray, list[int], list[int]]:
        step_functions, keeps_raw_obs = self._step_functions, self._env_spec.keeps_raw_obs
        reader, max_episode_steps, elapsed = (
            self._env_spec.signals,
            self._env_spec.max_episode_steps,
            self._elapsed,
        )
        names, has_functions, uses_masks = reader.cost_names, reader.has_functions, self._masks is not None
        buffer, leaf = self._buffers[0], self._leaves[0]
        to_elements, to_structure = self._env_spec.actions.to_elements, self._env_spec.actions.to_structure
        array_shape = None if leaf.path else leaf.shape
        signals: list[float] = []
        terminations, truncations = [], []
        errors: dict[int, BaseException] = {}
        index = 0
        try:
            with self._watchdog as watchdog:
                # The environment gets a copy, so that changing it in place does not change what cost= reads.
                for row, (index, action) in enumerate(zip(indices, to_elements(actions), strict=True)):
                    watchdog.index = index
                    elapsed[index] += 1
                    try:
                        result = step_functions[index](action)
                    except SIMULATOR_ERRORS as error:
                        errors[index] = error
                        signals += [0.0] * (1 + len(names))
                        continue
                    try:
                        obs, reward, terminated, truncated, info = result
                    except TypeError, ValueError:
                        obs, reward, terminated, truncated, info = parse_step_result(result)
                    if has_functions:
                        signals += reader.read_floats(
                            Step(self._raw_obs[index], to_structure(actions[row]), reward, obs, info)
                        )
                    else:
                        try:
                            signals.append(float(reward))
                            for name in names:
                                signals.append(float(info[name]))
                        except KeyError, IndexError, TypeError, ValueError:
                            del signals[len(signals) - len(signals) % (1 + len(names)) :]
                            signals += reader.read_floats(Step(None, action, reward, obs, info))
                    if keeps_raw_obs:
                        self._raw_obs[index] = _copy_observation(obs)
                    if getattr(obs, "shape", ()) == array_shape:
                        buffer[index] = obs
                    else:
                        self._store_observation(index, obs)
                    if terminated and to_flag("terminated", terminated):
                        terminations.append(index)
                    elif elapsed[index] == max_episode_steps or (
                        truncated and to_flag("truncated", truncated)
                    ):
                        truncations.append(index)
                    elif uses_masks:
                        self._store_mask(index, info)
        except (Exception, StepTimeout) as error:
            raise add_error_context(error, self._format_location(index)) from error
        for index in terminations + truncations:
            self._failures.counts[index] = 0
        for index, failure in errors.items():
            if not isinstance(failure, _ResetFailure):
                self._record_failure(index, failure)
        self.failed = list(errors)
        return (
            np.array(signals).reshape(len(indices), 1 + len(names)),
            terminations,
            truncations + self.failed,
        )

    def reset_envs(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._restart(index)

    def skip_episodes(self, index: int, count: int) -> None:
        """Reset copy `index` `count` times, which moves a simulator on through its data."""
        for _ in range(count):
            self._reset_with_retries(index, None)
        self._unreported_reset_failures[index] = 0
        self._deferred_resets.pop(index, None)

    def get_observations(self) -> ObservationBatch:
        masks = None if self._masks is None else self._masks.copy()
        raw = list(map(_copy_observation, self._raw_obs)) if self._env_spec.exposes_raw_obs else None
        return ObservationBatch(self._env_spec.observations.pack(self._buffers), masks, raw)

    def get_observation(self, index: int) -> list[np.ndarray]:
        """Return the current observation of copy `index`, unrounded, as one array for each part."""
        return [buffer[index].copy() for buffer in self._buffers]

    def get_generators(self, index: int) -> list[RandomGenerator]:
        """Return the generators that are seeded for copy `index`."""
        shared = get_global_generators() if self._options.seed_global_generators else []
        return shared + self.instances[index].find_generators()

    def close(self) -> None:
        for instance in self._owned:
            instance.close()

    def _restart(self, index: int, seed: int | None = None) -> None:
        result, self._elapsed[index] = self._deferred_resets.pop(index, None), 0
        if result is None or seed is not None:
            result = self._start_episode(index, seed)
        try:
            obs, info = parse_reset_result(result)
            self._store_observation(index, obs)
            if self._masks is not None:
                self._store_mask(index, info)
            if self._env_spec.keeps_raw_obs:
                self._raw_obs[index] = _copy_observation(obs)
        except Exception as error:
            raise add_error_context(error, self._format_location(index)) from error
        if self._unreported_reset_failures[index]:  # each is reported as a failed episode of one step
            self._unreported_reset_failures[index] -= 1
            self._step_functions[index], self._deferred_resets[index] = _raise_reset_failure, result
        else:
            self._step_functions[index] = self._wrap_step(self.instances[index].env.step)

    def _start_episode(self, index: int, seed: int | None) -> Any:
        if period := self._options.period:
            if self._options.random_access:
                # The position depends only on the seed, so that policies share it.
                position = self._seed_streams[index].randrange(period)
                self.skip_episodes(index, (position - self.instances[index].reset_count) % period)
            elif index in self._needs_rebuild:  # a new instance would start its data again
                self.skip_episodes(index, (self.instances[index].reset_count - 1) % period)
        if self._options.rebuild_every_reset:
            self._needs_rebuild.add(index)
        return self._reset_with_retries(index, seed)

    def _reset_with_retries(self, index: int, seed: int | None) -> Any:
        self._elapsed[index] = 0
        while True:
            try:
                with self._watchdog:
                    return self._reset_instance(index, seed)
            except SIMULATOR_ERRORS as error:
                self._record_failure(index, error)
                self._unreported_reset_failures[index] += 1
                seed = None

    def _reset_instance(self, index: int, seed: int | None) -> Any:
        instance = self.instances[index]
        if index in self._needs_rebuild:
            self._needs_rebuild.remove(index)
            self._episode_counts[index] = 0
            instance.rebuild()
        episode = self._episode_counts[index]
        if seed is None and (self._options.seed_every_reset or not episode):
            seed = self._seed_streams[index].getrandbits(31)
        if not instance.reset_count:  # it may create generators, or draw a fixed layout from its own
            self._generator_search_counts[index] = 0
            instance.reset_count += 1
            instance.env.reset(seed=seed)
        if episode < 2:  # a generator may first be created by a step
            generator_seed = (
                self._seed_streams[index].getrandbits(64) + self._options.generator_offset + index
            )
            if self._generator_search_counts[index] < _MAX_GENERATOR_SEARCH_COUNT:
                self._generator_search_counts[index] += 1
                self._generators[index] = self.get_generators(index)
            seed_generators(self._generators[index], generator_seed)
        self._episode_counts[index] += 1
        instance.reset_count += 1
        return instance.env.reset() if seed is None else instance.env.reset(seed=seed)

    def _record_failure(self, index: int, error: BaseException) -> None:
        self._needs_rebuild.add(index)
        self._failures.record(index, error, self._format_location(index), self._elapsed[index])

    def _store_observation(self, index: int, obs: Any) -> None:
        for leaf, buffer in zip(self._leaves, self._buffers, strict=True):
            value = leaf.extract(obs)
            if getattr(value, "shape", ()) != leaf.shape:
                value = np.asarray(value)
                if not leaf.accepts_shape(value.shape):
                    raise BadInput(f"{leaf.label} has shape {value.shape}, but its space says {leaf.shape}.")
                value = value.reshape(leaf.shape)
            buffer[index] = value

    def _store_mask(self, index: int, info: Any) -> None:
        assert self._masks is not None
        self._masks[index] = self._env_spec.actions.parse_mask(get_action_mask(info))

    def _format_location(self, index: int) -> str:
        return format_step_location(self._env_spec.name, self._first_index + index, self._elapsed[index])


class _ResetFailure(RunFailed):
    """Stands for a reset that failed, and that `FailureTracker` has counted already."""


def _raise_reset_failure(action: Any) -> None:
    raise _ResetFailure


def _get_buffer_dtype(leaf: ObservationLeafSpec) -> Any:
    return (
        leaf.dtype if leaf.dtype == "float32" or (leaf.dtype, leaf.kind) == ("uint8", "image") else np.float64
    )


def _copy_observation(obs: Any) -> Any:
    return obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)
