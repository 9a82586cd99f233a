"""The return and each limited quantity, as discounted sums of per-step increments.

| Quantity                  | Increment                                         |
|---------------------------|---------------------------------------------------|
| total or discounted cost  | the cost                                          |
| cost per step, limit d    | cost - d, as E[C] / E[T] <= d iff E[C - dT] <= 0  |
| P(total > threshold)      | the change of the indicator                       |
| length                    | 1, to convert the second row's bounds to a ratio  |

Shapes: K signals, N steps, n episodes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.base import Range
from surefoot.constraints.limit import Limit, Limits
from surefoot.core.errors import BadInput, format_name_suggestion
from surefoot.offline.dataset import Batch, Dataset
from surefoot.offline.kernels import compute_cumulative_sums
from surefoot.statistics.capping import round_up

if TYPE_CHECKING:
    from jaxtyping import Float

RETURN_INDEX, LENGTH_INDEX = 0, -1
#: An unknown range is the pilot's, extended on each side by its width times min(1, this / pilot size).
FULL_MARGIN_PILOT_SIZE = 30
#: The pilot's range omits a tail that has at most this fraction of its episodes and of their mean absolute
#: deviation. Its extremes grow with its size, and each uncovered episode is charged the end of the range.
NEGLIGIBLE_TAIL_FRACTION = 0.01
_RANGE_DIGITS = 4
_RANGE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Signal:
    """One quantity whose mean over episodes is estimated.

    Attributes:
        name: For messages.
        values: The value at each row of the dataset, or None for 1.
        discount: The discount per step.
        offset: Subtracted from each value.
        threshold: If not None, the quantity is the indicator that the total exceeds it.
        known_range: The range of the quantity, if it is known.
        min_range: An unknown range is extended to include this one.
    """

    name: str
    values: Float[np.ndarray, " N"] | None
    discount: float = 1.0
    offset: float = 0.0
    threshold: float | None = None
    known_range: Range | None = None
    min_range: Range | None = None

    def compute_increments(self, batch: Batch) -> Float[np.ndarray, " N"]:
        if self.values is None:
            return np.ones(len(batch.rows))
        values = self.values[batch.rows].astype(float) - self.offset
        if self.threshold is None:
            return values
        indicators = (compute_cumulative_sums(batch.offsets, values) > self.threshold).astype(float)
        return indicators - np.roll(indicators, 1) * (batch.times > 0)

    def choose_range(self, pilot_totals: Float[np.ndarray, " n"]) -> Range:
        """Return the range to which totals are clipped. The pilot is not evaluated, so it may set it."""
        if self.known_range:
            return self.known_range
        lowest, highest = -_find_trimmed_max(-pilot_totals), _find_trimmed_max(pilot_totals)
        margin = (highest - lowest or abs(highest)) * min(1, FULL_MARGIN_PILOT_SIZE / len(pilot_totals))
        low = max(lowest - margin, 0.0) if lowest >= 0 else lowest - margin
        high = min(highest + margin, 0.0) if highest <= 0 else highest + margin
        min_low, min_high = self.min_range or (low, high)
        return 0.0 - round_up(-min(low, min_low), _RANGE_DIGITS), round_up(max(high, min_high), _RANGE_DIGITS)

    def validate_totals(self, totals: Float[np.ndarray, " n"], batch: Batch, data: Dataset) -> None:
        if not self.known_range:
            return
        low, high = self.known_range
        tolerance = _RANGE_TOLERANCE * max(abs(low), abs(high))
        if (is_outside := (totals < low - tolerance) | (totals > high + tolerance)).any():
            episode = np.searchsorted(data.offsets, batch.rows[batch.offsets[is_outside.argmax()]])
            raise BadInput(
                f"In episode {data.episode_ids[episode]}, {self.name} is {totals[is_outside.argmax()]:g}, "
                f"which is outside its declared range {low:g}..{high:g}."
            )


class SignalSteps(NamedTuple):
    """The signals of a batch.

    Attributes:
        increments: Each step's increment, not discounted.
        discounts: γ^t.
        earlier_sums: The discounted sum of the increments before each step.
        totals: Each episode's discounted sum.
    """

    increments: Float[np.ndarray, "K N"]
    discounts: Float[np.ndarray, "K N"]
    earlier_sums: Float[np.ndarray, "K N"]
    totals: Float[np.ndarray, "K n"]

    @staticmethod
    def compute(signals: list[Signal], batch: Batch) -> SignalSteps:
        increments = np.array([signal.compute_increments(batch) for signal in signals])
        times = np.arange(batch.times.max() + 1)
        discounts = np.array([(signal.discount**times)[batch.times] for signal in signals])
        discounted = increments * discounts
        sums = np.array([compute_cumulative_sums(batch.offsets, row) for row in discounted])
        return SignalSteps(increments, discounts, sums - discounted, sums[:, batch.last_steps])


def create_signals(
    data: Dataset, limits: Limits, *, discount: float, return_discount: float, max_length: int | None
) -> list[Signal]:
    """Return the return, one signal for each limit, and then the length if a limit is per step."""
    known_range = data.return_range if return_discount == 1 else None
    signals = [Signal("the return", data.rewards, return_discount, known_range=known_range)]
    signals += [_create_limit_signal(name, x, data, discount, max_length) for name, x in limits.items()]
    if any(limit.constraint.is_per_step for limit in limits.values()):
        signals.append(Signal("the length", None, known_range=(0, max_length) if max_length else None))
    return signals


def _find_trimmed_max(totals: Float[np.ndarray, " n"]) -> float:
    """Return the smallest of `totals` above which the tail is negligible. A rare, large value is not."""
    descending = np.sort(totals)[::-1]
    tail = descending[: int(NEGLIGIBLE_TAIL_FRACTION * len(totals)) + 1]
    excesses = tail.cumsum() - tail * np.arange(1, len(tail) + 1)
    max_excess = NEGLIGIBLE_TAIL_FRACTION * np.abs(totals - descending[len(totals) // 2]).sum()
    return float(tail[max(int(np.count_nonzero(excesses <= max_excess)) - 1, 0)])


def _create_limit_signal(
    name: str, limit: Limit, data: Dataset, discount: float, max_length: int | None
) -> Signal:
    if (cost := limit.cost or name) not in data.costs:
        suggestion = format_name_suggestion(cost, data.costs) or "Name its column in costs=."
        raise BadInput(f"The limit {name!r} reads the cost {cost!r}, which the log lacks. {suggestion}")
    values, constraint, value = data.costs[cost], limit.constraint, limit.value
    if constraint.is_indicator:
        return Signal(name, values, threshold=constraint.exceedance_threshold, known_range=(0.0, 1.0))
    if not constraint.is_per_step:
        min_range = (value - abs(value), value + abs(value))  # so that clipping cannot decide the verdict
        step_discount = constraint.get_step_discount(discount)
        return Signal(name, values, step_discount, known_range=limit.bounds, min_range=min_range)
    known_range = None
    if limit.bounds and max_length:
        low, high = (bound - value for bound in limit.bounds)
        known_range = min(low, low * max_length), max(high, high * max_length)
    name = f"the total of {name} less {value:g} per step"
    return Signal(name, values, offset=value, known_range=known_range, min_range=(-abs(value), abs(value)))
