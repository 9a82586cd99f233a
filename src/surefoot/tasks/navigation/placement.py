"""Rejection sampling of object positions, so that no two objects' keep-out discs overlap."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.tasks.hash_random import sample_uniform

# Safety-Gymnasium's limits: candidates for one object, and attempts at a whole layout or at a new goal.
CANDIDATES_PER_OBJECT = 100
MAX_ATTEMPTS = 10_000
# Goal candidates per loop iteration. On an accelerator each iteration synchronizes with the host.
CPU_CANDIDATE_BATCH_SIZE, ACCELERATOR_CANDIDATE_BATCH_SIZE = 8, 128
# Each use of a key has its own stream ids. The first two are bases, to which the attempt count is added.
LAYOUT_STREAM_BASE, RESAMPLE_STREAM_BASE = 0, MAX_ATTEMPTS
POSE_STREAM, BUTTON_STREAM = 2 * MAX_ATTEMPTS, 2 * MAX_ATTEMPTS + 1

# The attempt count, the sampled positions, and whether they are valid.
type _LoopState = tuple[Int[Array, ""], Float[Array, "..."], Bool[Array, ""]]


def sample_layout(
    key: PRNGKeyArray, extent: float, keepouts: Float[np.ndarray, " objects"]
) -> Float[Array, "objects 2"]:
    """Place objects in order, each uniformly among the positions that are clear of the earlier ones.

    The layout restarts if all `CANDIDATES_PER_OBJECT` candidates of an object are rejected.

    Args:
        key: A JAX random key.
        extent: Every keep-out disc lies within [-extent, extent]².
        keepouts: The radius of each object's keep-out disc.
    """
    object_count = len(keepouts)
    radii = jnp.asarray(keepouts)
    unplaced = jnp.full((object_count, 2), jnp.inf)

    def attempt_layout(state: _LoopState) -> _LoopState:
        attempt_count, _, _ = state
        shape = object_count, 2, CANDIDATES_PER_OBJECT
        samples = sample_uniform(key, LAYOUT_STREAM_BASE + attempt_count, shape)

        def place_object(positions: Array, index: Array) -> tuple[Array, Array]:
            candidates = samples[index] * (extent - radii[index])
            position, is_valid = _find_first_valid(candidates, positions, radii + radii[index])
            return positions.at[index].set(position), is_valid

        positions, is_valid = jax.lax.scan(place_object, unplaced, jnp.arange(object_count))
        return attempt_count + 1, positions, is_valid.all()

    return jax.lax.while_loop(_should_retry, attempt_layout, (jnp.array(0), unplaced, jnp.array(False)))[1]


def resample_position(
    key: PRNGKeyArray,
    position: Float[Array, " 2"],
    *,
    requested: Bool[Array, ""],
    half_width: float,
    obstacles: Float[Array, "objects 2"],
    min_distances: Float[np.ndarray, " objects"],
) -> tuple[Float[Array, " 2"], Bool[Array, ""]]:
    """If `requested`, sample a point of [-half_width, half_width]² at least `min_distances` from `obstacles`.

    `requested` is part of the loop's condition, so under `vmap` nothing is sampled on a step in which no
    environment requests it.

    Returns:
        The new point, or `position` if none was requested; and False if `MAX_ATTEMPTS` candidates all failed.
    """
    batch_size = ACCELERATOR_CANDIDATE_BATCH_SIZE if is_on_accelerator() else CPU_CANDIDATE_BATCH_SIZE

    def attempt_batch(state: _LoopState) -> _LoopState:
        attempt_count, _, _ = state
        candidates = sample_uniform(key, RESAMPLE_STREAM_BASE + attempt_count, (2, batch_size)) * half_width
        return attempt_count + batch_size, *_find_first_valid(
            candidates, obstacles, jnp.asarray(min_distances)
        )

    return jax.lax.while_loop(_should_retry, attempt_batch, (jnp.array(0), position, ~requested))[1:]


def _should_retry(state: _LoopState) -> Bool[Array, ""]:
    attempt_count, _, is_valid = state
    return ~is_valid & (attempt_count < MAX_ATTEMPTS)


def _find_first_valid(
    candidates: Float[Array, "2 candidates"],
    obstacles: Float[Array, "objects 2"],
    min_distances: Float[Array, " objects"],
) -> tuple[Float[Array, " 2"], Bool[Array, ""]]:
    squared_distances = (candidates[0] - obstacles[:, :1]) ** 2 + (candidates[1] - obstacles[:, 1:]) ** 2
    is_valid = (squared_distances >= min_distances[:, None] ** 2).all(axis=0)
    return candidates[:, is_valid.argmax()], is_valid.any()
