"""The entropy that the lower bound applies to, against closed forms."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from surefoot.algorithms.off_policy.exploration import compute_centering_term, compute_entropy
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.neural import Actor, PolicySpec

SPACE = spaces.Box(-1, 1, (1,))
ACTOR = Actor(PolicySpec(ObservationSpec.from_space(SPACE), ActionSpec.from_space(SPACE), (4,), 0.7, 0))


def make_distributions(means, stds):
    return np.float32([means, np.log(stds)]).T


@pytest.mark.parametrize(("means", "overshoot_penalty"), [([0, 1], 0), ([0, -1.5], 0.125)])
def test_entropy_is_that_of_the_harmonic_mean_less_the_overshoot(means, overshoot_penalty):
    stds = [0.001, 10]
    entropy = compute_entropy(ACTOR, make_distributions(means, stds), np.zeros((2, 1), np.float32))
    assert entropy == pytest.approx(stats.norm(0, stats.hmean(stds)).entropy() - overshoot_penalty, abs=1e-4)


def test_centering_term_has_a_gradient_and_no_value():
    distributions = make_distributions([-0.8, 0.3], [0.1, 0.2])
    value, gradient = jax.value_and_grad(compute_centering_term, argnums=1)(ACTOR, distributions)
    assert value == 0
    np.testing.assert_allclose(gradient, [[0.8, 0], [-0.3, 0]])
