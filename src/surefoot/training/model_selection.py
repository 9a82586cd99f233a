"""Selection of a run's policy: the first ranked checkpoint that fresh episodes certify as within the limits.

alpha is divided among the candidates in advance, so the confidence holds for whichever is selected.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.constraints.limit import Limits, get_limit_values
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.episode_sampler import EpisodeSampler, get_pilot_size
from surefoot.evaluation.rollout_source import EvaluationBudget, get_samples_per_round
from surefoot.evaluation.scenario_sampler import ScenarioSampler, create_sampler
from surefoot.evaluation.sequential_test import sample_with_extensions
from surefoot.evaluation.stationarity import SIGNIFICANT_Z_SCORE
from surefoot.statistics.power_analysis import (
    FIRST_CANDIDATE_ALPHA_FRACTION,
    MIN_SAMPLES,
    EvaluationPowerModel,
)
from surefoot.training.checkpoint_candidates import (
    CheckpointCandidate,
    EpisodeLengthFunction,
    MetricsHistory,
    compute_relative_violation,
)

_ALPHA_FRACTIONS = (FIRST_CANDIDATE_ALPHA_FRACTION, 0.2, 0.1)  # for each candidate that is evaluated
START_POLICY_ALPHA_FRACTION = 0.3  # in a run that has one; the checkpoints share the rest
_MAX_BASE_EPISODES = 200_000  # before any extension
_RESERVE_FRACTION = 0.25  # of the base budget, for fallbacks if the first candidate spends all and fails
_MIN_BUDGET_FRACTION = 0.1  # of the base budget; with less left, no further candidate is evaluated
_FALLBACK_HALF_WIDTHS = 1.5  # predicted half-widths by which a fallback must be within the limits
_ROUNDING_TOLERANCE = 1e-6  # relative to a limit's scale


class SamplingPlan(NamedTuple):
    """What is needed to evaluate another policy on a candidate's episodes."""

    budget: EvaluationBudget
    rng: np.random.Generator  # as it was before the first episode
    certifier: Certifier  # with the candidate's own fraction of alpha
    max_steps: float  # with every extension


class EvaluatedCandidate(NamedTuple):
    candidate: CheckpointCandidate
    certificate: Certificate
    plan: SamplingPlan | None = None  # None for an exact evaluation
    sampler: EpisodeSampler | ScenarioSampler | None = None  # None once another has restarted its runner

    @property
    def cost_means(self) -> Float[np.ndarray, " L"]:
        """In the upper form, as the candidate's own means are."""
        return np.array(
            [cost.constraint.to_upper_form(cost.mean) for cost in self.certificate.column_costs.values()]
        )


def select_and_certify_policy(
    candidates: list[CheckpointCandidate],
    runner: RolloutRunner,
    *,
    create_certifier: Callable[[CheckpointCandidate], Certifier],
    power_model: EvaluationPowerModel,
    get_episode_length: EpisodeLengthFunction,
    rng: np.random.Generator,
    max_total_steps: float = math.inf,
) -> EvaluatedCandidate:
    """Evaluate `candidates` in order, and return the first that passes, or else the least violating one.

    Args:
        candidates: In the order of `rank_candidates`.
        runner: Collects the evaluation's episodes.
        create_certifier: Returns a candidate's certifier, with the alpha that all candidates share.
        power_model: Gives the step budget, and predicts whether a fallback can pass within what is left.
        get_episode_length: Returns a candidate's mean episode length in training.
        rng: The evaluation's random generator.
        max_total_steps: What a time limit allows for all candidates. It overrides the minimum sample size.
    """
    alpha_fractions = _ALPHA_FRACTIONS if len(candidates) > 1 else (1.0,)
    limits = get_limit_values(runner.limits)
    if runner.has_episodes:
        first_length = get_episode_length(candidates[0])
        base_steps = min(power_model.steps, _MAX_BASE_EPISODES * max(first_length, 1))
        min_steps = MIN_SAMPLES * first_length
    else:
        base_steps, min_steps = power_model.steps, power_model.reset_count * power_model.horizon
    max_extended_steps = power_model.max_steps / power_model.steps * base_steps
    remaining_steps = max(max_extended_steps, min_steps) + _RESERVE_FRACTION * base_steps

    evaluated: list[EvaluatedCandidate] = []
    for candidate in candidates:
        remaining_steps = min(remaining_steps, max_total_steps)
        first_decision_steps = min(remaining_steps, base_steps)
        max_candidate_steps = min(remaining_steps, max_extended_steps)
        episode_length, is_last = get_episode_length(candidate), candidate is candidates[-1]
        if evaluated and not is_last:
            remaining_model = power_model._replace(steps=first_decision_steps, max_steps=max_candidate_steps)
            half_widths = remaining_model.predict_half_widths(candidate.step_variance[1:], episode_length)
            expected_costs = candidate.mean[1:] + estimate_selection_bias(evaluated)
            if compute_relative_violation(expected_costs + _FALLBACK_HALF_WIDTHS * half_widths, limits) > 0:
                continue  # the remaining budget is better spent on a safer candidate
        max_episodes = count_affordable_episodes(runner, max_total_steps, episode_length)
        budget = create_budget(
            runner, first_decision_steps, episode_length, power_model.horizon, max_episodes
        )
        certifier = create_certifier(candidate)
        certifier = dataclasses.replace(
            certifier, alpha_fraction=alpha_fractions[len(evaluated)] * certifier.alpha_fraction
        )
        plan = SamplingPlan(budget, copy.deepcopy(rng), certifier, max_extended_steps)
        sampler = create_sampler(runner, candidate.policy, rng, budget)
        has_fallback = not is_last and len(evaluated) + 1 < len(alpha_fractions)
        # The minimum number of episodes may already have taken a part of the extension.
        planned_steps = max(first_decision_steps, budget.episodes * episode_length)
        max_multiple = min(max_candidate_steps / planned_steps, max_episodes / budget.episodes)
        certificate = sample_with_extensions(sampler, certifier, max(max_multiple, 1), has_fallback)
        evaluated = [result._replace(sampler=None) for result in evaluated]
        evaluated.append(EvaluatedCandidate(candidate, certificate, plan, sampler))
        remaining_steps -= sampler.steps
        max_total_steps -= sampler.steps
        if (
            certificate.verdict == "met"
            or not has_fallback
            or remaining_steps < _MIN_BUDGET_FRACTION * base_steps
            or max_total_steps < min_steps
        ):
            break
    return select_least_violating(evaluated)


def select_least_violating(evaluated: list[EvaluatedCandidate]) -> EvaluatedCandidate:
    """Return the first candidate that passed, or else the first of those least above their limits."""

    def compute_violation(result: EvaluatedCandidate) -> float:
        if result.certificate.verdict == "met":
            return -1
        limits = np.array([cost.constraint.upper_value for cost in result.certificate.column_costs.values()])
        return max(compute_relative_violation(result.cost_means, limits), 0)

    best = min(evaluated, key=compute_violation)
    return best._replace(
        certificate=dataclasses.replace(
            best.certificate, update=best.candidate.update, checkpoints_evaluated=len(evaluated)
        )
    )


def should_keep_start_policy(comparison: Comparison) -> bool:
    """Return True if the start policy (second) is within the limits, and the trained one may be worse.

    Of two policies whose means are within the limits, a certified one is preferred unless it is the trained
    one and is shown to have the lower return. Otherwise the trained one must be shown not to have it. An
    undecided start policy may be within the limits whatever its means, so it is preferred to a violated one.
    """
    trained, start, gain = comparison.first, comparison.second, comparison.return_
    if not is_within_limits(start):
        return trained.verdict == "violated" and start.verdict != "violated"
    if trained.verdict == "met" and start.verdict != "met":
        return (gain.mean if gain.upper is None else gain.upper) < 0
    if not is_within_limits(trained) or (start.verdict == "met" and trained.verdict != "met"):
        return True
    return gain.lower is None or gain.lower < 0


def is_within_limits(certificate: Certificate) -> bool:
    """Whether every estimate is within its limit, which its bounds need not show."""
    costs = certificate.column_costs.values()
    return certificate.verdict != "violated" and all(
        x.constraint.compute_violation(x.mean) <= 0 for x in costs
    )


def estimate_selection_bias(evaluated: list[EvaluatedCandidate]) -> Float[np.ndarray, " L"] | float:
    """Return the least amount by which training underestimated each cost, once two candidates show it."""
    if len(evaluated) < 2:
        return 0.0
    errors = [result.cost_means - result.candidate.mean[1:] for result in evaluated]
    return np.maximum(np.min(errors, axis=0), 0)


def find_training_violations(
    candidate: CheckpointCandidate, limits: Limits, metrics: MetricsHistory
) -> dict[str, str]:
    """Return a reason for each limit that training measured `candidate` to be significantly above.

    Both the window of updates around the policy and the measurement nearest to it must be.
    """
    reasons = {}
    for column, (name, limit) in enumerate(limits.items(), start=1):
        rows = [row for row in metrics if row.get("cost_errors", {}).get(name) is not None]
        if not (rows and candidate.steps[column]):
            continue
        # The batch of update k + 1 is collected by the policy of update k.
        nearest = min(rows, key=lambda row: abs(row["update"] - candidate.update - 1))
        window_lower = candidate.mean[column] - SIGNIFICANT_Z_SCORE * candidate.standard_error[column]
        constraint = limit.constraint
        nearest_cost = constraint.to_upper_form(nearest["costs"][name])
        nearest_lower = nearest_cost - SIGNIFICANT_Z_SCORE * nearest["cost_errors"][name]
        if min(window_lower, nearest_lower) - constraint.upper_value > _ROUNDING_TOLERANCE * constraint.scale:
            reasons[name] = (
                f"Training measured {name} at {nearest['costs'][name]:.4g} for this policy, "
                f"{constraint.violating_side} its limit of {limit.value:g}, but the evaluation did not. "
                f"If the cost was still {'rising' if limit.at_least else 'falling'}, resume with more steps. "
                "Otherwise the environment may change with use."
            )
    return reasons


def create_budget(
    runner: RolloutRunner, steps: float, episode_length: float, horizon: float, max_episodes: float = math.inf
) -> EvaluationBudget:
    """Return the budget, up to the first decision, of an evaluation of about `steps` steps."""
    return EvaluationBudget(
        episodes=int(min(_round_episode_count(runner, steps / max(episode_length, 1)), max_episodes)),
        steps=math.ceil(steps),
        min_horizon=math.ceil(horizon),
    )


def count_affordable_episodes(runner: RolloutRunner, steps: float, episode_length: float) -> float:
    """Return the samples, at least 2, that `steps` pay for after the pilot and one surplus rollout."""
    if math.isinf(steps):
        return math.inf
    part = next(iter(runner.scenarios.values()), runner)
    round_count = (steps / part.collector.env_count - runner.rollout_length) // max(episode_length, 1)
    count = int(round_count * get_samples_per_round(part))
    return max(count - get_pilot_size(runner, count), 2)


def _round_episode_count(runner: RolloutRunner, affordable_count: float) -> int:
    """Return a count near `affordable_count` that, with the pilot, fills whole rounds of the environments."""
    round_size = get_samples_per_round(runner)
    count = max(affordable_count * round_size / runner.collector.env_count, MIN_SAMPLES)
    pilot_size = get_pilot_size(runner, math.ceil(count))
    total = math.ceil(max(count, MIN_SAMPLES + pilot_size) / round_size) * round_size
    return total - get_pilot_size(runner, total)
