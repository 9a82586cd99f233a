"""A counter-based random number generator for the tasks' JAX code."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32


def sample_uniform(
    key: PRNGKeyArray, stream_id: Int[Array, ""] | int, shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """Sample 24-bit uniform numbers in [-1, 1) by hashing `key`, `stream_id` and each element's index.

    On a CPU `jax.random` runs a loop for each draw, which would take a third of a task's step time.

    Args:
        key: A JAX random key. It can be reused with another `stream_id`.
        stream_id: Selects one of the key's independent streams.
        shape: The shape of the result.
    """
    first_word, second_word = jax.random.key_data(key)[:2]
    seed = _fmix32(first_word ^ _fmix32(jnp.asarray(stream_id).astype(np.uint32)))
    bits = _fmix32(_fmix32(seed + np.arange(math.prod(shape), dtype=np.uint32)) ^ second_word)
    return ((bits >> 8) * 2.0**-23 - 1).astype(float).reshape(shape)


def _fmix32(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
