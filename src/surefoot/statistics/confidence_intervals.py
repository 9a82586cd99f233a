"""One-sided confidence bounds on a mean, valid at one sample size that is fixed in advance."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

MIN_T_INTERVAL_SAMPLES = 20


class Interval(NamedTuple):
    """Two one-sided bounds, each wrong with probability at most alpha. An unknown bound is infinite."""

    lower: float
    upper: float
    method: str


def compute_clopper_pearson_interval(outcomes: Shaped[np.ndarray, " n"], alpha: float) -> Interval:
    """Return exact bounds on the mean of Bernoulli `outcomes` (Clopper and Pearson, 1934).

    With k successes in n trials, the lower bound is the `alpha` quantile of Beta(k, n - k + 1), and the
    upper bound the 1 - `alpha` quantile of Beta(k + 1, n - k).
    """
    successes, failures = outcomes.sum(), len(outcomes) - outcomes.sum()
    lower = scipy.special.betaincinv(successes, failures + 1, alpha) if successes else 0.0
    upper = scipy.special.betaincinv(successes + 1, failures, 1 - alpha) if failures else 1.0
    return Interval(float(lower), float(upper), "exact binomial")


def compute_skew_corrected_t_interval(values: Float[np.ndarray, " n"], alpha: float) -> Interval:
    """Return Student's t bounds, widened on the side of the longer tail (after Johnson, 1978).

    On that side the quantile q grows by |skew| (2 q^2 + 1) / (3 sqrt(n)). This is twice the first
    Cornish-Fisher term, as a sample that misses the tail understates the skew as well as the mean. The
    bounds are approximate: they assume that `values` show the tail.
    """
    count, mean, method = len(values), values.mean(), "Student's t, corrected for skew"
    if count < MIN_T_INTERVAL_SAMPLES:
        return Interval(-np.inf, np.inf, method)
    std, quantile = values.std(ddof=1), scipy.special.stdtrit(count - 1, 1 - alpha)
    skew = np.mean(((values - mean) / std) ** 3) if std else 0.0
    correction = skew * (2 * quantile**2 + 1) / (3 * np.sqrt(count))
    standard_error = std / np.sqrt(count)
    lower = mean - (quantile + max(-correction, 0)) * standard_error
    upper = mean + (quantile + max(correction, 0)) * standard_error
    return Interval(float(lower), float(upper), method)
