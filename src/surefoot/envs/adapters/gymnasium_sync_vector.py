"""The adapter of a plain SyncVectorEnv, whose rows are seeded, stepped and rebuilt as single environments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.envs.adapters.gymnasium_vector import VectorEnvFactory
from surefoot.envs.base import EnvSpec, HostVectorEnv
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.single import check_single_env
from surefoot.envs.factory import PlacementRequest
from surefoot.envs.instance import EnvInstance
from surefoot.envs.loading import make_env
from surefoot.envs.sync_vector import InProcessVectorEnv, StepFunction, VectorEnvOptions


class SyncVectorEnvFactory(VectorEnvFactory):
    can_truncate_episodes = True

    @classmethod
    def accepts(cls, env: Any) -> bool:
        return type(env) is gym.vector.SyncVectorEnv

    def get_sampling_requirements(self, env_spec: EnvSpec) -> SamplingRequirements:
        """Rows that each follow a sequence may all follow the same one."""
        requirements = super().get_sampling_requirements(env_spec)
        return dataclasses.replace(requirements, independent_copies=not requirements.is_sequence)

    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> HostVectorEnv:
        conformance = self.get_conformance(env_spec)
        rows = self._rows[: request.env_count if conformance.is_isolated else 1]
        return InProcessVectorEnv(rows, env_spec, conformance.get_options(request.step_timeout))

    def create_probe_env(
        self, env_spec: EnvSpec, options: VectorEnvOptions, wrap_step: Callable[[StepFunction], StepFunction]
    ) -> HostVectorEnv:
        return InProcessVectorEnv(self._rows[:1], env_spec, options)

    def close(self) -> None:
        for instance in (*self._rows, self.instance):
            instance.close()

    def _check_conformance(self, env_spec: EnvSpec, options: VectorEnvOptions, max_steps: int) -> Conformance:
        return check_single_env(self._rows, env_spec, options, max_steps)

    @functools.cached_property
    def _rows(self) -> list[EnvInstance]:
        return [
            EnvInstance(row, functools.partial(make_env, self.name, make, {}), owned=False)
            for row, make in zip(self.env.envs, self.env.env_fns, strict=True)
        ]
