"""Simultaneous confidence intervals for the differences between two policies."""

import numpy as np
import scipy

from surefoot.core.errors import BadInput
from surefoot.evaluation.certificate import EXACT_METHOD, Bounds, Certificate, Comparison
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.scenario_evaluation import Pilots, evaluate_scenarios
from surefoot.evaluation.scenario_results import combine_comparisons
from surefoot.statistics.confidence_intervals import (
    MIN_T_INTERVAL_SAMPLES,
    Interval,
    compute_skew_corrected_t_interval,
)

_FAILURE_TEST_ALPHA = 0.05


def compare_samples(
    certifier: Certifier, first: EvaluationData, second: EvaluationData, certificates: list[Certificate]
) -> Comparison:
    """Bound the first policy's means less the second's, from samples that are paired by their index.

    The samples of a pair may share their seeds (common random numbers) or be independent. Each difference
    gets a two-sided t interval, with a Bonferroni correction over the return and the costs.
    `certificates` holds the two policies' own certificates.
    """
    if (first_parts := first.scenarios) and (second_parts := second.scenarios):

        def evaluate(name: str, certifier: Certifier) -> tuple[Comparison, Pilots]:
            parts = first_parts[name], second_parts[name]
            comparison = compare_samples(certifier, *parts, [x.scenarios[name] for x in certificates])
            return comparison, [part.pilot for part in parts]

        return combine_comparisons(evaluate_scenarios(first_parts, certifier, evaluate), certificates)
    if first.is_continuing != second.is_continuing:
        raise BadInput(
            "Only one policy's episodes end, so the two have no common unit. Set max_episode_steps."
        )
    count = min(first.sample_count, second.sample_count)
    first_failed, second_failed = first.samples.failed[:count], second.samples.failed[:count]
    is_completed = ~(first_failed | second_failed)
    pairs = np.flatnonzero(is_completed) if is_completed.any() else np.arange(count)
    differences = np.subtract(
        *(certifier.compute_influences(first, data.samples.select(pairs)) for data in (first, second))
    )
    alpha = certifier.alpha / (2 * differences.shape[1])
    intervals = [compute_skew_corrected_t_interval(column, alpha) for column in differences.T]
    for column in range(1, len(intervals)):
        # A cost that is too rare for a variance estimate is bounded from each policy's own interval.
        if np.count_nonzero(differences[:, column]) < MIN_T_INTERVAL_SAMPLES:
            minuend, subtrahend = (
                certifier.compute_interval(data, column, alpha / 2).interval for data in (first, second)
            )
            intervals[column] = Interval(
                minuend.lower - subtrahend.upper, minuend.upper - subtrahend.lower, minuend.method
            )
    if first.requirements.invalid_reason or not is_completed.any():
        intervals = [Interval(-np.inf, np.inf, interval.method) for interval in intervals]
    elif _has_unequal_failure_rates(first_failed, second_failed):
        # The completed pairs would flatter the policy that makes the simulator fail.
        intervals = [Interval(-np.inf, np.inf, "no bound, as the failure rates differ")] * len(intervals)
    for column, limit in enumerate(certifier.limits.values(), start=1):
        if limit.at_least:  # the samples are in the upper form
            lower, upper, method = intervals[column]
            intervals[column] = Interval(-upper, -lower, method)
            differences[:, column] *= -1
    return_bounds, *cost_bounds = map(Bounds.from_interval, differences.T, intervals, strict=True)
    return Comparison.from_differences(
        certificates[0],
        certificates[1],
        return_=return_bounds,
        costs=dict(zip(certifier.limits, cost_bounds, strict=True)),
        method=f"{intervals[0].method}, on {len(pairs):,} pairs of {first.sample_unit}, assuming that no far "
        "larger value went unseen",
    )


def compare_with_itself(certificate: Certificate) -> Comparison:
    zero = Bounds(mean=0.0, lower=0.0, upper=0.0)
    costs = dict.fromkeys(certificate.costs, zero)
    return Comparison.from_differences(certificate, certificate, zero, costs, method="the same policy")


def compare_without_bounds(first: Certificate, second: Certificate, reason: str) -> Comparison:
    """Report only the differences of the means, where the samples have no common unit."""
    return _subtract_means(first, second, is_exact=False, method=f"no bounds, as {reason}")


def compare_exactly(first: Certificate, second: Certificate) -> Comparison:
    """Compare two exact evaluations."""
    return _subtract_means(first, second, is_exact=True, method=EXACT_METHOD)


def _subtract_means(first: Certificate, second: Certificate, *, is_exact: bool, method: str) -> Comparison:
    def subtract_bounds(minuend: Bounds, subtrahend: Bounds) -> Bounds:
        difference = minuend.mean - subtrahend.mean
        end = difference if is_exact else None
        return Bounds(mean=difference, lower=end, upper=end)

    costs = {name: subtract_bounds(cost, second.costs[name]) for name, cost in first.costs.items()}
    return_ = subtract_bounds(first.return_, second.return_)
    return Comparison.from_differences(first, second, return_, costs, method)


def _has_unequal_failure_rates(first_failed: np.ndarray, second_failed: np.ndarray) -> bool:
    """McNemar's exact test, one-sided in either direction, on the pairs in which one episode failed."""
    counts = int((first_failed & ~second_failed).sum()), int((second_failed & ~first_failed).sum())
    return any(counts) and bool(scipy.special.bdtr(min(counts), sum(counts), 0.5) < _FAILURE_TEST_ALPHA)
