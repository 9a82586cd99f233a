"""The running moments of the observations."""

from types import SimpleNamespace

import numpy as np

from surefoot.policies.normalization import ObservationMoments
from surefoot.training.observation_statistics import update_observation_moments

SHAPE = (500, 4, 3)


def accumulate_moments(batches, valid=True):
    moments = ObservationMoments(0, np.zeros(3), np.zeros(3))
    for obs in batches:
        batch = SimpleNamespace(obs=np.float32(obs), valid=np.broadcast_to(valid, SHAPE[:2]))
        moments = update_observation_moments(moments, batch)
    return moments


def test_every_valid_step_counts_and_a_constant_has_no_variance():
    obs, valid = np.zeros(SHAPE), np.arange(500)[:, None] > 0
    obs[:, :, 0], obs[0] = 0.1, 1e9
    obs[317, 2, 1] = 1
    obs[1:, :, 2] = np.random.default_rng(0).normal(size=(499, 4)) * 1e25
    moments = accumulate_moments([obs], valid)
    np.testing.assert_allclose(moments.mean, obs[1:].mean(axis=(0, 1)), rtol=1e-3)
    np.testing.assert_allclose(moments.variance[1:], obs[1:].var(axis=(0, 1))[1:], rtol=1e-4)
    assert moments.variance[0] == 0 and moments.sample_count == 499 * 4


def test_first_batches_are_forgotten():
    rng = np.random.default_rng(0)
    moments = accumulate_moments(rng.normal(size=SHAPE) * scale for scale in [50] * 2 + [1] * 198)
    np.testing.assert_allclose(moments.variance, 1, atol=0.03)
