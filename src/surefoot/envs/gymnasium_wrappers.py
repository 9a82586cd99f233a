"""A batched environment as Gymnasium's vector environment, and as its single one."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.validation import NonNegativeInt, PositiveInt, validate_value
from surefoot.envs.native_batch import NativeBatchEnv

RENDER_MODES = ["rgb_array"]


class NativeBatchToVectorEnv(VectorEnv):
    def __init__(self, env: NativeBatchEnv, num_envs: int, render_mode: str | None = None) -> None:
        if render_mode not in (None, *RENDER_MODES):
            raise make_unknown_name_error("render_mode", render_mode, RENDER_MODES)
        self.num_envs, self.render_mode = validate_value("num_envs", num_envs, PositiveInt), render_mode
        self.metadata = {
            "render_modes": RENDER_MODES,
            "render_fps": round(env.steps_per_second),
            "autoreset_mode": AutoresetMode.NEXT_STEP,
        }
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, self.num_envs)
        self.action_space = batch_space(env.action_space, self.num_envs)
        self.max_episode_steps, self.cost_ranges = env.max_episode_steps, env.cost_ranges
        self.simulation = env.create_simulation(self.num_envs)
        self._ended: np.ndarray | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=validate_value("seed", seed, NonNegativeInt | None))
        ended = np.ones(self.num_envs, bool) if self._ended is None else self._ended
        reset_mask = np.broadcast_to((options or {}).get("reset_mask", True), self.num_envs) | (
            self._ended is None
        )
        self.simulation.reset(np.flatnonzero(reset_mask), self.np_random)
        self._ended = ended & ~reset_mask
        return self._get_observations(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        reward, terminated, truncated, info = self.advance(actions)
        stepped = ~np.asarray(self._ended)
        if not stepped.all():
            self.simulation.reset(np.flatnonzero(~stepped), self.np_random)
        self._ended = (terminated | truncated) & stepped
        info = {name: values * stepped for name, values in info.items()} | {
            f"_{name}": stepped for name in info
        }
        return self._get_observations(), reward * stepped, terminated & stepped, truncated & stepped, info

    def advance(self, actions: Any) -> tuple[Any, ...]:
        """A step with no reset."""
        if self._ended is None:
            raise BadInput("Call `reset` before `step`.")
        actions = np.asarray(actions, float)
        if actions.shape != self.action_space.shape or not np.isfinite(actions).all():
            raise BadInput(
                f"Expected a finite action of shape {self.single_action_space.shape} for each "
                f"environment, not {actions}."
            )
        return self.simulation.step(actions, self.np_random)

    def render(self) -> Any:
        if self._ended is None:
            raise BadInput("Call `reset` before `render`.")
        return tuple(map(self.simulation.render, range(self.num_envs))) if self.render_mode else None

    def _get_observations(self) -> np.ndarray:
        return self.simulation.obs.astype(self.single_observation_space.dtype)


class NativeBatchToEnv(gym.Env, gym.utils.EzPickle):
    """As with Gymnasium's own MuJoCo tasks, a copy is a new environment that has yet to be reset."""

    def __init__(self, env: NativeBatchEnv, render_mode: str | None = None) -> None:
        gym.utils.EzPickle.__init__(self, env, render_mode)
        self._vector = NativeBatchToVectorEnv(env, 1, render_mode)
        self.metadata = {name: self._vector.metadata[name] for name in ("render_modes", "render_fps")}
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.render_mode = render_mode
        self.max_episode_steps, self.cost_ranges = env.max_episode_steps, env.cost_ranges

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector.np_random = self.np_random
        return self._vector.reset()[0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated, truncated, info = self._vector.advance([action])
        obs = self._vector.simulation.obs[0].astype(self.observation_space.dtype)
        return (
            obs,
            reward.item(),
            terminated.item(),
            truncated.item(),
            {name: x.item() for name, x in info.items()},
        )

    def render(self) -> Any:
        return self._vector.render()[0] if self.render_mode else None
