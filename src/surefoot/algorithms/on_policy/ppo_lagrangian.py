"""PPO on the Lagrangian, with a PID controller for each multiplier (Stooke, Achiam and Abbeel, 2020).

With the relative violation e and its exponential moving average ē:

    I ← max(0, I + `multiplier_rate`·e),    ν = max(0, K_P·ē + I + K_D·max(0, Δē))

With ν = I it is the PPO-Lagrangian of Ray, Achiam and Amodei (2019).
"""

from typing import NamedTuple

import numpy as np
import optax
from jaxtyping import Array, Float

from surefoot.algorithms.base import PerLimit
from surefoot.algorithms.constraint_control.state import CostEstimatorState
from surefoot.algorithms.on_policy.cost_tracking import compute_relative_violations, track_costs
from surefoot.algorithms.on_policy.first_order import Minibatch, MinibatchOptimizer
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateResult
from surefoot.core.config import PPOPID, PPOLagrangian
from surefoot.core.stored_keys import stored_as
from surefoot.policies.neural import Actor


@stored_as(
    optimizer_state="optimiser", controller="margins", integral="integral", smoothed_error="smoothed_error"
)
class PPOLagrangianState(NamedTuple):
    optimizer_state: optax.OptState
    controller: CostEstimatorState
    integral: PerLimit
    smoothed_error: PerLimit


class PPOLagrangianUpdate:
    def __init__(self, config: PPOLagrangian, actor: Actor, limit_count: int) -> None:
        self._config = config
        self._optimizer = MinibatchOptimizer(config, actor, self._compute_loss)
        self.initial_state = PPOLagrangianState(
            optimizer_state=self._optimizer.initial_state,
            controller=CostEstimatorState.create(limit_count),
            integral=np.zeros(limit_count),
            smoothed_error=np.zeros(limit_count),
        )

    def step(self, state: PPOLagrangianState, context: UpdateContext) -> UpdateResult[PPOLagrangianState]:
        xp, config = context.xp, self._config
        controller, targets = track_costs(state.controller, context, caution=config.caution)
        error = compute_relative_violations(controller, targets, context)
        increment = config.multiplier_rate * context.inputs.on_policy_fraction * error
        integral = xp.maximum(state.integral + increment, 0)
        smoothed_error = (state.smoothed_error + error) / 2
        multipliers = integral
        if isinstance(config, PPOPID):
            derivative = xp.maximum(smoothed_error - state.smoothed_error, 0)
            multipliers = xp.maximum(
                config.proportional_gain * smoothed_error + integral + config.derivative_gain * derivative, 0
            )
        result = self._optimizer.step(state.optimizer_state, context, multipliers)
        return result._replace(
            state=PPOLagrangianState(result.state, controller, integral, smoothed_error),
            metrics=result.metrics | {"aims": targets, "multipliers": multipliers},
        )

    def _compute_loss(self, minibatch: Minibatch, multipliers: Float[Array, " L"]) -> Float[Array, ""]:
        advantages = minibatch.compute_lagrangian_advantages(multipliers)
        return -minibatch.compute_clipped_surrogate(advantages, self._config.clip)[0]
