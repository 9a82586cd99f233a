"""Updating the observation normalizer preserves a network's outputs."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from small_runs import SMALL_ALGORITHM, SMALL_SHAPE
from surefoot.algorithms.on_policy.agent import OnPolicyAgent
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.neural import Actor, PolicyParameters, PolicySpec
from surefoot.policies.normalization import NormalizerParameters
from toy_envs import Drift

MIXED_SPACE = spaces.Tuple(
    [
        spaces.Discrete(3),
        spaces.Box(-1, 1, (2,)),
        spaces.Box(0, 255, (8, 8), np.uint8),
        spaces.Box(-1, 1, (3,)),
    ]
)


REAL_COLUMNS = [1, 2, 67, 68, 69]  # of the packed observation


def create_random_actor(rng, hidden_sizes=(8, 8)):
    spec = ObservationSpec.from_space(MIXED_SPACE)
    actor = Actor(PolicySpec(spec, ActionSpec.from_space(spaces.Box(-1, 1, (2,))), hidden_sizes, 0.5, 0))
    weights = rng.normal(0, 0.3, actor.initial_parameters.weights.shape).astype(np.float32)
    return actor, PolicyParameters(
        weights, NormalizerParameters(*rng.uniform(0.5, 1.5, (2, spec.size)).astype(np.float32))
    )


@pytest.mark.parametrize("hidden_sizes", [(8, 8), ()])
@pytest.mark.parametrize("seed", range(3))
def test_normalizer_update_preserves_outputs_with_categories_and_pixels(seed, hidden_sizes):
    rng = np.random.default_rng(seed)
    actor, parameters = create_random_actor(rng, hidden_sizes)
    mean, inverse_std = map(np.copy, parameters.normalizer)
    mean[REAL_COLUMNS] += rng.normal(0, 0.5, 5)
    inverse_std[REAL_COLUMNS] *= rng.uniform(0.6, 1.5, 5)
    parameters.normalizer.inverse_std[REAL_COLUMNS[-1]] = 0  # constant until this update
    obs = rng.integers(0, 3, (50, len(mean))).astype(np.float32)

    before = actor.compute_distributions(parameters, obs, None)
    updated = actor.update_normalizer(parameters, NormalizerParameters(mean, inverse_std))
    np.testing.assert_array_equal(updated.normalizer, (mean, inverse_std))
    np.testing.assert_allclose(actor.compute_distributions(updated, obs, None), before, atol=1e-5)
    assert not np.allclose(
        actor.compute_distributions(parameters._replace(normalizer=updated.normalizer), obs, None), before
    )


def test_large_growth_of_an_input_std_is_not_compensated():
    actor, parameters = create_random_actor(np.random.default_rng(0))
    normalizer = NormalizerParameters(*map(np.copy, parameters.normalizer))
    parameters.normalizer.inverse_std[REAL_COLUMNS[0]] = 1e9
    np.testing.assert_array_equal(actor.update_normalizer(parameters, normalizer).weights, parameters.weights)


@pytest.mark.parametrize(
    "algorithm",
    [SMALL_ALGORITHM, sf.PPOLagrangian(hidden_sizes=(4,), critic_hidden_sizes=(4,))],
    ids=["cpo", "ppo"],
)
def test_training_preserves_the_policy_between_updates(monkeypatch, algorithm):
    updates, update = [], OnPolicyAgent.update

    def record_update(self, state, *arguments):
        next_state, metrics = update(self, state, *arguments)
        updates.append((state.policy, next_state.policy))
        return next_state, metrics

    monkeypatch.setattr(OnPolicyAgent, "update", record_update)
    actor = sf.train(Drift, {"effort": 3}, steps=6000, **SMALL_SHAPE | {"algorithm": algorithm}).policy.actor
    obs = np.float32([[-1, 7], [0, 7], [1, 7]])
    assert updates[0][0].normalizer.mean[0] != updates[-1][0].normalizer.mean[0]
    for (_, updated), (acting, _) in itertools.pairwise(updates):
        np.testing.assert_allclose(
            *(actor.compute_distributions(x, obs, None) for x in (acting, updated)), atol=1e-5
        )
