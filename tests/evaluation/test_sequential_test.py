"""Error rates, power and stopping times of the sequential tests."""

import numpy as np
import pytest
from scipy import stats

import surefoot as sf
from cost_laws import LAWS, SyntheticRunner, certify_costs, count_false_claims, count_met
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.rollout_source import EvaluationBudget
from surefoot.evaluation.sequential_test import sample_with_extensions

# Each has the same kind of tail or correlation as another law. The benchmark covers them too.
BENCHMARK_ONLY_LAWS = ("pareto 3", "lognormal, sigma 2", "autocorrelated 0.9")


@pytest.mark.parametrize("law", [law for law in LAWS if law not in BENCHMARK_ONLY_LAWS])
def test_type_one_error_rate_and_power(law):
    assert count_false_claims(law, 200) <= stats.binom.ppf(0.99, 200, 0.05)
    assert count_met(law, 60) >= 54


def test_early_stopping_and_minimum_sample_size_for_caps():
    costs = np.random.default_rng(0).random(16_000)
    assert certify_costs(costs, sf.Limit(0.9, bounds=(0, 1))).episodes < 100
    assert certify_costs(costs, 0.9).episodes == 1000 and certify_costs(costs, 0.1).episodes < 100


def simulate_extended_evaluations(probability, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        limit = sf.Limit(0.1, "probability")
        runner = SyntheticRunner(lambda shape: rng.random(shape) < probability, limit, 5000, 1, 1000)
        sampler = EpisodeSampler(runner, None, rng, EvaluationBudget(episodes=1000))
        yield sample_with_extensions(
            sampler, Certifier(runner.limits, 0.95, np.zeros(1)), max_budget_multiple=5
        )


def test_extension_stages_keep_error_rate_and_add_power():
    at_limit = list(simulate_extended_evaluations(0.1001, 600))
    assert sum(x.verdict == "met" for x in at_limit) <= stats.binom.ppf(0.99, 600, 0.05)
    near_limit = list(simulate_extended_evaluations(0.085, 100))  # the budget alone has a power of 0.45
    assert sum(x.verdict == "met" for x in near_limit) >= 85
    assert {x.episodes for x in near_limit} == {1000, 2000, 3000, 5000}
    assert any(x.verdict == "undecided" and x.episodes < 5000 for x in at_limit)  # futility stopping
