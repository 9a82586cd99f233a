"""Safety-Gymnasium's pseudo-lidar, which detects objects' centers without occlusion."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

LIDAR_BIN_COUNT = 16
# A polynomial p with arctan(r) ≈ r·p(r²) on [0, 1]; the coefficients are in order of decreasing degree.
_ARCTAN_SERIES = np.polynomial.Chebyshev.interpolate(lambda u: np.arctan(u**0.5) / u**0.5, 10, domain=[0, 1])
_ARCTAN_COEFFICIENTS = _ARCTAN_SERIES.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def read_lidar(
    x: Float[Array, " objects"], y: Float[Array, " objects"], max_distance: float
) -> Float[Array, " bins"]:
    """Return each angular bin's maximum intensity over objects at (`x`, `y`) in the robot's frame.

    An object's intensity is s = max(0, 1 − distance / max_distance). At the angle (k + φ)·2π / bins, with k
    an integer and 0 ≤ φ < 1, it contributes s to bin k, φ·s to bin k + 1 and (1 − φ)·s to bin k − 1.
    """
    intensities = jnp.maximum(0, 1 - jnp.sqrt(x**2 + y**2) / max_distance)
    angles_in_bins = _approximate_arctan2(y, x) * (LIDAR_BIN_COUNT / (2 * np.pi))
    offsets = jnp.abs(angles_in_bins[:, None] - (np.arange(LIDAR_BIN_COUNT) + 0.5))
    circular_offsets = jnp.minimum(offsets, jnp.abs(LIDAR_BIN_COUNT - offsets))
    return (intensities[:, None] * jnp.clip(1.5 - circular_offsets, 0, 1)).max(axis=0)


def _approximate_arctan2(y: Array, x: Array) -> Array:
    """arctan2(y, x) to within 1e-9. XLA vectorizes a polynomial, but not its call of the library function."""
    is_steep = jnp.abs(y) > jnp.abs(x)
    ratio = jnp.minimum(jnp.abs(x), jnp.abs(y)) / jnp.maximum(jnp.maximum(jnp.abs(x), jnp.abs(y)), 1e-30)
    angle = ratio * functools.reduce(lambda total, term: total * ratio**2 + term, _ARCTAN_COEFFICIENTS)
    angle = jnp.where(is_steep, np.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(x < 0, np.pi - angle, angle), y)
