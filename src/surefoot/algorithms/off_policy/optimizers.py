"""Adam and SOAP on a flat vector of W weights, with states whose stored keys do not depend on Optax.

SOAP (Vyas et al., 2024) is Adam on UᵀGV, where G is the gradient of a weight matrix, and U and V are the
eigenvectors of E[GGᵀ] and E[GᵀG]. Adam alone scales each weight, so it barely learns a combination of inputs
that has little variance, such as the difference between a measurement and its setpoint.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float, Int

from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import Array
from surefoot.jax_utils.arrays import safe_divide
from surefoot.policies.flat_weights import FlatWeights

SECOND_MOMENT_DECAY = 0.99  # per step
COVARIANCE_DECAY = 0.9  # per call of `SoapState.update_bases`
MAX_ROTATED_SIZE = 256  # a longer axis is not rotated, since its eigendecomposition would dominate the time


@stored_as(step_count="step_count", first_moment="first_moment", second_moment="second_moment")
class AdamState(NamedTuple):
    step_count: Int[Array, ""]
    first_moment: Float[Array, " W"]
    second_moment: Float[Array, " W"]

    @staticmethod
    def create(weights: Float[np.ndarray, " W"]) -> AdamState:
        return AdamState(np.zeros((), np.int32), np.zeros_like(weights), np.zeros_like(weights))

    def transform_gradient(self, gradient: Float[Array, " W"]) -> tuple[Float[Array, " W"], AdamState]:
        adam = optax.scale_by_adam(b2=SECOND_MOMENT_DECAY)
        direction, state = adam.update(gradient, optax.ScaleByAdamState(*self))
        return direction, AdamState(*state)


@stored_as(adam="adam", covariances="covariances", bases="bases")
class SoapState(NamedTuple):
    """Each list has one matrix for each rotated axis of `layout`, the argument of the methods."""

    adam: AdamState  # in the rotated coordinates
    covariances: list[Float[Array, "N N"]]
    bases: list[Float[Array, "N N"]]

    @staticmethod
    def create(layout: FlatWeights) -> SoapState:
        bases = [
            np.eye(layout.shapes[key][axis], dtype=np.float32) for key, axis in _list_rotated_axes(layout)
        ]
        return SoapState(AdamState.create(layout.initial_weights), [0 * x for x in bases], list(bases))

    def transform_gradient(
        self, layout: FlatWeights, gradient: Float[Array, " W"]
    ) -> tuple[Float[Array, " W"], SoapState]:
        direction, adam = self.adam.transform_gradient(_rotate_vector(layout, gradient, self.bases))
        return _rotate_vector(layout, direction, [x.T for x in self.bases]), self._replace(adam=adam)

    def update_bases(
        self, layout: FlatWeights, gradients: Float[Array, "S W"], should_decompose: Bool[Array, ""]
    ) -> SoapState:
        """Add `gradients` to the covariances, and recompute their eigenvectors if `should_decompose`."""
        arrays, covariances = jax.vmap(layout.split_by_key)(gradients), []
        for (key, axis), covariance in zip(_list_rotated_axes(layout), self.covariances, strict=True):
            products = jnp.einsum(("sik,sjk->ij", "ski,skj->ij")[axis], arrays[key], arrays[key])
            covariances.append(COVARIANCE_DECAY * covariance + products)
        state = self._replace(covariances=covariances)

        def decompose() -> SoapState:
            # The eigenvalues are sorted, so each second moment stays with a similar direction.
            bases = [jnp.linalg.eigh(safe_divide(x, jnp.trace(x)))[1] for x in covariances]
            changes = [old.T @ new for old, new in zip(self.bases, bases, strict=True)]
            first_moment = _rotate_vector(layout, self.adam.first_moment, changes)
            return SoapState(self.adam._replace(first_moment=first_moment), covariances, bases)

        return jax.lax.cond(should_decompose, decompose, lambda: state)


def _list_rotated_axes(layout: FlatWeights) -> list[tuple[str, int]]:
    return [
        (key, axis)
        for key, shape in layout.shapes.items()
        for axis, size in enumerate(shape)
        if len(shape) == 2 and size <= MAX_ROTATED_SIZE
    ]


def _rotate_vector(
    layout: FlatWeights, vector: Float[Array, " W"], bases: list[Float[Array, "N N"]]
) -> Float[Array, " W"]:
    arrays = layout.split_by_key(vector)
    for (key, axis), basis in zip(_list_rotated_axes(layout), bases, strict=True):
        arrays[key] = arrays[key] @ basis if axis else basis.T @ arrays[key]
    return jnp.concatenate([array.ravel() for array in arrays.values()])
