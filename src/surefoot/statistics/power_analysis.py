"""Power analysis: how far below its limit a cost must be for the coming evaluation to show it met."""

from collections.abc import Collection
from statistics import NormalDist
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.base import IntervalMethod
from surefoot.constraints.limit import Limits, get_constraints, get_limit_values
from surefoot.statistics.capping import CONTINUING_CAP_MARGIN, EPISODE_CAP_MARGIN

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

    from surefoot.core.trajectory import Array

FIRST_CANDIDATE_ALPHA_FRACTION = 0.7  # of alpha, for the first checkpoint that is evaluated
MIN_SAMPLES = 30  # episodes of a run's evaluation, or resets of a continuing task
_BETTING_Z_SCORE = 3.3  # standard errors from a mean to its betting bound, where the variance dominates
_RANGE_TERM_MARGIN = 1.1  # safety factor on the half-width where the range dominates
_PILOT_MAX_DEVIATIONS = 2.0  # standard deviations from a mean to the largest value of a pilot
# A capped bound is planned for the first extension of the evaluation, which costs less than a lower target.
_CAPPED_BUDGET_MULTIPLIER = 2.0


class EvaluationPowerModel(NamedTuple):
    """Predicts the confidence intervals of a planned evaluation. L is the number of limits.

    Attributes:
        steps: The step budget up to the first decision.
        max_steps: The step budget with every extension.
        alpha: The significance level of each limit.
        limits: The limits' values.
        range_tops: The top of each cost's range, or NaN where none is known.
        uses_betting: False for a binomial interval, and for a limit that is evaluated exactly.
        per_step: Whether each limit is on a mean per step.
        observed_maxima: Each cost's largest value in one episode of training.
        reset_count: The number of samples of a continuing task.
        horizon: The steps after each of those resets.
        observed_minima: Each cost's smallest value in one episode of training, or 0 if that is smaller.
    """

    steps: float
    max_steps: float
    alpha: float
    limits: Float[Array, " L"]
    range_tops: Float[np.ndarray, " L"]
    uses_betting: Bool[np.ndarray, " L"]
    per_step: Bool[np.ndarray, " L"]
    observed_maxima: Float[np.ndarray, " L"]
    reset_count: int = MIN_SAMPLES
    horizon: float = 0.0
    observed_minima: Float[np.ndarray, " L"] | float = 0.0

    @staticmethod
    def create(
        limits: Limits, steps: int, confidence: float, exact_names: Collection[str] = ()
    ) -> EvaluationPowerModel:
        """`exact_names` lists the limits that a finite model evaluates without sampling."""
        uses_betting = [
            name not in exact_names
            and limit.constraint.get_interval_method(max_length=None) is not IntervalMethod.CLOPPER_PEARSON
            for name, limit in limits.items()
        ]
        return EvaluationPowerModel(
            steps=steps,
            max_steps=steps,
            alpha=FIRST_CANDIDATE_ALPHA_FRACTION * (1 - confidence) / max(len(limits), 1),
            limits=get_limit_values(limits),
            range_tops=np.array(
                [x.upper_bounds[1] if x.upper_bounds else np.nan for x in get_constraints(limits)]
            ),
            uses_betting=np.array(uses_betting, bool),
            per_step=np.array([constraint.is_per_step for constraint in get_constraints(limits)], bool),
            observed_maxima=np.zeros(len(limits)),
        )

    def with_observed_maxima(self, observed_maxima: Float[np.ndarray, " L"]) -> EvaluationPowerModel:
        return self._replace(observed_maxima=observed_maxima)

    def compute_limit_scales(self, xp: ModuleType = np) -> Float[Array, " L"]:
        """Return h, the distance from each limit down to its cost's smallest observed value, or 0.

        It is the limit itself for a cost that is never negative. For a signed cost it is the cost's own
        scale, also where the limit is 0 or is close to the end of the cost's range.
        """
        return xp.maximum(self.limits - self.observed_minima, 0)

    def predict_standard_errors(
        self, step_variance: Float[Array, " L"], episode_length: float, xp: ModuleType = np
    ) -> Float[Array, " L"]:
        """Return each mean's standard error, where a mean over n steps has variance `step_variance` / n."""
        steps = xp.where(
            episode_length > 0, self.steps, xp.maximum(self.steps, self.reset_count * self.horizon)
        )
        return xp.sqrt(step_variance / steps)

    def predict_maxima(
        self, step_variance: Float[Array, " L"], episode_length: float, xp: ModuleType = np
    ) -> Float[Array, " L"]:
        """Return the top of each cost's range, or else the cap that the evaluation is expected to choose."""
        spread = _PILOT_MAX_DEVIATIONS * xp.sqrt(step_variance / xp.maximum(episode_length, 1))
        pilot_max = xp.maximum(xp.minimum(self.limits + spread, self.observed_maxima), self.limits)
        caps = xp.where(
            episode_length > 0,
            xp.maximum(pilot_max + EPISODE_CAP_MARGIN * xp.abs(pilot_max), self.observed_maxima),
            self.limits + CONTINUING_CAP_MARGIN * xp.abs(self.limits),
        )
        return xp.where(xp.isnan(self.range_tops), caps, self.range_tops)

    def predict_half_widths(
        self, step_variance: Float[Array, " L"], episode_length: float, xp: ModuleType = np
    ) -> Float[Array, " L"]:
        """Return the distance from each mean to its upper bound. `episode_length` is 0 if none ends.

        For a betting bound on n samples it is the larger of a variance term, a multiple of the standard
        error, and a range term, (maximum - limit) ((2 / alpha)^(1/n) - 1). Otherwise it is z_alpha
        standard errors. `alpha` must be a Python float, also where `xp` is `jax.numpy`.
        """
        standard_errors = self.predict_standard_errors(step_variance, episode_length, xp)
        has_episodes, is_capped = episode_length > 0, xp.isnan(self.range_tops)
        extension = xp.clip(self.max_steps / self.steps, 1, _CAPPED_BUDGET_MULTIPLIER)
        multiplier = xp.where(is_capped & has_episodes, extension, 1)
        sample_count = xp.where(
            has_episodes, multiplier * self.steps / xp.maximum(episode_length, 1), self.reset_count
        )
        # However small the variance, n samples cannot rule out one in about n at the top of the range.
        unseen_probability = xp.expm1(np.log(2 / self.alpha) / xp.maximum(sample_count, MIN_SAMPLES))
        # A limit per step caps an episode's total, which an episode of any length could reach.
        caps_total = self.per_step & is_capped & (episode_length > 1)
        maxima = self.predict_maxima(step_variance, episode_length, xp)
        headroom = xp.maximum(maxima - xp.where(caps_total, xp.minimum(self.limits, 0), self.limits), 0)
        betting_half_widths = xp.maximum(
            _RANGE_TERM_MARGIN * headroom * unseen_probability,
            _BETTING_Z_SCORE * standard_errors / xp.sqrt(multiplier),
        )
        z_score = -NormalDist().inv_cdf(self.alpha)
        return xp.where(self.uses_betting, betting_half_widths, z_score * standard_errors)
