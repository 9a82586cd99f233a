"""Untrained policies with random weights, for any pair of spaces."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.neural import Actor, NetworkPolicy, PolicyParameters, PolicySpec
from surefoot.policies.normalization import ObservationMoments

BATCH_SIZE = 200
TIMESTAMP = spaces.Box(1.7e9, 1.7e9 + 10, (1,), np.float64)
SPACE_PAIRS = [
    (spaces.Box(-5, 5, (3,)), spaces.Box(np.array([2.1, -1]), np.array([5.3, 0.1]), dtype=np.float64)),
    (spaces.Box(0, 255, (20, 24, 3), np.uint8), spaces.Box(-np.inf, np.inf, (2, 2))),
    (spaces.Discrete(5, start=-2), spaces.Discrete(3, start=4)),
    (spaces.MultiDiscrete([[2, 3], [4, 2]]), spaces.MultiDiscrete([2, 5, 3], start=[1, 0, -1])),
    (spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])] * 5), spaces.Box(-1, 1, (1,))),
    (spaces.MultiBinary(4), spaces.MultiBinary((2, 2))),
    (
        spaces.Dict(clock=TIMESTAMP, pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ())])),
        spaces.Box(0, 9, (2,), np.int64),
    ),
    (
        spaces.Tuple([spaces.Box(-5, 5, (2,)), spaces.Discrete(3)]),
        spaces.Dict(
            a=spaces.Discrete(3, start=-1),
            b=spaces.Tuple([spaces.Box(0, 9, (), np.int64), spaces.MultiBinary(2)]),
            c=spaces.Box(-1e10, 1e10, (2,)),
        ),
    ),
]


def make_random_policy(observation_space, action_space, network=None, **memory):
    """Return a policy, and the BATCH_SIZE observations that its normalizer was fitted to."""
    rng, batched_space = np.random.default_rng(0), batch_space(observation_space, BATCH_SIZE)
    batched_space.seed(0)
    obs, spec = batched_space.sample(), ObservationSpec.from_space(observation_space)
    spec = spec.center_on([leaf.extract(obs)[0] for leaf in spec.leaves])
    hidden_sizes = None if network else (8, 8)
    actor = Actor(
        PolicySpec(spec, ActionSpec.from_space(action_space), hidden_sizes, 0.7, 0, **memory), network
    )
    features = spec.pack([leaf.extract(obs) for leaf in spec.leaves])
    if layout := actor.memory_layout:
        features = layout.compute_inputs(features, rng.uniform(0, 3, (BATCH_SIZE, layout.size)))
    normalizer = (
        ObservationMoments.empty(actor.observations).update(features).to_normalizer(actor.observations)
    )
    weights = actor.flat_weights.initial_weights + 0.2 * rng.standard_normal(
        actor.flat_weights.initial_weights.size, np.float32
    )
    return NetworkPolicy(actor, PolicyParameters(weights, normalizer)), obs


def draw_masks(actions):
    """Return BATCH_SIZE masks in the format of an exported policy, or None for a Box."""
    if actions.is_continuous:
        return None
    if actions.space == "multi_binary":
        return np.random.default_rng(0).integers(3, size=(BATCH_SIZE, *actions.shape), dtype=np.int8)
    columns = np.arange(sum(actions.discrete_category_counts))
    return ((columns + np.arange(BATCH_SIZE)[:, None]) % 3 > 0).astype(np.int8)


def flatten_rows(arrays):
    return np.hstack([np.reshape(array, (len(array), -1)).astype(np.float64) for array in arrays])
