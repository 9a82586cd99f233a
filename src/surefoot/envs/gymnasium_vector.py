"""A ready-made Gymnasium vector environment as a `HostVectorEnv`, in any of its autoreset modes."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.random_generators import get_global_generators, seed_generators
from surefoot.envs.base import EnvSpec, ObservationBatch, VectorStepResult
from surefoot.envs.failures import SIMULATOR_ERRORS, FailureTracker
from surefoot.envs.instance import EnvInstance
from surefoot.envs.reward_cost import (
    Step,
    add_error_context,
    format_step_location,
    get_action_mask,
    parse_reset_result,
    parse_step_result,
)
from surefoot.envs.sync_vector import VectorEnvOptions
from surefoot.envs.watchdog import Watchdog

_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")


class GymnasiumVectorAdapter:
    """If the vector environment raises or times out, every active episode fails and it is rebuilt."""

    def __init__(
        self, instance: EnvInstance, env_spec: EnvSpec, mode: AutoresetMode, options: VectorEnvOptions
    ) -> None:
        if env_spec.max_episode_steps:
            raise BadInput(
                "Surefoot cannot end the episodes of a ready-made vector environment. Give them a time "
                "limit of their own, or pass a function that makes one environment."
            )
        self.env_count, self._instance, self._env_spec = instance.env.num_envs, instance, env_spec
        self._mode, self._options = mode, options
        self._resetting = np.zeros(self.env_count, bool)
        self._elapsed = np.zeros(self.env_count, int)
        self._raw_obs: list[Any] = []
        self._watchdog = Watchdog(env_spec.name, options.step_timeout)
        self._failures = FailureTracker(1, quiet=not options.log_failures)
        self._attach_to_instance()

    def reset(self, seeds: list[int]) -> ObservationBatch:
        self._resetting[:], self._elapsed[:] = False, 0
        self._seed_stream = random.Random(seeds[0])
        try:
            with self._watchdog:
                if not self._instance.reset_count:  # it may create generators
                    self._env.reset(seed=seeds[0])
                self._instance.reset_count += 1
                shared = get_global_generators() if self._options.seed_global_generators else []
                seed_generators(shared + self._instance.find_generators(), seeds[0])
                obs, info = parse_reset_result(merge_row_infos(self._env.reset(seed=seeds[0])))
            self._observations = self._observe(obs, self._read_masks(info, ~self._resetting))
        except SIMULATOR_ERRORS as error:
            raise add_error_context(error, f"{self._env_spec.name}, at a reset") from error
        return self._observations

    def step(self, actions: np.ndarray) -> VectorStepResult:
        stepped = ~self._resetting
        self._elapsed += stepped
        try:
            with self._watchdog:
                # It gets a copy, so that changing it in place does not change what cost= reads.
                result = self._env.step(self._env_spec.actions.to_structure(actions.copy()))
        except SIMULATOR_ERRORS as error:
            return self._recover(error, stepped)
        try:
            obs, rewards, terminated, truncated, info = parse_step_result(merge_row_infos(result))
            terminated = np.asarray(terminated, bool).reshape(self.env_count) & stepped
            truncated = np.asarray(truncated, bool).reshape(self.env_count) & stepped & ~terminated
            ended = terminated | truncated
            was_reset = ended & (self._mode == AutoresetMode.SAME_STEP)
            final_obs = self._pack_final_obs(obs, info, was_reset)
            signals = self._read_signals(actions, rewards, obs, info, stepped, was_reset)
            masks = self._read_masks(info, ~ended | was_reset)
            if self._mode == AutoresetMode.NEXT_STEP:
                self._resetting = ended
            elif self._mode == AutoresetMode.DISABLED and ended.any():
                obs, info = parse_reset_result(
                    merge_row_infos(self._env.reset(options={"reset_mask": ended.copy()}))
                )
                masks = None if masks is None else masks & self._read_masks(info, ended)
            self._observations = self._observe(obs, masks)
        except _RowError as row_error:
            location = format_step_location(
                self._env_spec.name, row_error.index, self._elapsed[row_error.index]
            )
            raise add_error_context(row_error.error, location) from row_error.error
        except Exception as error:
            raise add_error_context(error, self._env_spec.name) from error
        if ended.any():
            self._elapsed[ended] = self._failures.counts[0] = 0
        indices = [np.flatnonzero(flags).tolist() for flags in (terminated, truncated, ~stepped)]
        return VectorStepResult(
            self._observations, signals, indices[0], indices[1], indices[2], final_obs, []
        )

    def _recover(self, error: BaseException, stepped: np.ndarray) -> VectorStepResult:
        self._failures.record(0, error, self._env_spec.name, int(self._elapsed.max()))
        final_obs, signals = (
            self._observations.obs,
            np.zeros((self.env_count, len(self._env_spec.signals.labels))),
        )
        failed, skipped = np.flatnonzero(stepped).tolist(), np.flatnonzero(~stepped).tolist()
        self._instance.rebuild()
        self._attach_to_instance()
        try:
            observations = self.reset([self._seed_stream.getrandbits(30)])
        except RunFailed:  # the failure that broke it is the one to report
            raise add_error_context(error, self._env_spec.name) from error
        return VectorStepResult(observations, signals, [], failed, skipped, final_obs, failed)

    def _attach_to_instance(self) -> None:
        self._env = self._instance.env
        self._base = getattr(self._env, "unwrapped", self._env)
        if hasattr(self._base, "_add_info"):
            self._base._add_info = self._add_info_without_rounding

    def close(self) -> None:
        vars(self._base).pop("_add_info", None)

    def _add_info_without_rounding(self, merged: dict[str, Any], info: dict[str, Any], index: int) -> Any:
        """Gymnasium types each array of `info` by its first entry, so a cost of 0.7 after 0 would be lost."""
        for key, value in info.items():
            array = merged.get(key)
            if (
                isinstance(array, np.ndarray)
                and array.dtype.kind in "biu"
                and np.asarray(value).dtype.kind in "iuf"
            ):
                merged[key] = array.astype(np.result_type(array, np.asarray(value)), copy=False)
        return type(self._base)._add_info(self._base, merged, info, index)

    def _pack_obs(self, obs: Any) -> np.ndarray:
        spec = self._env_spec.observations
        return spec.pack([np.asarray(leaf.extract(obs)) for leaf in spec.leaves])

    def _observe(self, obs: Any, masks: np.ndarray | None) -> ObservationBatch:
        if self._env_spec.keeps_raw_obs:
            self._raw_obs = self._split_rows(copy.deepcopy(obs))
        return ObservationBatch(
            self._pack_obs(obs),
            masks,
            copy.deepcopy(self._raw_obs) if self._env_spec.exposes_raw_obs else None,
        )

    def _split_rows(self, obs: Any) -> list[Any]:
        return list(iterate(self._env.observation_space, obs))

    def _pack_final_obs(self, obs: Any, info: Any, was_reset: np.ndarray) -> np.ndarray:
        spec, packed = self._env_spec.observations, self._pack_obs(obs)
        if was_reset.any() and (key := get_final_observation_key(info)):
            final_rows = [info[key][index] for index in np.flatnonzero(was_reset)]
            packed[was_reset] = spec.pack(
                [np.array([leaf.extract(final) for final in final_rows]) for leaf in spec.leaves]
            )
        return packed

    def _read_signals(
        self,
        actions: np.ndarray,
        rewards: Any,
        obs: Any,
        info: Any,
        stepped: np.ndarray,
        was_reset: np.ndarray,
    ) -> np.ndarray:
        reader = self._env_spec.signals
        signals = np.zeros((self.env_count, 1 + len(reader.cost_names)))
        needs_row_info = stepped.copy()
        if not reader.has_functions:
            columns = [np.asarray(rewards), *(np.asarray(info.get(name)) for name in reader.cost_names)]
            if all(column.shape == (self.env_count,) and column.dtype.kind in "fiub" for column in columns):
                signals[:] = np.transpose(columns)
                present = np.all([info.get(f"_{name}", stepped) for name in reader.cost_names], axis=0)
                needs_row_info &= was_reset | ~present
        next_obs = self._split_rows(obs) if reader.has_functions else [None] * self.env_count
        for index in np.flatnonzero(needs_row_info).tolist():
            row_info, final_obs = _get_row_info(info, index), next_obs[index]
            if was_reset[index]:
                key = get_final_observation_key(row_info)
                row_info, final_obs = (
                    {**row_info, **(row_info.get("final_info") or {})},
                    row_info[key] if key else None,
                )
            before = self._raw_obs[index] if reader.has_functions else None
            action = self._env_spec.actions.to_structure(actions[index])
            try:
                signals[index] = reader.read_floats(Step(before, action, rewards[index], final_obs, row_info))
            except Exception as error:
                if final_obs is None and reader.has_functions:
                    error = BadInput(
                        "It resets in the step that ends an episode and gives no info['final_obs'], so "
                        f"cost= and reward= have no next_obs there ({type(error).__name__}: {error})."
                    )
                raise _RowError(index, error) from error
        signals[~stepped] = 0
        return signals

    def _read_masks(self, info: Any, rows: np.ndarray) -> Any:
        """Allowed actions where `rows`, and every action elsewhere."""
        if not self._env_spec.uses_masks:
            return None
        masks = np.ones((self.env_count, self._env_spec.actions.noise_size), bool)
        for index in np.flatnonzero(rows).tolist():
            masks[index] = self._env_spec.actions.parse_mask(get_action_mask(_get_row_info(info, index)))
        return masks


def merge_row_infos(result: Any) -> Any:
    """Convert an `info` that is a list with one dict for each row, as from DictInfoToList, to one dict."""
    if not (isinstance(result, tuple) and result and isinstance(infos := result[-1], list)):
        return result
    merged: dict[str, np.ndarray] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        merged[key] = np.fromiter((info.get(key) for info in infos), object)
        merged[f"_{key}"] = np.array([key in info for info in infos])
    return *result[:-1], merged


def get_final_observation_key(info: Mapping[str, Any]) -> str | None:
    """Return the key under which a same-step autoreset keeps the last observation, if `info` has one."""
    return next((key for key in _FINAL_OBSERVATION_KEYS if key in info), None)


class _RowError(Exception):
    def __init__(self, index: int, error: Exception) -> None:
        self.index, self.error = index, error


def _get_row_info(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a vector `info`, in which `_key` says who gave `key`."""
    row_info = {}
    for key, value in info.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_flag and (f"_{key}" not in info or info[f"_{key}"][index]):
            row_info[key] = (
                _get_row_info(value, index)
                if isinstance(value, Mapping)
                else value[index]
                if np.ndim(value)
                else value
            )
    return row_info
