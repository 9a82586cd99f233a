"""Selection among ranked checkpoints, whose true costs are constants. The limit is 0.5."""

import numpy as np
import pytest

import surefoot as sf
from checkpoint_fixtures import make_candidate, make_certificate
from cost_laws import SyntheticRunner
from surefoot.constraints.limit import normalize_limits
from surefoot.evaluation.certificate import Bounds, Comparison
from surefoot.evaluation.certifier import Certifier
from surefoot.statistics.power_analysis import EvaluationPowerModel
from surefoot.training.model_selection import (
    EvaluatedCandidate,
    estimate_selection_bias,
    find_training_violations,
    select_and_certify_policy,
    select_least_violating,
    should_keep_start_policy,
)

BUDGET_STEPS = 4000


class ConstantCostRunner(SyntheticRunner):
    """Each episode is one step, whose cost is `costs[policy]`."""

    def __init__(self, costs):
        super().__init__(np.zeros, sf.Limit(0.5, bounds=(0, 1)), BUDGET_STEPS, 1, 50)
        self.true_costs, self.steps, self.scenarios = costs, 0, {}

    def collect(self, policy, rng):
        rollout = super().collect(policy, rng)
        rollout.episodes.values[:, 1] = self.true_costs[policy]
        self.steps += rollout.steps
        return rollout


def select_policy(true_costs, training_costs=None):
    """Return the certificate, the alpha fraction spent on each update, and the steps taken."""
    runner, alpha_fractions = ConstantCostRunner(true_costs), {}

    def create_certifier(candidate):
        class RecordingCertifier(Certifier):
            def certify(self, *arguments):
                alpha_fractions[candidate.update] = self.alpha_fraction
                return super().certify(*arguments)

        return RecordingCertifier(runner.limits, 0.95, np.zeros(1), alpha_fraction=0.5)

    costs = training_costs or [0.1] * len(true_costs)
    candidate, certificate, *_ = select_and_certify_policy(
        [make_candidate(update, 0, cost) for update, cost in enumerate(costs)],
        runner,
        create_certifier=create_certifier,
        power_model=EvaluationPowerModel.create(runner.limits, BUDGET_STEPS, 0.95),
        get_episode_length=lambda candidate: 1,
        rng=np.random.default_rng(0),
    )
    assert (certificate.update, certificate.checkpoints_evaluated) == (candidate.update, len(alpha_fractions))
    assert certificate.costs["cost"].mean == pytest.approx(true_costs[candidate.update])
    return certificate, alpha_fractions, runner.steps


def test_single_candidate_gets_all_alpha():
    certificate, alpha_fractions, steps = select_policy([0.4])
    assert (certificate.verdict, alpha_fractions, steps) == ("met", {0: 0.5}, BUDGET_STEPS)


@pytest.mark.parametrize(
    ("true_costs", "expected"), [([0.4, 0.1], 0), ([0.9, 0.4, 0.1], 1), ([0.9, 0.8, 0.4], 2)]
)
def test_first_passing_candidate_is_selected(true_costs, expected):
    certificate, alpha_fractions, steps = select_policy(true_costs)
    assert (certificate.verdict, certificate.update) == ("met", expected)
    assert list(alpha_fractions) == list(range(expected + 1)) and steps <= 1.25 * BUDGET_STEPS


def test_candidates_share_alpha_and_least_violation_is_fallback():
    certificate, alpha_fractions, _ = select_policy([0.9, 0.6, 0.8, 0.1], [0.4] * 2 + [0.1] * 2)
    assert (certificate.verdict, certificate.update) == ("violated", 1)
    assert list(alpha_fractions) == [0, 1, 2] and sum(alpha_fractions.values()) == pytest.approx(0.5)


def test_fallback_with_low_power_is_skipped():
    certificate, alpha_fractions, _ = select_policy([0.9, 0.4, 0.1], training_costs=[0.1, 0.4999, 0.1])
    assert certificate.verdict == "met" and list(alpha_fractions) == [0, 2]


@pytest.mark.parametrize(("means", "expected"), [([3, 0.95, 0.5], 2), ([3, 0.99, 0.92], 1), ([3, 2, 4], 1)])
def test_least_violating_prefers_met_then_rank(means, expected):
    evaluated = [
        EvaluatedCandidate(make_candidate(k, 0, 0), make_certificate(x)) for k, x in enumerate(means)
    ]
    assert select_least_violating(evaluated).certificate.update == expected


def test_selection_bias_is_least_underestimate_of_two_candidates():
    evaluated = [
        EvaluatedCandidate(make_candidate(0, 0, 1, 1), make_certificate(4, 3)),
        EvaluatedCandidate(make_candidate(1, 0, 1, 1), make_certificate(3, 0)),
    ]
    assert estimate_selection_bias(evaluated[:1]) == 0
    assert estimate_selection_bias(evaluated).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("window_cost", "own_cost", "expected"), [(2, 2, ["cost"]), (2, 1.2, []), (1.2, 2, [])]
)
def test_contradiction_needs_window_and_own_batch(window_cost, own_cost, expected):
    """The batch of update 6 is collected by the policy of update 5. Every standard error is 0.1."""
    metrics = [
        {"update": k, "costs": {"cost": own_cost if k == 6 else 3 - own_cost}, "cost_errors": {"cost": 0.1}}
        for k in range(1, 10)
    ]
    candidate = make_candidate(5, 0, window_cost, cost_error=0.1)
    assert list(find_training_violations(candidate, normalize_limits({"cost": 1}), metrics)) == expected


MET, UNDECIDED_WITHIN, UNDECIDED_BEYOND, VIOLATED = 0.5, 0.95, 1.05, 2  # mean costs, for a limit of 1


@pytest.mark.parametrize(
    ("trained_cost", "start_cost", "kept_at_gains"),
    [
        (MET, MET, [-2, 0]),
        (UNDECIDED_WITHIN, MET, [-2, 0, 2]),
        (VIOLATED, MET, [-2, 0, 2]),
        (MET, UNDECIDED_WITHIN, [-2]),
        (UNDECIDED_WITHIN, UNDECIDED_WITHIN, [-2, 0]),
        (UNDECIDED_BEYOND, UNDECIDED_WITHIN, [-2, 0, 2]),
        (MET, UNDECIDED_BEYOND, []),
        (VIOLATED, UNDECIDED_BEYOND, [-2, 0, 2]),
        (VIOLATED, VIOLATED, []),
    ],
)
def test_start_policy_within_limits_is_kept_unless_trained_is_as_good(
    trained_cost, start_cost, kept_at_gains
):
    def is_kept(gain):
        certificates = make_certificate(trained_cost), make_certificate(start_cost)
        return should_keep_start_policy(
            Comparison.from_differences(*certificates, Bounds(gain, gain - 1, gain + 1), {}, "")
        )

    assert list(filter(is_kept, [-2, 0, 2])) == kept_at_gains


@pytest.mark.parametrize(("gain", "expected"), [(-1, True), (1, False)])
def test_without_bounds_an_undecided_start_policy_is_kept_if_its_mean_return_is_higher(gain, expected):
    certificates = make_certificate(MET), make_certificate(UNDECIDED_WITHIN)
    comparison = Comparison.from_differences(*certificates, Bounds(gain, None, None), {}, "")
    assert should_keep_start_policy(comparison) is expected
