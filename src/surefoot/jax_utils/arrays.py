"""Array helpers for the compiled updates."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Shaped

from surefoot.jax_utils.sharding import shard_array

# Bounds on a chunk: its elements bound memory, and its rows the efficiency of matrix products.
CPU_CHUNK_ELEMENTS, MIN_CPU_CHUNK_ROWS, MAX_CPU_CHUNK_ROWS = 2**22, 16, 4096
ACCELERATOR_CHUNK_ELEMENTS, MIN_ACCELERATOR_CHUNK_ROWS, MAX_ACCELERATOR_CHUNK_ROWS = 2**27, 64, 2**19
MIN_FLOAT32_DIVISOR = 1e-35  # its reciprocal is still finite


def is_on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def get_array_module(tree: PyTree) -> ModuleType:
    """Return the module for small computations on `tree`: `jax.numpy` under a trace, and otherwise NumPy."""
    return jnp if is_traced(tree) else np


def to_float64(array: ArrayLike) -> Any:
    """Return a compiled function's result in double precision: on the host, unless it is traced."""
    return get_array_module(array).asarray(array, np.float64)


def is_prng_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def get_unroll_factor(steps: int = 8) -> int:
    """Return the `unroll` of a small loop: `steps` on an accelerator, to save kernel launches, or else 1."""
    return steps if is_on_accelerator() else 1


def get_chunk_row_count(feature_count: int) -> int:
    """Return the number of rows of `feature_count` columns to process at a time."""
    if is_on_accelerator():
        return max(
            MIN_ACCELERATOR_CHUNK_ROWS,
            min(MAX_ACCELERATOR_CHUNK_ROWS, ACCELERATOR_CHUNK_ELEMENTS // feature_count),
        )
    return max(MIN_CPU_CHUNK_ROWS, min(MAX_CPU_CHUNK_ROWS, CPU_CHUNK_ELEMENTS // feature_count))


def map_chunks(
    function: Callable[[PyTree], tuple[PyTree, PyTree]], rows: PyTree, max_row_count: int
) -> tuple[PyTree, PyTree]:
    """Apply `function` to a pytree of arrays, in chunks along their leading axis.

    Args:
        function: Maps a chunk to `(sums, per_row)`. The last chunk is padded with rows of zeros, which must
            contribute nothing to `sums`.
        rows: Arrays with a common leading axis.
        max_row_count: The maximum number of rows in a chunk.

    Returns:
        `sums` added over the chunks, and `per_row` concatenated.
    """
    row_count = len(jax.tree.leaves(rows)[0])
    chunk_count = math.ceil(row_count / max_row_count)
    if chunk_count == 1:
        return function(jax.tree.map(shard_array, rows))
    chunk_size = math.ceil(row_count / chunk_count)

    def split_chunks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, chunk_count * chunk_size - row_count)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(chunk_count, chunk_size, *array.shape[1:])

    sums, per_row = jax.lax.map(
        lambda chunk: function(jax.tree.map(shard_array, chunk)), jax.tree.map(split_chunks, rows)
    )
    return jax.tree.map(lambda array: array.sum(axis=0), sums), jax.tree.map(
        lambda array: flatten_time_axis(array)[:row_count], per_row
    )


def flatten_time_axis(array: Shaped[Array, "T N *rest"]) -> Shaped[Array, " TN *rest"]:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def compute_moments(
    values: Float[Array, "B K"], weights: Float[Array, " B"]
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """Return each column's mean and standard deviation, without overflow. `weights` must sum to 1."""
    mean = (weights[:, None] * values).sum(axis=0)
    centered = jnp.where(weights[:, None] > 0, values - mean, 0)
    max_deviation = jnp.abs(centered).max(axis=0)
    return mean, max_deviation * jnp.sqrt(
        (weights[:, None] * safe_divide(centered, max_deviation) ** 2).sum(axis=0)
    )


def safe_divide(values: Array | np.ndarray, scale: Array | np.ndarray | np.float32) -> Array:
    """Return `values` / `scale` where `scale` is positive, and 0 elsewhere."""
    return values * jnp.where(scale > MIN_FLOAT32_DIVISOR, 1 / scale, 0)


def accumulate_segments(
    initial: Shaped[Array | np.ndarray, "N ..."],
    increments: Shaped[Array, "T N ..."],
    ended: Bool[Array, "T N"],
) -> Shaped[Array, "T+1 N ..."]:
    """Return s₀ = `initial` and sₜ₊₁ = 0 if `ended`ₜ else sₜ + `increments`ₜ, added in that order."""
    if isinstance(increments, np.ndarray):
        return _accumulate_segments_in_numpy(initial, increments, ended)

    def add_row(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        increment, has_ended = row
        return jnp.where(jnp.expand_dims(has_ended, range(1, total.ndim)), 0, total + increment), total

    final, totals = jax.lax.scan(
        add_row, jnp.asarray(initial), (increments, ended), unroll=get_unroll_factor()
    )
    return jnp.concatenate([totals, final[None]])


def _accumulate_segments_in_numpy(initial: Any, increments: np.ndarray, ended: Any) -> Any:
    """Take one `cumsum` for all the segments whose lengths have the same power of 4.

    The differences of a single `cumsum` would carry rounding errors and NaNs into the following segments.
    """
    terms = np.concatenate([initial[None], increments])
    terms[1:][ended] = 0
    columns = np.ascontiguousarray(terms.swapaxes(0, 1))
    flat = columns.reshape(-1, *initial.shape[1:])
    starts = np.flatnonzero(np.concatenate([np.ones_like(ended[:1]), ended]).T)
    lengths = np.diff(starts, append=len(flat))
    buckets = np.frexp(lengths)[1] // 2
    for bucket in np.flatnonzero(np.bincount(buckets[lengths > 1])):
        bucket_starts, bucket_lengths = starts[buckets == bucket, None], lengths[buckets == bucket, None]
        offsets = np.arange(bucket_lengths.max())
        indices, is_inside = bucket_starts + offsets, offsets < bucket_lengths
        flat[indices[is_inside]] = flat.take(indices, axis=0, mode="clip").cumsum(axis=1)[is_inside]
    return columns.swapaxes(0, 1)
