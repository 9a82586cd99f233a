"""The built-in network as an Equinox module, with its initialization. `inference.network` computes it."""

import math
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.stored_keys import stored_as
from surefoot.inference.network import GRU_BLOCK_COUNT, NetworkLayout, apply_perceptron

#: A tail feature is TAIL_GAIN·(z − clip(z, ±TAIL_THRESHOLD)), for a standardized input z.
TAIL_THRESHOLD = 1.5
TAIL_GAIN = 4.0

#: The first layer's initial pre-activations have the std PREACTIVATION_SCALE / √(active inputs),
#: clipped to PREACTIVATION_STD_RANGE. With few inputs, large values give diverse nonlinear features from the
#: start. With many inputs, those features would be mostly noise.
PREACTIVATION_SCALE = 2.8
PREACTIVATION_STD_RANGE = (0.35, 1.4)
#: The standard deviation of the first layer's initial biases, relative to that of its pre-activations.
BIAS_STD_RATIO = 0.7

#: The initial time constants of a GRU's slow units, in steps, are spaced geometrically over this range.
GRU_TIME_CONSTANT_RANGE = (2.0, 200.0)
#: The initial bias of the reset gates and of the fast units' update gates, which leaves them nearly open.
GRU_OPEN_GATE_BIAS = 3.0
#: The standard deviation of the candidate state's initial input term, which keeps tanh nearly linear.
GRU_INPUT_GAIN = 0.5


@stored_as(weight="weight", bias="bias")
class Dense(eqx.Module):
    """The affine layer x·weight + bias."""

    weight: Float[Array | np.ndarray, "inputs outputs"]
    bias: Float[Array | np.ndarray, " outputs"]

    @staticmethod
    def create_orthogonal(
        input_count: int,
        output_count: int,
        rng: np.random.Generator,
        gain: float = 1.0,
        bias_std: float = 0.0,
    ) -> Dense:
        """Return a layer with orthogonal initialization (Saxe et al., 2014) and normal biases.

        The weights are scaled so that unit-variance inputs give outputs of mean variance `gain`². They are
        drawn with NumPy, because JAX would compile a program for every shape.
        """
        shape = (max(input_count, output_count), min(input_count, output_count))
        q, r = np.linalg.qr(rng.normal(size=shape))
        q = q * np.sign(r.diagonal())
        weight = q if input_count >= output_count else q.T * math.sqrt(output_count / input_count)
        bias = rng.normal(0, bias_std, output_count)
        return Dense((gain * weight).astype(np.float32), bias.astype(np.float32))

    def __call__(self, inputs: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return inputs @ self.weight + self.bias


@stored_as(layers="layers")
class ImageEncoder(eqx.Module):
    """The convolutions of one `ImageLayout`."""

    layers: list[Dense]


@stored_as(encoders="encoders", hidden="hidden", head="head", cell="cell")
class Network(eqx.Module):
    """A multilayer perceptron on one feature vector. The output layer is initialized to 0.

    Args:
        observations: Describes the features. Those of each image pass through an `ImageEncoder`.
        hidden_sizes: The width of each hidden layer.
        output_count: The width of the output layer.
        rng: Draws the initial weights.
        activation: The activation function of the hidden layers.
        extra_inputs: The number of inputs that follow the observation's features.
        use_tail_features: Whether to append a tail feature for each input (see `TAIL_GAIN`). Costs arise in
            rare states, and a critic with more resolution there gives advantages of lower variance.
        recurrent_size: The number of final features that are the state of a GRU, whose layers are `cell`.
    """

    encoders: dict[int, ImageEncoder]  # by the index of the observation leaf
    hidden: list[Dense]
    head: Dense
    cell: list[Dense]  # a GRU's input layer and recurrent layer, or empty
    layout: NetworkLayout = eqx.field(static=True)
    activation: Callable[[Array], Array] = eqx.field(static=True)
    has_tail_features: bool = eqx.field(static=True)

    def __init__(
        self,
        observations: ObservationSpec,
        hidden_sizes: tuple[int, ...],
        output_count: int,
        rng: np.random.Generator,
        activation: Callable[[Array], Array] = jnp.tanh,
        extra_inputs: int = 0,
        use_tail_features: bool = False,
        recurrent_size: int = 0,
    ) -> None:
        self.layout = NetworkLayout.from_spec(observations)
        self.encoders = {
            index: ImageEncoder([Dense.create_orthogonal(*shape, rng) for shape in image.weight_shapes])
            for index, image in self.layout.images
        }
        self.activation, self.has_tail_features = activation, use_tail_features
        input_count = width = sum(self.layout.encoded_sizes) + extra_inputs
        # A one-hot block has one active input, and a GRU's state counts as one.
        active_count = width - sum(leaf.feature_count - leaf.effective_size for leaf in observations.leaves)
        std = float(np.clip(PREACTIVATION_SCALE / math.sqrt(active_count), *PREACTIVATION_STD_RANGE))
        gain, bias_std = std * math.sqrt(width / active_count), BIAS_STD_RATIO * std
        self.hidden, width = [], 2 * width if use_tail_features else width
        for size in hidden_sizes:
            self.hidden.append(Dense.create_orthogonal(width, size, rng, gain=gain, bias_std=bias_std))
            width, gain, bias_std = size, 1.0, 0.0
        if self.hidden:
            # Zero weights on a GRU's state keep the GRU's gradient noise out of the first steps.
            is_state = np.repeat(
                [x.kind == "embedding" for x in observations.leaves], self.layout.encoded_sizes
            )
            self.hidden[0].weight[np.flatnonzero(is_state)] = 0
        self.head = Dense(np.zeros((width, output_count), np.float32), np.zeros(output_count, np.float32))
        self.cell = []
        if recurrent_size:
            self.cell = _create_gru(input_count - recurrent_size, active_count - 1, recurrent_size, rng)

    def __call__(self, features: Float[Array, " features"]) -> Float[Array, " outputs"]:
        encoders = {index: encoder.layers for index, encoder in self.encoders.items()}
        features = self.layout.encode_images(encoders, features)
        if self.has_tail_features:
            excess = features - jnp.clip(features, -TAIL_THRESHOLD, TAIL_THRESHOLD)
            features = jnp.concatenate([features, TAIL_GAIN * excess])
        return apply_perceptron(self.hidden, self.head, self.activation, features)


def _create_gru(input_count: int, active_count: int, size: int, rng: np.random.Generator) -> list[Dense]:
    """Return the input layer and the recurrent layer of a GRU whose state is informative before training.

    Half of the units are fast. With open gates and an orthogonal recurrent matrix they are an echo state
    network (Jaeger, 2001), from which recent inputs can be read linearly. The others are moving averages of
    the inputs with a range of time constants (chrono initialization; Tallec and Ollivier, 2018).
    """
    fast_count, gain = size // 2, GRU_INPUT_GAIN * math.sqrt(input_count / active_count)
    input_weight = np.zeros((input_count, GRU_BLOCK_COUNT, size), np.float32)
    input_weight[:, -1] = Dense.create_orthogonal(input_count, size, rng, gain=gain).weight
    recurrent_weight = np.zeros((size, GRU_BLOCK_COUNT, size), np.float32)
    recurrent_weight[:fast_count, -1, :fast_count] = Dense.create_orthogonal(
        fast_count, fast_count, rng
    ).weight
    bias = np.zeros((GRU_BLOCK_COUNT, size), np.float32)
    bias[:2] = GRU_OPEN_GATE_BIAS
    bias[1, fast_count:] = -np.log(np.geomspace(*GRU_TIME_CONSTANT_RANGE, size - fast_count) - 1)
    return [
        Dense(input_weight.reshape(input_count, -1), bias.ravel()),
        Dense(recurrent_weight.reshape(size, -1), np.zeros(bias.size, np.float32)),
    ]
