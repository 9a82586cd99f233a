"""Projection-based CPO (Yang, Rosca, Narasimhan and Ramadge, 2020).

It takes TRPO's step x₀, and projects it on the linearized constraints in the Fisher metric:

    minimize (x − x₀)ᵀH(x − x₀)    subject to    c + Bx ≤ 0

Unlike in the paper, the result is scaled to stay within the trust region.
"""

from surefoot.algorithms.constraint_control.cost_estimator import (
    compute_constraint_offsets,
    get_bias_ratio,
    predict_next_cost,
)
from surefoot.algorithms.constraint_control.state import CostEstimatorState
from surefoot.algorithms.on_policy.cost_tracking import track_costs
from surefoot.algorithms.on_policy.natural_gradient import NaturalGradient
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateResult
from surefoot.core.config import PCPO
from surefoot.policies.neural import Actor


class PCPOUpdate:
    def __init__(self, config: PCPO, actor: Actor, limit_count: int) -> None:
        self._config = config
        self._natural_gradient = NaturalGradient(config, actor)
        self.initial_state = CostEstimatorState.create(limit_count)

    def step(self, state: CostEstimatorState, context: UpdateContext) -> UpdateResult[CostEstimatorState]:
        config = self._config
        problem = self._natural_gradient.linearize(context, constraint_count=len(context.limits))
        xp, subproblem = context.xp, problem.subproblem
        max_cost_change = xp.where(problem.is_finite, subproblem.max_cost_change, state.max_cost_change)
        state, targets = track_costs(
            state,
            context,
            caution=config.caution,
            bias_gain=config.margin_gain,
            max_cost_change=max_cost_change,
        )
        bias = get_bias_ratio(state, xp) * max_cost_change
        offsets = compute_constraint_offsets(state, targets, bias, xp)
        step = subproblem.solve_projection(offsets)
        candidate, metrics = self._natural_gradient.search_line(
            context, problem, step, step_size=context.step_size, offsets=offsets
        )
        state = predict_next_cost(state, problem.cost_gradients @ step, bias, candidate.step_size)
        return UpdateResult(state, candidate, problem.entropy, metrics | {"aims": targets})
