"""What the translators of JAX functions share: tracing, inlining, constant folding and index arithmetic."""

import math
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

type Reducer = typing.Literal["sum", "max", "min", "argmax", "argmin"]
type Parameters = Mapping[str, Any]  # of a JAX primitive
type EquationTranslator[Value] = Callable[[JaxprEqn, list[Value | np.ndarray]], Sequence[Value]]

#: The reduction of each primitive, over its `axes` and over the windows of a `reduce_window`.
REDUCERS: dict[str, Reducer] = {
    "reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min", "reduce_and": "min", "reduce_or": "max",
    "argmax": "argmax", "argmin": "argmin",
}  # fmt: skip
WINDOW_REDUCERS: dict[str, Reducer] = {
    "reduce_window_sum": "sum", "reduce_window_max": "max", "reduce_window_min": "min",
}  # fmt: skip
_REARRANGING_PRIMITIVES = {
    "broadcast_in_dim", "concatenate", "stack", "unstack", "pad", "reshape", "rev", "slice", "split",
    "squeeze", "transpose", "tile",
}  # fmt: skip
_INDEXING_PRIMITIVES = {"gather", "dynamic_slice"}
# Primitives that apply their `jaxpr` parameter repeatedly. Any other primitive that has one is a call.
_LOOP_PRIMITIVES = {"scan", "while", "reduce", "reduce_window"}


def interpret_function[Value](
    function: Callable[..., object],
    types: Sequence[jax.ShapeDtypeStruct],
    arguments: Sequence[Value],
    translate_equation: EquationTranslator[Value],
) -> list[Value | np.ndarray]:
    """Trace `function`, and return its flattened outputs. A constant is a NumPy array.

    Args:
        function: Takes one array for each of `types`.
        types: The shape and dtype of each argument.
        arguments: The translator's representation of each argument.
        translate_equation: Returns the outputs of an equation that has at least one non-constant input.
    """

    def interpret_jaxpr(
        jaxpr: Jaxpr, constants: Sequence[object], operands: Sequence[Value | np.ndarray]
    ) -> list[Value | np.ndarray]:
        values = [*map(np.asarray, constants), *operands]
        bindings = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read_atom(atom: Var | Literal) -> Value | np.ndarray:
            if isinstance(atom, Literal):
                return np.asarray(atom.val, get_array_type(atom).dtype)
            return bindings[atom]

        for equation in jaxpr.eqns:
            inputs = list(map(read_atom, equation.invars))
            callee = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
            outputs: Sequence[Value | np.ndarray]
            if callee is not None and equation.primitive.name not in _LOOP_PRIMITIVES:  # closed or not
                outputs = interpret_jaxpr(
                    getattr(callee, "jaxpr", callee), getattr(callee, "consts", ()), inputs
                )
            elif are_constant(inputs):
                outputs = _evaluate_equation(equation, inputs)
            else:
                outputs = translate_equation(equation, inputs)
            bindings |= zip(equation.outvars, outputs, strict=True)
        return list(map(read_atom, jaxpr.outvars))

    closed_jaxpr = jax.make_jaxpr(function)(*types)
    return interpret_jaxpr(closed_jaxpr.jaxpr, closed_jaxpr.consts, arguments)


def count_rearranged_operands(equation: JaxprEqn, inputs: Sequence[object]) -> int:
    """Return the number of leading `inputs` whose elements `equation` only rearranges, or else 0."""
    if equation.primitive.name in _INDEXING_PRIMITIVES and are_constant(inputs[1:]):
        return 1
    return len(inputs) if equation.primitive.name in _REARRANGING_PRIMITIVES else 0


def compute_rearranged_indices(
    equation: JaxprEqn, operand_shapes: Sequence[tuple[int, ...]], other_inputs: Sequence[object]
) -> list[np.ndarray]:
    """Return, for each output, the index of each element in the concatenation of the flattened operands."""
    offsets = np.cumsum([0, *map(math.prod, operand_shapes[:-1])], dtype=np.int32)
    indices = [get_flat_indices(shape) + x for shape, x in zip(operand_shapes, offsets, strict=True)]
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is None:  # needs no compilation
        return [indices[0].reshape(equation.params["new_sizes"])]
    parameters = equation.params | ({"fill_value": 0} if "fill_value" in equation.params else {})
    return _evaluate_equation(equation.replace(params=parameters), [*indices, *other_inputs])


def compute_window_indices(shape: tuple[int, ...], parameters: Parameters) -> np.ndarray:
    """Return the flat indices in each window of a `reduce_window`, along a last axis.

    Padding has the index that follows the operand's last element.
    """
    padding = [
        (*edges, dilation - 1)
        for edges, dilation in zip(parameters["padding"], parameters["base_dilation"], strict=True)
    ]
    padded = np.asarray(jax.lax.pad(get_flat_indices(shape), np.int32(math.prod(shape)), padding))
    dimensions, dilations = np.array(parameters["window_dimensions"]), parameters["window_dilation"]
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple((dimensions - 1) * dilations + 1))
    indices = windows[tuple(slice(None, None, step) for step in (*parameters["window_strides"], *dilations))]
    return indices.reshape(*indices.shape[: len(shape)], -1)


def get_array_type(atom: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def are_constant(operands: Sequence[object]) -> bool:
    return all(isinstance(operand, np.ndarray) for operand in operands)


def get_flat_indices(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _evaluate_equation(equation: JaxprEqn, inputs: Sequence[object]) -> list[np.ndarray]:
    outputs = equation.primitive.bind(*inputs, **equation.params)
    return list(map(np.asarray, outputs if equation.primitive.multiple_results else [outputs]))
