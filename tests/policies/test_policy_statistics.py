"""The Fisher information of the action distributions, and the running moments of observations."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.neural import Actor, PolicySpec
from surefoot.policies.normalization import ObservationMoments

deterministic = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,)), spaces.Discrete(4), spaces.MultiDiscrete([2, 5])])
def test_the_fisher_diagonal_gives_the_curvature_of_the_kl(space):
    spec = PolicySpec(
        ObservationSpec.from_space(spaces.Discrete(1)), ActionSpec.from_space(space), (), 0.5, 0
    )
    distribution = Actor(spec).distribution
    outputs = np.random.default_rng(0).normal(size=distribution.parameter_count).astype(np.float32)
    old = distribution.compute_parameters(outputs, None)
    hessian = jax.jit(
        jax.hessian(lambda new: distribution.kl_divergence(old, distribution.compute_parameters(new, None)))
    )(outputs)
    jacobian = np.asarray(jax.jit(jax.jacobian(distribution.compute_parameters))(outputs, None))
    np.testing.assert_allclose(
        jacobian.T * distribution.fisher_diagonal(old) @ jacobian, hessian, atol=1e-4, rtol=1e-4
    )


@deterministic
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.floats(-1e9, 1e9))
def test_observation_moments_equal_those_of_all_the_data(sizes, offset):
    rng, moments = (
        np.random.default_rng(0),
        ObservationMoments.empty(ObservationSpec.from_space(spaces.Box(0, 1, (2,)))),
    )
    batches = [offset + rng.normal(size=(size, 2)) for size in sizes]
    for batch in batches:
        moments = moments.update(batch)
    np.testing.assert_allclose(moments.mean, np.concatenate(batches).mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(moments.variance, np.concatenate(batches).var(axis=0), atol=1e-5)
