"""The comparison of the returned policy with the start policy, which ends a run from samples."""

import dataclasses

from surefoot.algorithms.cpi.acceptance import MIN_PAIR_COUNT, MIN_PILOT_COUNT, PILOT_BUDGET_FRACTION
from surefoot.algorithms.cpi.loop import BudgetExhausted
from surefoot.algorithms.cpi.paired_bounds import (
    AlphaAllocation,
    PolicySamples,
    chain_comparisons,
    intersect_bounds,
)
from surefoot.algorithms.cpi.sampled import FINAL_BUDGET_FRACTION, SampledCPIProblem
from surefoot.evaluation.certificate import Bounds, Certificate, Comparison
from surefoot.policies.mixture import Mixture

#: The fraction of the remaining δ that the comparison uses. The rest is for a resumed run.
DELTA_FRACTION = 0.6
#: The fraction of the remaining budget that the episodes are planned for, as their lengths are estimates.
PLANNED_BUDGET_FRACTION = 0.8
#: It takes at most this fraction of the steps so far, or the second if the limits are undecided.
MAX_STEP_FRACTION, MAX_UNDECIDED_STEP_FRACTION = 2 * FINAL_BUDGET_FRACTION, 0.5


def compare_with_start(
    problem: SampledCPIProblem,
    start_policy: Mixture,
    policy: Mixture,
    comparisons: list[Comparison | None],
    *,
    may_sample: bool,
) -> Comparison | None:
    """Combine the updates' `comparisons` with fresh episodes, where those can add something.

    The sum of several updates' bounds is loose, and the last test may have left the limits undecided.

    Returns:
        `policy` (first) against `start_policy` (second), or None if the budget allowed no evidence.
    """
    tested = [comparison for comparison in comparisons if comparison]
    chain = chain_comparisons(tested) if tested and len(tested) == len(comparisons) else None
    is_undecided = bool(problem.limits) and (chain is None or chain.first.verdict == "undecided")
    if chain and len(tested) == 1 and not is_undecided:
        return chain
    try:
        fresh = (
            _compare_on_fresh_episodes(problem, start_policy, policy, is_undecided) if may_sample else None
        )
    except BudgetExhausted:
        fresh = None
    if not (chain and fresh):
        return chain or fresh or (None if comparisons else _compare_without_test(problem, policy))
    return Comparison.from_differences(
        chain.first if chain.first.verdict == "met" else fresh.first,
        fresh.second,
        return_=intersect_bounds(fresh.return_, chain.return_),
        costs={name: intersect_bounds(bounds, chain.costs[name]) for name, bounds in fresh.costs.items()},
        method=f"{fresh.method}, intersected with the sum of the updates' bounds",
    )


def _compare_on_fresh_episodes(
    problem: SampledCPIProblem, start_policy: Mixture, policy: Mixture, is_undecided: bool
) -> Comparison | None:
    search, simulator, state = problem.search, problem.simulator, problem.state
    policies = [policy] if policy is start_policy else [policy, start_policy]
    step_fraction = MAX_UNDECIDED_STEP_FRACTION if is_undecided else MAX_STEP_FRACTION
    max_steps = step_fraction * max(simulator.step_count, 4 * state.counters.round_steps)
    steps = min(PLANNED_BUDGET_FRACTION * simulator.remaining_steps, max_steps)
    length = sum(search.get_samples(x).lengths.mean() for x in policies)
    total_count = int(
        min(steps / length, PLANNED_BUDGET_FRACTION * simulator.remaining_samples / len(policies))
    )
    pilot_count = max(int(PILOT_BUDGET_FRACTION * total_count), MIN_PILOT_COUNT)
    if total_count - pilot_count < MIN_PAIR_COUNT:
        return None

    stream, evaluator = state.allocate_stream(), search.evaluator
    # The bounds of rule="theorem" use all of δ, and no guarantee of it relies on this comparison.
    alpha = state.spend_delta(DELTA_FRACTION)
    alphas = AlphaAllocation.divide(alpha, has_limits=bool(problem.limits), is_feasible=True)
    pilots = [search.sampler.sample_episodes(x, stream, 0, pilot_count) for x in policies]
    certifiers = [evaluator.create_certifier(x, alpha if len(policies) == 1 else alphas.gain) for x in pilots]
    samples = [
        PolicySamples(x, search.sampler.sample_episodes(x, stream, pilot_count, total_count), pilot)
        for x, pilot in zip(policies, pilots, strict=True)
    ]
    if any(x.episodes.failed.all() for x in samples):
        return None
    search.record_samples(policy, samples[0].episodes)
    first, *others = map(evaluator.certify, certifiers, samples, strict=True)
    first = dataclasses.replace(first, attempt=state.counters.test_count)
    return (
        evaluator.compare(samples[0], samples[1], (first, others[0]), alphas)
        if others
        else _compare_with_itself(first)
    )


def _compare_without_test(problem: SampledCPIProblem, policy: Mixture) -> Comparison | None:
    """Describe an unchanged policy by its earlier episodes, for which no δ was spent."""
    evaluator = problem.search.evaluator
    if (episodes := problem.search.find_samples(policy)) is None or episodes.failed.all():
        return None
    certifier = dataclasses.replace(
        evaluator.create_certifier(episodes, evaluator.delta),
        withholding_reasons=dict.fromkeys(problem.limits, "The run ended before a test of the limits."),
    )
    return _compare_with_itself(evaluator.certify(certifier, PolicySamples(policy, episodes, episodes)))


def _compare_with_itself(certificate: Certificate) -> Comparison:
    zero = Bounds(mean=0.0, lower=0.0, upper=0.0)
    costs = dict.fromkeys(certificate.costs, zero)
    return Comparison.from_differences(
        certificate, certificate, zero, costs, "the policy is the start policy"
    )
