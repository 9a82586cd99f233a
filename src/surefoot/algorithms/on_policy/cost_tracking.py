"""The constraint controller's inputs, and the parts of it that the baseline algorithms use."""

from surefoot.algorithms.base import PerLimit
from surefoot.algorithms.constraint_control.cost_estimator import CostEstimator, compute_constraint_offsets
from surefoot.algorithms.constraint_control.state import CostEstimatorState, CostMeasurement
from surefoot.algorithms.constraint_control.tightening import ConstraintTightening, compute_effective_steps
from surefoot.algorithms.on_policy.update_rule import UpdateContext
from surefoot.core.arrays import divide_or_zero


def get_cost_measurement(context: UpdateContext) -> CostMeasurement:
    inputs = context.inputs
    return CostMeasurement(
        costs=inputs.costs,
        on_policy_fraction=inputs.on_policy_fraction,
        batch_size=context.steps_per_limit,
        episode_length=inputs.episode_lengths.mean_length,
        power_model=inputs.power_model,
    )


def track_costs(
    state: CostEstimatorState,
    context: UpdateContext,
    *,
    caution: float,
    bias_gain: float = 0.0,
    max_cost_change: PerLimit | float = 0.0,
) -> tuple[CostEstimatorState, PerLimit]:
    """Return `state` after this batch's measurement, and the targets at the scheduled step size."""
    measurement = get_cost_measurement(context)
    state = CostEstimator(bias_gain=bias_gain).update_estimate(
        state, measurement, max_cost_change, context.xp
    )
    targets = ConstraintTightening(caution=caution).compute_cost_targets(
        measurement.power_model,
        state.step_variance,
        measurement.episode_length,
        compute_effective_steps(measurement.batch_size, context.step_size),
        context.xp,
    )
    return state, targets


def get_cost_scales(state: CostEstimatorState, targets: PerLimit, context: UpdateContext) -> PerLimit:
    """Return each limit's scale, or the distance of the cost from its target where that is larger."""
    return context.xp.maximum(
        context.inputs.power_model.compute_limit_scales(context.xp), abs(state.cost_estimate - targets)
    )


def compute_relative_violations(
    state: CostEstimatorState, targets: PerLimit, context: UpdateContext
) -> PerLimit:
    """Return (Ĵ − d̃) divided by the cost's scale, which is in [−1, 1]."""
    offsets = compute_constraint_offsets(state, targets, xp=context.xp)
    return divide_or_zero(offsets, get_cost_scales(state, targets, context), context.xp)
