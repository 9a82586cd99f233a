"""One-sided betting bounds on a policy's mean outcome, from doubly robust scores of logged episodes.

An outcome Y of an episode is shifted and clipped to [0, width]. Its score is X = w·Y + B, where w is the
episode's importance weight and B the truncated control variate of `kernels.compute_control_variates`. Then

    E_μ[X] <= E_π[Y]    and    X >= -reserve,

whatever the weights, the overlap and the value model are. An episode that only π can produce counts as
Y = 0, the worst case. Those two facts are all that `GeometricMeanBound` needs. An upper bound is the lower
bound of the negated outcome.

Shapes: K signals, N steps, n episodes, G reserves.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from surefoot.constraints.base import Range
from surefoot.offline.dataset import Batch
from surefoot.offline.distributions import SupportPoints
from surefoot.offline.kernels import compute_control_variates
from surefoot.offline.signals import SignalSteps
from surefoot.statistics.geometric_mean_bound import GeometricMeanBound

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

#: The reserves that the pilot chooses from, as multiples of the outcome's width.
PILOT_RESERVES = 2.0 ** np.array([-12, -10, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10])
#: The test uses these multiples of the pilot's choice, with these fractions of alpha. More are larger, as
#: a pilot underestimates the tail of the weights.
RESERVE_MULTIPLES = np.array([1 / 3, 1, 2.5, 7, 25])
RESERVE_ALPHA_FRACTIONS = np.array([0.08, 0.45, 0.3, 0.12, 0.05])
#: The bet's offset exceeds the lowest score by this factor, so that no episode loses all the wealth.
OFFSET_FACTOR = 1.1


class BoundTest(NamedTuple):
    """A quantity to bound from below.

    | `kind`     | Quantity                                                    |
    |------------|-------------------------------------------------------------|
    | "mean"     | sign · E_π[signal]                                          |
    | "gain"     | sign · (E_π[signal] - E_μ[signal])                          |
    | "in_range" | P_π(the signal is within its range, and the log covers π)   |
    | "coverage" | P_π(the log covers π)                                       |
    """

    kind: Literal["mean", "gain", "in_range", "coverage"]
    signal: int = 0
    sign: float = 1.0


COVERAGE_TEST = BoundTest("coverage")


class ControlVariateInputs(NamedTuple):
    """What `compute_control_variates` needs of a batch. The values are those of each signal."""

    points: SupportPoints
    is_supported: Bool[np.ndarray, " N"]
    point_values: Sequence[Float[np.ndarray, "N M"]]
    action_values: Float[np.ndarray, "K N"]
    state_values: Float[np.ndarray, "K N"]


class WeightedBatch(NamedTuple):
    """A batch under one policy. `capped_weights` are each episode's, truncated for point estimates."""

    batch: Batch
    steps: SignalSteps
    weights: Float[np.ndarray, " N"]
    capped_weights: Float[np.ndarray, " n"]
    control: ControlVariateInputs | None


class RunningMean:
    """The mean of a stream of values, and its standard error."""

    def __init__(self) -> None:
        self.count, self.mean, self._squared_deviations = 0, 0.0, 0.0

    def add_values(self, values: Float[np.ndarray, " n"]) -> None:
        difference, count = float(values.mean()) - self.mean, self.count + len(values)
        self._squared_deviations += len(values) * (float(values.var()) + difference**2 * self.count / count)
        self.count, self.mean = count, self.mean + difference * len(values) / count

    @property
    def standard_error(self) -> float:
        return float(np.sqrt(self._squared_deviations / max(self.count - 1, 1) / self.count))


class BoundAccumulator:
    """Accumulates the scores of `test`.

    Args:
        test: The quantity.
        signal_range: The range to which the signal's totals are clipped.
        reserve: The pilot's choice, as a multiple of the outcome's width; or None to try `PILOT_RESERVES`.

    Attributes:
        scores: The mean of the scores at the largest reserve, which estimates the quantity less its floor.
    """

    def __init__(self, test: BoundTest, signal_range: Range, reserve: float | None) -> None:
        self._test, self._signal_range = test, signal_range
        self._floor, top = sorted(test.sign * bound for bound in signal_range)
        if test.kind in ("in_range", "coverage"):
            self._floor, top = 0.0, 1.0
        self._width = top - self._floor or 1.0
        self._reserves = self._width * (PILOT_RESERVES if reserve is None else reserve * RESERVE_MULTIPLES)
        lowest_scores = self._reserves + (self._width if test.kind == "gain" else 0.0)
        fractions = np.ones(len(PILOT_RESERVES)) if reserve is None else RESERVE_ALPHA_FRACTIONS
        self._bound = GeometricMeanBound(OFFSET_FACTOR * lowest_scores, fractions)
        self.scores, self._excesses = RunningMean(), RunningMean()

    def add_batch(self, weighted: WeightedBatch) -> None:
        test, totals = self._test, weighted.steps.totals[self._test.signal]
        if test.kind in ("in_range", "coverage"):
            is_in_range = (self._signal_range[0] <= totals) & (totals <= self._signal_range[1])
            outcomes = unclipped = (is_in_range | (test.kind == "coverage")).astype(float)
        else:
            unclipped = test.sign * totals - self._floor
            outcomes = np.clip(unclipped, 0, self._width)
        logged_weight = float(test.kind == "gain")
        scores = ((weighted.weights[weighted.batch.last_steps] - logged_weight) * outcomes)[:, None]
        if weighted.control:
            scores = scores + self._compute_control_variates(weighted, weighted.control)
        self._bound.add_samples(scores)
        self.scores.add_values(scores[:, -1])
        self._excesses.add_values(
            np.maximum((weighted.capped_weights - logged_weight) * (outcomes - unclipped), 0)
        )

    def compute_bound(self, alpha: float, episode_count: int | None = None) -> float:
        """Return the lower bound or, for a pilot, its prediction for `episode_count` episodes.

        It is proved for the clipped signal. It is then lowered by what clipping is seen to hide, with an
        allowance for that estimate's error.
        """
        bound = float(self._bound.compute_bounds(alpha, episode_count).max())
        bound = max(bound, -self._width) if self._test.kind == "gain" else self._floor + max(bound, 0.0)
        return bound - self._excesses.mean + float(ndtri(alpha)) * self._excesses.standard_error

    def choose_reserve(self, alpha: float, episode_count: int) -> float:
        """Return the one of `PILOT_RESERVES` with the highest predicted bound."""
        return float(PILOT_RESERVES[self._bound.compute_bounds(alpha, episode_count).argmax()])

    def _compute_control_variates(
        self, weighted: WeightedBatch, control: ControlVariateInputs
    ) -> Float[np.ndarray, "n G"]:
        (kind, signal, sign), steps = self._test, weighted.steps
        intercepts, slopes = sign * steps.earlier_sums[signal] - self._floor, sign * steps.discounts[signal]
        if kind == "gain":  # V in place of Q, so that the score is 0 wherever π equals μ
            intercepts = intercepts + slopes * control.state_values[signal]
        elif kind != "mean":
            intercepts = np.ones(len(slopes))
        return compute_control_variates(
            weighted.batch.offsets, weighted.weights, control.points.masses, control.points.ratios,
            control.is_supported, intercepts, slopes * (kind == "mean"), control.point_values[signal],
            control.action_values[signal], self._width, self._reserves,
        )  # fmt: skip
