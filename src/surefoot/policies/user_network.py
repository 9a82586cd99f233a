"""The network that a user passes as `network=`. Unlike the built-in network, it needs JAX to act."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.core.errors import BadInput
from surefoot.core.trajectory import Array
from surefoot.inference.policy_file import NetworkFingerprint
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.flat_weights import FlatWeights
from surefoot.policies.network_fingerprint import compute_network_fingerprint, verify_network
from surefoot.policies.padding import call_with_padding


class UserNetwork:
    """Calls the user's `factory`, and validates the module that it returns.

    Args:
        factory: The user's `network=`.
        input_count: The number of features.
        output_count: The number of the action distribution's parameters.
        rng: Draws the key of the initial weights.
        fingerprint: That of the network that was trained, if there is one.
    """

    def __init__(
        self,
        factory: Callable[[int, int, jax.Array], Callable[[jax.Array], jax.Array]] | None,
        input_count: int,
        output_count: int,
        rng: np.random.Generator,
        fingerprint: NetworkFingerprint | None,
    ) -> None:
        requirement = (
            "network= must be a function (inputs, outputs, key) that returns an Equinox module "
            f"from one vector of {input_count} inputs to one of {output_count} outputs"
        )
        if factory is None:
            raise BadInput("This policy was trained with your own network. Pass the same network= again.")
        configure_jax()
        try:
            key = jax.random.key(rng.integers(2**31))
            module = eqx.nn.inference_mode(factory(input_count, output_count, key))
            shape = eqx.filter_eval_shape(module, jax.ShapeDtypeStruct((input_count,), jnp.float32)).shape
        except Exception as error:
            raise BadInput(f"{requirement}. Calling it raised {type(error).__name__}: {error}") from error
        if shape != (output_count,):
            raise BadInput(f"{requirement}, but the module's output has shape {shape}.")
        self.flat_weights, self._input_count = FlatWeights(module), input_count
        weights = self.flat_weights.initial_weights
        if not weights.size or not np.isfinite(weights).all():
            raise BadInput(f"{requirement}, with finite weights to train.")
        if fingerprint:
            verify_network(fingerprint, self.flat_weights, input_count)
        self._compiled_apply = jax.jit(self._apply)

    def compute_fingerprint(self) -> NetworkFingerprint:
        return compute_network_fingerprint(self.flat_weights, self._input_count)

    def compute_outputs(
        self, weights: Float[Array, " P"], features: Float[Array, "... F"]
    ) -> Float[Array, "... O"]:
        """Return a NumPy array, from a compiled call, if `features` is one."""
        rows = features.reshape(-1, self._input_count)
        if isinstance(rows, np.ndarray):
            outputs = call_with_padding(self._compiled_apply, weights, [rows])
        else:
            outputs = self._apply(weights, rows)
        return outputs.reshape(*features.shape[:-1], -1)

    def _apply(self, weights: Float[Array, " P"], features: Float[Array, "N F"]) -> Float[Array, "N O"]:
        return jax.vmap(self.flat_weights.unflatten(weights))(features)
