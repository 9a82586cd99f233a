"""The forward pass of the built-in network, for NumPy and JAX arrays with any leading axes.

The network is a multilayer perceptron, with a convolutional encoder for each image. A recurrent policy adds a
gated recurrent unit (GRU), whose hidden state is the last H features.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from surefoot.core.observation_spec import ObservationSpec, is_channels_last
from surefoot.inference.arrays import get_namespace, to_constant

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.core.trajectory import Array

type ArrayFunction = Callable[[Array], Array]

#: An image is downsampled until neither side of its feature map exceeds this.
MAX_FEATURE_MAP_SIDE = 6
#: A convolution has the large kernel if the feature map's longer side is at least `LARGE_KERNEL_MIN_SIDE`.
SMALL_KERNEL_SIZE = 2
LARGE_KERNEL_SIZE = 4
LARGE_KERNEL_MIN_SIDE = 32
#: The output channels of the first convolution, and of the later ones.
FIRST_CHANNEL_COUNT = 16
LATER_CHANNEL_COUNT = 32
#: The reset gate, the update gate and the candidate state, in the order of a GRU layer's columns.
GRU_BLOCK_COUNT = 3

_HALF = to_constant(0.5)


@dataclass(frozen=True, slots=True)
class Layer:
    """The affine layer x·weight + bias."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, inputs: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return inputs.dot(self.weight) + self.bias


class ImageLayout(NamedTuple):
    """ReLU convolutions whose stride equals their kernel size, so that each is one matrix product."""

    shape: tuple[int, ...]  # of the image, with a channel axis
    kernel_sizes: tuple[int, ...]
    weight_shapes: tuple[tuple[int, int], ...]
    output_count: int

    @staticmethod
    def from_shape(shape: tuple[int, ...]) -> ImageLayout:
        shape = shape if len(shape) == 3 else (*shape, 1)
        *sides, channels = shape if is_channels_last(shape) else (*shape[1:], shape[0])
        kernel_sizes, weight_shapes = list[int](), list[tuple[int, int]]()
        while max(sides) > MAX_FEATURE_MAP_SIDE:
            kernel_size = LARGE_KERNEL_SIZE if max(sides) >= LARGE_KERNEL_MIN_SIDE else SMALL_KERNEL_SIZE
            output_channels = LATER_CHANNEL_COUNT if kernel_sizes else FIRST_CHANNEL_COUNT
            kernel_sizes.append(kernel_size)
            weight_shapes.append((kernel_size**2 * channels, output_channels))
            sides, channels = [math.ceil(side / kernel_size) for side in sides], output_channels
        return ImageLayout(shape, tuple(kernel_sizes), tuple(weight_shapes), math.prod(sides) * channels)

    def encode(
        self, layers: Sequence[ArrayFunction], pixels: Float[Array, "... pixels"]
    ) -> Float[Array, "... outputs"]:
        xp, images = get_namespace(pixels), pixels.reshape(-1, *self.shape)
        images = images if is_channels_last(self.shape) else images.transpose(0, 2, 3, 1)
        for layer, size in zip(layers, self.kernel_sizes, strict=True):
            if any(side % size for side in images.shape[1:3]):
                images = xp.pad(images, [(0, 0), *((0, -side % size) for side in images.shape[1:3]), (0, 0)])
            rows, columns = (side // size for side in images.shape[1:3])
            patches = images.reshape(len(images), rows, size, columns, -1).transpose(0, 1, 3, 2, 4)
            outputs = layer(patches.reshape(len(images) * rows * columns, -1))
            images = xp.where(outputs > 0, outputs, 0).reshape(len(images), rows, columns, -1)
        return images.reshape(*pixels.shape[:-1], self.output_count)


class NetworkLayout(NamedTuple):
    """Where the features of each observation leaf enter the first dense layer."""

    images: tuple[tuple[int, ImageLayout], ...]  # with the index of the leaf
    split_indices: tuple[int, ...]  # the end of each leaf's features
    encoded_sizes: tuple[int, ...]  # the number of the layer's inputs that each leaf supplies

    @staticmethod
    def from_spec(observations: ObservationSpec) -> NetworkLayout:
        images, split_indices, encoded_sizes, end = [], [], [], 0
        for index, leaf in enumerate(observations.leaves):
            split_indices.append(end := end + leaf.feature_count)
            if leaf.kind == "image":
                images.append((index, ImageLayout.from_shape(leaf.shape)))
            encoded_sizes.append(images[-1][1].output_count if leaf.kind == "image" else leaf.feature_count)
        return NetworkLayout(tuple(images), tuple(split_indices), tuple(encoded_sizes))

    def encode_images(
        self, encoders: Mapping[int, Sequence[ArrayFunction]], features: Float[Array, "... F"]
    ) -> Float[Array, "... E"]:
        """Replace the features of each image by the outputs of its layers in `encoders`."""
        if not self.images:
            return features
        xp = get_namespace(features)
        blocks = xp.split(features, self.split_indices, axis=-1)
        for index, image in self.images:
            blocks[index] = image.encode(encoders[index], blocks[index])
        return xp.concatenate(blocks, axis=-1)

    def get_layer_shapes(
        self, hidden_sizes: Sequence[int], output_count: int, recurrent_size: int
    ) -> dict[str, tuple[int, int]]:
        """Return the shape of each layer's weight matrix by its stored key, in the order of the weights."""
        shapes = {
            f"encoders.{index}.layers.{depth}": shape
            for index, image in self.images
            for depth, shape in enumerate(image.weight_shapes)
        }
        widths = [sum(self.encoded_sizes), *hidden_sizes]
        shapes |= {f"hidden.{depth}": (widths[depth], size) for depth, size in enumerate(hidden_sizes)}
        shapes["head"] = (widths[-1], output_count)
        if recurrent_size:
            shapes["cell.0"] = (widths[0] - recurrent_size, GRU_BLOCK_COUNT * recurrent_size)
            shapes["cell.1"] = (recurrent_size, GRU_BLOCK_COUNT * recurrent_size)
        return shapes


def apply_perceptron(
    hidden: Sequence[ArrayFunction], head: ArrayFunction, activation: ArrayFunction, features: Array
) -> Float[Array, "... outputs"]:
    for layer in hidden:
        features = activation(layer(features))
    return head(features)


def update_gru(
    input_terms: Float[Array, "... 3H"], recurrent_layer: ArrayFunction, state: Float[Array, "... H"]
) -> Float[Array, "... H"]:
    """Return the next hidden state of a GRU (Cho et al., 2014), given its input layer's outputs x.

    With y the outputs of `recurrent_layer` for the state h:

        r = σ(x_r + y_r),    z = σ(x_z + y_z),    h' = h + z·(tanh(x_c + r·y_c) − h).
    """
    xp, size = get_namespace(input_terms, state), state.shape[-1]
    input_gates, input_candidate = xp.split(input_terms, [2 * size], axis=-1)
    state_gates, state_candidate = xp.split(recurrent_layer(state), [2 * size], axis=-1)
    gates = _HALF + _HALF * xp.tanh(_HALF * (input_gates + state_gates))  # σ, without overflow
    reset, update = xp.split(gates, [size], axis=-1)
    return state + update * (xp.tanh(input_candidate + reset * state_candidate) - state)
