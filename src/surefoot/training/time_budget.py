"""Dividing a time limit between training and the final evaluation, from measured rates."""

import collections
import statistics
from dataclasses import dataclass

_RATE_WINDOW_UPDATES = 15
_MAX_EVALUATION_TIME_FRACTION = 0.5  # that the evaluation's minimum size may take from training


class RateTracker:
    """The seconds per step of whole updates, and of their rollouts alone.

    The first update is mostly compilation, so it counts only until there is a second.
    """

    def __init__(self) -> None:
        self.update_count = 0
        self._recent_rates: collections.deque[float] = collections.deque(maxlen=_RATE_WINDOW_UPDATES)
        self._collection_seconds, self._step_count = 0.0, 0

    def record_update(self, step_count: int, seconds: float, collection_seconds: float) -> None:
        if self.update_count == 1:
            self._recent_rates.clear()
            self._collection_seconds, self._step_count = 0.0, 0
        self.update_count += 1
        self._recent_rates.append(seconds / step_count)
        self._collection_seconds += collection_seconds
        self._step_count += step_count

    @property
    def training_seconds_per_step(self) -> float:
        """A median, which a later compilation does not move."""
        return statistics.median_low(self._recent_rates)

    @property
    def collection_seconds_per_step(self) -> float:
        return self._collection_seconds / self._step_count


@dataclass(frozen=True, kw_only=True)
class EvaluationDemand:
    """A run of S steps reserves max(`step_fraction`·S, `min_steps`) steps for each evaluated policy.

    Attributes:
        step_fraction: See above.
        min_steps: See above. They may take at most half of the time.
        required_steps: Of the smallest evaluation that gives a certificate, which may take any of the time.
        seconds_per_step: Of one step of every evaluated policy, summed.
    """

    step_fraction: float
    min_steps: float
    required_steps: float = 0.0
    seconds_per_step: float


def plan_total_steps(
    completed_steps: int, remaining_seconds: float, training_seconds_per_step: float, demand: EvaluationDemand
) -> int:
    """Return the largest total of training steps whose evaluation ends within `remaining_seconds`.

    The result may be below `completed_steps`, and then training must stop.
    """
    seconds = remaining_seconds + completed_steps * training_seconds_per_step
    proportional = seconds / (training_seconds_per_step + demand.step_fraction * demand.seconds_per_step)
    min_seconds = min(demand.min_steps * demand.seconds_per_step, _MAX_EVALUATION_TIME_FRACTION * seconds)
    min_seconds = max(min_seconds, demand.required_steps * demand.seconds_per_step)
    return int(min(proportional, (seconds - min_seconds) / training_seconds_per_step))
