"""A JAX task as a `NativeBatchEnv`, which the Gymnasium wrappers take."""

import functools
from collections.abc import Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from surefoot.envs.jax_env import draw_key_bits, wrap_key_bits
from surefoot.envs.native_batch import NativeBatchEnv, Transition
from surefoot.jax_utils.runtime import configure_jax
from surefoot.tasks.rendering import Frame

# The next state, observation, reward, terminated, truncated and info.
type JaxStepResult[State] = tuple[State, Array, Array, Array, Array, dict[str, Array]]


class JaxTask[State](Protocol):
    """One environment as pure functions. It must be hashable, as it is a static argument of `jax.jit`."""

    @property
    def observation_space(self) -> spaces.Box: ...

    @property
    def action_space(self) -> spaces.Box: ...

    @property
    def max_episode_steps(self) -> int: ...

    @property
    def cost_ranges(self) -> Mapping[str, tuple[float, float]]: ...

    @property
    def steps_per_second(self) -> float: ...

    def reset(self, key: PRNGKeyArray) -> tuple[State, Array]: ...

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> JaxStepResult[State]: ...

    def render_state(self, state: State) -> Frame: ...


def to_native_batch_env(task: JaxTask) -> NativeBatchEnv:
    return NativeBatchEnv(
        observation_space=task.observation_space,
        action_space=task.action_space,
        max_episode_steps=task.max_episode_steps,
        cost_ranges=task.cost_ranges,
        steps_per_second=task.steps_per_second,
        create_simulation=functools.partial(JaxTaskSimulation, task),
    )


def tree_where[Tree](mask: Bool[Array, " N"], on_true: Tree, on_false: Tree) -> Tree:
    """Apply `jnp.where` along the leading axis of each leaf of two pytrees."""
    return jax.tree.map(
        lambda x, y: jnp.where(mask.reshape(-1, *[1] * (x.ndim - 1)), x, y), on_true, on_false
    )


class JaxTaskSimulation:
    """`num_envs` instances of a task, stepped under `vmap`."""

    def __init__(self, task: JaxTask, num_envs: int) -> None:
        configure_jax()
        self._task, self._num_envs = task, num_envs
        self._state_and_obs: PyTree = None

    def reset(self, indices: Int[np.ndarray, " M"], rng: np.random.Generator) -> None:
        mask = np.isin(np.arange(self._num_envs), indices)
        key_bits = draw_key_bits(rng, (self._num_envs,))
        self._state_and_obs = _reset_batch(self._task, self._state_and_obs, mask, key_bits)
        self.obs = np.asarray(self._state_and_obs[1])

    def step(self, actions: Float[np.ndarray, "N A"], rng: np.random.Generator) -> Transition:
        key_bits = draw_key_bits(rng, (self._num_envs,))
        state, obs, *results, info = _step_batch(self._task, self._state_and_obs[0], actions, key_bits)
        self._state_and_obs, self.obs = (state, obs), np.asarray(obs)
        reward, terminated, truncated = map(np.asarray, results)
        return reward.astype(float), terminated, truncated, {name: np.asarray(x) for name, x in info.items()}

    def render(self, index: int) -> Frame:
        state = jax.tree.map(lambda leaf: np.asarray(leaf)[index], self._state_and_obs[0])
        return self._task.render_state(state)


@functools.partial(jax.jit, static_argnums=0)
def _reset_batch[State](
    task: JaxTask[State],
    current: tuple[State, Array] | None,
    mask: Bool[Array, " N"],
    key_bits: UInt32[Array, "N 2"],
) -> tuple[State, Array]:
    initial = jax.vmap(task.reset)(wrap_key_bits(key_bits))
    return initial if current is None else tree_where(mask, initial, current)


@functools.partial(jax.jit, static_argnums=0)
def _step_batch[State](
    task: JaxTask[State], state: State, actions: Float[Array, "N A"], key_bits: UInt32[Array, "N 2"]
) -> JaxStepResult[State]:
    return jax.vmap(task.step)(state, actions, wrap_key_bits(key_bits))
