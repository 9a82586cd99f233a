"""The adapter of a gymnax environment, given alone or as the pair `(env, params)` of `gymnax.make`."""

import dataclasses
import functools
import operator
import sys
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.envs.adapters.jax_functions import JaxEnvFactory

if TYPE_CHECKING:
    from gymnax.environments.environment import Environment, EnvParams


def make_gymnax_env(env_id: str, /, **env_kwargs: object) -> tuple[Environment, EnvParams]:
    """Make `gymnax:env_id`. An argument replaces the field of the same name, or goes to the constructor."""
    import gymnax

    if env_id not in gymnax.registered_envs:
        raise make_unknown_name_error("gymnax environment", env_id, gymnax.registered_envs)
    env, params = gymnax.make(env_id)
    field_names = {field.name for field in dataclasses.fields(params)}
    fields = {name: env_kwargs.pop(name) for name in env_kwargs.keys() & field_names}
    if env_kwargs:  # only an instance shows which arguments are the constructor's
        env, params = gymnax.make(env_id, **env_kwargs)
    return env, params.replace(**fields)


class GymnaxEnvFactory(JaxEnvFactory):
    @classmethod
    def accepts(cls, env: Any) -> bool:
        env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
        return "gymnax" in sys.modules and hasattr(env, "step_env") and hasattr(env, "default_params")

    @functools.cached_property
    def env(self) -> GymnaxFunctions:
        given = self.instance.env
        return GymnaxFunctions(*(given if isinstance(given, tuple) else (given, given.default_params)))


class GymnaxFunctions:
    """A gymnax environment as a compiled environment. `info["state"]` is the state after the step."""

    def __init__(self, env: Environment, params: EnvParams) -> None:
        from gymnax.environments.environment import Environment
        from gymnax.environments.spaces import gymnax_space_to_gym_space

        self.gymnax_env, self.params = env, params
        self.observation_space = gymnax_space_to_gym_space(env.observation_space(params))
        self.action_space = gymnax_space_to_gym_space(env.action_space(params))
        self.max_episode_steps = int(params.max_steps_in_episode)
        # `step` computes a reset at every step, which `step_env` avoids. A wrapper must go through `step`.
        self._is_wrapped = getattr(type(env), "step", None) is not Environment.step
        if self._is_wrapped:
            self._validate_final_observation()

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        obs, state = self.gymnax_env.reset(key, self.params)
        return state, obs

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        env, params = self.gymnax_env, self.params
        if self._is_wrapped:
            # The returned state is already reset after an episode's last step, so `info` does not get it.
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            return state, info["final_observation"], reward, terminated, truncated, info
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        return state, obs, reward, terminated, env.is_truncated(state, params), {**info, "state": state}

    def _validate_final_observation(self) -> None:
        env, params, key = self.gymnax_env, self.params, jax.random.key(0)
        action = env.action_space(params).sample(key)
        obs, _, _, terminated, truncated, info = env.step(key, env.reset(key, params)[1], action, params)
        final_obs = info.get("final_observation")
        is_same = operator.eq(jax.tree.structure(obs), jax.tree.structure(final_obs)) and (
            terminated or truncated or jax.tree.all(jax.tree.map(np.array_equal, obs, final_obs))
        )
        if not is_same:
            raise BadInput(
                f"{type(env).__name__}.step returns an observation that differs from "
                'info["final_observation"] within an episode. A gymnax wrapper must transform both.'
            )
