"""Certificates from the exact values of a tabular policy in a finite model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from surefoot.api.environments import is_finite_model
from surefoot.constraints.limit import Limit, Limits
from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import SurefootError
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.run_config import RunConfig
from surefoot.evaluation.certificate import (
    EXACT_METHOD,
    Bounds,
    Certificate,
    CostBounds,
    Verdict,
    combine_verdicts,
)
from surefoot.evaluation.explanations import explain_violation
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import unwrap_controller
from surefoot.policies.mixture import create_uniform_policy, to_mixture

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.tabular.model import FiniteCMDP

_RELATIVE_TOLERANCE = 1e-9  # of a limit: the rounding error of the linear solver
_MAX_TABLE_ENTRIES = 50_000_000
_CHUNK_SIZE = 65_536  # observations in one call of a policy


@dataclass(frozen=True)
class ExactEvaluator:
    """Evaluates the limits that are on the model's own criterion."""

    model: FiniteCMDP
    limits: Limits
    run_config: RunConfig

    @staticmethod
    def create(env: object, limits: Limits, run_config: RunConfig) -> ExactEvaluator | None:
        """Return None unless `env` is a finite model whose episodes `run_config` leaves unchanged.

        A model whose policy table would exceed `_MAX_TABLE_ENTRIES` is sampled too.
        """
        if not is_finite_model(env) or run_config.max_episode_steps:
            return None
        model = cast("FiniteCMDP", env)
        if (model.horizon or 1) * model.states * model.actions > _MAX_TABLE_ENTRIES:
            return None
        return ExactEvaluator(model, limits, run_config)

    @property
    def names(self) -> list[str]:
        """The limits that can be evaluated exactly."""
        return [
            name
            for name, limit in self.limits.items()
            if limit.constraint.has_exact_value(self.model.criterion) and limit.cost in self.model.cost_names
        ]

    @property
    def is_complete(self) -> bool:
        return len(self.names) == len(self.limits)

    def certify(self, policy: object, deterministic: bool = False) -> Certificate | None:
        """Return a certificate for `names`, or None if `policy` is not tabular or a value is infinite."""
        if (table := self._tabulate_policy(unwrap_controller(policy), deterministic)) is None:
            return None
        evaluation = self.model.evaluate(table)
        value = -evaluation.value if self.model.minimise else evaluation.value
        means = {name: evaluation.costs[str(self.limits[name].cost)] for name in self.names}
        if not all(map(math.isfinite, [value, *means.values()])):
            return None
        costs = {name: _make_cost_bounds(mean, self.limits[name]) for name, mean in means.items()}
        return Certificate(
            verdict=combine_verdicts(costs),
            confidence=self.run_config.confidence,
            episodes=0,
            steps=0,
            method=EXACT_METHOD,
            policy_sha256=None,
            return_=Bounds(mean=value, lower=value, upper=value),
            return_unit="step" if self.model.criterion == "average" else "episode",
            costs=costs,
            reason=explain_violation(costs),
        )

    def _tabulate_policy(self, policy: object, deterministic: bool) -> Float[np.ndarray, "*T S A"] | None:
        """Return (S, A) probabilities, or (T, S, A) with a horizon, as the simulator would act."""
        from surefoot.tabular.simulator import get_spaces

        model, horizon = self.model, self.model.horizon
        observation_space, action_space = get_spaces(model)
        spaces = ObservationSpec.from_space(observation_space), ActionSpec.from_space(action_space)
        if isinstance(policy, Policy):
            spaces = policy.observations, policy.actions
        mixture = to_mixture("The policy", policy, create_uniform_policy(*spaces))
        # A policy need not be defined in a terminal state, where the action has no effect.
        states = np.flatnonzero(~model.terminal)
        steps, states = np.repeat(np.arange(horizon or 1), len(states)), np.tile(states, horizon or 1)
        observations = np.column_stack([states, steps]) if horizon else states
        table = np.full((horizon or 1, model.states, model.actions), 1 / model.actions)
        is_function = callable(policy) and not isinstance(policy, Policy)
        uses_masks = self.run_config.use_action_mask and not is_function  # a mask does not correct a function
        try:
            if not all(x.is_deterministic_and_memoryless(list(observations)) for x in mixture.controllers):
                return None
            for start in range(0, len(states), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                masks = model.available[states[chunk]] if uses_masks else None
                probabilities = mixture.probabilities(observations[chunk], masks)
                if deterministic:
                    probabilities = probabilities.argmax(axis=1)[:, None] == np.arange(model.actions)
                table[steps[chunk], states[chunk]] = probabilities
            return model.validate_policy(table if horizon else table[0])
        except SurefootError:  # possibly in an unreachable state: sampling reports the others
            return None


def _make_cost_bounds(mean: float, limit: Limit) -> CostBounds:
    constraint = limit.constraint
    if 0 < constraint.compute_violation(mean) <= _RELATIVE_TOLERANCE * constraint.scale:
        mean = limit.value
    verdict: Verdict = "met" if constraint.compute_violation(mean) <= 0 else "violated"
    return CostBounds(
        mean=mean,
        lower=mean,
        upper=mean,
        limit=limit.value,
        kind=limit.kind,
        verdict=verdict,
        cost=limit.cost,
        at_least=limit.at_least,
    )
