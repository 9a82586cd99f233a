"""The minibatch Adam loop against a plain loop, and regression against known coefficients."""

import numpy as np
import pytest

from surefoot.optimization.minibatch_sgd import MinibatchAdam, Regression


@pytest.mark.parametrize("max_gradient_norm", [None, 0.5])
def test_adam_equals_a_plain_loop(max_gradient_norm):
    targets = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    expected, first_moment, second_moment = np.zeros((3, 3))
    for count, target in enumerate(targets, 1):
        gradient = 2 * (expected - target)
        gradient *= min(1, (max_gradient_norm or np.inf) / np.linalg.norm(gradient))
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        expected -= 0.1 * first_moment / (1 - 0.9**count) / np.sqrt(second_moment / (1 - 0.999**count))

    adam, weights = MinibatchAdam(max_gradient_norm), np.zeros(3, np.float32)
    state = adam.init(weights)
    for minibatches in np.split(targets, 2):
        weights, state = adam.minimize(
            lambda x, target: ((x - target) ** 2).sum(), weights, state, minibatches, learning_rate=0.1
        )
    np.testing.assert_allclose(weights, expected, atol=1e-4)


def test_regression_recovers_linear_coefficients():
    def compute_loss(weights, intercept, inputs, unused, targets):
        return ((inputs @ weights + intercept - targets) ** 2).mean()

    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1000, 2)).astype(np.float32)
    columns = inputs, None, inputs @ np.float32([0.5, -0.25]) + 2
    weights = Regression(compute_loss, rng).fit(np.zeros(2, np.float32), 2.0, columns, steps=1500)
    np.testing.assert_allclose(weights, [0.5, -0.25], atol=1e-3)
