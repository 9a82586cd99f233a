"""A compiled environment as a `ResettableVectorEnv`, for a policy that runs in Python."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from surefoot.envs.base import EnvSpec, ObservationBatch, VectorStepResult, step_with_autoreset
from surefoot.envs.jax_env import JaxEnvAdapter, JaxEnvState, cast_to_space, draw_key_bits, wrap_key_bits


class JaxVectorEnv:
    def __init__(self, env: Any, env_spec: EnvSpec, count: int) -> None:
        self.env_count, self._env_spec, self._space = count, env_spec, env.observation_space
        self._env = JaxEnvAdapter(env, env_spec)
        self.failed: list[int] = []
        self._reset_compiled, self._step_compiled = (
            jax.jit(self._env.with_resets),
            jax.jit(self._step_selected),
        )

    def reset(self, seeds: list[int]) -> ObservationBatch:
        self._rng, self._states = np.random.default_rng(seeds), self._env.create_zero_states(self.env_count)
        self.reset_envs(range(self.env_count))
        return self.get_observations()

    def step(self, actions: np.ndarray) -> VectorStepResult:
        return step_with_autoreset(self, actions)

    def step_envs(
        self, indices: Sequence[int], actions: np.ndarray
    ) -> tuple[np.ndarray, list[int], list[int]]:
        rows, all_actions = np.asarray(indices), np.repeat(actions[:1], self.env_count, axis=0)
        all_actions[rows] = actions
        self._states, *results = self._step_compiled(
            self._states, all_actions, *self._draw_mask_and_keys(rows)
        )
        signals, terminated, truncated = (np.asarray(array)[rows] for array in results)
        return signals.astype(float), rows[terminated].tolist(), rows[truncated].tolist()

    def reset_envs(self, indices: Sequence[int]) -> None:
        self._states = self._reset_compiled(self._states, *self._draw_mask_and_keys(np.asarray(indices)))

    def get_observations(self) -> ObservationBatch:
        states, raw = self._states, None
        if self._env_spec.exposes_raw_obs:
            leaves, structure = jax.tree.flatten(jax.device_get(states.raw_obs))
            raw = [
                cast_to_space(self._space, jax.tree.unflatten(structure, row_leaves))
                for row_leaves in zip(*leaves, strict=True)
            ]
        return ObservationBatch(
            np.asarray(states.obs), None if states.mask is None else np.asarray(states.mask), raw
        )

    def close(self) -> None:
        pass

    def _draw_mask_and_keys(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mask = np.zeros(self.env_count, bool)
        mask[rows] = True
        return mask, draw_key_bits(self._rng, (self.env_count,))

    def _step_selected(
        self, states: JaxEnvState, actions: Array, mask: Array, bits: Array
    ) -> tuple[Any, ...]:
        after, *results = jax.vmap(self._env.step)(states, actions, wrap_key_bits(bits))
        return self._env.choose(mask, after, states), *results
