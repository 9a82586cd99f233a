"""The host's side of an update: it collects a rollout, calls `update_state`, and builds the metrics."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from surefoot.algorithms.base import AgentSpec, EpisodeLengthStatistics, Metrics
from surefoot.algorithms.constraint_control.cost_shaping import CostShaper
from surefoot.algorithms.on_policy.agent import OnPolicyAgent
from surefoot.algorithms.registry import create_agent
from surefoot.constraints.limit import from_upper_form
from surefoot.core.config import AlgorithmConfig
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.data.collectors import JaxCollector
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.evaluation.certifier import validate_ranges
from surefoot.policies.neural import Actor, PolicyParameters
from surefoot.policies.normalization import ObservationMoments
from surefoot.statistics.power_analysis import EvaluationPowerModel
from surefoot.training.callbacks import TrainingUpdate
from surefoot.training.checkpoint_candidates import CheckpointCandidate, advance_window
from surefoot.training.deterministic_episodes import DeterministicEpisodes
from surefoot.training.logged_form import to_logged_metrics
from surefoot.training.scanned_updates import ScannedUpdate
from surefoot.training.state import CostStatistics, TrainingCounters, TrainingState
from surefoot.training.train_step import Learner, TrainingBudget, UpdateSummary, update_state
from surefoot.training.update_metrics import build_update_metrics


class Trainer:
    """Pure transitions of `TrainingState`, apart from stepping the runner's environments.

    Attributes:
        budget: It can be replaced between calls of `run_iteration`.
        collection_seconds: The time that the latest rollout took, or an upper bound.
    """

    def __init__(self, learner: Learner, budget: TrainingBudget) -> None:
        self.learner, self.budget, self.collection_seconds = learner, budget, 0.0

    @property
    def is_traceable(self) -> bool:
        """Whether a whole update can be one compiled program."""
        runner, _, agent, _, deterministic_episodes = self.learner
        is_compiled = isinstance(runner.collector, JaxCollector)
        return is_compiled and isinstance(agent, OnPolicyAgent) and not deterministic_episodes

    def init(self, start_policy: PolicyParameters | None) -> TrainingState:
        """Return the initial state. A `start_policy` keeps its normalizer, on which its actions depend."""
        runner, actor, agent, shaper, _ = self.learner
        limit_count = len(runner.limits)
        policy = start_policy or actor.initial_parameters
        return TrainingState(
            counters=TrainingCounters(is_normalizer_frozen=start_policy is not None),
            agent=agent.init(policy),
            moments=ObservationMoments.empty(actor.observations),
            episode_lengths=EpisodeLengthStatistics(
                mean_length=float(runner.max_observed_length),
                max_length=runner.max_observed_length,
                truncated_fraction=1.0,
                time_limit_fraction=1.0,
            ),
            latest_estimates=np.full(1 + limit_count, np.nan),
            cost_statistics=CostStatistics(*np.zeros((len(CostStatistics._fields), limit_count))),
            shaping=shaper.init() if shaper else None,
            window=CheckpointCandidate.create_empty(0, policy, 1 + limit_count),
            candidates=[],
        )

    def run_iteration(self, state: TrainingState, rng: np.random.Generator) -> TrainingUpdate:
        runner, deterministic = self.learner.runner, self.learner.deterministic_episodes
        diverged_before, start_time = getattr(runner.collector, "diverged", None), time.perf_counter()
        if deterministic:
            progress = state.counters.get_progress(self.budget.total_steps)
            rollout, parts = deterministic.collect_rollout(state.policy, rng, progress)
        else:
            rollout, parts = runner.collect(state.policy, rng), None
        self.collection_seconds = time.perf_counter() - start_time
        validate_ranges(rollout.episodes, runner.limits)

        # This rollout's variance depends on `max_costs`, so the window's variance is used.
        power_model = self.budget.power_model.with_observed_maxima(state.cost_statistics.maxima)
        mean_length = state.episode_lengths.mean_length
        max_costs = power_model.predict_maxima(state.window.step_variance[1:], mean_length)
        learned, summary = update_state(self.learner, state, rollout, self.budget, max_costs, parts)

        metrics: Metrics = {}
        if deterministic and parts:
            metrics |= deterministic.build_metrics(parts, mean_length, learned.cost_statistics.maxima)
        if diverged_before is not None:
            metrics["diverged"] = getattr(runner.collector, "diverged", 0) - diverged_before
        episodes = rollout.episodes._replace(values=np.hstack([rollout.episodes.values, rollout.logged]))
        return self._complete_update(state, learned, summary, episodes, metrics)

    def adopt_update(self, state: TrainingState, update: ScannedUpdate, seconds: float) -> TrainingUpdate:
        """Like `run_iteration`, for an `update` that a compiled program computed in `seconds`."""
        runner, self.collection_seconds = self.learner.runner, seconds
        validate_ranges(update.episodes, runner.limits)
        runner.record_rollout(update.episodes, update.runner_state)
        return self._complete_update(state, update.state, update.summary, update.episodes, {})

    def restore_from_metrics(
        self, state: TrainingState, metrics: Sequence[Mapping[str, float]], cost_maxima: Sequence[float]
    ) -> TrainingState:
        """Restore what the logged `metrics` determine, for a run that resumes without a checkpoint."""
        last = metrics[-1]
        return state._replace(
            counters=state.counters._replace(updates=int(last["update"]), steps=int(last["steps"])),
            agent=self.learner.agent.restore_from_metrics(state.agent, metrics),
            cost_statistics=state.cost_statistics._replace(maxima=np.array(cost_maxima)),
        )

    def close(self) -> None:
        self.learner.agent.close()

    def _complete_update(
        self,
        previous: TrainingState,
        learned: TrainingState,
        summary: UpdateSummary,
        episodes: EpisodeStatistics,
        other_metrics: Metrics,
    ) -> TrainingUpdate:
        """Update the checkpoint candidates, and convert the metrics and `episodes` to the user's form."""
        runner, total_steps = self.learner.runner, self.budget.total_steps
        counters, episode_lengths = map(_to_python_scalars, (learned.counters, learned.episode_lengths))
        window, candidates = advance_window(
            previous.window,
            previous.candidates,
            update=previous.counters.updates,
            policy=previous.policy,
            estimate=summary.estimates,
            positions=(previous.counters.steps / total_steps, counters.steps / total_steps),
            limits=self.budget.power_model.limits,
            episode_length=previous.episode_lengths.mean_length,
            detects_jumps=self.learner.deterministic_episodes is not None,
        )
        state = learned._replace(
            counters=counters, episode_lengths=episode_lengths, window=window, candidates=candidates
        )
        metrics = build_update_metrics(state, summary, episodes, runner) | other_metrics
        episodes = episodes._replace(values=from_upper_form(runner.limits, episodes.values, first_column=1))
        return TrainingUpdate(state, to_logged_metrics(metrics, runner.limits), episodes)


def _to_python_scalars(fields: Any) -> Any:
    return type(fields)(*(np.asarray(value).item() for value in fields))


def create_trainer(
    algorithm_config: AlgorithmConfig,
    runner: RolloutRunner,
    actor: Actor,
    *,
    total_steps: int,
    power_model: EvaluationPowerModel,
    is_compiled: bool,
    rng: np.random.Generator,
    deterministic_episodes: DeterministicEpisodes | None = None,
) -> Trainer:
    """Build the trainer of any registered algorithm. The caller must close it.

    Args:
        algorithm_config: The algorithm and its settings. Task-dependent defaults are resolved here.
        runner: Collects the rollouts.
        actor: The policy's architecture.
        total_steps: The length of the run, over which the schedules go.
        power_model: The planned final evaluation, which determines the targets below the limits.
        is_compiled: Whether the environment steps inside a compiled JAX program.
        rng: Initializes the agent and the cost shaper.
        deterministic_episodes: For `deterministic=True`: the episodes on which the costs are measured.
    """
    spec = AgentSpec(
        actor=actor,
        limits=runner.limits,
        batch_size=runner.collector.env_count * runner.rollout_length,
        max_episode_steps=runner.max_episode_steps,
        is_compiled=is_compiled,
        scenario_env_counts=tuple(x.collector.env_count for x in (runner.scenarios or {}).values()),
    )
    agent = create_agent(algorithm_config, spec, rng)
    shaper = None
    if algorithm_config.shaping_weight and runner.limits:
        shaper = CostShaper(algorithm_config, actor.observations, runner.limits, rng)
    learner = Learner(runner, actor, agent, shaper, deterministic_episodes)
    return Trainer(learner, TrainingBudget(total_steps, power_model))
