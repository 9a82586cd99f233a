"""The adapter of a vector environment that steps and resets its own rows."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from surefoot.envs.base import EnvSpec, HostVectorEnv
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.vector import check_vector_env
from surefoot.envs.factory import (
    BatchingTraits,
    EnvFactory,
    PlacementRequest,
    get_declared_length,
    has_env_attributes,
)
from surefoot.envs.gymnasium_vector import GymnasiumVectorAdapter
from surefoot.envs.instance import EnvInstance, get_layers
from surefoot.envs.loading import make_env
from surefoot.envs.sync_vector import StepFunction, VectorEnvOptions


class VectorEnvFactory(EnvFactory):
    batching = BatchingTraits(max_env_count=1)
    can_truncate_episodes = False

    @classmethod
    def accepts(cls, env: Any) -> bool:
        return has_env_attributes(env) and hasattr(env, "num_envs") and hasattr(env, "single_action_space")

    @property
    def spaces(self) -> tuple[gym.Space, gym.Space]:
        return self.env.single_observation_space, self.env.single_action_space

    @property
    def declared_length(self) -> int | None:
        if rows := getattr(get_layers(self.env)[-1], "envs", None):
            lengths = [get_declared_length(row) for row in rows]
            return None if None in lengths else max(filter(None, lengths))
        return super().declared_length

    @property
    def fixed_env_count(self) -> int | None:
        return self.env.num_envs

    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> HostVectorEnv:
        conformance = self.get_conformance(env_spec)
        options = conformance.get_options(request.step_timeout)
        return GymnasiumVectorAdapter(
            self._rebuildable_instance, env_spec, conformance.autoreset_mode, options
        )

    def create_probe_env(
        self, env_spec: EnvSpec, options: VectorEnvOptions, wrap_step: Callable[[StepFunction], StepFunction]
    ) -> HostVectorEnv:
        mode = self._conformance.autoreset_mode if self._conformance else gym.vector.AutoresetMode.NEXT_STEP
        return GymnasiumVectorAdapter(self._rebuildable_instance, env_spec, mode, options)

    def close(self) -> None:
        for instance in {self.instance, self._rebuildable_instance}:
            instance.close()

    def _check_conformance(self, env_spec: EnvSpec, options: VectorEnvOptions, max_steps: int) -> Conformance:
        return check_vector_env(self._rebuildable_instance, env_spec, options, max_steps)

    @functools.cached_property
    def _rebuildable_instance(self) -> EnvInstance:
        """An AsyncVectorEnv is unusable after a row has raised, but it keeps what it was made from."""
        env = self.env
        if self.make or type(env) is not gym.vector.AsyncVectorEnv:
            return self.instance
        arguments = {
            name: getattr(env, name) for name in ("env_fns", "shared_memory", "context", "autoreset_mode")
        }
        return EnvInstance(env, functools.partial(make_env, self.name, type(env), arguments), owned=False)
