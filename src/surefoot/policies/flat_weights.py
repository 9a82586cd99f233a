"""An Equinox module's weights as one flat float32 vector, on which optimizers and trust regions operate.

`jax.flatten_util.ravel_pytree` is not used: outside `jit` it compiles a program for each leaf shape, and it
provides neither the leaves' stored keys nor writable NumPy views.
"""

from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.core.trajectory import Array
from surefoot.jax_utils.tree_keys import get_leaf_keys


class FlatWeights[Module]:
    """Converts between modules with the structure of `module` and the vector of their P weights.

    Attributes:
        shapes: The shape of each floating-point array by its stored key, in the order of the vector.
        initial_weights: The weights of `module`.
    """

    untraced_attributes = ("initial_weights",)

    def __init__(self, module: Module) -> None:
        arrays, self._static = eqx.partition(module, eqx.is_inexact_array)
        leaves, self._structure = jax.tree.flatten(arrays)
        self.shapes: dict[str, tuple[int, ...]] = {
            key: leaf.shape for key, leaf in zip(get_leaf_keys(arrays), leaves, strict=True)
        }
        self._split_indices = np.cumsum([leaf.size for leaf in leaves])[:-1]
        self.initial_weights: Float[np.ndarray, " P"] = self.flatten(module, np)

    def flatten(self, module: Module, xp: ModuleType = jnp) -> Float[Array, " P"]:
        leaves = jax.tree.leaves(eqx.filter(module, eqx.is_inexact_array))
        return xp.concatenate([xp.asarray(leaf, np.float32).ravel() for leaf in leaves] or [xp.zeros(0)])

    def split_by_key(self, weights: Float[Array, " P"], xp: ModuleType = jnp) -> dict[str, Array]:
        """Return each array by its stored key. With NumPy as `xp`, they are views of `weights`."""
        segments = zip(self.shapes.items(), xp.split(weights, self._split_indices), strict=True)
        return {key: segment.reshape(shape) for (key, shape), segment in segments}

    def unflatten(self, weights: Float[Array, " P"]) -> Module:
        """The inverse of `flatten`."""
        return eqx.combine(
            jax.tree.unflatten(self._structure, self.split_by_key(weights).values()), self._static
        )
