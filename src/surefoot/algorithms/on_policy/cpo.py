"""Constrained Policy Optimization (Achiam, Held, Tamar and Abbeel, 2017), in the order of its Algorithm 1.

Each update solves, for the change x of the policy's weights,

    maximize g·x    subject to    c + Bx ≤ 0    and    ½xᵀHx ≤ δ

g is the reward's gradient, each row of B is a cost's gradient, H is the Fisher matrix and δ is `max_kl`. In
the paper c = J − d, the measured cost minus its limit. The mechanisms in `constraint_control` extend this,
and the preset "cpo-paper" disables all of them except the cost filter, whose estimate equals the measurement
when the on-policy fraction is 1. With no limits the update is TRPO's.

The work on the batch is compiled. The subproblem is small, and is solved in float64.
"""

import numpy as np

from surefoot.algorithms.constraint_control.controller import ConstraintController, ControllerState, StepPlan
from surefoot.algorithms.constraint_control.cost_estimator import CostEstimator
from surefoot.algorithms.constraint_control.step_size import StepSizeController
from surefoot.algorithms.constraint_control.tightening import ConstraintTightening
from surefoot.algorithms.on_policy.cost_tracking import get_cost_measurement
from surefoot.algorithms.on_policy.natural_gradient import NaturalGradient
from surefoot.algorithms.on_policy.update_rule import RuleMetrics, UpdateContext, UpdateResult
from surefoot.core.config import CPO
from surefoot.optimization.qcqp import Flag
from surefoot.optimization.trust_region import ParameterVector, Subproblem
from surefoot.policies.neural import Actor


def create_controller(config: CPO) -> ConstraintController:
    return ConstraintController(
        estimator=CostEstimator(bias_gain=config.margin_gain),
        tightening=ConstraintTightening(caution=config.caution),
        recovery_share=config.recovery_share,
        step_size_controller=StepSizeController() if config.adaptive_step_size else None,
    )


class CPOUpdate:
    def __init__(self, config: CPO, actor: Actor, limit_count: int) -> None:
        self._natural_gradient = NaturalGradient(config, actor)
        self.controller = create_controller(config)
        self.initial_state = self.controller.init(limit_count)

    def step(self, state: ControllerState, context: UpdateContext) -> UpdateResult[ControllerState]:
        # 1. Estimate g and B, and compute H⁻¹g and H⁻¹Bᵀ by conjugate gradients.
        problem = self._natural_gradient.linearize(context, constraint_count=len(context.limits))
        xp, subproblem = context.xp, problem.subproblem

        # 2. Estimate c = Ĵ − d̃ + m: the filtered cost, its target, and the surrogate's bias.
        state, plan = self.controller.plan_step(
            state,
            get_cost_measurement(context),
            xp.where(problem.is_finite, subproblem.max_cost_change, state[0].max_cost_change),
            scheduled_step_size=context.step_size,
            progress=context.progress,
            xp=xp,
        )

        # 3. Relax c until the subproblem is feasible (unless `recovery_share` is 1), and solve its dual.
        step, is_recovery, metrics = self._solve(subproblem, plan, context)

        # 4. Backtrack until the sampled KL divergence and surrogates satisfy the constraints.
        candidate, search_metrics = self._natural_gradient.search_line(
            context,
            problem,
            step,
            step_size=plan.step_size,
            offsets=plan.offsets,
            is_recovery=is_recovery,
        )

        # 5. Predict each cost, to compare with the next batch's measurement.
        state = self.controller.record_step(state, plan, problem.cost_gradients @ step, candidate.step_size)
        metrics = {"status": search_metrics["status"], **metrics, **search_metrics}
        return UpdateResult(
            state, candidate, problem.entropy, metrics | {"aims": plan.targets, "margins": plan.bias}
        )

    def _solve(
        self, subproblem: Subproblem, plan: StepPlan, context: UpdateContext
    ) -> tuple[ParameterVector, Flag, RuleMetrics]:
        """Return x = H⁻¹(g − Bᵀν)/λ, whether it is a recovery step, and the dual solution's metrics.

        It is a recovery step if c was reduced or the subproblem is infeasible. The metric `prices` holds the
        shadow prices: ν converted from reward per step to return, per unit of each limit.
        """
        offsets = plan.offsets
        if self.controller.recovery_share < 1:
            offsets = subproblem.clip_violations(offsets, plan.radius_fraction)
        solution = subproblem.solve(offsets)
        steps_per_return = 1 if context.inputs.is_continuing else context.inputs.episode_lengths.mean_length
        metrics: RuleMetrics = {
            "agreement": subproblem.compute_constraint_compatibility(plan.offsets),
            "multipliers": solution.multipliers,
            "prices": context.xp.where(solution.feasible, solution.multipliers * steps_per_return, np.nan),
        }
        return solution.step, ~(solution.feasible & (offsets == plan.offsets).all()), metrics
