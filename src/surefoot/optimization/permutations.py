"""The order in which an update reads the steps of a batch. It needs no random state."""

import math
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from surefoot.core.trajectory import Array

GOLDEN_RATIO = (1 + 5**0.5) / 2
_ROTATIONS_PER_RUN = 1e4 * math.pi  # irrational, so that the updates of a run have different offsets


def create_permutation(
    size: int, progress: Float[Array, ""] | float, xp: ModuleType = np
) -> Int[Array, " n"]:
    """Return i ↦ (a·i + b) mod `size`, where a is coprime to `size` and b depends on the run's `progress`.

    With a near `size`/φ it is a low-discrepancy sequence: any consecutive entries cover the batch evenly.
    """
    stride = round(size / GOLDEN_RATIO)
    while math.gcd(stride, size) > 1:
        stride += 1
    offset = xp.asarray(progress * _ROTATIONS_PER_RUN % 1 * size).astype(np.int64)
    return ((stride * xp.arange(size, dtype=np.int64) + offset) % size).astype(np.int32)
