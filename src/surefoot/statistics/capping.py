"""Upper confidence bounds for a cost with no known range, by way of a cap that is fixed in advance."""

import decimal
from typing import TYPE_CHECKING

import numpy as np
import scipy

from surefoot.statistics import confidence_sequences

if TYPE_CHECKING:
    from jaxtyping import Float, Int

# The cap's distance above the limit and above the pilot's values, as a fraction of each. The mean
# over a long run varies far less than an episode's total, and only a few dozen such runs are affordable.
EPISODE_CAP_MARGIN, CONTINUING_CAP_MARGIN = 1.0, 0.25
EXCEEDANCE_ALPHA_FRACTION = 0.1  # of a limit's alpha, for the probability of exceeding the cap
_CAP_DIGITS = 3  # significant digits


def round_up(value: float, digits: int) -> float:
    """Round towards +inf to `digits` significant digits, so that a printed upper bound is still one."""
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(f"{value:.12g}"))


def choose_cap(
    pilot_values: Float[np.ndarray, " pilot"], limit: float, min_cap: float, margin: float
) -> float:
    """Return a cap of at least `limit` and every pilot value. No argument may depend on the samples."""
    # The margin is added to the second largest value, as one outlier of a heavy tail would widen the bound.
    reference = np.sort(pilot_values)[-2:][0]
    above_pilot = reference + max(margin * abs(reference), reference - pilot_values.min())
    return round_up(max(above_pilot, pilot_values.max(), limit + margin * abs(limit), min_cap), _CAP_DIGITS)


def choose_floor(pilot_values: Float[np.ndarray, " pilot"]) -> float:
    """Return the counterpart of the cap for a lower bound: 0 unless a pilot value is negative."""
    return 0.0 if pilot_values.min() >= 0 else -choose_cap(-pilot_values, 0.0, 0.0, EPISODE_CAP_MARGIN)


def compute_capped_upper_bound(
    totals: Float[np.ndarray, " n"],
    lengths: Int[np.ndarray, " n"],
    cap: float,
    max_length: int,
    alpha: float,
    interim_alpha: float,
) -> float:
    """Return an upper confidence bound on E[min(total, cap)] / E[min(length, max_length)].

    The betting bound on that ratio needs no assumption. It is then raised by the observed excess over
    the cap and by an allowance for the excess's sampling error, so that it also covers the uncapped
    mean as far as the samples show its tail:

        max(capped_bound, mean + sqrt((capped_bound - capped_mean)² + allowance²))

    `capped_bound` is the betting bound. `mean` and `capped_mean` are the sample ratios without and with
    the caps.

    Args:
        totals: Each sample's cost.
        lengths: Each sample's length for a cost per step, and otherwise ones.
        cap: Fixed before the samples were drawn. At least 0 if `max_length` is above 1.
        max_length: Fixed likewise; 1 unless the cost is per step.
        alpha: For the betting bound, which holds at every sample size at once.
        interim_alpha: For the allowance, which holds at this sample size only.
    """
    capped_totals, capped_lengths = np.minimum(totals, cap), np.minimum(lengths, max_length)
    if max_length == 1:
        capped_bound = confidence_sequences.compute_upper_bound(
            capped_totals, cap, alpha, confidence_sequences.CAP_BETS
        )
    else:
        capped_bound = confidence_sequences.compute_ratio_upper_bound(
            capped_totals,
            capped_lengths,
            lambda ratio: cap - min(ratio, ratio * max_length),
            cap,
            alpha,
            confidence_sequences.CAP_BETS,
        )
    mean, capped_mean = totals.sum() / lengths.sum(), capped_totals.sum() / capped_lengths.sum()
    excesses = np.maximum(totals - capped_totals - capped_mean * (lengths - capped_lengths), 0)
    allowance = _compute_excess_allowance(excesses, np.abs(totals).sum(), interim_alpha) / lengths.sum()
    return float(max(capped_bound, mean + np.hypot(capped_bound - capped_mean, allowance)))


def _compute_excess_allowance(
    excesses: Float[np.ndarray, " n"], absolute_total: float, alpha: float
) -> float:
    """Return how far the expected sum of `excesses` may lie above the observed sum.

    It moves from the normal bound to the wider Poisson bound, at the effective number of exceedances, as
    the excess comes to dominate `absolute_total`.
    """
    if not (excess_sum := excesses.sum()):
        return 0.0
    effective_count = 1 / ((excesses / excess_sum) ** 2).sum()
    # A single exceedance carries no information on their variance.
    normal = -scipy.special.ndtri(alpha) / np.sqrt(effective_count) * (1 - 1 / effective_count)
    poisson = scipy.special.gammaincinv(effective_count + 1, 1 - alpha) / effective_count - 1
    weight = (excess_sum / max(absolute_total, excess_sum)) ** 2
    return float(excess_sum * (normal + weight * (poisson - normal)))
