"""The confidence interval of one limited cost, by the method that its constraint allows.

A sample in which the environment failed counts as the worst case for each of the two bounds.
Samples and results are in the limit's upper form (see `Constraint`).
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.base import IntervalMethod
from surefoot.constraints.limit import Limit
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.statistics import capping, confidence_sequences
from surefoot.statistics.confidence_intervals import Interval, compute_clopper_pearson_interval

if TYPE_CHECKING:
    from jaxtyping import Float

_LENGTH_CAP_FACTOR = 2  # the cap on an undeclared episode length, over the pilot's longest episode


class CostInterval(NamedTuple):
    """The last three fields are those of `CostBounds`."""

    interval: Interval
    cap: float | None = None
    exceedance_probability: float | None = None
    length_cap: int | None = None


def compute_cost_interval(
    data: EvaluationData,
    column: int,
    limit: Limit,
    *,
    observed_max: float,
    alpha: float,
    interim_alpha_fraction: float,
) -> CostInterval:
    """Bound the mean of one cost.

    Args:
        data: The samples.
        column: The cost's column of `EpisodeStatistics.values`.
        limit: The limit on that cost.
        observed_max: The cost's largest value in training, in the limit's units.
        alpha: The probability that the upper bounds are wrong, and likewise the lower bound.
        interim_alpha_fraction: The fraction of `alpha` for bounds that hold at this sample size only.
    """
    match data.get_interval_method(limit):
        case IntervalMethod.CLOPPER_PEARSON:
            return CostInterval(_compute_binomial_interval(data, column, interim_alpha_fraction * alpha))
        case IntervalMethod.BETTING:
            return CostInterval(_compute_betting_interval(data, column, limit, alpha))
        case IntervalMethod.CAPPED_BETTING:
            return _compute_capped_interval(data, column, limit, observed_max, alpha, interim_alpha_fraction)


def _get_values(data: EvaluationData, samples: EpisodeStatistics, column: int) -> Float[np.ndarray, " n"]:
    """Return each episode's statistic or, in a continuing task, each segment's mean per step."""
    return samples.values[:, column] / (samples.lengths if data.step_range else 1)


def _is_ratio(data: EvaluationData, limit: Limit) -> bool:
    """Return True if the limit is on E[total] / E[length] of samples whose length is random."""
    return limit.constraint.is_per_step and not data.step_range


def _compute_binomial_interval(data: EvaluationData, column: int, alpha: float) -> Interval:
    values, failed = _get_values(data, data.samples, column), data.samples.failed
    optimistic = compute_clopper_pearson_interval(np.where(failed, 0, values), alpha)
    pessimistic = compute_clopper_pearson_interval(np.where(failed, 1, values), alpha)
    return pessimistic._replace(lower=optimistic.lower)


def _compute_betting_interval(data: EvaluationData, column: int, limit: Limit, alpha: float) -> Interval:
    """Bound a cost with a known range. The lower bound is the negated upper bound of the negated cost."""
    bounds = limit.constraint.upper_bounds
    assert bounds
    values, failed = _get_values(data, data.samples, column), data.samples.failed

    def compute_upper_bound(signed_values: Float[np.ndarray, " n"], high: float) -> float:
        if not _is_ratio(data, limit):
            return confidence_sequences.compute_upper_bound(
                np.where(failed, high, signed_values), high, alpha
            )
        max_length = data.max_episode_steps or 0
        return confidence_sequences.compute_ratio_upper_bound(
            totals=np.where(failed, high * max_length, signed_values),
            lengths=np.where(failed, max_length, data.samples.lengths),
            get_max_residual=lambda ratio: (high - ratio) * max_length,
            max_ratio=high,
            alpha=alpha,
        )

    low, high = bounds
    return Interval(0.0 - compute_upper_bound(-values, -low), compute_upper_bound(values, high), "betting")


def _compute_capped_interval(
    data: EvaluationData,
    column: int,
    limit: Limit,
    observed_max: float,
    alpha: float,
    interim_alpha_fraction: float,
) -> CostInterval:
    """Bound E[min(cost, cap)] and P(cost > cap), which share `alpha`, for a cost with no known range.

    No finite sample bounds the mean of such a cost (Bahadur and Savage, 1956). The cap is chosen from the
    pilot and from training, so it is independent of the samples.
    """
    samples, pilot, failed = data.samples, data.pilot, data.samples.failed
    values, pilot_values = _get_values(data, samples, column), _get_values(data, pilot, column)
    limit_value = limit.constraint.upper_value
    if limit_value >= 0 and not (values.any() or pilot_values.any() or observed_max):
        method = (
            f"no {'lower' if limit.at_least else 'upper'} bound, as no cost was seen and no range is known"
        )
        return CostInterval(Interval(0.0, math.inf, method))

    if is_ratio := _is_ratio(data, limit):
        lengths, steps_per_sample = samples.lengths, pilot.lengths.mean()
        max_length = data.max_episode_steps or _LENGTH_CAP_FACTOR * int(pilot.lengths.max())
    else:
        lengths, steps_per_sample, max_length = np.ones(len(values), int), 1.0, 1
    if data.step_range:  # training measures a few steps at a time, which vary far more than these means
        min_cap, margin = -math.inf, capping.CONTINUING_CAP_MARGIN
    else:
        min_cap, margin = max(steps_per_sample * observed_max, 0.0), capping.EPISODE_CAP_MARGIN
    cap = capping.choose_cap(pilot_values, steps_per_sample * limit_value, min_cap=min_cap, margin=margin)
    floor = capping.choose_floor(pilot_values)
    if limit_value < 0:  # a floor above the limit would make "violated" true by construction
        floor = min(floor, (1 + capping.EPISODE_CAP_MARGIN) * steps_per_sample * limit_value)
        if not values.any():  # the samples give no scale, and the quantity may count a rare event
            floor = min(floor, -1.0)
    mean_alpha = (1 - capping.EXCEEDANCE_ALPHA_FRACTION) * alpha

    def compute_upper_bound(
        signed_values: Float[np.ndarray, " n"], signed_cap: float, signed_limit: float
    ) -> float:
        # A failed sample gets the length that maximizes total - limit * length, which is the worst case.
        return capping.compute_capped_upper_bound(
            totals=np.where(failed, np.maximum(signed_values, signed_cap), signed_values),
            lengths=np.where(failed, 1 if signed_limit >= 0 else max_length, lengths),
            cap=signed_cap,
            max_length=max_length,
            alpha=mean_alpha,
            interim_alpha=interim_alpha_fraction * mean_alpha,
        )

    lower = 0.0 - compute_upper_bound(-values, -floor, -limit_value)
    upper = compute_upper_bound(values, cap, limit_value)
    low, high = limit.constraint.upper_bounds or (-math.inf, math.inf)
    exceeded = failed | (values > cap) | (lengths > max_length)
    exceedance = compute_clopper_pearson_interval(exceeded, interim_alpha_fraction * (alpha - mean_alpha))
    return CostInterval(
        Interval(max(lower, low), min(upper, high), "betting on the capped mean, plus the excess"),
        cap=cap,
        exceedance_probability=exceedance.upper,
        length_cap=max_length if is_ratio and not data.max_episode_steps else None,
    )
