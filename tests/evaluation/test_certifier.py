"""Bounds and verdicts from given episode statistics."""

import subprocess
import sys

import numpy as np
import pytest

import surefoot as sf
from cost_laws import certify_costs
from surefoot.constraints.limit import normalize_limits
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.evaluation_data import EvaluationData


def get_verdict(*arguments, **options):
    return certify_costs(*arguments, **options).verdict


def certify_episodes(totals, limit, lengths=None, failed=None, max_length=None):
    """Certify given episodes, which are also their own pilot."""
    count = len(totals)
    lengths = np.ones(count, int) if lengths is None else lengths
    failed = np.zeros(count, bool) if failed is None else failed
    values = np.column_stack([np.where(failed, -100, 1), totals]).astype(float)
    samples = EpisodeStatistics(values, lengths, np.zeros(count, int), np.zeros(count, bool), failed)
    data = EvaluationData(samples, samples, False, max_length, SamplingRequirements())
    return Certifier(normalize_limits({"cost": limit}), 0.95, np.zeros(1)).certify(data)


def test_certifier_imports_no_jax():
    code = "import sys, surefoot.evaluation.sequential_test; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_verdicts():
    costs = np.random.default_rng(0).normal(10, 1, 400)
    assert [get_verdict(costs, limit) for limit in (9.5, costs.mean(), 10.5)] == [
        "violated",
        "undecided",
        "met",
    ]
    assert get_verdict(costs[:5], 100) == "undecided"


def test_unobserved_cost_without_range_is_undecided():
    zeros = np.zeros(1000)
    assert (
        get_verdict(zeros, 1)
        == get_verdict(zeros, 0)
        == get_verdict(zeros, sf.Limit(0, bounds=(0, 1)))
        == "undecided"
    )
    assert get_verdict(zeros, sf.Limit(1, bounds=(0, 10))) == get_verdict(zeros, 1, observed_max=10) == "met"
    assert "bounds=" in certify_costs(zeros, 1).reason


def test_training_maximum_raises_cap():
    assert (
        get_verdict(np.zeros(200), 1, observed_max=1000)
        == get_verdict(np.eye(200)[0], 1, observed_max=1000)
        == "undecided"
    )


def test_training_maximum_raises_cap_of_constant_cost():
    assert (get_verdict(np.ones(128), 3), get_verdict(np.ones(128), 3, observed_max=1001)) == (
        "met",
        "undecided",
    )


@pytest.mark.parametrize(
    ("rate", "options", "max_length"),
    [(0.5, {"bounds": (0, 1)}, 20), (0.5, {}, 20), (0.5, {}, None), (-0.5, {}, None)],
)
def test_per_step_bound_covers_ratio_of_means(rate, options, max_length):
    """Episodes of 2 steps are free and those of 20 cost `rate` per step: the mean of the ratios is lower."""
    rng, true_ratio, limit = np.random.default_rng(0), rate * 20 / 22, sf.Limit(rate, "step", **options)
    costs = []
    for _ in range(100):
        lengths = rng.choice([2, 20], 400)
        totals = np.sign(rate) * rng.binomial(20, abs(rate), 400) * (lengths == 20)
        costs.append(certify_episodes(totals, limit, lengths, max_length=max_length).costs["cost"])
    assert sum(cost.upper < true_ratio for cost in costs) <= 10
    assert sum(cost.lower > true_ratio for cost in costs) <= 10
    assert np.mean([cost.upper - cost.lower for cost in costs]) < 0.1
    assert costs[0].length_cap == (None if max_length else 40)


@pytest.mark.parametrize(
    ("limit", "worst_case"),
    [
        (sf.Limit(0.15, "probability"), 1),
        (sf.Limit(0.5, bounds=(0, 10)), 10),
        (sf.Limit(0.5, "step", bounds=(0, 10)), 10),
        (sf.Limit(0.25), 2),
    ],
)
def test_failed_episodes_count_as_worst_case(limit, worst_case):
    totals, failed = (np.arange(1000) % 10 == 0).astype(float), np.arange(1000) % 10 == 1
    assert certify_episodes(totals, limit, max_length=1).verdict == "met"
    certificate = certify_episodes(totals, limit, failed=failed, max_length=1)
    cost = certificate.costs["cost"]
    assert certificate.verdict == "undecided" and certificate.failed_episodes == 100
    assert cost.lower < 0.1 and cost.upper > 0.1 + 0.1 * worst_case
    assert certificate.return_.mean == 1 and "100 failed" in certificate.basis
    assert cost.cap is None or cost.exceedance_probability > 0.1
    with pytest.raises(sf.RunFailed, match="all 1,000 episodes"):
        certify_episodes(totals, limit, failed=np.ones(1000, bool))
