"""The state of the constraint controller, and the measurement that updates it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import Array
from surefoot.statistics.estimators import MeanEstimate
from surefoot.statistics.power_analysis import EvaluationPowerModel

type LimitVector = Float[Array, " L"]
type Scalar = Float[Array, ""] | float


class CostMeasurement(NamedTuple):
    """What one batch shows about the costs."""

    costs: MeanEstimate  # y, with its variance
    on_policy_fraction: LimitVector  # f, of the data behind y
    batch_size: float  # the steps that measure each limit
    episode_length: Scalar  # the mean, or 0 for a continuing task
    power_model: EvaluationPowerModel  # has the limits d and their scales h


@stored_as(
    is_measured="known",
    cost_estimate="expected",
    surrogate_bias="margin",
    step_variance="step_variance",
    max_cost_change="reach",
)
class CostEstimatorState(NamedTuple):
    is_measured: Bool[Array, " L"]  # whether any batch has had an estimate of the cost
    cost_estimate: LimitVector  # Ĵ, of the current policy
    surrogate_bias: LimitVector  # β·r̄, the mean of the actual minus the predicted change per full step
    step_variance: LimitVector  # σ²: a mean over n steps has variance σ²/n
    max_cost_change: LimitVector  # r̄, the exponential moving average of r = √(2δ·bᵀH⁻¹b)

    @staticmethod
    def create(limit_count: int) -> CostEstimatorState:
        zeros = np.zeros(limit_count)
        return CostEstimatorState(np.zeros(limit_count, bool), zeros, zeros, zeros, zeros)


@stored_as(last_step_size="taken", peak_error="largest", progress="progress", last_cost="last_cost")
class StepSizeState(NamedTuple):
    last_step_size: Scalar
    peak_error: LimitVector  # v
    progress: Scalar  # at the last measurement
    last_cost: LimitVector  # Ĵ before the last step

    @staticmethod
    def create(limit_count: int) -> StepSizeState:
        zeros = np.zeros(limit_count)
        return StepSizeState(last_step_size=0.0, peak_error=zeros, progress=0.0, last_cost=zeros)
