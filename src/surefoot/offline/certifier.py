"""From an off-policy `Evaluation` to a certificate.

Each limit gets an equal part of alpha. Of that, `AUXILIARY_ALPHA_FRACTION` bounds the probability of leaving
an unknown range, as much again bounds the mean length for a limit per step, and the rest bounds the mean.
The pessimistic bounds hold jointly. So do the optimistic ones, and so do the two bounds on the return.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.constraints.limit import Limit, Limits
from surefoot.core.errors import BadInput
from surefoot.evaluation.certificate import Bounds, CostBounds, Verdict, combine_verdicts
from surefoot.offline.bound_tests import COVERAGE_TEST, BoundTest
from surefoot.offline.certificate import LoggedCertificate
from surefoot.offline.estimator import Evaluation, OffPolicyEstimator
from surefoot.offline.signals import LENGTH_INDEX, RETURN_INDEX
from surefoot.statistics.capping import EXCEEDANCE_ALPHA_FRACTION

AUXILIARY_ALPHA_FRACTION = EXCEEDANCE_ALPHA_FRACTION
#: An episode that the log does not cover counts as the end of the clipped range, which is only a guess at
#: the worst case. So no verdict rests on a clipped range if such episodes are shown to be more frequent
#: than the first fraction, or cannot be shown to be rarer than the second.
MAX_UNCOVERED_PROBABILITY, MAX_EXCEEDANCE_PROBABILITY = 0.01, 0.2
#: In the first case, and above this fraction in the second, the bounds say nothing and are omitted.
MAX_REPORTED_EXCEEDANCE_PROBABILITY = 0.5
UNCOVERED_STANDARD_ERRORS = 2.0
#: The mean weight is at most 1. It is taken to refute the probabilities above this, at this level.
MAX_MEAN_WEIGHT, MEAN_WEIGHT_ALPHA = 1.01, 1e-6


class ClippedRange(NamedTuple):
    """Whether a verdict may rest on a signal's bounds. The probability is None if its range is known."""

    exceedance_probability: float | None
    withholding_reason: str | None
    has_bounds: bool = True


@dataclass(frozen=True)
class LoggedCertifier:
    """The tests of one policy against `limits`, which are those of the estimator's signals."""

    estimator: OffPolicyEstimator
    limits: Limits
    confidence: float

    @property
    def has_guarantee(self) -> bool:
        return self.estimator.logging.source != "estimated"

    def list_tests(self) -> list[BoundTest]:
        if not self.has_guarantee:
            return []
        tests = [COVERAGE_TEST]
        for index, signal in enumerate(self.estimator.signals):
            tests += [BoundTest("mean", index, sign) for sign in (1.0, -1.0)]
            if not signal.known_range and index <= len(self.limits):
                tests.append(BoundTest("in_range", index))
        return tests

    def certify(self, evaluation: Evaluation, alpha: float) -> LoggedCertificate:
        """Return the certificate, with `alpha` for the limits and separately for the return."""
        if (
            self.has_guarantee
            and evaluation.compute_bound(COVERAGE_TEST, MEAN_WEIGHT_ALPHA) > MAX_MEAN_WEIGHT
        ):
            raise BadInput(
                f"The mean importance weight is {evaluation.weights.mean:.3g}, but it cannot exceed 1 in "
                "expectation. So the logged probabilities are not those with which the actions were drawn."
            )
        costs, reasons = {}, []
        for index, (name, limit) in enumerate(self.limits.items(), start=1):
            costs[name], reason = self.certify_limit(evaluation, index, limit, alpha / len(self.limits))
            reasons += [f"{name}: {reason}"] if reason else []
        clipped = self.assess_range(evaluation, RETURN_INDEX, alpha)
        lower, upper = self._compute_interval(evaluation, RETURN_INDEX, clipped, alpha, side_count=2)
        if not self.has_guarantee:
            reasons = [
                "The logging probabilities were estimated from the logged actions. The estimates are biased "
                "if that model is wrong, or if the actions depended on anything but the observations."
            ]
        elif clipped.withholding_reason:
            reasons.append(f"The return: {clipped.withholding_reason}")
        weights, estimate = evaluation.weights, evaluation.means[RETURN_INDEX]
        is_clipped, model_value = (
            clipped.exceedance_probability is not None,
            evaluation.model_values[RETURN_INDEX],
        )
        return LoggedCertificate(
            verdict=combine_verdicts(costs) if self.has_guarantee else "undecided",
            confidence=self.confidence,
            episodes=weights.count,
            steps=evaluation.step_count,
            method=self._describe_method(evaluation),
            policy_sha256=None,
            return_=create_bounds(estimate.mean, lower, upper),
            return_unit="episode",
            costs=costs,
            reason="\n".join(reasons) or None,
            probabilities=self.estimator.logging.source,
            overlap=evaluation.overlaps.mean,
            effective_sample_size=(weights.mean * weights.count) ** 2
            / (evaluation.squared_weight_sum or 1.0),
            mean_weight=weights.mean,
            max_weight=evaluation.max_weight,
            pilot_episodes=len(self.estimator.pilot),
            return_cap=evaluation.ranges[RETURN_INDEX] if is_clipped else None,
            return_exceedance_probability=clipped.exceedance_probability,
            return_standard_error=estimate.standard_error,
            model_return=model_value.mean if model_value.count else None,
        )

    def assess_range(self, evaluation: Evaluation, index: int, alpha: float) -> ClippedRange:
        """Bound the probability that signal `index` leaves its range, with the auxiliary part of `alpha`."""
        signal = self.estimator.signals[index]
        if signal.known_range or not self.has_guarantee:
            return ClippedRange(None, None)
        remedy = "Declare return_range." if index == RETURN_INDEX else "Declare its bounds."
        if signal.values is not None and not signal.values.any():
            return ClippedRange(1.0, f"it is 0 at every logged step, and no range is known. {remedy}", False)
        in_range = evaluation.compute_bound(BoundTest("in_range", index), AUXILIARY_ALPHA_FRACTION * alpha)
        exceedance, coverage = max(1 - in_range, 0.0), evaluation.bounds[COVERAGE_TEST].scores
        uncovered = min(1 - coverage.mean, 1)
        is_uncovered = (
            uncovered - UNCOVERED_STANDARD_ERRORS * coverage.standard_error > MAX_UNCOVERED_PROBABILITY
        )
        if is_uncovered:
            reason = f"the log has nothing like {uncovered:.0%} of the policy's episodes"
        elif exceedance > MAX_EXCEEDANCE_PROBABILITY:
            reason = f"up to {exceedance:.0%} of the policy's episodes may be unlike any in the log"
        else:
            return ClippedRange(exceedance, None)
        has_bounds = not is_uncovered and exceedance <= MAX_REPORTED_EXCEEDANCE_PROBABILITY
        return ClippedRange(exceedance, f"{reason}, and no range is known for those. {remedy}", has_bounds)

    def _compute_interval(
        self, evaluation: Evaluation, index: int, clipped: ClippedRange, alpha: float, side_count: int = 1
    ) -> tuple[float, float]:
        if not (self.has_guarantee and clipped.has_bounds):
            return -math.inf, math.inf
        alpha *= (1 - AUXILIARY_ALPHA_FRACTION * (clipped.exceedance_probability is not None)) / side_count
        lower, negated_upper = (
            evaluation.compute_bound(BoundTest("mean", index, x), alpha) for x in (1.0, -1.0)
        )
        return lower, 0.0 - negated_upper

    def certify_limit(
        self, evaluation: Evaluation, index: int, limit: Limit, alpha: float
    ) -> tuple[CostBounds, str | None]:
        """Return the result for signal `index`, and the reason if it is undecided."""
        constraint, estimate = limit.constraint, evaluation.means[index].mean
        length_alpha = AUXILIARY_ALPHA_FRACTION * alpha * constraint.is_per_step
        clipped = self.assess_range(evaluation, index, alpha - length_alpha)
        lower, upper = self._compute_interval(evaluation, index, clipped, alpha - length_alpha)
        if constraint.is_per_step:  # E[C] / E[T] = d + E[C - dT] / E[T]
            length_index = len(self.estimator.signals) + LENGTH_INDEX
            length_interval = self._compute_interval(
                evaluation, length_index, ClippedRange(None, None), length_alpha, 2
            )
            lengths = np.clip(length_interval, 1, np.finfo(float).max)
            estimate = limit.value + estimate / max(evaluation.means[length_index].mean, 1)
            lower, upper = limit.value + min(lower / lengths), limit.value + max(upper / lengths)
        if limit.bounds and math.isfinite(upper):
            lower, upper = max(lower, limit.bounds[0]), min(upper, limit.bounds[1])
        pessimistic, optimistic = (lower, upper) if limit.at_least else (upper, lower)
        verdict: Verdict = "undecided"
        reason = clipped.withholding_reason
        if not reason and constraint.compute_violation(pessimistic) <= 0:
            verdict = "met"
        elif not reason and constraint.compute_violation(optimistic) > 0:
            verdict = "violated"
        elif not reason:
            reason = f"the log cannot tell on which side of {limit.value:g} it is."
        is_clipped = clipped.exceedance_probability is not None
        cost = CostBounds(
            **vars(create_bounds(estimate, lower, upper)),
            limit=limit.value,
            kind=limit.kind,
            verdict=verdict,
            cap=evaluation.ranges[index][not limit.at_least] if is_clipped else None,
            exceedance_probability=clipped.exceedance_probability,
            cost=limit.cost,
            above=limit.above,
            at_least=limit.at_least,
        )
        return cost, reason

    def _describe_method(self, evaluation: Evaluation) -> str:
        if not self.has_guarantee:
            return "doubly robust estimates with forward cross-fitting and estimated probabilities; no bounds"
        if not evaluation.model_values[RETURN_INDEX].count:
            return "betting on the logged episodes"
        scores = "doubly robust" if self.estimator.logging.has_distribution else "importance sampling"
        return f"doubly robust estimates with forward cross-fitting; bounds by betting on {scores} scores"


def create_bounds(estimate: float, lower: float, upper: float) -> Bounds:
    """Return the bounds, with None for an infinite one, and the estimate moved inside them."""
    low, high = (float(bound) if math.isfinite(bound) else None for bound in (lower, upper))
    return Bounds(mean=float(min(max(estimate, lower), upper)), lower=low, upper=high)
