"""Network policies: `Actor` is the architecture, and `NetworkPolicy` an actor with fixed parameters.

One forward pass serves acting, in NumPy, and training and export, in JAX. Only the creation of initial
weights and a user's network import JAX.

Shapes: packed observations of size D, memories of size M, network inputs of size I = D + M, C mask entries,
O distribution parameters, Z noise values, encoded actions of size A, and P weights.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from surefoot.core.arrays import divide_or_zero
from surefoot.core.errors import BadInput
from surefoot.inference.arrays import get_namespace
from surefoot.inference.memory import MemoryLayout
from surefoot.inference.network import Layer, NetworkLayout, apply_perceptron, update_gru
from surefoot.inference.policy_file import PolicySpec, StoredNetwork
from surefoot.policies.base import Policy
from surefoot.policies.distributions import create_distribution
from surefoot.policies.normalization import NormalizerParameters, ObservationMoments, compute_features
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import PolicyOutput, StatefulPolicy

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, PRNGKeyArray, Shaped

    from surefoot.core.trajectory import Array
    from surefoot.envs.base import ObservationBatch
    from surefoot.policies.flat_weights import FlatWeights
    from surefoot.policies.user_network import UserNetwork

#: The user's `network=`: (input count, output count, PRNG key) -> an Equinox module on one feature vector.
NetworkFactory = Callable[..., Callable[..., "Array"]]
#: The memory of each row, or None for a policy that has none.
type Memory = Float[Array, "... M"] | None

#: The largest growth of an input's standard deviation that `Actor.update_normalizer` compensates.
#: Compensating a larger one would scale up the first layer's weights and saturate its activations.
MAX_STD_RATIO = 2.0


class Actor:
    """The architecture of a network policy. It implements `StatefulPolicy[Memory]`.

    Args:
        spec: The spaces and the architecture.
        network: The user's network, which is required if `spec.hidden_sizes` is None.

    Attributes:
        observations: Describes the network's inputs, which are what a learner observes. They are
            `spec.observations`, followed by what `memory_layout` derives from the memory.
        memory_layout: None for a policy without memory.
        deterministic: Whether the noise is zero.
        weight_shapes: The shape of each weight array by its stored key, in the order of the flat weights.
    """

    untraced_attributes = ("_host_binding", "flat_weights", "initial_parameters", "sha256")
    needs_raw_obs = False
    sha256: str | None = None

    def __init__(self, spec: PolicySpec, network: NetworkFactory | None = None) -> None:
        self.spec, self.observations, self.actions = spec, spec.observations, spec.actions
        self.deterministic = False
        self.distribution = create_distribution(self.actions, spec.initial_noise)
        self.memory_layout: MemoryLayout | None = None
        if spec.history or spec.recurrent_size:
            self.memory_layout = MemoryLayout(
                spec.observations, spec.actions, spec.history, spec.recurrent_size
            )
            self.observations = self.memory_layout.inputs
        self.network_layout = NetworkLayout.from_spec(self.observations)
        self.user_network: UserNetwork | None = None
        self.weight_shapes: dict[str, tuple[int, ...]] = {}
        output_count = self.distribution.parameter_count
        if spec.hidden_sizes is not None:
            layers = self.network_layout.get_layer_shapes(
                spec.hidden_sizes, output_count, spec.recurrent_size
            )
            for key, shape in layers.items():
                self.weight_shapes |= {f"{key}.weight": shape, f"{key}.bias": shape[1:]}
        elif spec.recurrent_size:
            raise BadInput("recurrent=True needs the built-in network. With network=, use history= instead.")
        else:
            from surefoot.policies.user_network import UserNetwork

            input_count, rng = self.observations.feature_count, np.random.default_rng(spec.seed)
            self.user_network = UserNetwork(network, input_count, output_count, rng, spec.network_fingerprint)
            self.weight_shapes = self.user_network.flat_weights.shapes
        self._host_binding: tuple[PolicyParameters, BoundActor] | None = None

    @staticmethod
    def create(spec: PolicySpec, network: NetworkFactory | None = None) -> Actor:
        """Return a new actor whose `spec` records the fingerprint of `network`, which loading verifies."""
        actor = Actor(spec, network)
        if actor.user_network:
            fingerprint = actor.user_network.compute_fingerprint()
            actor.spec = msgspec.structs.replace(spec, network_fingerprint=fingerprint)
        return actor

    @functools.cached_property
    def flat_weights(self) -> FlatWeights[Callable[[Array], Array]]:
        """The network as an Equinox module, with its initial weights."""
        from surefoot.policies.flat_weights import FlatWeights
        from surefoot.policies.networks import Network

        if self.user_network:
            return self.user_network.flat_weights
        spec, output_count = self.spec, self.distribution.parameter_count
        sizes, rng = spec.hidden_sizes or (), np.random.default_rng(spec.seed)
        return FlatWeights(
            Network(self.observations, sizes, output_count, rng, recurrent_size=spec.recurrent_size)
        )

    @functools.cached_property
    def initial_parameters(self) -> PolicyParameters:
        unset_normalizer = ObservationMoments.empty(self.observations).to_normalizer(self.observations)
        return PolicyParameters(self.flat_weights.initial_weights, unset_normalizer)

    def with_parameters(self, parameters: PolicyParameters, deterministic: bool) -> Actor:
        """Return a copy whose `initial_parameters` are `parameters`, with zero noise if `deterministic`."""
        actor = copy.copy(self)
        actor.initial_parameters, actor.deterministic = parameters, deterministic
        return actor

    def bind(self, parameters: PolicyParameters) -> BoundActor:
        return BoundActor(self, parameters)

    def compute_distributions(
        self, parameters: PolicyParameters, inputs: Shaped[Array, "N I"], masks: Bool[Array, "N C"] | None
    ) -> Float[Array, "N O"]:
        return self.bind(parameters)(inputs, masks)

    def split_weights(self, weights: Float[Array, " P"]) -> dict[str, Array]:
        """Return each weight array by its stored key. Those of a NumPy array are views."""
        ends = list(itertools.accumulate(map(math.prod, self.weight_shapes.values())))
        segments = zip(
            self.weight_shapes.items(), get_namespace(weights).split(weights, ends[:-1]), strict=True
        )
        return {key: segment.reshape(shape) for (key, shape), segment in segments}

    def initial_state(self, env_count: int) -> Memory:
        return self.memory_layout.create_initial(env_count) if self.memory_layout else None

    def step(
        self,
        parameters: PolicyParameters | None,
        state: Memory,
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, Memory]:
        assert parameters is not None
        binding = self._host_binding
        if binding is None or binding[0] is not parameters:
            binding = self._host_binding = parameters, self.bind(parameters.to_numpy())
        noise = None if self.deterministic else self.draw_noise(rng, (len(observations.obs),))
        encoded, memory = binding[1].step(observations.obs, observations.masks, noise, state)
        return PolicyOutput(self.actions.decode(encoded), encoded, state, memory), memory

    def reset_state(self, state: Memory, indices: Sequence[int]) -> Memory:
        if state is not None:
            state[list(indices)] = 0
        return state

    def supports_interleaving(self) -> bool:
        return True

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Float[np.ndarray, "*shape Z"]:
        """Return the noise of `BoundActor.step`: standard normal or Gumbel, or zero if `deterministic`."""
        if self.deterministic:
            return np.zeros((*shape, self.actions.noise_size), np.float32)
        return self.distribution.draw_noise(rng, shape)

    def draw_device_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape Z"]:
        """Like `draw_noise`, inside a jitted function."""
        import jax

        shape, normal_count = (*shape, self.actions.noise_size), self.actions.continuous_size
        if self.deterministic:
            return jax.numpy.zeros(shape, np.float32)
        if self.actions.space != "hybrid":
            return (jax.random.normal if normal_count else jax.random.gumbel)(key, shape, np.float32)
        normal_key, gumbel_key = jax.random.split(key)
        return jax.numpy.where(
            np.arange(shape[-1]) < normal_count,
            jax.random.normal(normal_key, shape, np.float32),
            jax.random.gumbel(gumbel_key, shape, np.float32),
        )

    def update_normalizer(
        self, parameters: PolicyParameters, normalizer: NormalizerParameters
    ) -> PolicyParameters:
        """Replace the observation normalizer, and adjust the input layers to preserve the network's outputs.

        This is the output-preserving update of PopArt, applied to inputs. With z = (x − μ)·s and the layer
        z·W + b, a change from (μ, s) to (μ', s') is compensated by

            b' = b + ((μ' − μ)·s)·W,    W' = diag(s / s')·W.

        Image pixels, inputs with s / s' ≥ `MAX_STD_RATIO` and users' networks are not compensated.
        """
        if self.user_network:
            return parameters._replace(normalizer=normalizer)
        xp, old, new = get_namespace(*normalizer), parameters.normalizer, normalizer
        leaves, arrays = self.observations.leaves, self.split_weights(xp.asarray(parameters.weights))
        is_real = [leaf.kind in ("real", "embedding") for leaf in leaves]
        is_real_row = np.repeat(is_real, self.network_layout.encoded_sizes)
        columns = np.zeros(len(is_real_row), int)  # the input of each real row of a layer
        columns[is_real_row] = np.flatnonzero(np.repeat(is_real, [leaf.size for leaf in leaves]))
        is_compensated = is_real_row & (old.inverse_std < MAX_STD_RATIO * new.inverse_std)[columns]
        shifts = xp.where(is_compensated, ((new.mean - old.mean) * old.inverse_std)[columns], 0)
        ratios = xp.where(is_compensated, divide_or_zero(old.inverse_std, new.inverse_std, xp)[columns], 1)
        layers = ["hidden.0" if self.spec.hidden_sizes else "head"]
        for layer in [*layers, "cell.0"] if self.spec.recurrent_size else layers:
            weight, bias = arrays[f"{layer}.weight"], arrays[f"{layer}.bias"]
            rows = slice(len(weight))  # a GRU's own state is not its input
            arrays[f"{layer}.bias"] = bias + (shifts[rows, None] * weight).sum(axis=0)
            arrays[f"{layer}.weight"] = ratios[rows, None] * weight
        return PolicyParameters(xp.concatenate([array.ravel() for array in arrays.values()]), normalizer)


class BoundActor:
    """The functions of an `Actor` with fixed parameters, for NumPy and JAX arrays with any leading axes.

    Attributes:
        cell: A GRU's input layer and recurrent layer, or empty.
    """

    def __init__(self, actor: Actor, parameters: PolicyParameters) -> None:
        self._actor, self._parameters = actor, parameters
        self._namespace = get_namespace(parameters.weights, *parameters.normalizer)
        self.cell: list[Layer] = []
        if actor.user_network:
            return
        arrays = actor.split_weights(parameters.weights)

        def get_layers(prefix: str) -> list[Layer]:
            keys = [key for key in arrays if key.startswith(prefix)]
            return [
                Layer(arrays[weight], arrays[bias])
                for weight, bias in itertools.batched(keys, 2, strict=True)
            ]

        self._encoders = {index: get_layers(f"encoders.{index}.") for index, _ in actor.network_layout.images}
        self._hidden, (self._head,), self.cell = map(get_layers, ("hidden.", "head.", "cell."))

    def __call__(
        self, inputs: Shaped[Array, "... I"], masks: Bool[Array, "... C"] | None
    ) -> Float[Array, "... O"]:
        """Return the parameters of the action distribution."""
        return self._actor.distribution.compute_parameters(self._compute_outputs(self._encode(inputs)), masks)

    def step(
        self,
        packed: Shaped[Array, "... D"],
        masks: Bool[Array, "... C"] | None,
        noise: Float[Array, "... Z"] | None,
        memory: Memory,
    ) -> tuple[Shaped[Array, "... A"], Memory]:
        """Return the encoded actions and the next memory. Without `noise`, the actions are the modes."""
        distribution, layout = self._actor.distribution, self._actor.memory_layout
        if layout is None:
            outputs = self._compute_outputs(self._encode(packed))
            return distribution.select_actions(outputs, masks, noise), None
        assert memory is not None
        features, hidden_state = self._encode(layout.compute_inputs(packed, memory)), None
        actions = distribution.select_actions(self._compute_outputs(features), masks, noise)
        if size := self._actor.spec.recurrent_size:
            hidden_state = update_gru(self.cell[0](features[..., :-size]), self.cell[1], memory[..., -size:])
        return actions, layout.advance(memory, packed, actions, hidden_state)

    def compute_cell_inputs(self, inputs: Float[Array, "... I"]) -> Float[Array, "... 3H"]:
        """Return the outputs of the GRU's input layer, which do not depend on its state."""
        return self.cell[0](self._encode(inputs)[..., : -self._actor.spec.recurrent_size])

    def _encode(self, inputs: Shaped[Array, "... I"]) -> Float[Array, "... F"]:
        actor = self._actor
        if self._namespace is not np:
            inputs = self._namespace.asarray(inputs)
        features = compute_features(actor.observations, self._parameters.normalizer, inputs)
        return (
            features if actor.user_network else actor.network_layout.encode_images(self._encoders, features)
        )

    def _compute_outputs(self, features: Float[Array, "... F"]) -> Float[Array, "... O"]:
        if user_network := self._actor.user_network:
            return user_network.compute_outputs(self._parameters.weights, features)
        return apply_perceptron(self._hidden, self._head, get_namespace(features).tanh, features)


class NetworkPolicy(Policy):
    """An `Actor` with fixed `parameters`. `seed` is that of `Policy`."""

    def __init__(self, actor: Actor, parameters: PolicyParameters, seed: int | None = None) -> None:
        super().__init__(actor.spec.observations, actor.actions, seed)
        self.actor, self.parameters = actor, parameters.to_numpy()
        self.memory_size = actor.memory_layout.size if actor.memory_layout else 0
        self._bound_actor = actor.bind(self.parameters)
        self._memory: Memory = None  # None at the start of an episode

    @staticmethod
    def from_stored(
        stored: StoredNetwork, seed: int | None = None, network: NetworkFactory | None = None
    ) -> NetworkPolicy:
        """Rebuild a policy. Raises `BadInput` unless `network` is the one that was trained."""
        if network is not None and stored.spec.hidden_sizes is not None:
            raise BadInput("This policy was trained with the built-in network. Leave network= out.")
        # The flag is the policy's: training from it explores with the same actor.
        actor = Actor(msgspec.structs.replace(stored.spec, deterministic=False), network)
        shapes, stored_shapes = actor.weight_shapes, {key: x.shape for key, x in stored.weights.items()}
        for key in sorted(shapes.keys() | stored_shapes.keys()):
            if shapes.get(key) != stored_shapes.get(key):
                raise BadInput(
                    f"The network is not the one that was trained: the shape of its {key} is "
                    f"{shapes.get(key)}, and the stored one's is {stored_shapes.get(key)}."
                )
        weights = np.concatenate([stored.weights[key].ravel() for key in shapes])
        normalizer = NormalizerParameters(stored.observation_mean, stored.observation_inverse_std)
        if any(array.shape != (actor.observations.size,) for array in normalizer):
            raise BadInput("The file is damaged: its observation scaling does not fit its observation space.")
        if not all(np.isfinite(array).all() for array in (weights, *normalizer)):
            raise BadInput("The file is damaged: it holds weights that are not finite.")
        policy = NetworkPolicy(actor, PolicyParameters(weights, normalizer), seed)
        return policy.to_deterministic() if stored.spec.deterministic else policy

    def to_stored(self) -> StoredNetwork:
        weights, normalizer = self.parameters
        return StoredNetwork(
            msgspec.structs.replace(self.actor.spec, deterministic=self.deterministic),
            self.actor.split_weights(weights),
            observation_mean=normalizer.mean,
            observation_inverse_std=normalizer.inverse_std,
        )

    def to_stateful_policy(self, deterministic: bool = False) -> StatefulPolicy:
        actor = self.actor.with_parameters(self.parameters, deterministic or self.deterministic)
        actor.sha256 = self.sha256
        return actor

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        if rows is None or self._memory is None:
            self._memory = None
        else:
            memory = self._memory.reshape(-1, self.memory_size)
            is_reset = self._to_row_mask(rows, len(memory))
            self._memory = np.where(is_reset[:, None], 0, memory)

    def compute_distributions(
        self, inputs: Shaped[Array, "... I"], masks: Bool[Array, "... C"] | None
    ) -> Float[Array, "... O"]:
        """Return the parameters of `actor.distribution`. Without memory, `inputs` are packed observations."""
        return self._bound_actor(inputs, masks)

    def trace_step(
        self,
        packed: Float[Array, "N D"],
        masks: Bool[Array, "N C"] | None,
        noise: Float[Array, "N Z"] | None,
        memory: Memory,
    ) -> tuple[Shaped[Array, "N A"], Memory]:
        return self._bound_actor.step(packed, masks, noise, memory)

    def _sample_actions(
        self, observations: ObservationBatch, noise: Float[np.ndarray, "N Z"]
    ) -> Shaped[np.ndarray, "N A"]:
        return self._step(observations.obs, observations.masks, noise)

    def _sample_unbatched_action(
        self, packed: Float[np.ndarray, " D"], deterministic: bool
    ) -> Shaped[np.ndarray, " A"]:
        noise = None if deterministic else self.actor.distribution.draw_noise(self._rng, ())
        return self._step(packed, None, noise)

    def _draw_noise(self, row_count: int) -> Float[np.ndarray, "N Z"]:
        return self.actor.distribution.draw_noise(self._rng, (row_count,))

    def _step(
        self,
        packed: Float[np.ndarray, "... D"],
        masks: Bool[np.ndarray, "... C"] | None,
        noise: Float[np.ndarray, "... Z"] | None,
    ) -> Shaped[np.ndarray, "... A"]:
        memory = None
        if self.memory_size:
            shape = (*packed.shape[:-1], self.memory_size)
            memory = np.zeros(shape, np.float32) if self._memory is None else self._memory
            if memory.size != math.prod(shape):
                raise BadInput(
                    f"The policy has the memory of {memory.size // self.memory_size} episodes, but got "
                    f"{math.prod(shape[:-1])} observations. Call reset() before changing the batch size."
                )
            memory = memory.reshape(shape)
        actions, self._memory = self._bound_actor.step(packed, masks, noise, memory)
        return actions

    @staticmethod
    def _to_row_mask(rows: Sequence[int] | np.ndarray, row_count: int) -> Bool[np.ndarray, " N"]:
        mask = np.zeros(row_count, bool)
        try:
            mask[np.asarray(rows) if np.size(rows) else []] = True
        except IndexError as error:
            raise BadInput(f"rows must be indices or a Boolean mask of {row_count} rows: {error}") from None
        return mask
