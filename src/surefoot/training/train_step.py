"""One update as a pure function: from a state and a rollout to the next state.

The work on the batch is in compiled functions, and the small computations between them take their array
module from their arguments. So the same code runs step by step in NumPy, and is traced whole for a compiled
environment (see `scanned_updates.py`).
"""

import collections
from typing import NamedTuple

from jaxtyping import Bool, Float

from surefoot.algorithms.base import Agent, AgentMetrics, PerLimit, UpdateInputs
from surefoot.algorithms.constraint_control.cost_shaping import CostShaper
from surefoot.core.trajectory import Array
from surefoot.data.rollout_runner import Rollout, RolloutRunner
from surefoot.optimization.control_flow import select_tree
from surefoot.policies.neural import Actor
from surefoot.policies.normalization import NormalizerParameters
from surefoot.statistics.estimators import MeanEstimate
from surefoot.statistics.power_analysis import EvaluationPowerModel
from surefoot.training.deterministic_episodes import DeterministicEpisodes, RolloutParts
from surefoot.training.observation_statistics import update_observation_moments
from surefoot.training.rollout_statistics import update_cost_statistics, update_episode_lengths
from surefoot.training.scenario_statistics import estimate_columns
from surefoot.training.state import TrainingState

# The normalizer is frozen after this fraction of the steps, as a change perturbs the critic and any network
# whose first layer cannot compensate for it.
NORMALIZER_FREEZE_FRACTION = 0.5


class TrainingBudget(NamedTuple):
    total_steps: int  # over which the schedules go
    power_model: EvaluationPowerModel  # of the final evaluation, which determines the targets


class UpdateSummary(NamedTuple):
    """What the logs and the model selection need of an update, besides its episodes."""

    estimates: MeanEstimate  # of the return and each cost
    logged_rates: Float[Array, " M"]  # the mean per step of each `log_info` value
    agent_metrics: AgentMetrics


class Learner(NamedTuple):
    """The components of a run that `update_state` reads. It changes none of them."""

    runner: RolloutRunner
    actor: Actor
    agent: Agent
    shaper: CostShaper | None
    deterministic_episodes: DeterministicEpisodes | None = None


def update_state(
    learner: Learner,
    state: TrainingState,
    rollout: Rollout,
    budget: TrainingBudget,
    max_costs: PerLimit | None = None,
    parts: RolloutParts | None = None,
) -> tuple[TrainingState, UpdateSummary]:
    """Learn from `rollout`, which `state.policy` collected. The checkpoint candidates are left unchanged.

    Args:
        learner: The run's components.
        state: The state before the update.
        rollout: The batch and its episodes.
        budget: The run's length and its planned evaluation.
        max_costs: What a failed episode counts as. A compiled environment has none.
        parts: For `deterministic=True`, `rollout` divided by whether its actions had noise.
    """
    runner, counters, xp = learner.runner, state.counters, rollout.xp
    progress = counters.get_progress(budget.total_steps)
    rollout = rollout._replace(batch=rollout.batch.with_inputs_as_observations())

    # The agent is updated under the normalizer that collected the rollout, and gets the next one
    # afterwards. The initial policy ignores its observations, so it can get the next one at once.
    moments = update_observation_moments(state.moments, rollout.batch)
    is_frozen = counters.is_normalizer_frozen | (
        counters.steps > NORMALIZER_FREEZE_FRACTION * budget.total_steps
    )
    normalizer, next_normalizer = _select_normalizers(
        state, moments.to_normalizer(learner.actor.observations), is_frozen
    )

    episode_lengths = update_episode_lengths(state.episode_lengths, rollout.episodes, runner)
    estimates, on_policy_fraction = estimate_columns(
        parts.deterministic if parts else rollout, runner, episode_lengths.mean_length, max_costs
    )
    inputs = UpdateInputs(
        batch=rollout.batch._replace(signals=None),
        annotations=rollout.annotations,
        episode_lengths=episode_lengths,
        costs=MeanEstimate(*(field[1:] for field in estimates)),
        on_policy_fraction=on_policy_fraction[1:],
        power_model=budget.power_model._replace(
            observed_maxima=state.cost_statistics.maxima, observed_minima=state.cost_statistics.minima
        ),
        is_continuing=runner.is_continuing,
    )
    if learner.deterministic_episodes and parts:
        inputs = learner.deterministic_episodes.restrict_inputs(inputs, parts)
    cost_statistics = update_cost_statistics(state.cost_statistics, rollout, inputs, runner)
    shaping = state.shaping
    if learner.shaper and shaping:
        shaping, inputs = learner.shaper.shape_costs(shaping, inputs, normalizer, progress)
    agent_state = state.agent._replace(policy=state.policy._replace(normalizer=normalizer))
    agent_state, agent_metrics = learner.agent.update(agent_state, inputs, progress)

    state = state._replace(
        counters=counters._replace(
            updates=counters.updates + 1, steps=counters.steps + rollout.steps, is_normalizer_frozen=is_frozen
        ),
        agent=agent_state._replace(
            policy=learner.actor.update_normalizer(agent_state.policy, next_normalizer)
        ),
        moments=moments,
        episode_lengths=episode_lengths,
        latest_estimates=xp.where(estimates.sample_count > 0, estimates.mean, state.latest_estimates),
        cost_statistics=cost_statistics,
        shaping=shaping,
    )
    logged_rates = rollout.logged_sums.sum(axis=0) / xp.maximum(rollout.steps, 1)
    # JAX would sort the keys of a plain dict.
    return state, UpdateSummary(estimates, logged_rates, collections.OrderedDict(agent_metrics))


def _select_normalizers(
    state: TrainingState, estimated: NormalizerParameters, is_frozen: Bool[Array, ""]
) -> tuple[NormalizerParameters, NormalizerParameters]:
    """Return the normalizer for this update, and the one for the next rollout."""
    xp, current = estimated.mean.__array_namespace__(), state.policy.normalizer
    is_initial = xp.logical_not(is_frozen) & (state.counters.updates == 0)
    return (
        select_tree(xp, is_initial, estimated, current),
        select_tree(xp, is_frozen, current.fill_unset_from(estimated), estimated),
    )
