"""A rollout of a JAX environment and a network, as one `jax.lax.scan`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from surefoot.core.trajectory import Array, RolloutBatch
from surefoot.envs.jax_env import JaxEnvAdapter, JaxEnvState, wrap_key_bits
from surefoot.jax_utils.sharding import shard_array
from surefoot.policies.neural import Actor, Memory
from surefoot.policies.parameters import PolicyParameters

#: The state of each environment, whether its episode has ended, and the policy's memory.
type JaxCarry = tuple[JaxEnvState, Bool[Array, " N"], Memory]
#: The action noise and the environments' key data for each step, or the data of one key that generates both.
type RolloutRandomness = tuple[Float[Array, "T N Z"], UInt32[Array, "T N 2"]] | UInt32[Array, " 2"]


@dataclass(frozen=True)
class CompiledRollout:
    """It is immutable, as runs share its programs."""

    env: JaxEnvAdapter
    actor: Actor

    def run(
        self,
        parameters: PolicyParameters,
        carry: JaxCarry,
        randomness: RolloutRandomness,
        seed_indices: Int[Array, " N"],
        length: int,
    ) -> tuple[JaxCarry, RolloutBatch]:
        actor, env = self.actor, self.env
        if not isinstance(randomness, tuple):
            shape, (noise_key, env_key) = (
                (length, len(seed_indices)),
                jax.random.split(wrap_key_bits(randomness)),
            )
            randomness = (
                actor.draw_device_noise(noise_key, shape),
                jax.random.bits(env_key, (*shape, 2), np.uint32),
            )
        bound_actor, layout = actor.bind(parameters), actor.memory_layout

        def step(
            carry: JaxCarry, inputs: tuple[Float[Array, "N Z"], UInt32[Array, "N 2"]]
        ) -> tuple[JaxCarry, RolloutBatch]:
            (state, ended, memory), (noise, key_bits) = carry, inputs
            state = env.with_resets(state, ended, key_bits)
            memory = None if memory is None else jnp.where(ended[:, None], 0, memory)
            # A GPU's default TF32 products would make this another policy than the one that is exported.
            with jax.default_matmul_precision("highest"):
                actions, next_memory = bound_actor.step(shard_array(state.obs), state.mask, noise, memory)
            next_state, signals, terminated, truncated = jax.vmap(env.step)(
                state, actor.actions.decode(actions, jnp), wrap_key_bits(key_bits)
            )
            transition = RolloutBatch(
                obs=state.obs,
                masks=state.mask,
                actions=actions,
                signals=signals,
                terminated=terminated,
                truncated=truncated,
                valid=None,
                final_obs=next_state.obs,
                inputs=layout and layout.compute_inputs(state.obs, memory),
                final_inputs=layout and layout.compute_inputs(next_state.obs, next_memory),
            )
            return (next_state, terminated | truncated, next_memory), transition

        noise, key_bits = randomness
        carry, batch = jax.lax.scan(step, carry, (noise, key_bits[:, seed_indices]))
        return carry, batch._replace(
            # In a whole update, XLA would evaluate each reduction of a constant mask while it compiles.
            valid=jax.lax.optimization_barrier(jnp.ones_like(batch.terminated)),
            obs=shard_array(batch.obs, 1),
            final_obs=shard_array(batch.final_obs, 1),
        )
