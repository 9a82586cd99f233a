"""Evaluating a run's start policy and baseline on the trained policy's episodes, and choosing its result."""

import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from surefoot.api.exact_evaluation import ExactEvaluator
from surefoot.api.policy_fingerprint import get_policy_fingerprint
from surefoot.api.reference_policies import (
    PolicyRunnerFactory,
    ReferencePolicies,
    ReferencePolicy,
    RunnerLayout,
)
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.evaluation.certificate import EXACT_METHOD, Certificate, Comparison
from surefoot.evaluation.comparison import (
    compare_exactly,
    compare_samples,
    compare_with_itself,
    compare_without_bounds,
)
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.scenario_sampler import create_sampler
from surefoot.evaluation.sequential_test import sample_with_extensions
from surefoot.policies.base import Policy
from surefoot.statistics.power_analysis import MIN_SAMPLES
from surefoot.storage.comparison_file import RunComparisons
from surefoot.training.model_selection import (
    SamplingPlan,
    count_affordable_episodes,
    should_keep_start_policy,
)


class EvaluatedPolicy(NamedTuple):
    """A policy and its certificate.

    Attributes:
        policy: The policy.
        certificate: Its certificate.
        alpha_fraction: The fraction of `1 - confidence` that its certificate spent.
        layout: Of the runner that collected `data`.
        data: The samples to compare, whose number was fixed before any was seen. None if there are none yet.
    """

    policy: Policy
    certificate: Certificate
    alpha_fraction: float
    layout: RunnerLayout
    data: EvaluationData | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyComparer:
    """Samples other policies with the seeds of the trained policy's evaluation (common random numbers).

    Attributes:
        runners: Creates each policy's runner.
        plan: Of the trained policy's evaluation.
        exact_evaluator: For a finite model.
        start_alpha_fraction: The fraction of `1 - confidence` for the start policy's certificate.
        baseline_alpha_fraction: The same for the baseline's.
        get_max_steps: Returns the steps that a time limit leaves for a policy's evaluation.
    """

    runners: PolicyRunnerFactory
    plan: SamplingPlan
    exact_evaluator: ExactEvaluator | None
    start_alpha_fraction: float
    baseline_alpha_fraction: float
    get_max_steps: Callable[[ReferencePolicy], float]

    def select_policy(
        self, trained: EvaluatedPolicy, references: ReferencePolicies
    ) -> tuple[EvaluatedPolicy, RunComparisons]:
        """Return the run's result, which is `trained` or the start policy, and its comparisons."""
        # A compiled rollout draws the environment's keys after the action noise, from one generator.
        steps_on_host = self.runners.factory.jax_env is not None and not all(
            self.runners.can_compile(x.policy) and x.policy.deterministic == trained.policy.deterministic
            for x in references.to_list()
        )
        layout = trained.layout._replace(steps_on_host=steps_on_host)
        selected, comparisons = trained, RunComparisons()
        if references.start_policy:
            start = self._evaluate_reference(
                references.start_policy, trained, layout, self.start_alpha_fraction
            )
            comparison = self._compare_policies(trained, start)
            comparisons = RunComparisons(baseline=comparison, start_policy=comparison)
            if should_keep_start_policy(comparison):
                selected = start
                comparisons = comparisons._replace(
                    baseline=compare_with_itself(start.certificate), kept_start_policy=True
                )
        if references.baseline:
            baseline = self._evaluate_reference(
                references.baseline, trained, layout, self.baseline_alpha_fraction
            )
            comparisons = comparisons._replace(baseline=self._compare_policies(selected, baseline))
        return selected, comparisons

    def _evaluate_reference(
        self,
        reference: ReferencePolicy,
        trained: EvaluatedPolicy,
        layout: RunnerLayout,
        alpha_fraction: float,
    ) -> EvaluatedPolicy:
        policy, evaluator, data = reference.policy, self.exact_evaluator, None
        certificate = evaluator and evaluator.certify(policy)
        if not (evaluator and evaluator.is_complete and certificate):
            budget = self.plan.budget
            if trained.data and trained.data.step_range:
                budget = dataclasses.replace(budget, step_range=trained.data.step_range)
            affordable_steps = self.get_max_steps(reference)
            with self.runners.open_runner(policy, layout, budget.episodes) as (runner, parameters):
                max_multiple = self._get_max_budget_multiple(
                    runner, affordable_steps, reference.episode_length
                )
                certifier = dataclasses.replace(
                    self.plan.certifier,
                    alpha_fraction=alpha_fraction,
                    withholding_reasons={},
                    exact_costs=certificate.costs if certificate else {},
                )
                sampler = create_sampler(runner, parameters, copy.deepcopy(self.plan.rng), budget)
                certificate = sample_with_extensions(sampler, certifier, max_multiple)
                data = sampler.collect_samples(min(max_multiple, 1))
                layout = RunnerLayout.from_runner(runner, layout.steps_on_host)
        certificate = dataclasses.replace(
            certificate,
            policy_sha256=policy.sha256,
            deterministic=policy.deterministic,
            fingerprints=trained.certificate.fingerprints | {"policy": get_policy_fingerprint(policy)},
            attempt=trained.certificate.attempt,
        )
        return EvaluatedPolicy(policy, certificate, alpha_fraction, layout, data)

    def _get_max_budget_multiple(
        self, runner: RolloutRunner, affordable_steps: float, episode_length: float
    ) -> float:
        """A reference policy's episodes may be much longer than the trained policy's."""
        if not runner.has_episodes:
            return min(self.plan.max_steps, affordable_steps) / self.plan.budget.steps
        max_episodes = min(
            max(self.plan.max_steps / max(episode_length, 1), MIN_SAMPLES),
            count_affordable_episodes(runner, affordable_steps, episode_length),
        )
        return max_episodes / self.plan.budget.episodes

    def _compare_policies(self, first: EvaluatedPolicy, second: EvaluatedPolicy) -> Comparison:
        certificates = [first.certificate, second.certificate]
        if all(certificate.method == EXACT_METHOD for certificate in certificates):
            return compare_exactly(*certificates)
        if first.certificate.return_unit != second.certificate.return_unit:
            return compare_without_bounds(
                first.certificate, second.certificate, "only one policy's episodes end"
            )
        second_data = self._get_samples(second, second.layout, first.data)
        first_data = self._get_samples(first, second.layout, second_data)
        # The selection among policies used these episodes, so the bounds take the first's share of alpha.
        certifier = dataclasses.replace(self.plan.certifier, alpha_fraction=first.alpha_fraction)
        return compare_samples(certifier, first_data, second_data, certificates)

    def _get_samples(
        self, evaluated: EvaluatedPolicy, layout: RunnerLayout, other: EvaluationData | None
    ) -> EvaluationData:
        """Return the samples of `evaluated` in `layout`, collecting as many as `other` has if it has none."""
        if evaluated.data and evaluated.layout == layout:
            return evaluated.data
        budget = dataclasses.replace(self.plan.budget, step_range=other and other.step_range)
        multiple = min(other.sample_count / budget.episodes, 1) if other and not other.step_range else 1
        with self.runners.open_runner(evaluated.policy, layout, budget.episodes) as (runner, parameters):
            sampler = create_sampler(runner, parameters, copy.deepcopy(self.plan.rng), budget)
            return sampler.collect_samples(multiple)
