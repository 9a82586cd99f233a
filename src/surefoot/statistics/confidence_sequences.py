"""Betting confidence sequences: bounds on the mean of bounded samples that hold at every sample size.

To test that values y_i >= 0 have a mean of at most m, bet a fraction λ of the wealth on each:

    W_n(m) = Σ_λ w_λ Π_i (1 - λ + λ y_i / m)

Under that hypothesis W_n is a nonnegative supermartingale with W_0 <= 1, so by Ville's inequality it ever
reaches 1 / alpha with probability at most alpha. The lower bound is the largest m that is rejected
(Waudby-Smith and Ramdas, 2024, "Estimating means of bounded random variables by betting").
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int

BETS = 0.5 ** np.arange(14)  # the grid of λ
# w = 1 / (k (k + 1)). Half is on λ = 1, which is optimal where the range is much wider than the spread.
_LOG_WEIGHTS = -np.log(np.arange(1, 15) * np.arange(2, 16))
# Roots are searched for this far inside their bracket, relative to its width, as W is singular at its end.
_BRACKET_MARGIN = 1e-9
_ROOT_TOLERANCE = 1e-14
_MAX_CHUNK_ELEMENTS = 16_000  # bets times payoffs in one array operation, which bounds the memory


class BetMixture(NamedTuple):
    """Betting fractions λ, and the logarithm of the initial wealth on each. The wealth sums to at most 1."""

    bets: Float[np.ndarray, " bets"]
    log_weights: Float[np.ndarray, " bets"]

    def compute_log_wealth(self, payoffs: Float[np.ndarray, " n"], counts: Int[np.ndarray, " n"]) -> float:
        """Return log W, where the payoff y / m took the value `payoffs[i]` in `counts[i]` samples."""
        chunk_size = max(_MAX_CHUNK_ELEMENTS // max(len(payoffs), 1), 1)
        log_wealths = np.concatenate(
            [
                (counts * compute_log_growth(payoffs, self.bets[start : start + chunk_size, None])).sum(
                    axis=1
                )
                for start in range(0, len(self.bets), chunk_size)
            ]
        )
        return float(np.logaddexp.reduce(log_wealths + self.log_weights))


RANGE_BETS = BetMixture(BETS, _LOG_WEIGHTS)
# Unlike the end of a declared range, a cap is reached by a heavy tail, and one such sample zeroes λ = 1.
CAP_BETS = BetMixture(
    np.array([0.97, 0.8, *BETS[1:]]), np.log([0.3, 0.3, *(0.8 / np.arange(2, 15) / np.arange(3, 16))])
)


def compute_lower_bound(
    values: Float[np.ndarray, " n"], low: float, alpha: float, mixture: BetMixture = RANGE_BETS
) -> float:
    """Return a bound that exceeds the mean with probability at most `alpha`, given `values` >= `low`."""
    shifted, counts = np.unique(np.maximum(values - low, 0), return_counts=True)
    if not (mean := (shifted * counts).sum() / max(len(values), 1)):
        return float(low)

    def compute_log_excess_wealth(mean_fraction: float) -> float:
        return mixture.compute_log_wealth(shifted / (mean_fraction * mean), counts) + np.log(alpha)

    mean_fraction = 0.0
    if compute_log_excess_wealth(_BRACKET_MARGIN) > 0:
        mean_fraction = _find_root(compute_log_excess_wealth, _BRACKET_MARGIN, 1, _ROOT_TOLERANCE)
    return float(low + mean * mean_fraction)


def compute_upper_bound(
    values: Float[np.ndarray, " n"], high: float, alpha: float, mixture: BetMixture = RANGE_BETS
) -> float:
    """Return a bound that is below the mean with probability at most `alpha`, given `values` <= `high`."""
    return -compute_lower_bound(-values, -high, alpha, mixture)


def compute_log_growth(
    payoffs: Float[np.ndarray, " n"], bet: float | Float[np.ndarray, "bets 1"]
) -> Float[np.ndarray, "*bets n"]:
    """Return log(1 - λ + λ y / m) for `payoffs` y / m and the `bet` λ."""
    with np.errstate(divide="ignore"):
        return np.log1p(bet * (payoffs - 1))


def compute_log_wealth(log_wealths: Float[np.ndarray, " bets"]) -> float:
    """Return log W, given the log of the product for each of `BETS`."""
    return float(np.logaddexp.reduce(log_wealths + _LOG_WEIGHTS))


def compute_ratio_upper_bound(
    totals: Float[np.ndarray, " n"],
    lengths: Int[np.ndarray, " n"],
    get_max_residual: Callable[[float], float],
    max_ratio: float,
    alpha: float,
    mixture: BetMixture = RANGE_BETS,
) -> float:
    """Return an upper confidence bound on E[total] / E[length].

    A candidate ratio m is rejected by betting against E[total - m * length] >= 0.

    Args:
        totals: Each episode's total.
        lengths: Each episode's length.
        get_max_residual: Maps m to the largest possible value of `total - m * length`.
        max_ratio: The largest possible ratio.
        alpha: The probability that the bound is wrong.
        mixture: The bets.
    """
    pairs, counts = np.unique(totals + 1j * lengths, return_counts=True)

    def compute_log_excess_wealth(ratio: float) -> float:
        payoffs = np.maximum(1 - (pairs.real - ratio * pairs.imag) / get_max_residual(ratio), 0)
        return mixture.compute_log_wealth(payoffs, counts) + np.log(alpha)

    estimate = totals.sum() / lengths.sum()
    # `get_max_residual` may change its slope at 0, so the two sides are searched separately.
    for end in (0.0, max_ratio) if estimate < 0 < max_ratio else (max_ratio,):
        inner_end = end - _BRACKET_MARGIN * (end - estimate)
        if estimate < inner_end < end and compute_log_excess_wealth(inner_end) > 0:
            tolerance = _ROOT_TOLERANCE * (end - estimate)
            return _find_root(compute_log_excess_wealth, estimate, inner_end, tolerance)
    return float(max_ratio)


def _find_root(function: Callable[[float], float], low: float, high: float, tolerance: float) -> float:
    from scipy.optimize import brentq  # slow to import

    return float(brentq(function, low, high, xtol=tolerance))
