"""A betting lower bound on a mean, from sums that can be accumulated over a stream of samples.

If each sample x_i >= -k has a conditional mean of at most m given the earlier ones, then
Π (x_i + k) / (m + k) is a nonnegative supermartingale: the wealth from betting 1 / (m + k) on each x_i - m.
By Markov's inequality it reaches 1 / alpha with probability at most alpha, which solves to

    m >= alpha^(1/n) · geometric_mean(x_i + k) - k

A sample enters through its logarithm, so a heavy upper tail cannot make the bound wrong. Several offsets k
share alpha by a union bound.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float


class GeometricMeanBound:
    """The bound for G offsets, each of which may have its own version of the samples.

    Args:
        offsets: Each k, above 0, fixed before the samples.
        alpha_fractions: The fraction of alpha for each, likewise fixed. They sum to at most 1.
    """

    def __init__(self, offsets: Float[np.ndarray, " G"], alpha_fractions: Float[np.ndarray, " G"]) -> None:
        self._offsets, self._alpha_fractions = offsets, alpha_fractions
        self._log_sums, self._count = np.zeros(len(offsets)), 0

    def add_samples(self, samples: Float[np.ndarray, "n G"] | Float[np.ndarray, "n 1"]) -> None:
        with np.errstate(divide="ignore"):
            self._log_sums += np.log1p(samples / self._offsets).sum(axis=0)
        self._count += len(samples)

    def compute_bounds(self, alpha: float, sample_count: int | None = None) -> Float[np.ndarray, " G"]:
        """Return each offset's bound or, given `sample_count`, its prediction for that many samples."""
        log_alphas = np.log(alpha * self._alpha_fractions)
        exponents = self._log_sums / self._count + log_alphas / (sample_count or self._count)
        return self._offsets * np.expm1(exponents)
