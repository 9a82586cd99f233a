"""Building an ONNX graph whose tensors have a leading batch axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper


class Tensor(NamedTuple):
    """A value that depends on the model's inputs. The graph holds it flattened, as (batch, size)."""

    name: str
    shape: tuple[int, ...]  # the logical shape, without the batch axis
    dtype: DTypeLike

    @property
    def size(self) -> int:
        return math.prod(self.shape)


type Operand = Tensor | np.ndarray  # an array is a constant, with no batch axis
type NodeInput = Operand | str  # a string names an input of the model or an output of a node


class GraphBuilder:
    """Accumulates nodes and initializers. The methods that add nodes return the name of their output.

    Args:
        batch_input_name: Any input of the model, from which the batch size is read.
    """

    def __init__(self, batch_input_name: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        batch_size = self.add_node("Shape", batch_input_name, end=1)
        self._batch_column_shape = self.add_node("Concat", batch_size, np.array([1]), axis=0)

    def add_node(
        self, operator: str, *inputs: NodeInput, output_name: str | None = None, **attributes: Any
    ) -> str:
        input_names = [self._get_input_name(node_input) for node_input in inputs]
        output_name = output_name or f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def cast(self, source: NodeInput, dtype: DTypeLike) -> str:
        return self.add_node("Cast", source, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, source: NodeInput, shape: Sequence[int], output_name: str | None = None) -> str:
        """Reshape to (batch, *shape)."""
        return self.add_node("Reshape", source, np.array([0, *shape]), output_name=output_name)

    def unflatten(self, tensor: Tensor) -> str:
        return self.reshape(tensor, tensor.shape)

    def gather(self, source: str, source_size: int, indices: np.ndarray) -> str:
        """Select the columns `indices.ravel()` of (batch, source_size). The identity adds no node."""
        flat_indices = np.ravel(indices)
        if np.array_equal(flat_indices, np.arange(source_size)):
            return source
        return self.add_node("Gather", source, flat_indices, axis=1)

    def to_tensor(self, operand: Operand) -> Tensor:
        """Broadcast a constant along the batch axis."""
        if isinstance(operand, Tensor):
            return operand
        array = np.asarray(operand)
        name = self.add_node("Expand", array.reshape(1, -1), self._batch_column_shape)
        return Tensor(name, array.shape, array.dtype)

    def _get_input_name(self, node_input: NodeInput) -> str:
        """A constant is added as an initializer."""
        if isinstance(node_input, Tensor):
            return node_input.name
        if isinstance(node_input, str):
            return node_input
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(node_input, order="C"), name))
        return name
