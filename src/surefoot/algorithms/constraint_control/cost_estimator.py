"""A predictor-corrector filter (an alpha-beta filter) for each cost and for the bias of its surrogate.

A step is fitted to the same samples that predict its effect, so the predicted decrease of a cost is partly
noise. That bias is proportional to r, the largest predicted change of one step, so the filter estimates the
ratio β. With a measurement y of on-policy fraction f, the scheduled step size s, and a step αx:

    correct    e = f·√s·(y − Ĵ),    Ĵ ← Ĵ + e,    β ← clip(β + `bias_gain`·e/r̄, ±(1 − μ·s)),    m = β·r
    predict    Ĵ ← Ĵ + α·(b·x + m)

Short steps change the cost little, so Ĵ averages more batches as s falls. The bound on β then approaches 1:
where b is mostly noise, even a small part of a step that serves the reward can hold a cost above its target.

The correction integrates the prediction error and not the violation, so an unbiased surrogate adds nothing
to β. And m < r, so a batch without a rare event, whose r is small, gets no offset from earlier events.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from surefoot.algorithms.constraint_control.state import (
    CostEstimatorState,
    CostMeasurement,
    LimitVector,
    Scalar,
)
from surefoot.core.arrays import divide_or_zero


@dataclass(frozen=True, kw_only=True)
class CostEstimator:
    """The filter's constants.

    Attributes:
        bias_gain: The setting `margin_gain`. 0 keeps β at 0.
        averaging_rate: The rate of the exponential moving averages σ² and r̄.
        reward_fraction: μ, the part of the trust region's radius that the bias leaves at a full step.
    """

    bias_gain: float = 0.0
    averaging_rate: float = 0.1
    reward_fraction: float = 0.05

    def update_estimate(
        self,
        state: CostEstimatorState,
        measurement: CostMeasurement,
        max_cost_change: LimitVector | float = 0.0,
        xp: ModuleType = np,
        scheduled_step_size: Scalar = 1.0,
    ) -> CostEstimatorState:
        """Apply the correction step, where this batch's r is `max_cost_change`."""

        def update_average(average: LimitVector, value: LimitVector | float) -> LimitVector:
            return average + xp.where(average > 0, self.averaging_rate, 1) * (value - average)

        costs = measurement.costs
        has_samples = costs.sample_count > 0
        gain = xp.where(state.is_measured, measurement.on_policy_fraction * scheduled_step_size**0.5, 1)
        correction = xp.where(has_samples, gain * (costs.mean - state.cost_estimate), 0)
        average_change = update_average(state.max_cost_change, max_cost_change)
        bias_ratio = get_bias_ratio(state, xp) + divide_or_zero(
            self.bias_gain * state.is_measured * correction, average_change, xp
        )
        max_bias_ratio = 1 - self.reward_fraction * scheduled_step_size
        return CostEstimatorState(
            is_measured=state.is_measured | has_samples,
            cost_estimate=state.cost_estimate + correction,
            surrogate_bias=xp.clip(bias_ratio, -max_bias_ratio, max_bias_ratio) * average_change,
            step_variance=xp.where(
                costs.sample_count > 1,
                update_average(state.step_variance, costs.step_variance),
                state.step_variance,
            ),
            max_cost_change=average_change,
        )

    def integrate_overflow(
        self,
        state: CostEstimatorState,
        measurement: CostMeasurement,
        overflow: LimitVector,
        step_size: Scalar,
        xp: ModuleType = np,
    ) -> CostEstimatorState:
        """Add the part of c that a step does not remove, up to one standard error of y, to the bias.

        The trust region clips high measurements and not low ones, so without this a noisy cost settles above
        its target. The next `update_estimate` clips β.
        """
        standard_error = xp.sqrt(divide_or_zero(state.step_variance, measurement.costs.steps, xp))
        error = step_size * measurement.on_policy_fraction * xp.clip(overflow, 0, standard_error)
        return state._replace(surrogate_bias=state.surrogate_bias + self.bias_gain * error)


def get_bias_ratio(state: CostEstimatorState, xp: ModuleType = np) -> LimitVector:
    """Return β."""
    return divide_or_zero(state.surrogate_bias, state.max_cost_change, xp)


def predict_next_cost(
    state: CostEstimatorState, linear_change: LimitVector, bias: LimitVector, step_size: Scalar
) -> CostEstimatorState:
    """Apply the prediction step, for `linear_change` b·x, `bias` m and `step_size` α."""
    return state._replace(cost_estimate=state.cost_estimate + step_size * (linear_change + bias))


def compute_constraint_offsets(
    state: CostEstimatorState, targets: LimitVector, bias: LimitVector | float = 0.0, xp: ModuleType = np
) -> LimitVector:
    """Return the subproblem's c = Ĵ − d̃ + m, for `targets` d̃ and `bias` m.

    A cost with no measurement has c = 0, which forbids an increase.
    """
    return xp.where(state.is_measured, state.cost_estimate - targets + bias, 0)
