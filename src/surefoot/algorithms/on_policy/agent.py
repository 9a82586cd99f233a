"""The on-policy actor-critic agent. It estimates advantages, and an `UpdateRule` computes the policy step."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from surefoot.algorithms import schedules
from surefoot.algorithms.base import AgentFactory, AgentMetrics, AgentSpec, PerLimit, UpdateInputs
from surefoot.algorithms.on_policy.advantage_config import build_advantage_config, get_steps_per_unit
from surefoot.algorithms.on_policy.update_rule import UpdateContext, UpdateRule
from surefoot.algorithms.on_policy.value_function import Critic, CriticState
from surefoot.core.arrays import divide_or_zero
from surefoot.core.config import AlgorithmConfig
from surefoot.core.stored_keys import stored_as
from surefoot.jax_utils.arrays import to_float64
from surefoot.jax_utils.runtime import BackgroundExecutor, resolve_futures
from surefoot.optimization.permutations import create_permutation
from surefoot.policies.neural import PolicyParameters
from surefoot.policies.sequences import permute_segments


@stored_as(policy="policy", critic="critic", entropies="entropies", rule="rule")
class OnPolicyAgentState(NamedTuple):
    policy: PolicyParameters
    critic: CriticState | Future[CriticState]  # fitted on another core while the next batch is collected
    entropies: schedules.EntropyHistory
    rule: PyTree

    @property
    def limit_independent_fields(self) -> tuple[str, ...]:
        return "policy", "entropies"


class OnPolicyAgent:
    """Implements `Agent`. Each batch is used for one policy step and one fit of the critic.

    `update` can be traced, in 64-bit mode.
    """

    def __init__(
        self, config: AlgorithmConfig, rule: UpdateRule, spec: AgentSpec, rng: np.random.Generator
    ) -> None:
        self.config = config
        self.rule = rule
        self._limits = spec.limits
        self._has_continuous_actions = spec.actor.actions.continuous_size > 0
        self._critic = Critic(config, spec.actor.observations, spec.limits, rng, spec.scenario_env_counts)
        self._executor = BackgroundExecutor()
        self._steps_per_limit = spec.batch_size / max(len(spec.scenario_env_counts), 1)
        self._is_recurrent = spec.actor.spec.recurrent_size > 0

    def init(self, policy: PolicyParameters) -> OnPolicyAgentState:
        return OnPolicyAgentState(
            policy=policy,
            critic=self._critic.init(),
            entropies=schedules.EntropyHistory(),
            rule=self.rule.initial_state,
        )

    def update(
        self, state: OnPolicyAgentState, inputs: UpdateInputs, progress: float
    ) -> tuple[OnPolicyAgentState, AgentMetrics]:
        """Estimate the advantages of one batch, take a policy step, and then fit the critic."""
        xp, policy, critic_state = inputs.xp, state.policy, resolve_futures(state.critic)
        permutation = create_permutation(inputs.batch.valid.size, progress, xp)
        advantage_config = build_advantage_config(
            self.config,
            self._limits,
            inputs.episode_lengths,
            is_continuing=inputs.is_continuing,
            relative_violations=_measure_relative_violations(inputs),
        )
        advantages = self._critic.estimate_advantages(
            critic_state, policy.normalizer, inputs.batch, inputs.annotations, advantage_config
        )
        steps_per_unit = get_steps_per_unit(self._limits, inputs.episode_lengths)
        entropy_coefficient = schedules.get_entropy_coefficient(
            self.config, progress, state.entropies, is_continuous=self._has_continuous_actions, xp=xp
        )
        context = UpdateContext(
            policy=policy,
            inputs=inputs,
            advantages=advantages,
            advantage_scales=to_float64(advantages.scale) * steps_per_unit,
            permutation=permute_segments(len(permutation), progress, xp)
            if self._is_recurrent
            else permutation,
            progress=progress,
            step_size=schedules.get_scheduled_step_size(self.config, progress, xp),
            entropy_coefficient=xp.asarray(entropy_coefficient, np.float32),
            steps_per_limit=self._steps_per_limit,
        )
        rule_state, candidate, entropy_before, metrics = self.rule.step(state.rule, context)
        # The critic is fitted after the step, so that the advantages use values independent of this batch.
        fitted_critic = self._executor.submit(
            self._critic.fit, critic_state, policy.normalizer, inputs.batch.obs, advantages, permutation
        )
        metrics |= {
            "kl": candidate.kl,
            "step_share": candidate.step_size,
            "entropy": candidate.entropy,
            "reward_surrogate": candidate.surrogate_changes[0],
            "cost_surrogates": candidate.surrogate_changes[1:],
        }
        next_state = OnPolicyAgentState(
            policy=policy._replace(weights=candidate.weights),
            critic=fitted_critic,
            entropies=state.entropies.record(entropy_before, candidate.entropy, xp),
            rule=rule_state,
        )
        return next_state, metrics

    def restore_from_metrics(
        self, state: OnPolicyAgentState, metrics: Sequence[Mapping[str, float]]
    ) -> OnPolicyAgentState:
        entropies = schedules.EntropyHistory(initial=metrics[0]["entropy"], latest=metrics[-1]["entropy"])
        return state._replace(entropies=entropies)

    def close(self) -> None:
        self._executor.close()


def _measure_relative_violations(inputs: UpdateInputs) -> PerLimit:
    """Return v/(v + h) for each limit's violation v in the batch and its scale h."""
    xp, costs, power_model = inputs.xp, inputs.costs, inputs.power_model
    violations = xp.where(costs.sample_count > 0, xp.maximum(costs.mean - power_model.limits, 0), 0)
    return divide_or_zero(violations, violations + power_model.compute_limit_scales(xp), xp)


def make_on_policy_factory(rule_class: Callable[..., UpdateRule]) -> AgentFactory:
    """Return the factory of on-policy agents whose rule is `rule_class(config, actor, limit_count)`."""

    def create_agent(config: AlgorithmConfig, spec: AgentSpec, rng: np.random.Generator) -> OnPolicyAgent:
        return OnPolicyAgent(config, rule_class(config, spec.actor, len(spec.limits)), spec, rng)

    return create_agent
