"""The off-policy actor-critic agent. Each round fits the Q critics, and then takes an `UpdateRule` step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from surefoot.algorithms.base import AgentFactory, AgentMetrics, AgentSpec, PerLimit, UpdateInputs
from surefoot.algorithms.off_policy.cost_control import CostHistory, compute_relative_errors, compute_targets
from surefoot.algorithms.off_policy.critic import CriticSettings, CriticState, Objectives, QCritic
from surefoot.algorithms.off_policy.exploration import choose_initial_min_entropy, get_min_entropy
from surefoot.algorithms.off_policy.horizons import choose_discounts, get_horizon_weights
from surefoot.algorithms.off_policy.replay_buffer import BufferAllocator, ReplayBuffer, States
from surefoot.algorithms.off_policy.update_rule import PolicySample, RuleMetrics, UpdateContext, UpdateRule
from surefoot.constraints.limit import get_constraints, get_limit_values
from surefoot.core.config import AlgorithmConfig, ReplayConfig
from surefoot.core.stored_keys import stored_as
from surefoot.policies.parameters import PolicyParameters


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """The constants of the agent.

    Attributes:
        critic: Those of the critics.
        policy_sample_size: The replayed states of one policy step.
        recent_fraction: The part of the buffer that counts as recent, or one episode per environment if more.
        critic_windows: The latest parts of the buffer from which the critics' other strata are drawn. Without
            the old, noisy steps the critics lose the effect of actions.
        policy_windows: The same for the states of a policy step.
        max_buffer_bytes: The size at which the buffer drops its oldest steps.
        warmup_rounds: The fits before the first policy step.
        start_policy_warmup_rounds: The same for a trained policy, which untrained critics would damage.
        min_warmup_progress: Extends the warm-up of an untrained policy in a long run. With critics of few
            steps it would commit to the first behavior that is rewarded.
        max_warmup_progress: Ends the warm-up of a short run.
        phase_in_progress: The progress at which the limits are enforced in full, and at which a trained
            policy takes full steps.
        start_policy_enforcement: The initial enforcement of the limits for a trained policy.
        decay_progress: The progress from which the step size and the learning rate fall linearly.
        final_step_size: Their final fraction.
        mean_window_episodes: The window of the costs' moving average, whose mean lag is a third of it.
        variance_window_episodes: That of the variance from which the targets are derived.
    """

    critic: CriticSettings = field(default_factory=CriticSettings)
    policy_sample_size: int = 1024
    recent_fraction: float = 1 / 16
    critic_windows: tuple[float, float, float] = (0.5, 1.0, 1.0)
    policy_windows: tuple[float, float, float] = (0.5, 0.5, 0.5)
    max_buffer_bytes: int = 2**27
    warmup_rounds: int = 40
    start_policy_warmup_rounds: int = 128
    min_warmup_progress: float = 0.05
    max_warmup_progress: float = 0.2
    phase_in_progress: float = 0.6
    start_policy_enforcement: float = 0.5
    decay_progress: float = 0.5
    final_step_size: float = 0.1
    mean_window_episodes: int = 20
    variance_window_episodes: int = 64


SETTINGS = AgentSettings()


@stored_as(
    policy="policy",
    critic="critic",
    buffer="buffer",
    round_count="round_count",
    step_count="step_count",
    has_start_policy="has_start_policy",
    has_stepped="has_stepped",
    initial_min_entropy="initial_min_entropy",
    costs="costs",
    rule="rule",
)
class OffPolicyAgentState(NamedTuple):
    policy: PolicyParameters
    critic: CriticState
    buffer: ReplayBuffer
    round_count: int
    step_count: int  # the environment steps since the critics were new
    has_start_policy: bool  # whether the policy was already trained then, or when the schedules restarted
    has_stepped: bool  # whether a policy step has been taken since
    initial_min_entropy: float  # nan before the first update
    costs: CostHistory
    rule: PyTree

    @property
    def limit_independent_fields(self) -> tuple[str, ...]:
        return "policy", "initial_min_entropy"


class OffPolicyAgent:
    """Implements `Agent`."""

    def __init__(
        self,
        config: ReplayConfig,
        rule_class: Callable[..., UpdateRule],
        spec: AgentSpec,
        rng: np.random.Generator,
    ) -> None:
        assert config.replay_ratio, "call resolve_defaults first"
        self._settings, round_size = SETTINGS, SETTINGS.critic.minibatch_count
        self._rounds_per_update = max(round(config.replay_ratio * spec.batch_size / round_size), 1)
        self.config = replace(config, replay_ratio=self._rounds_per_update * round_size / spec.batch_size)
        self._actor, self._limits = spec.actor, spec.limits
        self._constraints, self._limit_values = get_constraints(spec.limits), get_limit_values(spec.limits)
        self._is_indicator = np.array([x.is_indicator for x in self._constraints], bool)
        self._critic = QCritic(self._settings.critic, config.critic_hidden_sizes, spec, rng)
        self._rule = rule_class(config, spec.actor, self._critic, len(spec.limits))
        self._allocator = BufferAllocator()
        self._batch_size = spec.batch_size
        self._seed = int(rng.integers(2**63))

    def init(self, policy: PolicyParameters) -> OffPolicyAgentState:
        return OffPolicyAgentState(
            policy=policy,
            critic=self._critic.init(),
            buffer=ReplayBuffer.create_empty(),
            round_count=0,
            step_count=0,
            has_start_policy=False,
            has_stepped=False,
            initial_min_entropy=np.nan,
            costs=CostHistory.create(self._settings.variance_window_episodes, len(self._limits)),
            rule=self._rule.initial_state,
        )

    def update(
        self, state: OffPolicyAgentState, inputs: UpdateInputs, progress: float
    ) -> tuple[OffPolicyAgentState, AgentMetrics]:
        """Store one rollout, update the cost estimates, and run the rounds that `replay_ratio` gives it."""
        settings = self._settings
        # The stream depends only on the state, so a resumed run draws the same samples.
        rng = np.random.default_rng([self._seed, state.round_count])
        rows = ReplayBuffer.from_inputs(inputs)
        max_row_count = max(settings.max_buffer_bytes // rows.row_bytes, rows.row_count + 1)
        buffer = self._allocator.append_rows(state.buffer, rows, max_row_count)
        state = state._replace(buffer=buffer, step_count=state.step_count + self._batch_size)

        states = rows.get_states(np.flatnonzero(rows.valid))
        distributions = self._actor.compute_distributions(state.policy.to_numpy(), states.obs, states.masks)
        metrics: RuleMetrics = {"status": "warmup", "kl": 0.0}
        if not len(distributions):  # the rollout only reset the environments
            return state, metrics | {"entropy": None}
        if not state.round_count:
            state = self._record_initial_policy(state, distributions, states, rng)
        elif state.has_stepped and not progress:  # a resume has restarted the schedules
            state = state._replace(has_start_policy=True)
        min_entropy = get_min_entropy(self._actor, state.initial_min_entropy, progress)

        episode_steps = max(inputs.episode_lengths.mean_length, rows.row_count)
        state, targets, errors = self._update_costs(state, inputs, episode_steps)
        feedback_steps = (settings.mean_window_episodes / 3 + rows.env_count / 2) * episode_steps
        step_size = float(np.interp(progress, (settings.decay_progress, 1), (1, settings.final_step_size)))
        enforcement, policy_step_size = min(progress / settings.phase_in_progress, 1), step_size
        if state.has_start_policy:  # the steps are phased in, and a violated cost may never rise
            policy_step_size *= max(enforcement, settings.final_step_size)
            enforcement = max(enforcement, settings.start_policy_enforcement)
        objectives = self._build_objectives(inputs)
        recent_window = float(np.clip(episode_steps / state.buffer.row_count, settings.recent_fraction, 1))
        for _ in range(self._rounds_per_update):
            state, sample = self._fit_critic(state, inputs, objectives, recent_window, step_size, rng)
            if sample is None or self._is_warming_up(state, progress):
                continue
            context = UpdateContext(
                sample=sample,
                errors=errors,
                feedback_steps=self._rounds_per_update * max(feedback_steps / self._batch_size, 1),
                enforcement=enforcement,
                min_entropy=min_entropy if self.config.exploration else -np.inf,
                step_size=policy_step_size,
            )
            rule_state, weights, metrics = self._rule.step(state.rule, context)
            policy = state.policy._replace(weights=weights)
            state = state._replace(policy=policy, rule=rule_state, has_stepped=True)
        metrics |= {
            "entropy": float(self._actor.distribution.entropy(distributions).mean()),
            "aims": targets,
            "buffer_steps": state.buffer.valid.size,
            "long_horizon_weight": float(get_horizon_weights(np.asarray(state.critic.reliabilities))[-1, 0]),
        }
        return state, metrics

    def restore_from_metrics(
        self, state: OffPolicyAgentState, metrics: Sequence[Mapping[str, float]]
    ) -> OffPolicyAgentState:
        """Nothing is restored: the policy is treated as a start policy."""
        return state

    def close(self) -> None:
        pass

    def _record_initial_policy(
        self,
        state: OffPolicyAgentState,
        distributions: Float[np.ndarray, "S O"],
        states: States,
        rng: np.random.Generator,
    ) -> OffPolicyAgentState:
        """A run that resumes under limits on other quantities keeps its schedule of the entropy."""
        is_trained = not np.array_equal(state.policy.weights, self._actor.initial_parameters.weights)
        bound = state.initial_min_entropy
        if np.isnan(bound):
            bound = choose_initial_min_entropy(self._actor, distributions, states.masks, is_trained, rng)
        return state._replace(has_start_policy=is_trained, initial_min_entropy=bound)

    def _is_warming_up(self, state: OffPolicyAgentState, progress: float) -> bool:
        settings = self._settings
        rounds = settings.start_policy_warmup_rounds if state.has_start_policy else settings.warmup_rounds
        if state.round_count <= rounds:
            return progress < settings.max_warmup_progress
        # A resume lowers `progress`, and must not repeat the warm-up.
        return not (state.has_start_policy or state.has_stepped) and progress < settings.min_warmup_progress

    def _update_costs(
        self, state: OffPolicyAgentState, inputs: UpdateInputs, episode_steps: float
    ) -> tuple[OffPolicyAgentState, PerLimit, PerLimit]:
        """Return the state after this rollout's measurements, the targets, and the relative errors."""
        settings, limits = self._settings, self._limit_values
        history = state.costs.append(inputs.costs)
        recent = history.compute_statistics(settings.mean_window_episodes * episode_steps)
        long_run = history.compute_statistics(settings.variance_window_episodes * episode_steps)
        # An event that has become rare keeps the variance that it would have at its limit.
        variance = np.maximum(long_run.variance, self._is_indicator * limits * (1 - limits))
        power_model, step_variance = inputs.power_model, variance * long_run.sample_steps
        length, caution = inputs.episode_lengths.mean_length, self.config.caution
        targets = compute_targets(power_model, step_variance, length, state.step_count, caution)
        errors = compute_relative_errors(recent, targets, variance, power_model.compute_limit_scales())
        return state._replace(costs=history), targets, errors

    def _build_objectives(self, inputs: UpdateInputs) -> Objectives:
        is_discounted = np.array([False, *(x.is_discounted for x in self._constraints)])
        max_episode_steps = 0 if inputs.is_continuing else inputs.episode_lengths.max_length
        offsets = self._limit_values * [x.is_per_step for x in self._constraints]
        return Objectives(
            discounts=choose_discounts(self.config, is_discounted, max_episode_steps),
            offsets=np.append(0, offsets).astype(np.float32),
            max_episode_steps=np.float32(max_episode_steps),
        )

    def _fit_critic(
        self,
        state: OffPolicyAgentState,
        inputs: UpdateInputs,
        objectives: Objectives,
        recent_window: float,
        step_size: float,
        rng: np.random.Generator,
    ) -> tuple[OffPolicyAgentState, PolicySample | None]:
        """Return the state after one fit, and the next policy step's sample unless no step is usable yet."""
        settings, buffer = self._settings, state.buffer
        indices = buffer.sample_indices(
            settings.critic.sample_size, (recent_window, *settings.critic_windows), rng
        )
        if indices is None:
            return state, None
        transitions = buffer.get_transitions(indices)
        noise = self._actor.distribution.draw_noise(rng, (len(indices),))
        learning_rate = np.float32(
            step_size * settings.critic.learning_rate_scale * self.config.critic_learning_rate
        )
        critic = self._critic.fit(state.critic, state.policy, transitions, noise, objectives, learning_rate)
        count = settings.policy_sample_size
        recent_indices = buffer.sample_indices(count, (recent_window, *settings.policy_windows), rng)
        states = buffer.get_states(indices[:count] if recent_indices is None else recent_indices)
        weights = self._compute_state_weights(states, inputs)
        sample = PolicySample(state.policy, critic, objectives, states, noise[:count], weights)
        return state._replace(critic=critic, round_count=state.round_count + 1), sample

    def _compute_state_weights(self, states: States, inputs: UpdateInputs) -> Float[np.ndarray, "S K"]:
        """Return the policy gradient's weights: steps per unit·γᵗ/S, with γ = 1 if undiscounted."""
        length, discount = inputs.episode_lengths.mean_length, self.config.limit_discount
        step_discounts = np.array([1.0, *(x.get_step_discount(discount) for x in self._constraints)])
        steps_per_return = 1.0 if inputs.is_continuing else length
        units = np.array([steps_per_return, *(x.get_steps_per_unit(length) for x in self._constraints)])
        return (units * step_discounts ** states.elapsed[:, None] / len(states.elapsed)).astype(np.float32)


def make_off_policy_factory(rule_class: Callable[..., UpdateRule]) -> AgentFactory:
    """Return the factory of agents whose rule is `rule_class(config, actor, critic, limit_count)`."""

    def create_agent(config: AlgorithmConfig, spec: AgentSpec, rng: np.random.Generator) -> OffPolicyAgent:
        assert isinstance(config, ReplayConfig)
        return OffPolicyAgent(config, rule_class, spec, rng)

    return create_agent
