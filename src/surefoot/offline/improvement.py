"""Policy improvement from a log: propose on one part of the episodes, and test on the rest.

A candidate passes if its gain is shown to exceed a small threshold and every limit is shown to be met. That
is an intersection-union test, so each of its parts may use the candidate's whole alpha. The candidates are
tested nearest first by the fallback procedure (Wiens, 2003): each has an equal part of alpha, plus the alpha
of its predecessor if that one passed. So the probability that any candidate passes wrongly is at most alpha,
and the choice among those that pass may depend on the test.

The reported bounds hold for all candidates at once, by a union bound over another part of delta. For a
candidate that passed, they are tightened to what its test has shown.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.constraints.limit import Limits, get_signs
from surefoot.evaluation.certificate import Bounds, CostBounds
from surefoot.offline.certificate import LoggedCertificate
from surefoot.offline.certifier import AUXILIARY_ALPHA_FRACTION, LoggedCertifier, create_bounds
from surefoot.offline.dataset import EpisodeIndices
from surefoot.offline.estimator import Evaluation, OffPolicyEstimator
from surefoot.offline.proposals import GAIN_TEST, create_candidate_model, create_proposer, list_proposals
from surefoot.offline.signals import RETURN_INDEX
from surefoot.policies.base import Policy

PROPOSAL_FRACTION = 0.4
#: The fractions of delta for the tests, the reported bounds, and each side of the logging policy's bounds.
TEST_FRACTION, BOUNDS_FRACTION, LOGGING_FRACTION = 0.7, 0.2, 0.05
#: The gain must exceed this many standard errors of the logged mean return, so that its bound is above 0.
MIN_GAIN_STANDARD_ERRORS = 0.05
GAIN_TESTS = (GAIN_TEST, GAIN_TEST._replace(sign=-1.0))


@dataclass(frozen=True)
class Candidate:
    """One proposed policy and its test.

    Attributes:
        policy: The policy.
        max_kl: The bound on its KL divergence from the logging policy per episode.
        gain: Its return less the logging policy's.
        certificate: Its return and limited quantities.
        rejection: Why it did not pass, or None if it did.
    """

    policy: Policy = dataclasses.field(repr=False)
    max_kl: float
    gain: Bounds
    certificate: LoggedCertificate = dataclasses.field(repr=False)
    rejection: str | None


class CandidateTests(NamedTuple):
    """`accepted` is the candidate that passed with the highest estimated gain over all episodes, or None."""

    candidates: list[Candidate]
    accepted: Candidate | None
    logging_certificate: LoggedCertificate


def propose_and_test(
    estimator: OffPolicyEstimator,
    start_policy: object,
    limits: Limits,
    test_episodes: EpisodeIndices,
    delta: float,
    rng: np.random.Generator,
) -> CandidateTests:
    """Propose on the estimator's pilot, and test on `test_episodes`. All claims hold with 1 - `delta`."""
    certifier, count = LoggedCertifier(estimator, limits, 1 - delta), len(test_episodes)
    proposer = create_proposer(estimator, start_policy, np.array([1.0, *get_signs(limits)]), rng)
    estimator.freeze_values()
    typical_alpha, tests = TEST_FRACTION * delta / 2, certifier.list_tests()
    proposals = list_proposals(proposer, certifier, count, typical_alpha)
    bounds_alpha = BOUNDS_FRACTION * delta / len(proposals) / (2 if limits else 1)  # the gain, and the limits
    min_gain = MIN_GAIN_STANDARD_ERRORS * float(estimator.pilot_totals[RETURN_INDEX].std()) / math.sqrt(count)
    candidates, pooled_gains, test_alpha = [], [], 0.0
    for policy, max_kl, fitted_gain in proposals:
        model = create_candidate_model(policy, estimator)
        evaluation = estimator.start_evaluation(model, tests and [*tests, *GAIN_TESTS], count, typical_alpha)
        estimator.score_episodes(test_episodes, model, evaluation)
        test_alpha += TEST_FRACTION * delta / len(proposals)
        rejection = _find_rejection(certifier, evaluation, min_gain, test_alpha)
        gain, certificate = (
            _bound_gain(certifier, evaluation, bounds_alpha),
            certifier.certify(evaluation, bounds_alpha),
        )
        if rejection:
            test_alpha = 0.0
        else:
            gain = create_bounds(gain.mean, max(gain.lower or 0.0, min_gain), _or_infinity(gain.upper))
            costs = {name: _tighten_to_limit(cost) for name, cost in certificate.costs.items()}
            certificate = dataclasses.replace(certificate, verdict="met", costs=costs, reason=None)
        certificate = dataclasses.replace(
            certificate, policy_sha256=policy.sha256, checkpoints_evaluated=len(proposals)
        )
        candidates.append(Candidate(policy, max_kl, gain, certificate, rejection))
        pooled_gain = PROPOSAL_FRACTION * fitted_gain + (1 - PROPOSAL_FRACTION) * gain.mean
        pooled_gains.append(-math.inf if rejection else pooled_gain)
    best, logging_alpha = candidates[int(np.argmax(pooled_gains))], LOGGING_FRACTION * delta
    evaluation = estimator.start_evaluation(None, tests, count, logging_alpha)
    estimator.score_episodes(test_episodes, None, evaluation)
    return CandidateTests(
        candidates, None if best.rejection else best, certifier.certify(evaluation, logging_alpha)
    )


def _find_rejection(
    certifier: LoggedCertifier, evaluation: Evaluation, min_gain: float, alpha: float
) -> str | None:
    """Return the first part of the intersection-union test that fails at the level `alpha`, if one does."""
    if not certifier.has_guarantee:
        return "the log has no probabilities, so no gain can be shown"
    if reason := certifier.assess_range(evaluation, RETURN_INDEX, alpha).withholding_reason:
        return f"for its return, {reason.removesuffix('.')}"
    if evaluation.compute_bound(GAIN_TEST, alpha) <= min_gain:
        return "its gain is not shown to be above 0"
    for index, (name, limit) in enumerate(certifier.limits.items(), start=1):
        cost, reason = certifier.certify_limit(evaluation, index, limit, alpha)
        if cost.verdict != "met":
            return f"for {name}, {(reason or 'it violates the limit').removesuffix('.')}"
    return None


def _bound_gain(certifier: LoggedCertifier, evaluation: Evaluation, alpha: float) -> Bounds:
    lower, upper = -math.inf, math.inf
    if certifier.has_guarantee and certifier.assess_range(evaluation, RETURN_INDEX, alpha).has_bounds:
        # The rest of alpha bounds the probability of leaving the range.
        lower, upper = (
            x.sign * evaluation.compute_bound(x, (1 - AUXILIARY_ALPHA_FRACTION) * alpha) for x in GAIN_TESTS
        )
    return create_bounds(evaluation.gains[RETURN_INDEX].mean, lower, upper)


def _tighten_to_limit(cost: CostBounds) -> CostBounds:
    lower, upper = -math.inf if cost.lower is None else cost.lower, _or_infinity(cost.upper)
    lower, upper = (max(lower, cost.limit), upper) if cost.at_least else (lower, min(upper, cost.limit))
    return dataclasses.replace(cost, verdict="met", **vars(create_bounds(cost.mean, lower, upper)))


def _or_infinity(upper: float | None) -> float:
    return math.inf if upper is None else upper
