"""Collection of episodes: length bias, sequences and dependent environments."""

import numpy as np
import pytest

import surefoot as sf
from cost_laws import SyntheticRunner, certify_runner
from rollout_runners import open_rollout_runner
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.rollout_source import EvaluationBudget
from toy_envs import Bandit


def test_sampling_has_no_length_bias():
    class ShortOrLong(Bandit):
        def reset(self, **options):
            result = super().reset(**options)
            self.length = 200 if self.np_random.random() < 0.5 else 1
            return result

    with open_rollout_runner(ShortOrLong, {}, num_envs=100, batch_size=2000) as (runner, actor, rng):
        samples = (
            EpisodeSampler(runner, actor.initial_parameters, rng, EvaluationBudget(episodes=400))
            .collect_samples()
            .samples
        )
    assert np.bincount(samples.env_indices).tolist() == [4] * 100
    assert np.mean(samples.lengths == 1) == pytest.approx(0.5, abs=0.08)


def make_seasonal_runner(limit, **requirements):
    """Day d costs 10 - 8 cos(2 pi d / 365), whose mean is 10."""
    costs = 10 - 8 * np.cos(2 * np.pi * np.arange(2000) / 365)
    runner = SyntheticRunner(lambda shape: costs[:, None], limit, 2000, 1, 50)
    runner.requirements = SamplingRequirements(is_sequence=True, **requirements)
    return runner


@pytest.mark.parametrize(("limit", "expected"), [(5, "violated"), (12, "met")])
@pytest.mark.parametrize(("budget", "episodes"), [(40, 365), (1000, 1095)])
def test_periodic_sequence_is_covered_in_whole_cycles(limit, expected, budget, episodes):
    certificate = certify_runner(make_seasonal_runner(limit, period=365), EvaluationBudget(episodes=budget))
    assert (certificate.verdict, certificate.episodes) == (expected, episodes)
    assert certificate.costs["cost"].mean == pytest.approx(10) and "cycle of 365" in certificate.headline


def test_rising_sequence_without_period_is_not_met():
    certificate = certify_runner(make_seasonal_runner(5), EvaluationBudget(episodes=40))
    assert certificate.costs["cost"].upper < 5
    assert certificate.verdict == "undecided" and "rises along" in certificate.reason
    assert certify_runner(make_seasonal_runner(100), EvaluationBudget(episodes=40)).verdict == "met"


def test_dependent_environments_supply_one_sample_per_round():
    rows = np.random.default_rng(0).random((200, 1))
    runner = SyntheticRunner(lambda shape: np.tile(rows, 8), sf.Limit(0.5, bounds=(0, 1)), 200, 8, 7)
    runner.requirements = SamplingRequirements(independent_copies=False)
    samples = (
        EpisodeSampler(runner, None, np.random.default_rng(0), EvaluationBudget(episodes=100))
        .collect_samples()
        .samples
    )
    assert samples.values[:, 1].tolist() == rows[:100, 0].tolist() and len(set(samples.env_indices)) == 8


def test_first_episodes_only_and_invalid_reason():
    runner = SyntheticRunner(lambda shape: np.indices(shape)[0] == 0, sf.Limit(0.5, "probability"), 9, 4, 3)
    runner.requirements = SamplingRequirements(first_episodes_only=True)
    assert certify_runner(runner, EvaluationBudget(episodes=40)).costs["cost"].mean == 1
    runner = SyntheticRunner(np.zeros, sf.Limit(0.5, "probability"), 99, 1, 99)
    runner.requirements = SamplingRequirements(invalid_reason="Copies repeat one episode.")
    certificate = certify_runner(runner, EvaluationBudget(episodes=40))
    assert (certificate.verdict, certificate.reason) == ("undecided", "Copies repeat one episode.")
