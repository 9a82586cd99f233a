"""Translating a JAX function of one example into ONNX operators on a batch.

Each tensor is held flattened, as (batch, size). A primitive that only rearranges elements is then one Gather,
whose indices result from applying that primitive to an array of flat indices. An equation that depends on no
input is constant-folded.
"""

import string
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import DTypeLike

from surefoot.core.errors import BadInput
from surefoot.exporters.graph_builder import GraphBuilder, NodeInput, Operand, Tensor
from surefoot.exporters.jaxpr_interpreter import (
    REDUCERS,
    WINDOW_REDUCERS,
    Parameters,
    Reducer,
    are_constant,
    compute_rearranged_indices,
    compute_window_indices,
    count_rearranged_operands,
    get_array_type,
    get_flat_indices,
    interpret_function,
)

_ELEMENTWISE_OPERATORS = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "max": "Max", "min": "Min",
    "exp": "Exp", "log": "Log", "tanh": "Tanh", "logistic": "Sigmoid", "erf": "Erf", "sqrt": "Sqrt",
    "abs": "Abs", "sign": "Sign", "pow": "Pow", "floor": "Floor", "round": "Round",
    "sin": "Sin", "cos": "Cos", "sinh": "Sinh", "cosh": "Cosh",
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
    "and": "And", "or": "Or", "not": "Not", "stop_gradient": "Identity", "copy": "Identity",
}  # fmt: skip
_REDUCE_OPERATORS = {
    "sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin", "argmax": "ArgMax", "argmin": "ArgMin",
}  # fmt: skip


def translate_function(
    graph: GraphBuilder, function: Callable[..., object], *arguments: Tensor
) -> list[Tensor]:
    """Trace `function` on `arguments`, add its operations to `graph`, and return its flattened outputs.

    Raises:
        BadInput: If `function` applies an unsupported primitive to a value that depends on `arguments`.
    """

    def translate_equation(equation: JaxprEqn, inputs: list[Operand]) -> list[Tensor]:
        names, types = _translate_equation(graph, equation, inputs), map(get_array_type, equation.outvars)
        return [Tensor(name, x.shape, x.dtype) for name, x in zip(names, types, strict=True)]

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    outputs = interpret_function(function, types, arguments, translate_equation)
    return [graph.to_tensor(output) for output in outputs]


def _translate_equation(graph: GraphBuilder, equation: JaxprEqn, inputs: list[Operand]) -> list[str]:
    """Return the names of the outputs of an equation that has at least one non-constant input."""
    primitive, parameters = equation.primitive.name, equation.params
    output = get_array_type(equation.outvars[0])
    if count := count_rearranged_operands(equation, inputs):
        return _translate_rearrangement(graph, equation, operands=inputs[:count], indices=inputs[count:])
    if primitive == "dot_general":
        name = _translate_dot_general(graph, inputs, parameters)
    elif (
        primitive == "conv_general_dilated"
        and are_constant(inputs[1:])
        and set(parameters["lhs_dilation"]) == {1}
    ):
        image, kernel = graph.to_tensor(inputs[0]), np.asarray(inputs[1])
        name = _translate_convolution(graph, image, kernel, parameters, output.shape)
    elif reducer := WINDOW_REDUCERS.get(primitive):
        name = _translate_pooling(graph, graph.to_tensor(inputs[0]), reducer, parameters)
    elif reducer := REDUCERS.get(primitive):
        name = _translate_reduction(graph, graph.to_tensor(inputs[0]), reducer, parameters, output.dtype)
    else:
        operands = [_broadcast_operand(graph, operand, output.shape) for operand in inputs]
        return [_translate_elementwise(graph, primitive, operands, parameters, output.dtype)]
    return [graph.reshape(name, [output.size])]


def _translate_elementwise(
    graph: GraphBuilder, primitive: str, inputs: list[NodeInput], parameters: Parameters, dtype: DTypeLike
) -> str:
    add_node, x, one = graph.add_node, inputs[0], np.ones((), dtype)
    if primitive in _ELEMENTWISE_OPERATORS:
        return add_node(_ELEMENTWISE_OPERATORS[primitive], *inputs)
    match primitive:
        case "convert_element_type":
            return graph.cast(x, dtype)
        case "select_n":
            condition, on_false, on_true = inputs
            if np.issubdtype(dtype, bool):  # ONNX Runtime's Where does not select Booleans
                on_true, on_false = graph.cast(on_true, np.int32), graph.cast(on_false, np.int32)
            return graph.cast(add_node("Where", condition, on_true, on_false), dtype)
        case "ne":
            return add_node("Not", add_node("Equal", *inputs))
        case "square":
            return add_node("Mul", x, x)
        case "integer_pow":
            return add_node("Pow", x, one * parameters["y"])
        case "rsqrt":
            return add_node("Reciprocal", add_node("Sqrt", x))
        case "log1p":
            return add_node("Log", add_node("Add", x, one))
        case "expm1":
            return add_node("Sub", add_node("Exp", x), one)
        case "erfc":
            return add_node("Sub", one, add_node("Erf", x))
        case "is_finite":
            return add_node("Not", add_node("Or", add_node("IsNaN", x), add_node("IsInf", x)))
    raise BadInput(f"The network uses JAX's {primitive!r}, which Surefoot cannot write as ONNX.")


def _broadcast_operand(graph: GraphBuilder, operand: Operand, shape: tuple[int, ...]) -> NodeInput:
    if not isinstance(operand, Tensor):
        return (
            np.asarray(operand) if np.ndim(operand) == 0 else np.broadcast_to(operand, shape).reshape(1, -1)
        )
    return graph.gather(operand.name, operand.size, np.broadcast_to(get_flat_indices(operand.shape), shape))


def _translate_rearrangement(
    graph: GraphBuilder, equation: JaxprEqn, *, operands: list[Operand], indices: list[Operand]
) -> list[str]:
    """Concatenate `operands`, and gather each output. `indices` are the equation's other, constant inputs."""
    tensors = [graph.to_tensor(operand) for operand in operands]
    total_size = sum(tensor.size for tensor in tensors)
    source = graph.add_node("Concat", *tensors, axis=1) if len(tensors) > 1 else tensors[0].name
    outputs = compute_rearranged_indices(equation, [tensor.shape for tensor in tensors], indices)
    return [graph.gather(source, total_size, output) for output in outputs]


def _translate_dot_general(graph: GraphBuilder, inputs: list[Operand], parameters: Parameters) -> str:
    """Write the product as an Einsum in which the subscript z is the graph's batch axis."""
    letters = iter(string.ascii_lowercase.removesuffix("z"))
    left, right = ([next(letters) for _ in operand.shape] for operand in inputs)
    (left_contracting, right_contracting), (left_batch, right_batch) = parameters["dimension_numbers"]
    for left_axis, right_axis in zip(
        (*left_contracting, *left_batch), (*right_contracting, *right_batch), strict=True
    ):
        right[right_axis] = left[left_axis]
    output = [left[axis] for axis in left_batch]
    output += [x for x in left if x not in right] + [x for x in right if x not in left]
    terms = [
        ("z" if isinstance(operand, Tensor) else "") + "".join(subscripts)
        for operand, subscripts in zip(inputs, (left, right), strict=True)
    ]
    operands: list[NodeInput] = [
        graph.unflatten(x) if isinstance(x, Tensor) else np.asarray(x) for x in inputs
    ]
    return graph.add_node("Einsum", *operands, equation=f"{','.join(terms)}->z{''.join(output)}")


def _translate_convolution(
    graph: GraphBuilder,
    image: Tensor,
    kernel: np.ndarray,
    parameters: Parameters,
    output_shape: tuple[int, ...],
) -> str:
    """Transpose to ONNX's layout (N, C, ...), with the graph's batch axis merged into N, and back."""
    image_axes, kernel_axes, output_axes = parameters["dimension_numbers"]
    image_indices = get_flat_indices(image.shape).transpose(image_axes)
    transposed_image = graph.gather(image.name, image.size, image_indices)
    convolved = graph.add_node(
        "Conv",
        graph.add_node("Reshape", transposed_image, np.array([-1, *image_indices.shape[1:]])),
        kernel.transpose(kernel_axes),
        strides=parameters["window_strides"],
        dilations=parameters["rhs_dilation"],
        pads=np.transpose(parameters["padding"]).ravel().tolist(),
        group=parameters["feature_group_count"],
    )
    onnx_shape = tuple(output_shape[axis] for axis in output_axes)
    output_indices = get_flat_indices(onnx_shape).transpose(np.argsort(output_axes))
    flattened = graph.add_node("Reshape", convolved, np.array([-1, output_indices.size]))
    return graph.gather(flattened, output_indices.size, output_indices)


def _translate_reduction(
    graph: GraphBuilder, x: Tensor, reducer: Reducer, parameters: Parameters, dtype: DTypeLike
) -> str:
    operator, axes = _REDUCE_OPERATORS[reducer], np.array(parameters["axes"], int) + 1
    if reducer in ("argmax", "argmin"):
        return graph.cast(graph.add_node(operator, graph.unflatten(x), axis=int(axes[0])), dtype)
    # ONNX's reductions take no Booleans.
    operand = graph.reshape(graph.cast(x, np.int32) if np.issubdtype(dtype, bool) else x, x.shape)
    return graph.cast(graph.add_node(operator, operand, axes, noop_with_empty_axes=1), dtype)


def _translate_pooling(graph: GraphBuilder, x: Tensor, reducer: Reducer, parameters: Parameters) -> str:
    """Gather each window of a `reduce_window` primitive into a row, and reduce the rows."""
    dtype: np.dtype[Any] = np.dtype(x.dtype)
    is_integer = np.issubdtype(dtype, np.integer)
    lowest, highest = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    identity = np.array({"sum": 0, "max": lowest, "min": highest}[reducer], dtype)
    # Padding has the index `x.size`, at which the reduction's identity is appended.
    source = graph.add_node("Concat", x, graph.to_tensor(identity), axis=1)
    indices = compute_window_indices(x.shape, parameters)
    window_size = indices.shape[-1]
    rows = graph.reshape(
        graph.gather(source, x.size + 1, indices), (indices.size // window_size, window_size)
    )
    return graph.add_node(_REDUCE_OPERATORS[reducer], rows, np.array([2]))
