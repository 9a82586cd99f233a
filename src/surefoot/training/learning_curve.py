"""Warnings about a finished run, from its logged metrics. It imports no JAX, as reports use it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

type MetricsHistory = Sequence[Mapping[str, Any]]  # the decoded rows of metrics.jsonl, one per update

_SEGMENT_COUNT = 5  # of equal numbers of updates
_Z_SCORE = 2.5  # standard errors by which two segments' returns must differ
# The last segment's gain is material above this fraction of the whole run's gain, or of the final |return|.
_MIN_FRACTION_OF_GAIN, _MIN_FRACTION_OF_RETURN = 0.05, 0.1
_MIN_EARLIER_TERMINATED_FRACTION, _MAX_FINAL_TERMINATED_FRACTION = 0.5, 0.25
_MIN_SEGMENT_EPISODES = 10


class _Mean(NamedTuple):
    value: float
    standard_error: float

    def exceeds(self, other: _Mean) -> bool:
        """Whether the difference is significant. It is not if either mean is NaN."""
        return bool(self.value - other.value > _Z_SCORE * np.hypot(self.standard_error, other.standard_error))


def find_training_warnings(metrics: MetricsHistory) -> list[str]:
    """Return a sentence if the return was still rising, and one if episodes had stopped terminating."""
    edges = np.linspace(0, len(metrics), _SEGMENT_COUNT + 1).astype(int)
    segments = [metrics[start:stop] for start, stop in itertools.pairwise(edges)]
    warnings = _describe_timeouts(segments), _describe_improvement(segments)
    return [warning for warning in warnings if warning]


def _describe_improvement(segments: list[MetricsHistory]) -> str | None:
    first, previous, last = (_estimate_return(segments[index]) for index in (0, -2, -1))
    thresholds = _MIN_FRACTION_OF_GAIN * (last.value - first.value), _MIN_FRACTION_OF_RETURN * abs(last.value)
    if not (last.exceeds(previous) and last.value - previous.value > np.nanmin(thresholds)):
        return None
    return (
        f"The return was still improving: {last.value:.4g} over the last fifth of training, against "
        f"{previous.value:.4g} over the fifth before. Resume with more steps."
    )


def _describe_timeouts(segments: list[MetricsHistory]) -> str | None:
    """Survival tasks also stop terminating, so episodes that terminated must have had the higher return."""
    final_fraction, final_return = _get_terminated_fraction(segments[-1]), _estimate_return(segments[-1])
    if not final_fraction <= _MAX_FINAL_TERMINATED_FRACTION:
        return None
    for segment in reversed(segments[:-1]):
        fraction = _get_terminated_fraction(segment)
        earlier_return = _estimate_mean(segment, "terminated_return", "terminated_episodes")
        if fraction >= _MIN_EARLIER_TERMINATED_FRACTION and earlier_return.exceeds(final_return):
            return (
                f"Episodes have stopped finishing the task: {1 - final_fraction:.0%} are now truncated, "
                f"against {1 - fraction:.0%} earlier in training. Those that terminated returned "
                f"{earlier_return.value:.4g}, and the return is now {final_return.value:.4g}. The policy may "
                "be avoiding a cost by waiting: check the limits, or penalize the truncation."
            )
    return None


def _get_terminated_fraction(rows: MetricsHistory) -> float:
    count = sum(row.get("episodes", 0) for row in rows)
    terminated_count = sum(row.get("terminated_episodes", 0) for row in rows)
    return terminated_count / count if count >= _MIN_SEGMENT_EPISODES else np.nan


def _estimate_return(rows: MetricsHistory) -> _Mean:
    """An update without a new sample repeats the latest estimate, so such updates get no weight."""
    key = "deterministic_episodes" if any("deterministic_episodes" in row for row in rows) else "episodes"
    return _estimate_mean(rows, "return", key if any(row.get(key) for row in rows) else None)


def _estimate_mean(rows: MetricsHistory, key: str, weight_key: str | None) -> _Mean:
    """Return the weighted mean of `key`, with the standard error that the spread between updates gives."""
    rows = [row for row in rows if row.get(key) is not None and (not weight_key or row.get(weight_key))]
    if len(rows) < 2:
        return _Mean(np.nan, np.nan)
    values = np.array([row[key] for row in rows])
    weights = np.array([row[weight_key] if weight_key else 1 for row in rows])
    mean = np.average(values, weights=weights)
    return _Mean(mean, np.sqrt(np.average((values - mean) ** 2, weights=weights) / (len(rows) - 1)))
