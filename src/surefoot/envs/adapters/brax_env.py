"""The adapter of Brax and MuJoCo Playground environments, which share one interface."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.envs.adapters.jax_functions import JaxEnvFactory
from surefoot.envs.instance import get_layers

if TYPE_CHECKING:
    from brax.envs import Env
    from mujoco_playground import MjxEnv

# These batch, reset or time the episodes, as Surefoot does itself.
_TRAINING_WRAPPERS = {
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EpisodeWrapper",
    "EvalWrapper",
    "VmapWrapper",
}
# Playground's prefix for the entries of an observation that the real system cannot measure.
_PRIVILEGED_PREFIX = "privileged"


def make_brax_env(env_id: str, /, **env_kwargs: object) -> Env:
    """Make `brax:env_id`, with the arguments of `brax.envs.create`."""
    from brax import envs

    if env_id not in envs._envs:
        raise make_unknown_name_error("Brax environment", env_id, envs._envs)
    return envs.create(env_id, **env_kwargs)


def make_playground_env(env_id: str, /, **env_kwargs: object) -> MjxEnv:
    """Make `mujoco_playground:env_id` on MJX's JAX backend. The arguments override its config."""
    from mujoco_playground import registry

    if env_id not in registry.ALL_ENVS:
        raise make_unknown_name_error("MuJoCo Playground environment", env_id, registry.ALL_ENVS)
    config = registry.get_default_config(env_id)
    for name in sorted(name for name in env_kwargs if name.partition(".")[0] not in config):
        raise make_unknown_name_error(f"setting of {env_id}", name, config.keys())
    return registry.load(env_id, config, {"impl": "jax", **env_kwargs})


class BraxEnvFactory(JaxEnvFactory):
    @classmethod
    def accepts(cls, env: Any) -> bool:
        # The sizes are looked up on the class, as reading `observation_size` traces a reset.
        names = ("reset", "step", "observation_size", "action_size")
        return all(hasattr(type(env), name) for name in names) and not hasattr(env, "observation_space")

    @functools.cached_property
    def env(self) -> BraxFunctions:
        return BraxFunctions(self.instance.env)


class BraxFunctions:
    """A Brax-style environment as a compiled environment.

    `info` has the state's metrics, summed over repeated actions, and the state itself as `info["state"]`.
    """

    def __init__(self, env: Env | MjxEnv) -> None:
        layers = get_layers(env)
        config = getattr(layers[-1], "_config", {})
        if config.get("impl") == "warp":
            raise BadInput('MJX\'s Warp backend is not supported. Pass config_overrides={"impl": "jax"}.')
        timing = next((vars(layer) for layer in layers if type(layer).__name__ == "EpisodeWrapper"), config)
        self.action_repeat, episode_length = timing.get("action_repeat", 1), timing.get("episode_length")
        self.max_episode_steps = episode_length and -(-episode_length // self.action_repeat)
        self.brax_env = _remove_training_wrappers(layers)
        self.action_space = gym.spaces.Box(-1, 1, (env.action_size,))
        self.observation_space = _create_space(jax.eval_shape(self.reset, jax.random.key(0))[1])

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        state = self.brax_env.reset(jax.random.key_data(key))
        return (state, 0), _select_observation(state.obs)

    def step(self, timed_state: tuple[PyTree, Array], action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        """`key` is unused, because these environments carry their own in the state."""
        (state, elapsed), totals = timed_state, []
        for _ in range(self.action_repeat):
            state = self.brax_env.step(state, action)
            totals.append((state.reward, state.done, dict(state.metrics)))
        reward, done, metrics = jax.tree.map(lambda *values: sum(values), *totals)
        truncated, info = elapsed + 1 == (self.max_episode_steps or -1), {**metrics, "state": state}
        return (state, elapsed + 1), _select_observation(state.obs), reward, done, truncated, info


def _remove_training_wrappers(layers: list[Env | MjxEnv]) -> Env | MjxEnv:
    names = [type(layer).__name__ for layer in layers]
    first = next(index for index, name in enumerate(names) if name not in _TRAINING_WRAPPERS)
    for name in names[first:]:
        if name in _TRAINING_WRAPPERS or name.endswith("VmapWrapper"):
            raise BadInput(
                f"{name} batches, resets or times the episodes, which Surefoot does itself, and it cannot be "
                f"removed from {names[first]}. Wrap the environment without it, and pass max_episode_steps."
            )
    return layers[first]


def _select_observation(obs: PyTree) -> PyTree:
    if isinstance(obs, Mapping):
        return {name: value for name, value in obs.items() if not name.startswith(_PRIVILEGED_PREFIX)}
    return obs


def _create_space(obs: PyTree) -> gym.Space:
    if isinstance(obs, Mapping):
        return gym.spaces.Dict({name: _create_space(value) for name, value in obs.items()})
    return gym.spaces.Box(-np.inf, np.inf, obs.shape, np.float32)
