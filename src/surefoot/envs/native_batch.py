"""Environments that step many copies in one call of their own, such as MuJoCo's batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from surefoot.envs.base import EnvSpec, ObservationBatch, VectorStepResult
from surefoot.envs.reward_cost import Step, add_error_context

# The reward, terminated, truncated and info.
Transition = tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]


class Simulation(Protocol):
    """`obs` is replaced, never written to. An episode that has ended goes on until it is restarted."""

    obs: np.ndarray

    def reset(self, rows: np.ndarray, rng: np.random.Generator) -> None: ...

    def step(self, actions: np.ndarray, rng: np.random.Generator) -> Transition: ...

    def render(self, row: int) -> np.ndarray: ...


@dataclass(frozen=True)
class NativeBatchEnv:
    observation_space: spaces.Box
    action_space: spaces.Box
    max_episode_steps: int
    cost_ranges: Mapping[str, tuple[float, float]]
    steps_per_second: float
    create_simulation: Callable[[int], Simulation]  # from the number of copies


class NativeBatchVectorEnv:
    def __init__(self, env: NativeBatchEnv, env_spec: EnvSpec, count: int) -> None:
        self.env_count, self._simulation, self._env_spec = count, env.create_simulation(count), env_spec
        self._elapsed, self.diverged = np.zeros(count, int), 0
        self.failed: list[int] = []

    def reset(self, seeds: list[int]) -> ObservationBatch:
        self._rng = np.random.default_rng(seeds)
        return self._reset_rows(np.arange(self.env_count))

    def step(self, actions: np.ndarray) -> VectorStepResult:
        previous_obs = self._simulation.obs
        reward, terminated, truncated, info = self._simulation.step(actions, self._rng)
        try:
            signals = self._read_signals(Step(previous_obs, actions, reward, self._simulation.obs, info))
        except Exception as error:
            raise add_error_context(error, self._env_spec.name) from error
        if max_episode_steps := self._env_spec.max_episode_steps:
            self._elapsed += 1
            truncated = truncated | (self._elapsed == max_episode_steps)
        final_obs = self._observe()
        if not len(ended := np.flatnonzero(terminated | truncated)):
            return VectorStepResult(final_obs, signals, [], [], [], final_obs.obs, [])
        self.diverged += int(info["diverged"].sum())
        is_terminal = terminated[ended]
        return VectorStepResult(
            self._reset_rows(ended),
            signals,
            ended[is_terminal].tolist(),
            ended[~is_terminal].tolist(),
            [],
            final_obs.obs,
            [],
        )

    def step_envs(
        self, indices: Sequence[int], actions: np.ndarray
    ) -> tuple[np.ndarray, list[int], list[int]]:
        """The other copies step too, so they must be reset before they are used again."""
        rows, all_actions = np.asarray(indices), np.zeros((self.env_count, *actions.shape[1:]), actions.dtype)
        all_actions[rows] = actions
        result = self.step(all_actions)
        terminated, truncated = (
            np.intersect1d(x, rows).astype(int) for x in (result.terminated, result.truncated)
        )
        return result.signals[rows], terminated.tolist(), truncated.tolist()

    def reset_envs(self, indices: Sequence[int]) -> None:
        self._reset_rows(np.asarray(indices))

    def get_observations(self) -> ObservationBatch:
        return self._observe()

    def close(self) -> None:
        pass

    def _read_signals(self, step: Step) -> np.ndarray:
        reader = self._env_spec.signals
        if not reader.has_functions:
            return np.array(reader.read(step), float).T
        infos: list[Any] = [
            dict(zip(step.info, row, strict=True)) for row in zip(*step.info.values(), strict=True)
        ]
        return np.array([reader.read_floats(Step(*row)) for row in zip(*step[:4], infos, strict=True)])

    def _reset_rows(self, rows: np.ndarray) -> ObservationBatch:
        self._simulation.reset(rows, self._rng)
        self._elapsed[rows] = 0
        return self._observe()

    def _observe(self) -> ObservationBatch:
        obs = self._simulation.obs
        return ObservationBatch(
            self._env_spec.observations.pack([obs]),
            None,
            list(obs.copy()) if self._env_spec.exposes_raw_obs else None,
        )
