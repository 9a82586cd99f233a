"""Compiled environments: pure JAX `reset(key)` and `step(state, action, key)`."""

import functools
import math
import operator
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surefoot.core.errors import BadInput
from surefoot.core.stored_keys import stored_as
from surefoot.envs.base import EnvSpec
from surefoot.envs.reward_cost import Step, add_error_context, get_action_mask, to_scalar
from surefoot.jax_utils.program_key import share_by_program_key
from surefoot.jax_utils.runtime import configure_jax

RESET_ROUND_COUNT = 16  # in which `with_resets` resets a whole batch
MIN_RESETS_PER_ROUND = 4


@stored_as(state="state", raw_obs="raw_obs", obs="obs", mask="mask", elapsed="elapsed")
class JaxEnvState(NamedTuple):
    """One environment between steps."""

    state: Any
    raw_obs: Any  # kept only for users' functions
    obs: Array  # packed
    mask: Array | None
    elapsed: Array


class JaxEnvAdapter:
    """One compiled environment, giving packed observations and signals."""

    untraced_attributes = ("reset", "step", "_state_types")  # they follow from the other attributes

    def __init__(self, env: Any, env_spec: EnvSpec) -> None:
        self._env, self._env_spec = env, env_spec
        self.reset, self.step = jax.jit(self._reset), jax.jit(self._step)
        try:
            self._state_types = self._infer_state_types()
        except BadInput as error:
            raise add_error_context(error, env_spec.name) from error
        except Exception as error:
            raise BadInput(f"{env_spec.name} cannot be compiled. {type(error).__name__}: {error}") from error

    def create_zero_states(self, count: int) -> JaxEnvState:
        """Return states of the right types that have yet to be reset."""

        def placeholder(leaf: Any) -> Any:
            xp = jnp if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else np
            return xp.zeros((count, *leaf.shape), leaf.dtype)

        return jax.tree.map(placeholder, self._state_types)

    def with_resets(self, states: JaxEnvState, ended: Array, bits: Array) -> JaxEnvState:
        """Reset the `ended` states of a batch, with other keys than a step makes of the same `bits`.

        Each round resets a fixed fraction of the batch, so the cost follows the number of ended episodes.
        """
        count = len(ended)
        round_size = min(max(math.ceil(count / RESET_ROUND_COUNT), MIN_RESETS_PER_ROUND), count)

        def run_round(loop_state: tuple[JaxEnvState, Array]) -> tuple[JaxEnvState, Array]:
            states, is_pending = loop_state
            (rows,) = jnp.nonzero(is_pending, size=round_size, fill_value=count)  # the padding is dropped
            fresh = jax.vmap(self.reset)(wrap_key_bits(~bits.at[rows].get(mode="clip")))
            return jax.tree.map(
                lambda old, new: old.at[rows].set(_cast_like(new, old), mode="drop"),
                (states, is_pending),
                (fresh, jnp.zeros(round_size, bool)),
            )

        return jax.lax.while_loop(lambda loop_state: loop_state[1].any(), run_round, (states, ended))[0]

    def choose(self, mask: Array, new: JaxEnvState, old: JaxEnvState) -> JaxEnvState:
        """Return `new` in the rows of `mask`, and `old` in the others."""

        def select_leaf(flag: Array, new: Array, old: Array) -> Array:
            return jax.lax.select(flag, _cast_like(new, old), old)

        return jax.vmap(lambda flag, *pair: jax.tree.map(functools.partial(select_leaf, flag), *pair))(
            mask, new, old
        )

    def _infer_state_types(self) -> JaxEnvState:
        """Return the fixed point of the types under `step`: a state may start as 0 and become a float."""
        spec, key = (
            self._env_spec.actions,
            jax.eval_shape(wrap_key_bits, jax.ShapeDtypeStruct((2,), np.uint32)),
        )
        action = jax.ShapeDtypeStruct(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))
        types = _drop_weak_types(jax.eval_shape(self.reset, key))
        for _ in range(8):
            before, types = types, _drop_weak_types(jax.eval_shape(self.step, types, action, key)[0])
            # Leaves are compared apart from the structure, as a state's class may not define equality.
            old, new = jax.tree.leaves(before), jax.tree.leaves(types)
            is_same_structure = operator.eq(jax.tree.structure(before), jax.tree.structure(types))
            if not is_same_structure or [*map(jnp.shape, old)] != [*map(jnp.shape, new)]:
                raise BadInput("`step` must return a state with the structure and shapes that `reset` gives.")
            if old == new:
                break
        return types

    def _reset(self, key: Array) -> JaxEnvState:
        state, obs, info = parse_jax_reset_result(self._env.reset(key))
        return self._build_state(state, obs, info, jnp.int32(0))

    def _step(
        self, before: JaxEnvState, action: Array, key: Array
    ) -> tuple[JaxEnvState, Array, Array, Array]:
        """Return the next state, the signals (K,), terminated and truncated."""
        env_spec, reader = self._env_spec, self._env_spec.signals
        action = env_spec.actions.to_structure(action, jnp)
        state, obs, reward, terminated, truncated, info = parse_jax_step_result(
            self._env.step(before.state, action, key)
        )
        values = reader.read(Step(before.raw_obs, action, reward, obs, info))
        signals = [to_scalar(*pair, jnp).astype(float) for pair in zip(reader.labels, values, strict=True)]
        after = self._build_state(state, obs, info, before.elapsed + 1)
        terminated = to_scalar("terminated", terminated, jnp) != 0
        truncated = (to_scalar("truncated", truncated, jnp) != 0) | (
            after.elapsed == (env_spec.max_episode_steps or -1)
        )
        return after, jnp.stack(signals), terminated, truncated & ~terminated

    def _build_state(self, state: Any, obs: Any, info: Any, elapsed: Array) -> JaxEnvState:
        env_spec, spec = self._env_spec, self._env_spec.observations
        packed = spec.pack([jnp.asarray(leaf.extract(obs))[None] for leaf in spec.leaves], jnp)[0]
        mask = None
        if env_spec.uses_masks:
            all_allowed = jnp.ones(env_spec.actions.noise_size, bool)
            mask = all_allowed if info is None else env_spec.actions.parse_mask(get_action_mask(info), jnp)
        return JaxEnvState(state, obs if env_spec.keeps_raw_obs else None, packed, mask, elapsed)


#: Runs of one built-in task share an adapter, and so its traces.
create_adapter = share_by_program_key(JaxEnvAdapter)


class JaxToGymnasium(gym.Env):
    """A compiled environment as a plain Gymnasium one."""

    metadata: ClassVar = {"render_modes": []}  # type: ignore[misc]

    def __init__(self, env: Any, share_with: JaxToGymnasium | None = None) -> None:
        """`share_with` is another instance for the same `env`, whose compiled programs this one shares."""
        configure_jax()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = getattr(env, "max_episode_steps", None)
        self._state: Any = None
        self._reset: Any = (
            share_with._reset
            if share_with
            else jax.jit(lambda bits: parse_jax_reset_result(env.reset(wrap_key_bits(bits))))
        )
        self._step: Any = (
            share_with._step
            if share_with
            else jax.jit(
                lambda state, action, bits: parse_jax_step_result(
                    env.step(state, action, wrap_key_bits(bits))
                )
            )
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, obs, info = self._reset(draw_key_bits(self.np_random, ()))
        return cast_to_space(self.observation_space, obs), jax.tree.map(_to_python, info or {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise BadInput("Call `reset` before `step`.")
        if self.action_space.shape is None:  # a Dict or Tuple
            action = cast_to_space(self.action_space, action)
        else:
            action = np.asarray(action, self.action_space.dtype)
            if action.shape != self.action_space.shape or not np.isfinite(action).all():
                raise BadInput(f"Expected a finite action of shape {self.action_space.shape}, not {action}.")
        self._state, obs, *rest = self._step(self._state, action, draw_key_bits(self.np_random, ()))
        reward, terminated, truncated, info = jax.tree.map(_to_python, rest)
        return cast_to_space(self.observation_space, obs), reward, bool(terminated), bool(truncated), info


def draw_key_bits(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The data of random keys. NumPy draws them several times faster than JAX splits them on a CPU."""
    return rng.bit_generator.random_raw((*shape, 1)).view(np.uint32)


def wrap_key_bits(bits: Array) -> Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def parse_jax_reset_result(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise BadInput("A compiled environment's `reset(key)` must return (state, obs).")
    return (*result, None)[:3]


def parse_jax_step_result(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != 6:
        raise BadInput(
            "A compiled environment's `step(state, action, key)` must return "
            "(state, obs, reward, terminated, truncated, info)."
        )
    return result


def _cast_like(array: Array, other: Array) -> Array:
    return array if array.dtype == other.dtype else array.astype(other.dtype)  # a key cannot be cast


def _drop_weak_types(types: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), types)


def _to_python(value: Array) -> Any:
    array = np.asarray(value)
    return array.copy() if array.ndim else array.item()


def cast_to_space(space: gym.Space, obs: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: cast_to_space(inner, obs[key]) for key, inner in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(cast_to_space, space, obs, strict=True))
    return np.asarray(obs).astype(space.dtype)[()]
