"""The result of a run that has finished training: its policy, its certificate and its comparisons."""

import dataclasses
from typing import NamedTuple

from surefoot.api.builder import TrainingSetup
from surefoot.api.final_evaluation import create_exact_evaluator, get_alpha_fraction, run_final_evaluation
from surefoot.api.policy_comparison import EvaluatedPolicy, PolicyComparer
from surefoot.api.reference_policies import RunnerLayout
from surefoot.evaluation.certificate import Certificate
from surefoot.policies.base import Policy
from surefoot.storage.comparison_file import RunComparisons
from surefoot.training.callbacks import Metrics
from surefoot.training.learning_curve import find_training_warnings
from surefoot.training.model_selection import START_POLICY_ALPHA_FRACTION


class RunResult(NamedTuple):
    policy: Policy
    trained_policy: Policy
    certificate: Certificate  # of `policy`
    comparisons: RunComparisons


def evaluate_run(setup: TrainingSetup, metrics: list[Metrics], attempt: int) -> RunResult:
    """Select and certify a checkpoint, then evaluate the start policy and the baseline on its episodes."""
    definition, runner, timer = setup.definition.with_steps(setup.loop.total_steps), setup.runner, setup.timer
    if setup.deterministic_episodes:
        setup.deterministic_episodes.stop_exploration()
    policy, (_, certificate, plan, sampler) = run_final_evaluation(
        definition,
        setup.loop.state,
        runner,
        metrics,
        setup.create_policy,
        attempt,
        timer.get_max_evaluation_steps(),
    )
    fingerprints = setup.task_identity.fingerprints | {"policy": policy.sha256}
    certificate = dataclasses.replace(certificate, fingerprints=fingerprints)
    if not setup.references.to_list():
        return RunResult(policy, policy, certificate, RunComparisons())

    assert plan is not None
    trained = EvaluatedPolicy(
        policy=policy,
        certificate=certificate,
        alpha_fraction=plan.certifier.alpha_fraction,
        layout=RunnerLayout.from_runner(runner.get_evaluation_runner()),
        data=sampler.collect_samples() if sampler else None,
    )
    setup.close_runner()
    alpha_fraction = get_alpha_fraction(definition, attempt)
    comparer = PolicyComparer(
        runners=setup.policy_runners,
        plan=plan,
        exact_evaluator=create_exact_evaluator(definition, runner),
        start_alpha_fraction=START_POLICY_ALPHA_FRACTION * alpha_fraction,
        baseline_alpha_fraction=alpha_fraction,  # it cannot be selected, so it takes nothing from the others
        get_max_steps=timer.get_max_reference_steps,
    )
    selected, comparisons = comparer.select_policy(trained, setup.references)
    return RunResult(selected.policy, policy, selected.certificate, comparisons)


def list_warnings(setup: TrainingSetup, result: RunResult, metrics: list[Metrics]) -> list[str]:
    warnings = find_training_warnings(metrics)
    if setup.definition.has_start_policy and not result.comparisons.start_policy:
        warnings.append(
            "The policy was not compared with the start policy, and may be worse. To compare them, resume "
            "with the same start_policy=."
        )
    overrun = setup.timer.describe_overrun()
    return [*warnings, overrun] if overrun else warnings
