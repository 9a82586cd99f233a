"""The outputs of a user's network on fixed inputs and weights, which identify what a policy file omits.

A policy file holds the floating-point arrays. Activations, integer buffers and static fields come from the
`network=` that loads it, and change these outputs.
"""

import jax
import numpy as np

from surefoot.core.errors import BadInput
from surefoot.inference.policy_file import NetworkFingerprint
from surefoot.policies.flat_weights import FlatWeights

#: The half-width of the uniform distribution of each test input, to cover the range of the features.
_INPUT_SCALES = np.repeat([0.3, 1.0, 3.0, 10.0], 4)
#: Outputs are compared within a tolerance instead of hashed, as rounding differs between devices.
_RELATIVE_TOLERANCE = 2e-4
#: The outputs for each input are reduced to this many random projections.
_PROJECTION_COUNT = 2


def compute_network_fingerprint(flat_weights: FlatWeights, input_count: int) -> NetworkFingerprint:
    # Unlike a Generator's, the stream of a RandomState is fixed across NumPy versions.
    rng = np.random.RandomState(0)
    unscaled = rng.uniform(-1, 1, (len(_INPUT_SCALES), input_count))
    inputs = (unscaled * _INPUT_SCALES[:, None]).astype(np.float32)
    # Random weights, because a zero-initialized output layer would make the outputs independent of the rest.
    signed = [
        rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) or 1)
        for shape in flat_weights.shapes.values()
    ]
    # Vectors are positive in the second set, as a variance must be.
    positive = [np.abs(array) if array.ndim < 2 else array for array in signed]
    evaluate = jax.jit(lambda weights: jax.vmap(flat_weights.unflatten(weights))(inputs))
    with jax.default_matmul_precision("highest"):
        outputs = np.array(
            [evaluate(np.concatenate(arrays, axis=None, dtype=np.float32)) for arrays in (signed, positive)],
            float,
        )
    projection = rng.standard_normal((outputs.shape[-1], _PROJECTION_COUNT))
    projected = np.nan_to_num(outputs, posinf=0, neginf=0) @ projection
    return NetworkFingerprint(
        flat_weights.initial_weights.size, tuple(float(f"{x:.7g}") for x in projected.ravel())
    )


def verify_network(expected: NetworkFingerprint, flat_weights: FlatWeights, input_count: int) -> None:
    """Raise `BadInput` if the outputs of the network of `flat_weights` differ from `expected`."""
    if flat_weights.initial_weights.size != expected.weight_count:
        return  # loading the weights fails, and names the array whose shape differs
    actual, reference = (
        np.reshape(fingerprint.outputs, (2, -1))
        for fingerprint in (compute_network_fingerprint(flat_weights, input_count), expected)
    )
    tolerance = _RELATIVE_TOLERANCE * np.abs(reference).max(axis=1, keepdims=True)
    if (np.abs(actual - reference) > tolerance).any():
        raise BadInput(
            "The network is not the one that was trained: with the same weights and inputs, its outputs "
            "differ. Pass the network= of training, with the same activations, integer arrays and options."
        )
