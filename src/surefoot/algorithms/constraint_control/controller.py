"""CPO's constraint controller: from a batch's measurement to the offsets and the size of the next step."""

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.constraint_control.cost_estimator import (
    CostEstimator,
    compute_constraint_offsets,
    get_bias_ratio,
    predict_next_cost,
)
from surefoot.algorithms.constraint_control.recovery import compute_radius_fraction
from surefoot.algorithms.constraint_control.state import (
    CostEstimatorState,
    CostMeasurement,
    LimitVector,
    Scalar,
    StepSizeState,
)
from surefoot.algorithms.constraint_control.step_size import StepSizeController
from surefoot.algorithms.constraint_control.tightening import ConstraintTightening, compute_effective_steps

type ControllerState = tuple[CostEstimatorState, StepSizeState]


class StepPlan(NamedTuple):
    targets: LimitVector  # d̃
    bias: LimitVector  # m
    offsets: LimitVector  # c
    radius_fraction: Scalar  # ρ
    step_size: Scalar  # α, at which the line search starts


@dataclass(frozen=True, kw_only=True)
class ConstraintController:
    """Call `plan_step` before each step and `record_step` after it. `step_size_controller` is optional."""

    estimator: CostEstimator
    tightening: ConstraintTightening
    recovery_share: float
    step_size_controller: StepSizeController | None

    def init(self, limit_count: int) -> ControllerState:
        return CostEstimatorState.create(limit_count), StepSizeState.create(limit_count)

    def plan_step(
        self,
        state: ControllerState,
        measurement: CostMeasurement,
        max_cost_change: LimitVector,
        *,
        scheduled_step_size: Scalar,
        progress: Scalar,
        xp: ModuleType = np,
    ) -> tuple[ControllerState, StepPlan]:
        """Return the state after `measurement`, and the plan. `max_cost_change` is the subproblem's r."""
        (prediction, step_size_state), power_model = state, measurement.power_model
        estimate = self.estimator.update_estimate(
            prediction, measurement, max_cost_change, xp, scheduled_step_size
        )
        step_size, bias_ratios = scheduled_step_size, get_bias_ratio(estimate, xp)
        targets = self.tightening.compute_cost_targets(
            power_model,
            estimate.step_variance,
            measurement.episode_length,
            compute_effective_steps(measurement.batch_size, step_size),
            xp,
        )
        if controller := self.step_size_controller:
            scales = power_model.compute_limit_scales(xp)
            step_size_state = controller.update_peak_error(
                step_size_state, prediction, measurement, progress, xp
            )
            step_size = xp.minimum(step_size, controller.compute_max_step_size(step_size_state, scales, xp))
            cost_rise = controller.predict_cost_rise(step_size_state, step_size, scales, xp)
            targets = targets - min(self.tightening.caution, 1) * cost_rise
        bias = bias_ratios * max_cost_change
        offsets = compute_constraint_offsets(estimate, targets, bias, xp)
        radius_fraction = compute_radius_fraction(self.recovery_share, offsets, bias_ratios, xp)
        overflow = offsets - radius_fraction * max_cost_change
        estimate = self.estimator.integrate_overflow(estimate, measurement, overflow, step_size, xp)
        return (estimate, step_size_state), StepPlan(targets, bias, offsets, radius_fraction, step_size)

    def record_step(
        self, state: ControllerState, plan: StepPlan, linear_change: LimitVector, step_size: Scalar
    ) -> ControllerState:
        """Predict the costs after `step_size` times a step x, whose `linear_change` is Bx."""
        estimate, step_size_state = state
        return (
            predict_next_cost(estimate, linear_change, plan.bias, step_size),
            step_size_state._replace(last_step_size=step_size, last_cost=estimate.cost_estimate),
        )
