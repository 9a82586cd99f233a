"""Trust Region Policy Optimization (Schulman, Levine, Moritz, Jordan and Abbeel, 2015).

It maximizes g·x subject to ½xᵀHx ≤ δ, which gives x = √(2δ/gᵀH⁻¹g)·H⁻¹g. Limits are not enforced.
"""

import numpy as np

from surefoot.algorithms.on_policy.natural_gradient import NaturalGradient
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateResult
from surefoot.core.config import TRPO
from surefoot.policies.neural import Actor


class TRPOUpdate:
    initial_state: tuple[()] = ()

    def __init__(self, config: TRPO, actor: Actor, limit_count: int) -> None:
        self._natural_gradient = NaturalGradient(config, actor)

    def step(self, state: tuple[()], context: UpdateContext) -> UpdateResult[tuple[()]]:
        problem, offsets = self._natural_gradient.linearize(context, constraint_count=0), np.zeros(0)
        step = problem.subproblem.solve(offsets).step
        candidate, metrics = self._natural_gradient.search_line(
            context, problem, step, step_size=context.step_size, offsets=offsets
        )
        return UpdateResult(state, candidate, problem.entropy, metrics)
