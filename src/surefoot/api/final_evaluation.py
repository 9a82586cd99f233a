"""The evaluation that ends a run: its budget, its candidates and its certificate."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot.api.exact_evaluation import ExactEvaluator
from surefoot.constraints.limit import get_limit_values
from surefoot.core.run_config import RunConfig
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.evaluation.certifier import Certifier
from surefoot.policies.base import Policy
from surefoot.policies.neural import PolicyParameters
from surefoot.statistics.alpha_spending import get_attempt_alpha_fraction
from surefoot.statistics.power_analysis import MIN_SAMPLES, EvaluationPowerModel
from surefoot.storage.config_file import RunDefinition
from surefoot.tasks.registry import find_task
from surefoot.training.checkpoint_candidates import (
    CheckpointCandidate,
    MetricsHistory,
    get_mean_episode_length,
    rank_candidates,
)
from surefoot.training.diagnostics import diagnose_failure
from surefoot.training.model_selection import (
    START_POLICY_ALPHA_FRACTION,
    EvaluatedCandidate,
    SamplingPlan,
    create_budget,
    find_training_violations,
    select_and_certify_policy,
    select_least_violating,
)
from surefoot.training.trainer import TrainingState

# The default budget up to the first decision: a fraction of the training steps, up to a maximum.
_BASE_BUDGET_FRACTION, _MAX_BASE_STEPS = 0.2, 20_000_000
# A short run measures its costs on few episodes, so its policy can miss the target by more than the planned
# evaluation resolves. An undecided evaluation may extend to this multiple of its steps, up to a maximum.
_SHORT_RUN_MULTIPLIER, _MAX_SHORT_RUN_STEPS = 4, 2_000_000
_COMPILED_TASK_BUDGET_MULTIPLIER = 10  # see `_get_base_steps`


class TrainedPolicy(NamedTuple):
    """The selected checkpoint as a policy, and its evaluation, whose `plan` is set."""

    policy: Policy
    evaluation: EvaluatedCandidate


def get_alpha_fraction(definition: RunDefinition, attempt: int) -> float:
    """Return the fraction of `1 - confidence` for all the policies that this attempt may select."""
    return definition.alpha_fraction * get_attempt_alpha_fraction(attempt)


def plan_final_evaluation(
    definition: RunDefinition, runner: RolloutRunner, attempt: int, has_memory: bool
) -> EvaluationPowerModel:
    """Return the power model from which training derives its cost targets.

    Args:
        definition: The run's definition.
        runner: The runner with which it trains.
        attempt: The index, from 1, of the coming evaluation in its run directory.
        has_memory: Whether the policy has memory, and so is sampled in a finite model too.
    """
    run_config, base_steps = definition.run_config, _get_base_steps(definition)
    evaluator = None if has_memory else create_exact_evaluator(definition, runner)
    power_model = EvaluationPowerModel.create(
        runner.limits, base_steps, run_config.confidence, evaluator.names if evaluator else ()
    )
    horizon = max(run_config.steps / runner.collector.env_count, runner.requirements.min_horizon)
    reset_count = max(MIN_SAMPLES, base_steps / horizon)
    return power_model._replace(
        max_steps=run_config.evaluation_steps or max(run_config.steps, base_steps),
        alpha=power_model.alpha * _get_checkpoint_alpha_fraction(definition, attempt),
        reset_count=math.ceil(reset_count / runner.collector.env_count) * runner.collector.env_count,
        horizon=horizon,
    )


def run_final_evaluation(
    definition: RunDefinition,
    state: TrainingState,
    runner: RolloutRunner,
    metrics: MetricsHistory,
    create_policy: Callable[[PolicyParameters], Policy],
    attempt: int,
    max_steps: float = math.inf,
) -> TrainedPolicy:
    """Rank a run's checkpoints, and return the selected policy with its certificate.

    Args:
        definition: The run's definition.
        state: The state at the end of training.
        runner: The runner with which it trained.
        metrics: The metrics of every update.
        create_policy: Builds a policy from a checkpoint's parameters.
        attempt: As for `plan_final_evaluation`.
        max_steps: The steps of each scenario that a time limit allows.
    """
    run_config, has_memory = definition.run_config, create_policy(state.policy).memory_size > 0
    power_model = plan_final_evaluation(definition, runner, attempt, has_memory)
    short_run_steps = min(_SHORT_RUN_MULTIPLIER * state.counters.steps, _MAX_SHORT_RUN_STEPS)
    power_model = power_model.with_observed_maxima(state.cost_statistics.maxima)._replace(
        horizon=state.counters.steps / runner.collector.env_count,
        max_steps=run_config.evaluation_steps
        or max(state.counters.steps, short_run_steps, power_model.steps),
    )
    # The final policy has collected no batch, so it gets the statistics of a recent window. The open window
    # may be empty or short, so the last candidate's window is used if it has more steps.
    recent_window = max([state.window, *state.candidates[-1:]], key=lambda candidate: candidate.steps.min())
    candidates = [recent_window._replace(update=state.counters.updates, policy=state.policy)]

    def get_episode_length(candidate: CheckpointCandidate) -> float:
        if runner.has_episodes and candidate.update < state.counters.updates:
            window_length = get_mean_episode_length(candidate, metrics)
            if window_length:
                return window_length
        return state.episode_lengths.mean_length

    # An algorithm that does not tighten the limits is a baseline, whose final policy is the result.
    if definition.algorithm.tightens_limits or not runner.limits:
        limits = get_limit_values(runner.limits)
        candidates = rank_candidates(candidates[0], state.candidates, limits, power_model, get_episode_length)
    evaluator = create_exact_evaluator(definition, runner)

    def create_certifier(candidate: CheckpointCandidate) -> Certifier:
        exact = evaluator.certify(create_policy(candidate.policy)) if evaluator else None
        return Certifier(
            limits=runner.limits,
            confidence=run_config.confidence,
            observed_maxima=state.cost_statistics.maxima,
            alpha_fraction=_get_checkpoint_alpha_fraction(definition, attempt),
            withholding_reasons=find_training_violations(candidate, runner.limits, metrics),
            exact_costs=exact.costs if exact else {},
        )

    # The same checkpoints get the same episodes, so repeating the evaluation cannot change its verdict.
    rng = np.random.default_rng([run_config.seed, state.counters.steps, 1])
    if evaluator and (evaluated := _evaluate_exactly(candidates, evaluator, create_policy)):
        result = select_least_violating(evaluated)
        budget = create_budget(
            runner, power_model.steps, get_episode_length(result.candidate), power_model.horizon
        )
        result = result._replace(
            plan=SamplingPlan(budget, rng, create_certifier(result.candidate), power_model.max_steps)
        )
    else:
        result = select_and_certify_policy(
            candidates,
            runner.get_evaluation_runner(),
            create_certifier=create_certifier,
            power_model=power_model,
            get_episode_length=get_episode_length,
            rng=rng,
            max_total_steps=max_steps,
        )
    policy = create_policy(result.candidate.policy)
    certificate = dataclasses.replace(
        result.certificate, policy_sha256=policy.sha256, deterministic=policy.deterministic, attempt=attempt
    )
    reason = diagnose_failure(certificate, metrics, is_time_limited=max_steps < power_model.max_steps)
    if reason and state.counters.schedule_origin == state.counters.steps:
        reason = "No steps were left in which to train for these limits. Resume with more."
    return TrainedPolicy(policy, result._replace(certificate=dataclasses.replace(certificate, reason=reason)))


def _get_checkpoint_alpha_fraction(definition: RunDefinition, attempt: int) -> float:
    start_fraction = START_POLICY_ALPHA_FRACTION if definition.has_start_policy else 0
    return (1 - start_fraction) * get_alpha_fraction(definition, attempt)


def create_exact_evaluator(definition: RunDefinition, runner: RolloutRunner) -> ExactEvaluator | None:
    if {"cost", "reward"} & set(definition.python_objects):
        return None
    return ExactEvaluator.create(definition.env, runner.limits, definition.run_config)


def _evaluate_exactly(
    candidates: list[CheckpointCandidate],
    evaluator: ExactEvaluator,
    create_policy: Callable[[PolicyParameters], Policy],
) -> list[EvaluatedCandidate]:
    """Return the certificates up to the first that is met, or none if any needs samples."""
    evaluated = []
    for candidate in candidates if evaluator.is_complete else ():
        if not (certificate := evaluator.certify(create_policy(candidate.policy))):
            return []
        evaluated.append(EvaluatedCandidate(candidate, certificate))
        if certificate.verdict == "met":
            break
    return evaluated


def _get_base_steps(definition: RunDefinition) -> int:
    """Return the step budget up to the first decision.

    A compiled built-in task gets more after a short run: its known range needs many episodes, which
    are cheap to simulate.
    """
    run_config = definition.run_config
    task = find_task(definition.env)
    is_compiled_task = (
        task
        and definition.limits
        and definition.env_kwargs.get("physics", task.default_physics) == "compiled"
    )
    steps = run_config.steps
    if is_compiled_task:
        steps = max(steps, min(RunConfig.steps, _COMPILED_TASK_BUDGET_MULTIPLIER * steps))
    return run_config.evaluation_steps or min(max(round(_BASE_BUDGET_FRACTION * steps), 1), _MAX_BASE_STEPS)
