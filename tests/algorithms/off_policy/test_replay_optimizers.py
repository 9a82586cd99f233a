"""SOAP, against the exact solution of a least-squares problem."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from surefoot.algorithms.off_policy.optimizers import MAX_ROTATED_SIZE, SoapState
from surefoot.policies.flat_weights import FlatWeights


@pytest.mark.parametrize("should_decompose", [True, False])
def test_only_the_rotation_learns_the_difference_of_correlated_inputs(should_decompose):
    rng = np.random.default_rng(0)
    inputs = np.float32(rng.normal(size=(600, 4, 64, 1)) + 0.005 * rng.normal(size=(600, 4, 64, 3)))
    expected = np.float32([[1, 0.5], [-1, 0], [0, -1]])
    layout = FlatWeights({"weight": np.zeros((3, 2), np.float32)})

    def take_step(carry, batch):
        weights, state = carry
        gradient = (batch.T @ batch @ (weights.reshape(3, 2) - expected)).ravel()
        direction, state = state.transform_gradient(layout, gradient)
        return (weights - 0.02 * direction, state), gradient

    def fit_weights(carry, batches):
        (weights, state), gradients = jax.lax.scan(take_step, carry, batches)
        return (weights, state.update_bases(layout, gradients, jnp.bool(should_decompose))), None

    (weights, _), _ = jax.lax.scan(fit_weights, (layout.initial_weights, SoapState.create(layout)), inputs)
    error = np.abs(weights - expected.ravel()).max()
    assert error < 0.1 if should_decompose else error > 0.5, error


def test_vectors_and_long_axes_are_not_rotated():
    layout = FlatWeights([np.zeros((MAX_ROTATED_SIZE + 1, 2), np.float32), np.zeros(3, np.float32)])
    assert [basis.shape for basis in SoapState.create(layout).bases] == [(2, 2)]
