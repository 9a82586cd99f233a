"""Training for tests of learning, which must pass with any seed. SUREFOOT_TEST_SEED offsets the seed."""

import os

import numpy as np

import surefoot as sf

SEED_OFFSET = int(os.environ.get("SUREFOOT_TEST_SEED", "0"))


def train(*arguments, seed=0, **options):
    return sf.train(*arguments, seed=SEED_OFFSET + seed, **options)


def get_action_probabilities(policy, obs):
    """Return the exact (rows, actions) probabilities of a discrete policy for packed observations."""
    return np.exp(policy.actor.compute_distributions(policy.parameters, np.asarray(obs, np.float32), None))
