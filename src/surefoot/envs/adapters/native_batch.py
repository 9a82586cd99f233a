"""The adapter of a simulator that steps many copies in one native call, as the MuJoCo tasks do."""

from typing import Any

from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import BatchingTraits, EnvFactory, PlacementRequest
from surefoot.envs.native_batch import NativeBatchEnv, NativeBatchVectorEnv


class NativeBatchEnvFactory(EnvFactory):
    batching = BatchingTraits(max_env_count=512, has_call_overhead=True)

    @classmethod
    def accepts(cls, env: Any) -> bool:
        return isinstance(env, NativeBatchEnv)

    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> NativeBatchVectorEnv:
        return NativeBatchVectorEnv(self.env, env_spec, request.env_count)

    create_resettable_env = create_vector_env
