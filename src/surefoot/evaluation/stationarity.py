"""Trend tests. A confidence bound says nothing about later steps or episodes if the cost is still rising."""

from typing import TYPE_CHECKING

import numpy as np

from surefoot.constraints.limit import Limit
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.statistics.power_analysis import MIN_SAMPLES

if TYPE_CHECKING:
    from jaxtyping import Float

SIGNIFICANT_Z_SCORE = 3.0  # standard errors beyond which a difference counts as significant
_MIN_RELATIVE_DRIFT, _MIN_ABSOLUTE_DRIFT = 0.01, 1e-12  # smaller drifts are ignored, even if significant
_TREND_EXTRAPOLATION = 10  # a sequence's trend is extrapolated over this many times the evaluated episodes


def find_nonstationarity(
    data: EvaluationData, name: str, limit: Limit, column: int, values: Float[np.ndarray, " n"]
) -> str | None:
    """Return a description of an upward trend in one cost, or None if the tests find none.

    Args:
        data: The samples.
        name: The limit's name.
        limit: The limit.
        column: The cost's column of the samples.
        values: The cost of each completed sample in the upper form, in the order of collection.
    """
    if data.drifts is not None and data.step_range:
        drifts, (first_step, last_step) = data.drifts[:, column], data.step_range
        if len(drifts) < MIN_SAMPLES:
            return f"Too few resets: {len(drifts)} of at least {MIN_SAMPLES} were evaluated."
        threshold = SIGNIFICANT_Z_SCORE * drifts.std(ddof=1) / np.sqrt(len(drifts))
        if drifts.mean() > max(threshold, _MIN_RELATIVE_DRIFT * abs(values.mean()), _MIN_ABSOLUTE_DRIFT):
            return (
                f"{name} is still {'falling' if limit.at_least else 'rising'} between steps {first_step:,} "
                f"and {last_step:,} after a reset. "
                "Evaluate for more steps, or end the episodes with max_episode_steps."
            )
    elif data.requirements.is_sequence and not data.requirements.period and _trends_above(values, limit):
        return (
            f"{name} {'falls' if limit.at_least else 'rises'} along the environment's sequence of episodes, "
            "and may pass its limit later. "
            "Evaluate the whole sequence, or make reset draw an episode at random from its seed."
        )
    return None


def _trends_above(values: Float[np.ndarray, " n"], limit: Limit) -> bool:
    """Return True if the least-squares slope of `values` is significant and extrapolates above `limit`."""
    if (count := len(values)) < 3:
        return False
    positions = np.arange(count) - (count - 1) / 2
    slope = positions @ values / (positions @ positions)
    slope_error = (values - slope * positions).std(ddof=2) / np.linalg.norm(positions)
    extrapolated = values.mean() + slope * _TREND_EXTRAPOLATION * count
    return bool(slope > SIGNIFICANT_Z_SCORE * slope_error and extrapolated > limit.constraint.upper_value)
