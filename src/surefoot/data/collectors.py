"""Collectors fill a `RolloutBatch`: `JaxCollector` in one compiled scan, `HostCollector` in a Python loop."""

from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Bool, Int

from surefoot.core.trajectory import RolloutBatch
from surefoot.data.compiled_rollout import CompiledRollout, JaxCarry, RolloutRandomness
from surefoot.envs.base import EnvSpec, HostVectorEnv, ObservationBatch, draw_distinct_seeds
from surefoot.envs.jax_env import create_adapter, draw_key_bits
from surefoot.envs.jax_vector import JaxVectorEnv
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.policies.neural import Actor
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import StatefulPolicy


class Collector(Protocol):
    """Runs a policy in N environments. Episodes continue from one batch into the next.

    Attributes:
        count: N.
        carry: The state of the active episodes if a checkpoint can store it, or else None.
        failed: The steps of the last batch at which a simulator failed, or None if there were none.
    """

    env_count: int
    carry: JaxCarry | None
    failed: Bool[np.ndarray, "T N"] | None

    def restart(self, rng: np.random.Generator, seed_indices: Int[np.ndarray, " N"]) -> None:
        """Start a new episode in every environment.

        Environments with equal `seed_indices` use common random numbers.
        """

    def collect(
        self, parameters: PolicyParameters | None, length: int, rng: np.random.Generator
    ) -> RolloutBatch:
        """Return the next T = `length` steps of every environment."""

    def set_actor(self, actor: Actor) -> None:
        """Replace the policy by `actor`, which differs only in its noise. Episodes continue."""

    def close(self) -> None: ...


class JaxCollector:
    """A `Collector` that compiles the user's JAX environment `env` and `actor` into one `jax.lax.scan`."""

    def __init__(self, env: Any, env_spec: EnvSpec, actor: Actor, env_count: int) -> None:
        self.env_count, self._env = env_count, create_adapter(env, env_spec)
        self.carry: JaxCarry | None = None
        self.failed: Bool[np.ndarray, "T N"] | None = None
        self.set_actor(actor)

    def set_actor(self, actor: Actor) -> None:
        self._actor = actor
        self._compiled_rollout = CompiledFunction(
            CompiledRollout(self._env, actor).run, static=(4,), is_64_bit=jax.enable_x64.value
        )

    def reuse_programs(self, other: JaxCollector) -> None:
        """`other` must have an equal environment, actor and count."""
        self._compiled_rollout = other._compiled_rollout

    def restart(self, rng: np.random.Generator, seed_indices: Int[np.ndarray, " N"]) -> None:
        self._seed_indices = seed_indices.astype(np.int32)
        # Placeholders marked as ended: the rollout resets them, so `reset` is compiled only once.
        count = self.env_count
        self.carry = (
            self._env.create_zero_states(count),
            np.ones(count, bool),
            self._actor.initial_state(count),
        )

    def collect(
        self, parameters: PolicyParameters | None, length: int, rng: np.random.Generator
    ) -> RolloutBatch:
        self.carry, batch = self.run_rollout(
            parameters, self.carry, self.draw_randomness(length, rng), length
        )
        return batch

    def draw_randomness(self, length: int, rng: np.random.Generator) -> RolloutRandomness:
        # On a CPU, NumPy draws random numbers faster than JAX. An accelerator would wait for the transfer.
        if is_on_accelerator():
            return draw_key_bits(rng, ())
        shape = (length, self.env_count)
        return self._actor.draw_noise(rng, shape), draw_key_bits(rng, shape)

    def run_rollout(
        self,
        parameters: PolicyParameters | None,
        carry: JaxCarry | None,
        randomness: RolloutRandomness,
        length: int,
    ) -> tuple[JaxCarry, RolloutBatch]:
        """The pure form of `collect`."""
        return self._compiled_rollout(parameters, carry, randomness, self._seed_indices, length)

    def close(self) -> None:
        pass


class HostCollector:
    """A `Collector` that alternates `policy.step` and `vector_env.step`, and holds the policy's state."""

    carry: JaxCarry | None = None

    def __init__(self, vector_env: HostVectorEnv, env_spec: EnvSpec, policy: StatefulPolicy) -> None:
        self.env_count = vector_env.env_count
        self.failed: Bool[np.ndarray, "T N"] | None = None
        self._vector_env, self._env_spec, self._policy = vector_env, env_spec, policy

    def restart(self, rng: np.random.Generator, seed_indices: Int[np.ndarray, " N"]) -> None:
        seeds = draw_distinct_seeds(rng, self.env_count)[seed_indices]
        self._observations = self._vector_env.reset(seeds.tolist())
        self._policy_state = self._policy.initial_state(self.env_count)

    def collect(
        self, parameters: PolicyParameters | None, length: int, rng: np.random.Generator
    ) -> RolloutBatch:
        policy, state, observations = self._policy, self._policy_state, self._observations
        batch, layout, self.failed = self._allocate_batch(length), policy.memory_layout, None
        for row in range(length):
            batch.obs[row] = observations.obs
            if batch.masks is not None:
                batch.masks[row] = observations.masks
            if not self._is_valid(observations):
                # Stop before acting on it. `validate_batch` reports this row.
                batch.valid[row + 1 :] = False
                break
            output, state = policy.step(parameters, state, observations, rng)
            if layout and batch.inputs is not None:
                batch.inputs[row] = layout.compute_inputs(observations.obs, output.memory)
            encoded = output.encoded_actions
            batch.actions[row] = self._env_spec.actions.encode(output.actions) if encoded is None else encoded
            observations, batch.signals[row], terminated, truncated, reset_indices, final_obs, failed = (
                self._vector_env.step(output.actions)
            )
            if failed:
                self.failed = np.zeros_like(batch.valid) if self.failed is None else self.failed
                self.failed[row, failed] = True
            if terminated or truncated or row == length - 1:
                batch.terminated[row, terminated], batch.truncated[row, truncated] = True, True
                batch.final_obs[row] = final_obs
                if layout and batch.final_inputs is not None:
                    batch.final_inputs[row] = layout.compute_inputs(final_obs, output.next_memory)
            if reset_indices:
                batch.valid[row, reset_indices] = False
            if new_episode_indices := terminated + truncated + reset_indices:
                state = policy.reset_state(state, new_episode_indices)
        self._observations, self._policy_state = observations, state
        # The signals stay on the host, in double precision.
        return jax.device_put(batch._replace(signals=None))._replace(signals=batch.signals)

    def set_actor(self, actor: Actor) -> None:
        self._policy = actor

    @property
    def diverged(self) -> int | None:
        """The number of diverged simulations, or None if the environment does not count them."""
        return getattr(self._vector_env, "diverged", None)

    def close(self) -> None:
        self._vector_env.close()

    def _is_valid(self, observations: ObservationBatch) -> bool:
        masks = observations.masks
        if masks is not None and not self._env_spec.actions.has_valid_action(masks).all():
            return False
        # An out-of-range category is accepted: it may be the final observation, during a next-step autoreset.
        return bool(np.isfinite(observations.obs).all())

    def _allocate_batch(self, length: int) -> RolloutBatch:
        shape, env_spec = (length, self.env_count), self._env_spec
        actions, layout = env_spec.actions, self._policy.memory_layout
        return RolloutBatch(
            obs=env_spec.observations.zeros(*shape),
            masks=np.ones((*shape, actions.noise_size), bool) if env_spec.uses_masks else None,
            actions=np.zeros((*shape, actions.size), np.float32 if actions.continuous_size else np.int32),
            signals=np.zeros((*shape, len(env_spec.signals.labels))),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            final_obs=env_spec.observations.zeros(*shape),
            inputs=layout and layout.inputs.zeros(*shape),
            final_inputs=layout and layout.inputs.zeros(*shape),
        )


def create_jax_collector(env: Any, env_spec: EnvSpec, policy: StatefulPolicy, env_count: int) -> Collector:
    """Return a collector for the user's JAX environment `env`. Only a network can be compiled with it."""
    if isinstance(policy, Actor):
        return JaxCollector(env, env_spec, policy, env_count)
    return HostCollector(JaxVectorEnv(env, env_spec, env_count), env_spec, policy)
