"""The adapter of a compiled environment: pure JAX `reset(key)` and `step(state, action, key)`."""

import annotationlib
import dataclasses
import functools
import inspect
import logging
from typing import Any

import gymnasium as gym

from surefoot.core.errors import BadInput
from surefoot.envs.adapters.gymnasium_single import SingleEnvFactory
from surefoot.envs.base import EnvSpec, HostVectorEnv, ResettableVectorEnv
from surefoot.envs.factory import BatchingTraits, EnvFactory, PlacementRequest, has_env_attributes
from surefoot.envs.instance import EnvInstance
from surefoot.envs.jax_env import JaxEnvAdapter, JaxToGymnasium
from surefoot.envs.jax_vector import JaxVectorEnv
from surefoot.envs.reward_cost import SignalReader

logger = logging.getLogger(__name__)


class JaxEnvFactory(EnvFactory):
    batching = BatchingTraits(max_env_count=1024)

    @classmethod
    def accepts(cls, env: Any) -> bool:
        """Its `step` cannot be called with an action alone."""
        if not has_env_attributes(env):
            return False
        try:
            # Annotations may name what is imported only for a type checker.
            inspect.signature(env.step, annotation_format=annotationlib.Format.FORWARDREF).bind("action")
        except TypeError:
            return True
        except ValueError:  # an extension's method, with no signature
            pass
        return False

    @property
    def jax_env(self) -> Any:
        return self.env

    def resolve_for(self, env_spec: EnvSpec) -> EnvFactory:
        """Step from Python if the environment can be traced and cost= or reward= cannot."""
        if not env_spec.signals.has_functions:
            return self
        try:
            JaxEnvAdapter(self.env, env_spec)
        except BadInput as error:
            if isinstance(error.__cause__, BadInput):
                raise
            JaxEnvAdapter(self.env, dataclasses.replace(env_spec, signals=SignalReader(())))
            logger.warning(
                "cost= or reward= cannot be compiled, so steps run in Python. jax.numpy is much faster."
            )
            first = JaxToGymnasium(self.env)
            instance = EnvInstance(first, functools.partial(JaxToGymnasium, self.env, first), owned=False)
            host_factory = _HostSteppedFactory(self.name, instance)
            host_factory._conformance = self.get_conformance(env_spec)
            return host_factory
        return self

    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> HostVectorEnv:
        return JaxVectorEnv(self.env, env_spec, request.env_count)

    def create_resettable_env(self, env_spec: EnvSpec, request: PlacementRequest) -> JaxVectorEnv:
        return JaxVectorEnv(self.env, env_spec, request.env_count)

    def create_gymnasium_env(self) -> gym.Env:
        return JaxToGymnasium(self.env)


class _HostSteppedFactory(SingleEnvFactory):
    """Its copies share compiled programs, so they stay in this process unless workers are asked for."""

    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> ResettableVectorEnv:
        return super().create_vector_env(env_spec, dataclasses.replace(request, workers=request.workers or 0))
