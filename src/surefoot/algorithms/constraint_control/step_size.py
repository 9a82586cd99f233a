"""Step-size control: an upper bound on the step size while steps raise a cost unpredictably.

A surrogate models only the short-term effect of an action. Where a cost builds up slowly, as when a robot
drifts out of bounds, a full step can raise it by several times the limit. Ĵ is the larger of the filter's
prediction and its estimate before the step, as a decrease that fails to occur is the surrogate's bias and not
a rise. With the measurement y of sampling variance ν, the last step size α, and the limit d of scale h:

    ε = √max(max(y − Ĵ, 0)² − t²ν, 0)·h/(h + max(Ĵ − d, 0))        the significant rise, rescaled to the limit
    v ← min(max(v·exp(−K·Δprogress), ε/max(α, α_min)), τ·h/α_min)    a peak detector, per full step
    α_max = min(min over limits of τ·h/v, 1)

The upper bound of v is anti-windup: without it, one large rise holds α at α_min for the rest of the run.

t² = k·(exp(z²/k) − 1) approximates Student's quantile, as ν has only k degrees of freedom.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from surefoot.algorithms.constraint_control.state import (
    CostEstimatorState,
    CostMeasurement,
    LimitVector,
    Scalar,
    StepSizeState,
)
from surefoot.core.arrays import divide_or_zero


@dataclass(frozen=True, kw_only=True)
class StepSizeController:
    """The constants of the equations above.

    Attributes:
        tolerance: τ, the unpredicted rise that one step may cause, as a fraction of the limit's scale.
        z_score: z, the standard errors below which a rise counts as sampling noise.
        decay_rate: K, per whole run.
        min_step_size: α_min.
    """

    tolerance: float = 0.2
    z_score: float = 3.0
    decay_rate: float = 2.0
    min_step_size: float = 0.15

    def update_peak_error(
        self,
        state: StepSizeState,
        prediction: CostEstimatorState,
        measurement: CostMeasurement,
        progress: Scalar,
        xp: ModuleType = np,
    ) -> StepSizeState:
        """Update v. `prediction` is the filter's state before it is corrected with `measurement`."""
        costs, power_model = measurement.costs, measurement.power_model
        scales = power_model.compute_limit_scales(xp)
        expected_cost = xp.maximum(prediction.cost_estimate, state.last_cost)
        is_comparable = prediction.is_measured & (costs.sample_count > 1)
        rise = xp.where(is_comparable, xp.maximum(costs.mean - expected_cost, 0), 0)
        variance = divide_or_zero(costs.variance_inflation * costs.variance, costs.sample_count, xp)
        degrees_of_freedom = xp.maximum(costs.sample_count - 1, 1)
        squared_quantile = degrees_of_freedom * xp.expm1(self.z_score**2 / degrees_of_freedom)
        significant_rise = xp.sqrt(xp.maximum(rise**2 - squared_quantile * variance, 0))
        violation = xp.maximum(expected_cost - power_model.limits, 0)
        error = significant_rise * divide_or_zero(scales, scales + violation, xp)
        decayed = state.peak_error * xp.exp(-self.decay_rate * xp.abs(progress - state.progress))
        peak_error = xp.maximum(decayed, error / xp.maximum(state.last_step_size, self.min_step_size))
        peak_error = xp.minimum(peak_error, self.tolerance * scales / self.min_step_size)
        return state._replace(peak_error=peak_error, progress=progress)

    def compute_max_step_size(self, state: StepSizeState, scales: LimitVector, xp: ModuleType = np) -> Scalar:
        """Return α_max."""
        return 1 / xp.max(divide_or_zero(state.peak_error, self.tolerance * scales, xp), initial=1)

    def predict_cost_rise(
        self, state: StepSizeState, step_size: Scalar, scales: LimitVector, xp: ModuleType = np
    ) -> LimitVector:
        """Return min(α·max(v − τ·h, 0), τ·h), the unpredicted rise that the target must leave room for."""
        tolerances = self.tolerance * scales
        return xp.minimum(step_size * xp.maximum(state.peak_error - tolerances, 0), tolerances)
