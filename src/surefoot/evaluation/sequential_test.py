"""Group sequential tests: sampling in stages until the verdict is decided.

Each interim analysis spends a fixed fraction of alpha, and the fractions sum to 1 (alpha spending with a
union bound). Futility stopping itself needs no alpha, but each of `_FUTILITY_STAGES` spends 0.01 because it
can also return "violated".
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from surefoot.constraints.base import IntervalMethod
from surefoot.evaluation.certificate import Certificate
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.scenario_evaluation import Pilots, evaluate_scenarios
from surefoot.evaluation.scenario_results import combine_certificates
from surefoot.evaluation.scenario_sampler import ScenarioSampler
from surefoot.statistics.power_analysis import MIN_SAMPLES

if TYPE_CHECKING:
    from jaxtyping import Float

# Each schedule maps a multiple of the budget to the fraction of alpha that its interim analysis spends.
# The last analysis spends the rest.
_EARLY_STAGES = {1 / 256: 0.02, 1 / 64: 0.02, 1 / 16: 0.04, 1 / 4: 0.07, 1 / 2: 0.1}
_FUTILITY_STAGES = {1 / 8: 0.01, 1 / 4: 0.01, 1 / 2: 0.01}
_EXTENSION_STAGES = {1: 0.7, 2: 0.08, 3: 0.04, 5: 0.05, 10: 0.04}
_MIN_EARLY_EPISODES = 50  # for any early decision
_MIN_EARLY_CAPPED_EPISODES = 1000  # for "met": fewer would leave a weak bound on exceeding the cap
_MIN_FUTILITY_RESETS = 8  # for a futility analysis of a continuing task
_FUTILITY_Z_SCORE = 1.5  # standard errors by which a futility analysis assumes the mean is overestimated
_MIN_HALF_WIDTH_Z_SCORE = 1.7  # standard errors from a mean to the narrowest possible bound


def sample_until_decided(sampler: EpisodeSampler, certifier: Certifier) -> Certificate:
    """Spend at most the sampler's budget, and stop early at a decision."""
    if not sampler.runner.has_episodes:
        return sample_with_extensions(sampler, certifier)
    remaining_alpha_fraction = 1.0
    for budget_multiple, interim_alpha_fraction in _EARLY_STAGES.items():
        if not (_allows_interim_analysis(sampler, certifier) and sampler.runner.has_episodes):
            break
        if (count := sampler.get_sample_count(budget_multiple)) < _MIN_EARLY_EPISODES:
            continue
        data = sampler.collect_samples(budget_multiple)
        remaining_alpha_fraction -= interim_alpha_fraction
        certificate = certifier.certify(data, interim_alpha_fraction)
        has_caps = IntervalMethod.CAPPED_BETTING in map(data.get_interval_method, certifier.limits.values())
        can_pass = not has_caps or count >= _MIN_EARLY_CAPPED_EPISODES
        if certificate.verdict == "violated" or (certificate.verdict == "met" and can_pass):
            return certificate
    return certifier.certify(sampler.collect_samples(), remaining_alpha_fraction)


def sample_with_extensions(
    sampler: EpisodeSampler | ScenarioSampler,
    certifier: Certifier,
    max_budget_multiple: float = 1.0,
    has_fallback: bool = False,
) -> Certificate:
    """Decide at the sampler's budget if possible, and otherwise extend it in stages.

    Args:
        sampler: Supplies the samples.
        certifier: Analyses each stage.
        max_budget_multiple: The largest multiple of the budget to spend.
        has_fallback: Another policy can be evaluated, so stop as soon as this one is unlikely to pass.
    """
    if isinstance(sampler, ScenarioSampler):  # each scenario stops at its own decision
        parts = sampler.scenarios

        def evaluate(name: str, certifier: Certifier) -> tuple[Certificate, Pilots]:
            certificate = sample_with_extensions(parts[name], certifier, max_budget_multiple, has_fallback)
            return certificate, [parts[name].pilot]

        return combine_certificates(evaluate_scenarios(parts, certifier, evaluate))
    # A skipped stage spends no alpha, which leaves its fraction to the last analysis.
    remaining_alpha_fraction, last_count = 1.0, 0
    for budget_multiple, interim_alpha_fraction in (_FUTILITY_STAGES | _EXTENSION_STAGES).items():
        count = sampler.get_sample_count(budget_multiple)
        max_count = sampler.get_sample_count(max_budget_multiple)
        if count >= max_count:
            break
        # A stage below the budget can stop only for "violated" or for futility, never for "met".
        is_futility_stage = budget_multiple < 1
        if is_futility_stage and not _allows_futility_analysis(sampler, certifier, count, has_fallback):
            continue
        if count == last_count:
            continue
        data = sampler.collect_samples(budget_multiple)
        remaining_alpha_fraction -= interim_alpha_fraction
        last_count = count
        certificate = certifier.certify(data, interim_alpha_fraction)
        if certificate.verdict == "violated":
            return certificate
        if not is_futility_stage and not _needs_more_samples(certificate):
            return certificate
        cost_stds = certifier.compute_influences(data, data.select_completed()).std(axis=0)[1:]
        if _is_futile(certificate, data, cost_stds, max_count, has_fallback):
            return certificate
    return certifier.certify(sampler.collect_samples(max_budget_multiple), remaining_alpha_fraction)


def _allows_interim_analysis(sampler: EpisodeSampler, certifier: Certifier) -> bool:
    """Return False without limits, and for a sequence of episodes, whose prefix is not a random sample."""
    return bool(certifier.limits) and not sampler.runner.requirements.is_sequence


def _allows_futility_analysis(
    sampler: EpisodeSampler, certifier: Certifier, sample_count: int, has_fallback: bool
) -> bool:
    """Return True if stopping at `sample_count`, below the budget, is both useful and valid."""
    min_count = MIN_SAMPLES if sampler.runner.has_episodes else _MIN_FUTILITY_RESETS
    is_useful = has_fallback or not sampler.runner.has_episodes
    is_early = min_count <= sample_count < sampler.get_sample_count()
    return is_useful and is_early and _allows_interim_analysis(sampler, certifier)


def _needs_more_samples(certificate: Certificate) -> bool:
    """Return True if a limit is undecided only because its interval is too wide."""
    undecided = [cost for cost in certificate.costs.values() if cost.verdict == "undecided"]
    return any(cost.pessimistic_bound is not None and not cost.is_bound_within_limit for cost in undecided)


def _is_futile(
    certificate: Certificate,
    data: EvaluationData,
    cost_stds: Float[np.ndarray, " L"],
    max_count: int,
    has_fallback: bool,
) -> bool:
    """Return True if `max_count` samples are unlikely to give "met" or, without a fallback, "violated".

    Each current half-width is extrapolated to `max_count` samples (futility stopping).
    """
    count = data.sample_count
    ratio, can_pass, can_fail = count / max_count, True, False
    for cost, standard_error in zip(certificate.costs.values(), cost_stds / math.sqrt(count), strict=True):
        pessimistic, optimistic = cost.pessimistic_bound, cost.optimistic_bound
        if cost.verdict == "undecided" and pessimistic is not None and optimistic is not None:
            # A half-width shrinks as 1/n where the range dominates it, and as 1/sqrt(n) otherwise.
            min_half_width = _MIN_HALF_WIDTH_Z_SCORE * standard_error * math.sqrt(ratio)
            upper_width, lower_width = (
                max(ratio * abs(end - cost.mean), min_half_width) for end in (pessimistic, optimistic)
            )
            violation = cost.constraint.compute_violation(cost.mean)
            can_pass &= violation - _FUTILITY_Z_SCORE * standard_error + upper_width <= 0
            can_fail |= violation - lower_width > 0
    return not can_pass and (has_fallback or not can_fail)
