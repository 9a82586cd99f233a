"""Array functions that NumPy runs when a policy acts, and that JAX traces for training and export."""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.core.trajectory import Array


def get_namespace(*arrays: Array | None) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and array is not None and not isinstance(array, np.generic):
            return array.__array_namespace__()
    return np


def to_constant(value: float) -> Float[np.ndarray, ""]:
    """Return a float32 array of rank 0. As an operand of NumPy it takes half the time of a Python float."""
    return np.array(value, np.float32)


def log_softmax(logits: Float[Array, "... M"]) -> Float[Array, "... M"]:
    xp = get_namespace(logits)
    # The result does not depend on the shift. `floor` has no gradient, so JAX does not differentiate `max`.
    shifted = logits - xp.floor(logits.max(axis=-1, keepdims=True))
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
