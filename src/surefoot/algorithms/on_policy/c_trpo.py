"""Constrained TRPO (Milosevic, Müller and Scherf, 2025).

In the feasible set, the divergence includes a barrier β·φ(slack) with φ(x) = x·log x. The Fisher matrix
becomes H + Σᵢ β·φ″(slackᵢ)·bᵢbᵢᵀ, so the trust region narrows towards each limit. Outside the feasible set,
a step only lowers the violated costs, until they are below their targets by the margin `hysteresis`.
"""

import numpy as np
from jaxtyping import Bool

from surefoot.algorithms.constraint_control.cost_estimator import compute_constraint_offsets
from surefoot.algorithms.constraint_control.state import CostEstimatorState
from surefoot.algorithms.on_policy.cost_tracking import get_cost_scales, track_costs
from surefoot.algorithms.on_policy.natural_gradient import NaturalGradient
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateResult
from surefoot.core.config import CTRPO
from surefoot.core.trajectory import Array
from surefoot.optimization.control_flow import select_tree
from surefoot.policies.neural import Actor

MIN_COST_SCALE, MIN_RELATIVE_SLACK = 1e-100, 1e-6  # keep the barrier's curvature finite

type CTRPOState = tuple[CostEstimatorState, Bool[Array, " L"]]


class CTRPOUpdate:
    def __init__(self, config: CTRPO, actor: Actor, limit_count: int) -> None:
        self._config = config
        self._natural_gradient = NaturalGradient(config, actor)
        self.initial_state: CTRPOState = (
            CostEstimatorState.create(limit_count),
            np.zeros(limit_count, bool),
        )

    def step(self, state: CTRPOState, context: UpdateContext) -> UpdateResult[CTRPOState]:
        xp, config, (controller, was_recovering) = context.xp, self._config, state
        problem = self._natural_gradient.linearize(context, constraint_count=len(context.limits))
        controller, targets = track_costs(controller, context, caution=config.caution)
        # Slacks are relative to these scales, so that β is dimensionless.
        scales = xp.maximum(get_cost_scales(controller, targets, context), MIN_COST_SCALE)
        hysteresis = was_recovering * config.hysteresis * context.step_size * scales
        offsets = compute_constraint_offsets(controller, targets, xp=xp) + hysteresis
        is_recovering = offsets > 0
        subproblem, slacks = problem.subproblem, xp.maximum(-offsets, MIN_RELATIVE_SLACK * scales)
        largest_decreases = subproblem.clip_violations(xp.where(is_recovering, np.inf, offsets), 1.0)
        step = select_tree(
            xp,
            (is_recovering & (subproblem.max_cost_change > 0)).any(),
            subproblem.solve_minimum_norm(largest_decreases),
            subproblem.solve_with_barrier_hessian(config.barrier / (scales * slacks)),
        )
        candidate, metrics = self._natural_gradient.search_line(
            context,
            problem,
            step,
            step_size=context.step_size,
            offsets=offsets,
            is_recovery=is_recovering.any(),
        )
        return UpdateResult(
            (controller, is_recovering), candidate, problem.entropy, metrics | {"aims": targets}
        )
