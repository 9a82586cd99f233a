"""First-Order Constrained Optimization in Policy Space (Zhang, Vuong and Ross, 2020).

The optimal policy in a trust region is π* ∝ π·exp((A − ν·A_C)/λ). Each update minimizes KL(π_θ ‖ π*) at the
states that are still within the region, and each multiplier ν follows projected gradient ascent:

    loss = Ê[(KL(π_θ ‖ π) − r·(A − ν·A_C)/λ)·1(KL(π_θ ‖ π) ≤ `max_state_kl`)]
    ν ← clip(ν + `multiplier_rate`·(relative violation), 0, `max_multiplier`)
"""

import numpy as np
import optax
from jaxtyping import Array, Float

from surefoot.algorithms.base import PerLimit
from surefoot.algorithms.constraint_control.state import CostEstimatorState
from surefoot.algorithms.on_policy.cost_tracking import compute_relative_violations, track_costs
from surefoot.algorithms.on_policy.first_order import Minibatch, MinibatchOptimizer
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateResult
from surefoot.core.config import FOCOPS
from surefoot.policies.neural import Actor

type FOCOPSState = tuple[optax.OptState, CostEstimatorState, PerLimit]


class FOCOPSUpdate:
    def __init__(self, config: FOCOPS, actor: Actor, limit_count: int) -> None:
        self._config = config
        self._optimizer = MinibatchOptimizer(config, actor, self._compute_loss)
        self.initial_state: FOCOPSState = (
            self._optimizer.initial_state,
            CostEstimatorState.create(limit_count),
            np.zeros(limit_count),
        )

    def step(self, state: FOCOPSState, context: UpdateContext) -> UpdateResult[FOCOPSState]:
        config, (optimizer_state, controller, multipliers) = self._config, state
        controller, targets = track_costs(controller, context, caution=config.caution)
        violations = compute_relative_violations(controller, targets, context)
        change = config.multiplier_rate * context.inputs.on_policy_fraction * violations
        multipliers = context.xp.clip(multipliers + change, 0, config.max_multiplier)
        result = self._optimizer.step(optimizer_state, context, multipliers)
        return result._replace(
            state=(result.state, controller, multipliers),
            metrics=result.metrics | {"aims": targets, "multipliers": multipliers},
        )

    def _compute_loss(self, minibatch: Minibatch, multipliers: Float[Array, " L"]) -> Float[Array, ""]:
        advantages = minibatch.compute_lagrangian_advantages(multipliers)[:, 0]
        gains = minibatch.ratios * advantages / self._config.temperature
        is_in_region = minibatch.divergences <= self._config.max_state_kl
        return minibatch.sample_weights @ (is_in_region * (minibatch.divergences - gains))
