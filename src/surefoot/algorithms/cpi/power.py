"""Power analysis of a paired test: predicts its outcome from a few pairs. It certifies nothing."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from surefoot.algorithms.cpi.paired_bounds import AlphaAllocation, DifferenceRange, PairedEvaluator
from surefoot.constraints.limit import get_constraints, get_limit_values
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.statistics.capping import EPISODE_CAP_MARGIN
from surefoot.statistics.estimators import compute_influence_values

#: The ratio of the candidate's episodes to the pairs, if pairing stops as soon as the gain is shown.
CANDIDATE_SAMPLE_RATIO = 1.5
#: The fraction of alpha that a fixed-sample bound has at the last sample size.
LAST_INTERIM_ALPHA_FRACTION = 0.4
#: `get_required_pair_count` searches this many doublings, in quarters.
MAX_DOUBLING_COUNT = 30
#: A standard error of 0 is replaced by this fraction of the half-width.
MIN_RELATIVE_STANDARD_ERROR = 0.05


class ZScores(NamedTuple):
    """For each claim, the standard errors by which the estimate clears what the test needs to show it."""

    gain: float  # the candidate's return is higher
    feasible: float  # the candidate meets every limit
    violated: float  # the current policy violates a limit
    no_worse: float  # for each limit, the candidate meets it or has a lower cost
    is_recovering: bool = False  # see `SamplingState`

    def get_feasible_update_score(self, may_lose_return: bool) -> float:
        if self.is_recovering and may_lose_return:
            return self.feasible
        return min(self.feasible, max(self.gain, self.violated if may_lose_return else -math.inf))

    def get_partial_recovery_score(self, may_lose_return: bool) -> float:
        return min(self.no_worse, max(self.gain, self.violated if may_lose_return else -math.inf))


class _Moments(NamedTuple):
    """Of one sample of each quantity. `distance` is from the mean to the end of the range, or to the cap."""

    mean: Float[np.ndarray, " K"]
    std: Float[np.ndarray, " K"]
    distance: Float[np.ndarray, " K"]


@dataclass(frozen=True)
class PairedEstimate:
    """The sample moments of a candidate and of the current policy. Costs are in their upper form."""

    new: _Moments
    old: _Moments
    decrease: _Moments  # of the negated return and of each cost, from the current policy to the candidate
    limit_values: Float[np.ndarray, " C"]
    is_indicator: np.ndarray
    pair_count: int
    candidate_count: int

    @staticmethod
    def create(evaluator: PairedEvaluator, new: EpisodeStatistics, old: EpisodeStatistics) -> PairedEstimate:
        """`new` may have more episodes than `old`. A failed episode counts as the worst case."""
        constraints, limit_values = get_constraints(evaluator.limits), get_limit_values(evaluator.limits)
        per_step = np.array([False, *(x.is_per_step for x in constraints)])
        is_indicator = np.array([x.is_indicator for x in constraints], bool)
        new_values, old_values = (compute_influence_values(x, per_step) for x in (new, old))
        known_tops = np.array(
            [1.0 if x.is_indicator else (x.upper_bounds or [np.nan])[-1] for x in constraints]
        )

        def compute_cost_moments(costs: Float[np.ndarray, "n C"], failed: np.ndarray) -> _Moments:
            reference = np.maximum(costs.max(axis=0), limit_values)
            tops = np.where(np.isnan(known_tops), reference + EPISODE_CAP_MARGIN * abs(reference), known_tops)
            costs = np.where(failed[:, None], tops, costs)
            mean = costs.mean(axis=0)
            # A few episodes may miss a rare event, whose variance is taken at the limit.
            probability = np.clip(np.maximum(mean, limit_values), 0, 0.5)
            std = np.where(is_indicator, np.sqrt(probability * (1 - probability)), costs.std(axis=0))
            return _Moments(mean, std, tops - mean)

        signs, count = np.append(-1, np.ones(len(constraints))), len(old_values)
        minuends, subtrahends = signs * old_values, signs * new_values[:count]
        ranges = map(DifferenceRange.choose, evaluator.known_widths, minuends.T, subtrahends.T, strict=True)
        caps = np.nan_to_num([x.max_decrease for x in ranges], posinf=0)
        decreases = np.where((old.failed | new.failed[:count])[:, None], -caps, minuends - subtrahends)
        return PairedEstimate(
            new=compute_cost_moments(new_values[:, 1:], new.failed),
            old=compute_cost_moments(old_values[:, 1:], old.failed),
            decrease=_Moments(decreases.mean(axis=0), decreases.std(axis=0), caps + decreases.mean(axis=0)),
            limit_values=limit_values,
            is_indicator=is_indicator,
            pair_count=count,
            candidate_count=len(new_values),
        )

    @property
    def gain(self) -> float:
        return float(self.decrease.mean[0])

    @property
    def gain_standard_error(self) -> float:
        return float(self.decrease.std[0] / math.sqrt(self.pair_count))

    def predict_cost_half_widths(self, pair_count: float, alpha: float) -> Float[np.ndarray, " C"]:
        """Return the distance from each of the candidate's mean costs to its upper bound."""
        count, alpha = CANDIDATE_SAMPLE_RATIO * pair_count, alpha / max(len(self.limit_values), 1)
        variances = np.clip(self.limit_values * (1 - self.limit_values), 0, None)
        binomial = -ndtri(LAST_INTERIM_ALPHA_FRACTION * alpha) * np.sqrt(variances / count)
        return np.where(self.is_indicator, binomial, _predict_betting_half_widths(self.new, count, alpha))

    def predict_z_scores(self, pair_count: float, alphas: AlphaAllocation, min_gain: float) -> ZScores:
        """Predict a test of `pair_count` pairs. Without `alphas.recovery`, recovery is not tested."""

        def compute_z_scores(
            slack: np.ndarray, half_widths: np.ndarray, std: np.ndarray, count: int
        ) -> np.ndarray:
            standard_errors = np.maximum(std / math.sqrt(count), MIN_RELATIVE_STANDARD_ERROR * half_widths)
            with np.errstate(divide="ignore", invalid="ignore"):
                return np.nan_to_num((slack - half_widths) / standard_errors, nan=-np.inf, neginf=-np.inf)

        new, old, decrease, limit_values = self.new, self.old, self.decrease, self.limit_values
        min_decreases = np.append(min_gain, np.zeros(len(limit_values)))
        decrease_widths = _predict_betting_half_widths(decrease, pair_count, alphas.gain)
        decreases = compute_z_scores(
            decrease.mean - min_decreases, decrease_widths, decrease.std, self.pair_count
        )
        if not len(limit_values):
            return ZScores(decreases[0], feasible=math.inf, violated=-math.inf, no_worse=-math.inf)
        cost_widths = self.predict_cost_half_widths(pair_count, alphas.feasibility)
        feasible = compute_z_scores(limit_values - new.mean, cost_widths, new.std, self.candidate_count)
        if not alphas.recovery:
            return ZScores(decreases[0], feasible.min(), violated=-math.inf, no_worse=-math.inf)
        old_widths = _predict_betting_half_widths(old._replace(distance=old.std), pair_count, alphas.recovery)
        violated = compute_z_scores(old.mean - limit_values, old_widths, old.std, self.pair_count)
        return ZScores(
            decreases[0], feasible.min(), violated.max(), np.maximum(feasible, decreases[1:]).min()
        )

    def get_required_pair_count(self, alphas: AlphaAllocation, min_gain: float) -> float | None:
        """Return the pairs that would show a feasible update at these estimates, or None if none would."""
        for count in self.pair_count * 2 ** np.arange(0, MAX_DOUBLING_COUNT, 0.25):
            if self.predict_z_scores(count, alphas, min_gain).get_feasible_update_score(True) > 0:
                return float(count)
        return None


def _predict_betting_half_widths(moments: _Moments, count: float, alpha: float) -> Float[np.ndarray, " K"]:
    """Return the Bernstein-type approximation √(2σ²·ℓ/n + (distance·ℓ/n)²), with ℓ = ln(3/alpha)."""
    log_term = math.log(3 / alpha)
    return np.hypot(moments.std * math.sqrt(2 * log_term / count), moments.distance * log_term / count)
