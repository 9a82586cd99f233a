"""Pairs of environments with common random numbers (the setting `twins`)."""

import numpy as np
import pytest

from rollout_runners import open_rollout_runner
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.statistics.estimators import estimate_means
from surefoot.tasks.registry import TASKS
from toy_envs import Drift


@pytest.mark.parametrize("env", [Drift, TASKS["SafetyPointCircle1-v0"].build])
def test_paired_environments_share_initial_states_except_in_evaluation(env):
    with open_rollout_runner(env, {}, num_envs=4, batch_size=80, workers=0) as (runner, actor, rng):
        runner.restart(rng, common_random_numbers=True)
        batch = runner.collect(actor.initial_parameters, rng).batch
        first, actions = np.asarray(batch.obs[0]), np.asarray(batch.actions[0])
        assert (first[0] == first[1]).all() and (first[1] != first[2]).any()
        assert len(np.unique(actions, axis=0)) == 4
        EpisodeSampler(runner, actor.initial_parameters, rng)
        assert len(np.unique(runner.collect(actor.initial_parameters, rng).batch.obs[0], axis=0)) == 4


@pytest.mark.parametrize("num_envs", [2, 8])
def test_identical_pairs_double_the_variance_of_the_mean(num_envs):
    values = np.random.default_rng(0).normal(size=(4000, 2))
    values[1::2, 0] = values[::2, 0]
    samples = EpisodeStatistics(
        values, np.ones(4000, int), np.arange(4000) % num_envs, *np.zeros((2, 4000), bool)
    )
    np.testing.assert_allclose(
        estimate_means(samples, np.zeros(2, bool)).variance_inflation, [2, 1], atol=0.06
    )
