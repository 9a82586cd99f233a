"""Truncated backpropagation through time (BPTT) for a recurrent policy, on a flat array of steps.

A collector records the GRU's state among each step's inputs, so a learner can treat the steps as independent
rows. `unroll_hidden_states` recomputes those states as functions of the weights, in segments of consecutive
rows that each start from a recorded state. At the weights that collected the steps, nothing but the gradient
changes. Any order of the rows is valid, and `order_by_sequence` gives the one with the longest gradients.

Shapes: T steps, N environments, B rows, I network inputs, and a hidden state of size H.
"""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from surefoot.inference.network import update_gru
from surefoot.optimization.permutations import create_permutation
from surefoot.policies.neural import Actor
from surefoot.policies.parameters import PolicyParameters

#: The most steps through which a gradient flows.
SEGMENT_LENGTH = 32


def order_by_sequence(rows: PyTree, shape: tuple[int, ...]) -> tuple[PyTree, Int[np.ndarray, " B"]]:
    """Reorder the flattened rows of a (T, N) batch, so that each environment's steps are consecutive.

    Returns:
        The rows, and their positions. Those of two rows differ by 1 exactly if one step follows the other.
    """
    length, env_count = shape

    def transpose(array: Array) -> Array:
        return array.reshape(length, env_count, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)

    indices = np.arange(length * env_count, dtype=np.int32)
    return jax.tree.map(transpose, rows), indices + indices // length


def permute_segments(row_count: int, progress: float, xp: ModuleType = np) -> Int[Array, " B"]:
    """Like `create_permutation`, but keep the rows of each segment together."""
    starts = create_permutation(row_count // SEGMENT_LENGTH, progress, xp) * SEGMENT_LENGTH
    rows = (starts[:, None] + np.arange(SEGMENT_LENGTH)).ravel()
    return xp.append(rows, np.arange(len(rows), row_count)).astype(np.int32)


def unroll_hidden_states(
    actor: Actor, parameters: PolicyParameters, inputs: Float[Array, "B I"], positions: Int[Array, " B"]
) -> Float[Array, "B I"]:
    """Return `inputs` with the hidden states that `parameters` give. See `order_by_sequence`."""
    assert actor.memory_layout is not None
    bound_actor, size, row_count = actor.bind(parameters), actor.spec.recurrent_size, len(inputs)
    segment_count = math.ceil(row_count / SEGMENT_LENGTH)

    def split_segments(array: Array) -> Array:
        padding = [(0, segment_count * SEGMENT_LENGTH - row_count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(segment_count, SEGMENT_LENGTH, -1).swapaxes(0, 1)

    def step(
        computed: Float[Array, "S H"],
        row: tuple[Float[Array, "S 3H"], Float[Array, "S H"], Bool[Array, "S 1"]],
    ) -> tuple[Float[Array, "S H"], Float[Array, "S H"]]:
        input_terms, recorded, is_continued = row
        state = jnp.where(is_continued, computed, recorded)
        return update_gru(input_terms, bound_actor.cell[1], state), state

    is_continued = jnp.diff(positions, prepend=positions[0]) == 1
    is_continued &= ~actor.memory_layout.is_episode_start(inputs)
    rows = jax.tree.map(
        split_segments, (bound_actor.compute_cell_inputs(inputs), inputs[:, -size:], is_continued)
    )
    _, states = jax.lax.scan(step, rows[1][0], rows)  # each segment starts from its recorded state
    return jnp.concatenate([inputs[:, :-size], states.swapaxes(0, 1).reshape(-1, size)[:row_count]], axis=1)
