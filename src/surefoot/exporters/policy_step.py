"""One step of a policy as the JAX function that both exporters translate. `Policy.act` runs the same code."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from surefoot.core.action_spec import ActionSpec
from surefoot.policies.base import Policy


class StepInputs(NamedTuple):
    """A batch of one. An input that the export does not have is None."""

    obs: Float[Array, "1 D"]  # packed
    noise: Float[Array, "1 Z"] | None = None
    mask: Shaped[Array, "1 ..."] | None = None  # of `get_mask_shape`
    memory: Float[Array, "1 M"] | None = None


def get_mask_shape(actions: ActionSpec) -> tuple[int, ...]:
    """Return the shape of the single array that `ActionSpec.parse_mask` takes."""
    if actions.space == "multi_binary":
        return actions.shape
    return (actions.noise_size - actions.continuous_size,)


def compute_step(
    policy: Policy, inputs: StepInputs
) -> tuple[Shaped[Array, "1 A"], Float[Array, "1 M"] | None]:
    """Return the flat decoded action, as float32 or int32, and the next memory."""
    actions = policy.actions
    masks = None if inputs.mask is None else actions.parse_mask(inputs.mask, jnp)
    encoded, memory = policy.trace_step(inputs.obs, masks, inputs.noise, inputs.memory)
    dtype = np.float32 if actions.continuous_size else np.int32
    return actions.decode(encoded, jnp).astype(dtype).reshape(1, -1), memory
