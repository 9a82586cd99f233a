"""Translating a JAX function into the graph from which C code is generated."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from surefoot.core.errors import BadInput
from surefoot.exporters.c_graph import Elementwise, MatrixProduct, Node, Reduction, gather, to_node
from surefoot.exporters.jaxpr_interpreter import (
    REDUCERS,
    WINDOW_REDUCERS,
    Parameters,
    compute_rearranged_indices,
    compute_window_indices,
    count_rearranged_operands,
    get_array_type,
    get_flat_indices,
    interpret_function,
)

type Operand = Node | np.ndarray

_INFIX_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
# Names that start with policy_ are defined in the file's template.
_FUNCTIONS = {
    "max": "policy_max", "min": "policy_min", "tanh": "policy_tanh", "square": "policy_square",
    "sign": "policy_sign", "abs": "fabsf", "pow": "powf", "round": "rintf",
    **{name: f"{name}f" for name in (
        "exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "floor", "sin", "cos", "sinh", "cosh",
    )},
}  # fmt: skip
_TEMPLATES = {
    "neg": "(-{0})",
    "rsqrt": "(1.0f / sqrtf({0}))",
    "logistic": "(1.0f / (1.0f + expf(-{0})))",
    "is_finite": "(isfinite({0}) != 0)",
    "stop_gradient": "{0}",
    "copy": "{0}",
}
_BOOLEAN_TEMPLATES = {"and": "({0} && {1})", "or": "({0} || {1})", "not": "(!{0})"}
_WINDOW_PADDING = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def translate_function(function: Callable[..., object], arguments: Sequence[Node]) -> list[Node]:
    """Trace `function` on float32 `arguments`, and return its flattened outputs.

    Raises:
        BadInput: If `function` applies an unsupported primitive to a value that depends on `arguments`.
    """
    types = [jax.ShapeDtypeStruct(argument.shape, np.float32) for argument in arguments]
    return list(map(to_node, interpret_function(function, types, arguments, _translate_equation)))


def _translate_equation(equation: JaxprEqn, inputs: list[Operand]) -> list[Node]:
    primitive, parameters, first = equation.primitive.name, equation.params, inputs[0]
    shape = get_array_type(equation.outvars[0]).shape
    if count := count_rearranged_operands(equation, inputs):
        operands = list(map(to_node, inputs[:count]))
        outputs = compute_rearranged_indices(equation, [x.shape for x in operands], inputs[count:])
        return [gather(indices, *operands) for indices in outputs]
    if primitive == "dot_general":
        return [_translate_dot_general(first, inputs[1], parameters, shape)]
    if primitive == "conv_general_dilated" and isinstance(first, Node) and isinstance(inputs[1], np.ndarray):
        return [_translate_convolution(first, inputs[1], parameters, shape)]
    if reducer := WINDOW_REDUCERS.get(primitive):
        padding = np.array(_WINDOW_PADDING[reducer])
        windows = gather(compute_window_indices(first.shape, parameters), first, padding)
        return [Reduction(shape, (windows,), reducer)]
    if reducer := REDUCERS.get(primitive):
        axes = parameters["axes"]
        indices = np.moveaxis(get_flat_indices(first.shape), axes, range(-len(axes), 0)).reshape(*shape, -1)
        return [Reduction(shape, (gather(indices, first),), reducer)]
    broadcast = tuple(
        to_node(x) if x.shape == shape else gather(np.broadcast_to(get_flat_indices(x.shape), shape), x)
        for x in inputs
    )
    return [Elementwise(shape, broadcast, _get_template(equation))]


def _get_template(equation: JaxprEqn) -> str:
    primitive = equation.primitive.name
    input_kind, output_kind = (get_array_type(x[0]).dtype.kind for x in (equation.invars, equation.outvars))
    if primitive in _INFIX_OPERATORS:
        return f"({{0}} {_INFIX_OPERATORS[primitive]} {{1}})"
    if primitive == "round" and equation.params["rounding_method"] == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
        return "roundf({0})"
    if primitive in _FUNCTIONS:
        return _FUNCTIONS[primitive] + ("({0})" if len(equation.invars) == 1 else "({0}, {1})")
    if primitive in _TEMPLATES:
        return _TEMPLATES[primitive]
    if primitive in _BOOLEAN_TEMPLATES and input_kind == "b":
        return _BOOLEAN_TEMPLATES[primitive]
    match primitive:
        case "div":
            return "({0} / {1})" if output_kind == "f" else "truncf({0} / {1})"
        case "integer_pow":
            return f"powf({{0}}, {equation.params['y']}.0f)"
        case "select_n" if input_kind == "b":
            return "({0} ? {2} : {1})"
        case "convert_element_type" if output_kind == "b":
            return "({0} != 0.0f)"
        case "convert_element_type" if input_kind == "b":
            return "(float){0}"
        case "convert_element_type":
            return "truncf({0})" if input_kind == "f" and output_kind in "iu" else "{0}"
    raise BadInput(f"The network uses JAX's {primitive!r}, which Surefoot cannot write as C.")


def _rearrange(operand: Operand, indices: np.ndarray) -> Node:
    """A constant is stored in the new order, so that the innermost loop reads it consecutively."""
    return gather(indices, operand) if isinstance(operand, Node) else to_node(operand.ravel()[indices])


def _multiply(left: Node, right: Node) -> Node:
    return MatrixProduct((*left.shape[:2], right.shape[2]), (left, right))


def _translate_dot_general(
    left: Operand, right: Operand, parameters: Parameters, shape: tuple[int, ...]
) -> Node:
    def get_indices(operand: Operand, contracting: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        """Return the flat indices with the axes (batch, free, contracting)."""
        free = [axis for axis in range(len(operand.shape)) if axis not in (*contracting, *batch)]
        sizes = [math.prod(operand.shape[axis] for axis in axes) for axes in (batch, free, contracting)]
        return get_flat_indices(operand.shape).transpose([*batch, *free, *contracting]).reshape(sizes)

    left_indices, right_indices = map(
        get_indices, (left, right), *parameters["dimension_numbers"], strict=True
    )
    if isinstance(left, Node):
        product = _multiply(_rearrange(left, left_indices), _rearrange(right, right_indices.swapaxes(1, 2)))
        return gather(get_flat_indices(shape), product)
    # With constant weights on the left, the transposed product has the longer innermost loop.
    product = _multiply(_rearrange(right, right_indices), _rearrange(left, left_indices.swapaxes(1, 2)))
    return gather(get_flat_indices(product.shape).swapaxes(1, 2).reshape(shape), product)


def _translate_convolution(
    image: Node, kernel: np.ndarray, parameters: Parameters, shape: tuple[int, ...]
) -> Node:
    """Gather each patch into a row, and multiply the rows of each feature group by its kernels."""
    image_axes, kernel_axes, output_axes = parameters["dimension_numbers"]
    image_indices, kernel = get_flat_indices(image.shape).transpose(image_axes), kernel.transpose(kernel_axes)
    group_count = parameters["feature_group_count"]
    output_channels, group_channels, *kernel_shape = kernel.shape
    windows = compute_window_indices(
        image_indices.shape,
        {
            "window_dimensions": (1, group_channels, *kernel_shape),
            "window_strides": (1, group_channels, *parameters["window_strides"]),
            "window_dilation": (1, 1, *parameters["rhs_dilation"]),
            "base_dilation": (1, 1, *parameters["lhs_dilation"]),
            "padding": ((0, 0), (0, 0), *parameters["padding"]),
        },
    ).swapaxes(0, 1)  # (groups, batch, *positions, window)
    patch_indices = np.append(image_indices, image.size)[windows].reshape(group_count, -1, windows.shape[-1])
    weights = kernel.reshape(group_count, output_channels // group_count, -1).swapaxes(1, 2)
    product = _multiply(gather(patch_indices, image, np.zeros(())), to_node(weights))
    by_channel = get_flat_indices(product.shape).swapaxes(1, 2).reshape(output_channels, *windows.shape[1:-1])
    return gather(by_channel.swapaxes(0, 1).transpose(np.argsort(output_axes)).reshape(shape), product)
