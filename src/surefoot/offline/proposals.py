"""Candidate policies at increasing distances from the logging policy, from the proposal episodes alone.

Shapes: L limits.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.limit import get_signs
from surefoot.offline import action_models
from surefoot.offline.bound_tests import BoundTest
from surefoot.offline.certifier import LoggedCertifier
from surefoot.offline.distributions import ActionModel
from surefoot.offline.estimator import OffPolicyEstimator
from surefoot.offline.logging_policy import (
    EstimatedLoggingPolicy,
    KnownLoggingPolicy,
    TabularLoggingPolicy,
    count_pairs,
    estimate_table,
)
from surefoot.offline.signals import RETURN_INDEX
from surefoot.offline.table_proposer import Proposer, TableProposer
from surefoot.offline.value_table import ValueTable
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkPolicy

if TYPE_CHECKING:
    from jaxtyping import Float

#: Each candidate's KL divergence from the logging policy per episode, as a fraction of log(test episodes).
#: Importance sampling needs about exp(KL) samples (Chatterjee and Diaconis, 2018).
KL_FRACTIONS = np.geomspace(0.01, 0.25, 8)
#: A candidate aims inside each limit by the predicted half-width of its bound, plus this many standard
#: errors. The margin depends on the candidate, so it is the largest of several rounds.
MARGIN_STANDARD_ERRORS, MARGIN_ROUNDS = 2.0, 2
#: Proposals are fitted to at most the first number of rows, and margins are predicted from the second.
MAX_PROPOSAL_ROWS, MAX_MARGIN_ROWS = 4_000_000, 400_000
GAIN_TEST = BoundTest("gain", RETURN_INDEX)


class Proposal(NamedTuple):
    """`fitted_gain` is the estimate from the episodes that `policy` was fitted to, so it is optimistic."""

    policy: Policy
    max_kl: float
    fitted_gain: float


def create_proposer(
    estimator: OffPolicyEstimator,
    start_policy: object,
    signs: Float[np.ndarray, " 1+L"],
    rng: np.random.Generator,
) -> Proposer:
    """Fit the estimator's models to the logging policy, and return a proposer that starts from it."""
    data, logging = estimator.data, estimator.logging
    episodes = data.take_episodes(estimator.pilot, MAX_PROPOSAL_ROWS)
    logging.fit(episodes)
    logging_model = logging.model if isinstance(logging, KnownLoggingPolicy) else None
    if isinstance(values := estimator.values, ValueTable):
        counts = count_pairs(data, episodes)
        table = estimate_table(counts)
        known = logging.known_table if isinstance(logging, TabularLoggingPolicy) else counts
        if logging_model:
            known = values.sum_policy(episodes, logging_model)
        sums = known.sum(axis=1, keepdims=True)
        np.divide(known, sums, out=table, where=sums > 0)
        if (
            logging.source == "policy"
            and (start_table := action_models.find_table(start_policy, data)) is not None
        ):
            table = np.where(sums > 0, table, start_table)
        values.fit(episodes, action_models.create_table_model(table, data))
        return TableProposer(
            data, episodes, estimator.signals[: len(signs)], signs, table, values.table[: len(signs)]
        )

    from surefoot.offline.cloning import clone_logging_policy  # imports JAX
    from surefoot.offline.network_proposer import NetworkProposer

    if isinstance(logging, EstimatedLoggingPolicy):
        base = logging.clone
    elif logging_model and _is_adjustable(start_policy):
        assert isinstance(start_policy, NetworkPolicy)
        base = start_policy
    else:
        base = clone_logging_policy(data, episodes, logging_model, rng)
    values.fit(episodes, create_candidate_model(base, estimator))
    return NetworkProposer(estimator, signs, base)


def _is_adjustable(policy: object) -> bool:
    return isinstance(policy, NetworkPolicy) and not (policy.deterministic or policy.actor.user_network)


def create_candidate_model(policy: Policy, estimator: OffPolicyEstimator) -> ActionModel:
    model = action_models.create_action_model("A candidate", policy, estimator.data)
    assert model
    return model


def list_proposals(
    proposer: Proposer, certifier: LoggedCertifier, test_count: int, alpha: float
) -> list[Proposal]:
    """Return a policy for each KL bound, without those that are predicted to fail, unless all are.

    A near policy has no gain if the limits take its whole trust region. A far one has weights that are too
    heavy, and then so has every farther one.
    """
    proposals, has_gain, estimator = [], False, certifier.estimator
    for max_kl in (KL_FRACTIONS * math.log(test_count)).tolist():
        policy = _propose_with_margins(proposer, certifier, max_kl, test_count, alpha)
        pilot = estimator.run_pilot(create_candidate_model(policy, estimator), [GAIN_TEST], test_count)
        if (bound := pilot.compute_bound(GAIN_TEST, alpha)) < 0 and has_gain:
            break
        proposals.append(Proposal(policy, max_kl, pilot.gains[RETURN_INDEX].mean))
        has_gain = bound > 0
    return [proposal for proposal in proposals if proposal.fitted_gain > 0] or proposals[:1]


def _propose_with_margins(
    proposer: Proposer, certifier: LoggedCertifier, max_kl: float, test_count: int, alpha: float
) -> Policy:
    """Return a candidate whose pessimistic bounds in the test are predicted to be within the limits."""
    estimator, limits = certifier.estimator, certifier.limits
    signs = get_signs(limits)
    targets = np.array([0.0 if x.constraint.is_per_step else x.value for x in limits.values()])
    violations = signs * (estimator.pilot_totals[1 : 1 + len(limits)].mean(axis=1) - targets)
    policy = proposer.propose(max_kl, violations)
    tests = [BoundTest("mean", index, -sign) for index, sign in enumerate(signs.tolist(), start=1)]
    margins = np.zeros(len(limits))
    for _ in range(MARGIN_ROUNDS if limits and certifier.has_guarantee else 0):
        pilot = estimator.run_pilot(
            create_candidate_model(policy, estimator), tests, test_count, MAX_MARGIN_ROWS
        )
        for index, test in enumerate(tests):
            estimate = pilot.means[test.signal]
            half_width = test.sign * estimate.mean - pilot.compute_bound(test, alpha)
            error = estimate.standard_error * math.sqrt(1 + estimate.count / test_count)  # of both parts
            margins[index] = max(margins[index], half_width + MARGIN_STANDARD_ERRORS * error)
        policy = proposer.propose(max_kl, violations + margins)
    return policy
