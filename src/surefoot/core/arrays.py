"""Array helpers that take `xp`, which is `numpy` or `jax.numpy`, and import no JAX."""

from types import ModuleType

import numpy as np

from surefoot.core.trajectory import Array


def divide_or_zero(numerator: Array, denominator: Array, xp: ModuleType = np) -> Array:
    """Return the quotient where `denominator` is positive, and 0 elsewhere."""
    is_positive = denominator > 0
    return xp.where(is_positive, numerator / xp.where(is_positive, denominator, 1), 0)
