"""Feedback from the measured costs to CPO's step. The functions are pure, and `xp` is NumPy or `jax.numpy`.

With Ĵ a moving average of the measurements, d̃ the target and s the cost's scale, a PI controller sets the
fraction u of the largest possible change of one step by which the step must lower the cost:

    e = clip(K_P·(Ĵ − d̃)/s, −1, e_max),    I ← clip(I + K_I·e/τ, ±I_max),    u = min(e + I, u_max)

τ is the number of policy steps that the moving average lags. u is relative, so it needs no multiplier scale,
and I is bounded, so a rare event cannot wind it up. u_max starts negative and rises, so that an untrained
policy learns the task before the limits bind: otherwise doing nothing is the nearest feasible policy.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.algorithms.base import PerLimit
from surefoot.algorithms.constraint_control.tightening import ConstraintTightening
from surefoot.core.stored_keys import stored_as
from surefoot.statistics.estimators import MeanEstimate
from surefoot.statistics.power_analysis import EvaluationPowerModel

MIN_DIVISOR = 1e-30
# Fractions of a limit's scale.
MIN_RELATIVE_SCALE = 0.25  # bounds the gain for a cost with little noise
MAX_REQUIRED_MARGIN = 0.5
# The policy's cost follows the noise of the measurements over this fraction of the training steps.
TRACKING_FRACTION = 0.25


class CostStatistics(NamedTuple):
    samples: PerLimit  # the weighted count, which is 0 before the first measurement
    mean: PerLimit
    variance: PerLimit  # of one sample
    sample_steps: PerLimit  # the mean number of steps in one sample


@stored_as(steps="steps", samples="samples", mean="mean", variance="variance")
class CostHistory(NamedTuple):
    """The latest H rollouts that measured each of L costs, newest first. Samples are episodes or segments."""

    steps: Float[np.ndarray, "H L"]
    samples: Float[np.ndarray, "H L"]
    mean: Float[np.ndarray, "H L"]
    variance: Float[np.ndarray, "H L"]  # the mean squared deviation from `mean`

    @staticmethod
    def create(length: int, limit_count: int) -> CostHistory:
        return CostHistory(*np.zeros((len(CostHistory._fields), length, limit_count)))

    def append(self, costs: MeanEstimate, xp: ModuleType = np) -> CostHistory:
        count = costs.sample_count
        variance = xp.where(count > 1, costs.variance * (1 - 1 / xp.maximum(count, 1)), 0)
        return CostHistory(
            *(
                xp.where(count > 0, xp.concatenate([new[None], old[:-1]]), old)
                for new, old in zip((costs.steps, count, costs.mean, variance), self, strict=True)
            )
        )

    def compute_statistics(self, window_steps: float, xp: ModuleType = np) -> CostStatistics:
        """Weight the rollouts linearly, from 1 for the latest to 0 at an age of `window_steps` steps.

        An exponential average would not do: the first costs can be hundreds of times the limit.
        """
        ages = xp.cumsum(self.steps, axis=0) - self.steps
        weights = xp.maximum(1 - ages / window_steps, 0)
        samples = (weights * self.samples).sum(axis=0)
        weights = weights / xp.maximum(samples, MIN_DIVISOR)
        mean = (weights * self.samples * self.mean).sum(axis=0)
        variance = (weights * self.samples * (self.variance + (self.mean - mean) ** 2)).sum(axis=0)
        return CostStatistics(samples, mean, variance, (weights * self.steps).sum(axis=0))


def compute_targets(
    power_model: EvaluationPowerModel,
    step_variance: PerLimit,
    episode_length: float,
    training_steps: float,
    caution: float,
    xp: ModuleType = np,
) -> PerLimit:
    """Return d̃: that of on-policy CPO, or lower if even the longest evaluation could not certify it."""
    planned = ConstraintTightening(caution=caution)
    required = ConstraintTightening(caution=caution, max_relative_margin=MAX_REQUIRED_MARGIN)
    longest = power_model._replace(steps=power_model.max_steps)
    return xp.minimum(
        planned.compute_cost_targets(power_model, step_variance, episode_length, np.inf, xp),
        required.compute_cost_targets(
            longest, step_variance, episode_length, TRACKING_FRACTION * training_steps, xp
        ),
    )


def compute_relative_errors(
    recent: CostStatistics, targets: PerLimit, variance: PerLimit, limit_scales: PerLimit, xp: ModuleType = np
) -> PerLimit:
    """Return (Ĵ − d̃)/s, or 0 before the first measurement.

    s is one sample's standard deviation, so the gain is as high as the noise allows, also for a limit of 0.
    `variance` must come from a longer window than Ĵ, or else a rare event would lower its own weight.
    """
    scales = xp.maximum(xp.maximum(xp.sqrt(variance), MIN_RELATIVE_SCALE * limit_scales), MIN_DIVISOR)
    return xp.where(recent.samples > 0, (recent.mean - targets) / scales, 0)


@dataclass(frozen=True, kw_only=True)
class OffsetController:
    """The constants of the PI controller.

    Attributes:
        max_proportional: e_max, the setting `recovery_share`.
        max_output: u_max once the limits are phased in.
        initial_max_output: u_max at the start of a run from an untrained policy.
        proportional_gain: K_P.
        integral_gain: K_I.
        max_integral: I_max.
    """

    max_proportional: float
    max_output: float = 0.9
    initial_max_output: float = -0.35
    proportional_gain: float = 0.7
    integral_gain: float = 0.125
    max_integral: float = 0.5

    def compute_output(
        self,
        integral: PerLimit,
        errors: PerLimit,
        feedback_steps: float,
        enforcement: float,
        xp: ModuleType = np,
    ) -> tuple[PerLimit, PerLimit]:
        """Return u and the next I. I does not rise while u is at u_max (conditional integration)."""
        max_output = self.initial_max_output + enforcement * (self.max_output - self.initial_max_output)
        proportional = xp.clip(self.proportional_gain * errors, -1, self.max_proportional)
        is_saturated = (proportional + integral >= max_output) & (proportional > 0)
        integral = integral + xp.where(is_saturated, 0, self.integral_gain * proportional / feedback_steps)
        integral = xp.clip(integral, -self.max_integral, self.max_integral)
        return xp.minimum(proportional + integral, max_output), integral
