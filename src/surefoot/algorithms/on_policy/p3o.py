"""Penalized Proximal Policy Optimization (Zhang, Shen, Yang, Chen, Yuan, Wang and Tao, 2022).

With PPO's clipped surrogates L and the offsets c in standardized units, each limit adds an exact penalty:

    loss = −L_reward + κ·Σᵢ max(0, L_costᵢ + cᵢ)
"""

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from surefoot.algorithms.constraint_control.cost_estimator import compute_constraint_offsets
from surefoot.algorithms.constraint_control.state import CostEstimatorState
from surefoot.algorithms.on_policy.cost_tracking import track_costs
from surefoot.algorithms.on_policy.first_order import Minibatch, MinibatchOptimizer
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateResult
from surefoot.core.config import P3O
from surefoot.policies.neural import Actor

MIN_DIVISOR = 1e-300  # replaces the scale of a constant cost
MAX_STANDARDIZED_OFFSET = 1e6  # keeps the offset of a constant cost finite in float32

type P3OState = tuple[optax.OptState, CostEstimatorState]


class P3OUpdate:
    def __init__(self, config: P3O, actor: Actor, limit_count: int) -> None:
        self._config = config
        self._optimizer = MinibatchOptimizer(config, actor, self._compute_loss)
        self.initial_state: P3OState = (
            self._optimizer.initial_state,
            CostEstimatorState.create(limit_count),
        )

    def step(self, state: P3OState, context: UpdateContext) -> UpdateResult[P3OState]:
        xp, (optimizer_state, controller) = context.xp, state
        controller, targets = track_costs(controller, context, caution=self._config.caution)
        scales = xp.maximum(context.advantage_scales[1:], MIN_DIVISOR)
        offsets = compute_constraint_offsets(controller, targets, xp=xp) / scales
        offsets = xp.clip(offsets, -MAX_STANDARDIZED_OFFSET, MAX_STANDARDIZED_OFFSET)
        result = self._optimizer.step(optimizer_state, context, offsets)
        return result._replace(state=(result.state, controller), metrics=result.metrics | {"aims": targets})

    def _compute_loss(self, minibatch: Minibatch, offsets: Float[Array, " L"]) -> Float[Array, ""]:
        # Costs are negated, so that clipping gives a pessimistic bound on each of them too.
        signs = np.where(np.arange(1 + len(offsets)), -1, 1)
        gains = minibatch.compute_clipped_surrogate(minibatch.advantages * signs, self._config.clip)
        return self._config.penalty * jax.nn.relu(offsets - gains[1:]).sum() - gains[0]
