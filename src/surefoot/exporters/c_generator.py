"""C99 statements for a graph of `c_graph` nodes.

A node is an expression inside its consumer's loop where that repeats no work, and otherwise a local array
with a loop of its own. An index is an affine function of the loop variables where possible, and otherwise is
read from a constant table.
"""

import collections
import math
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from surefoot.exporters.c_graph import Constant, Elementwise, Gather, Input, MatrixProduct, Node, Reduction

_LINE_WIDTH = 100
_INDENT = "    "
_REDUCTION_TEMPLATES = {"sum": "{0} + {1}", "max": "policy_max({0}, {1})", "min": "policy_min({0}, {1})"}


class _Loop:
    """Nested loops over `shape`. An axis of length 1 has none."""

    def __init__(self, shape: Sequence[int], variables: Sequence[str] | None = None) -> None:
        self.shape = tuple(shape)
        if variables is None:
            numbers = np.cumsum(np.greater(shape, 1), dtype=int)
            variables = [f"i{number - 1}" for number in numbers]
        self._variables = variables

    @property
    def flat_indices(self) -> np.ndarray:
        return np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape)

    def format_affine_index(self, indices: np.ndarray) -> str | None:
        """Return the C expression of `indices`, which has the loop's shape, or None if it is not affine."""
        offset, terms = int(indices.flat[0]), []
        for axis, variable in enumerate(self._variables):
            if (strides := np.diff(indices, axis=axis)).size:
                stride = int(strides.flat[0])
                if (strides != stride).any():
                    return None
                if stride:
                    terms.append(variable if stride == 1 else f"{stride} * {variable}")
        return " + ".join([*terms, str(offset)] if offset or not terms else terms)

    def enclose(self, statements: list[str]) -> list[str]:
        for variable, length in reversed(list(zip(self._variables, self.shape, strict=True))):
            if length > 1:
                header = f"for (int {variable} = 0; {variable} < {length}; ++{variable}) {{"
                statements = [header, *(_INDENT + statement for statement in statements), "}"]
        return statements


class CodeGenerator:
    """Generates the body of one C function that computes `outputs`.

    Attributes:
        statements: The lines of the body so far.
        constants: The definition of each constant array that they use.
        workspace_size: The total length of their local arrays.
    """

    def __init__(self, outputs: Iterable[Node]) -> None:
        self.statements: list[str] = []
        self.constants: list[str] = []
        self.workspace_size = 0
        self._array_names: dict[Node, str] = {}
        self._constant_names: dict[tuple[str, bytes], str] = {}
        self._use_counts: collections.Counter[Node] = collections.Counter()
        pending = list(outputs)
        while pending:
            self._use_counts[node := pending.pop()] += 1
            if self._use_counts[node] == 1:
                pending += node.operands

    def compute(self, node: Node) -> str:
        """Add the statements that store `node` in a local array, unless they exist, and return its name."""
        if node not in self._array_names:
            name = f"t{len(self._array_names)}"
            self._array_names[node] = name
            statements = self._assign(name, node)  # this first adds the statements of its operands
            self.statements += [f"POLICY_WORKSPACE float {name}[{node.size}];", *statements]
            self.workspace_size += node.size
        return self._array_names[node]

    def _assign(self, name: str, node: Node) -> list[str]:
        match node:
            case Gather():
                return self._assign_gather(name, node)
            case Reduction():
                return self._assign_reduction(name, node)
            case MatrixProduct():
                return self._assign_product(name, node)
        loop = _Loop(node.shape)
        indices = loop.flat_indices
        if isinstance(node, Elementwise):
            value = node.template.format(*(self._express(x, indices, loop) for x in node.operands))
        else:
            value = self._express(node, indices, loop)
        return loop.enclose([f"{name}[{self._format_index(indices, loop)}] = {value};"])

    def _assign_gather(self, name: str, node: Gather) -> list[str]:
        statements, start = list[str](), 0
        for operand in node.operands:
            sources, start = node.indices - start, start + operand.size
            targets = np.flatnonzero((sources >= 0) & (sources < operand.size))
            if len(targets) == node.size or (
                len(targets) > 1 and operand.size == 1 == len(node.operands) - 1
            ):
                # The only operand, or the value of padding, which the other operand then overwrites.
                loop = _Loop(node.shape)
                value = self._express(operand, sources.clip(0, operand.size - 1).reshape(node.shape), loop)
                index = self._format_index(loop.flat_indices, loop)
                statements = loop.enclose([f"{name}[{index}] = {value};"]) + statements
            elif len(targets):
                loop = _Loop(operand.shape if len(targets) == operand.size else targets.shape)
                targets = targets[np.argsort(sources[targets], kind="stable")].reshape(loop.shape)
                value = self._express(operand, np.asarray(sources[targets]), loop)
                statements += loop.enclose([f"{name}[{self._format_index(targets, loop)}] = {value};"])
        return statements

    def _assign_reduction(self, name: str, node: Reduction) -> list[str]:
        (operand,), outer = node.operands, _Loop(node.shape, [f"i{axis}" for axis in range(len(node.shape))])
        loop = _Loop(operand.shape, [*(f"i{axis}" for axis in range(len(node.shape))), "k"])
        inner, value = _Loop(operand.shape[-1:], "k"), self._express(operand, loop.flat_indices, loop)
        result = f"{name}[{self._format_index(outer.flat_indices, outer)}]"
        if node.reducer in _REDUCTION_TEMPLATES:
            initial = {"sum": "0.0f", "max": "-INFINITY", "min": "INFINITY"}[node.reducer]
            update = f"{result} = {_REDUCTION_TEMPLATES[node.reducer].format(result, value)};"
            return outer.enclose([f"{result} = {initial};", *inner.enclose([update])])
        initial, comparison = ("-INFINITY", ">") if node.reducer == "argmax" else ("INFINITY", "<")
        best, index = f"{name}_best", "(float)k" if operand.shape[-1] > 1 else "0.0f"
        update_best = [
            f"const float {name}_value = {value};",
            f"if ({name}_value {comparison} {best}) {{ {best} = {name}_value; {result} = {index}; }}",
        ]
        return outer.enclose([f"float {best} = {initial};", f"{result} = 0.0f;", *inner.enclose(update_best)])

    def _assign_product(self, name: str, node: MatrixProduct) -> list[str]:
        """The innermost loop is over the output's columns, so a compiler can vectorize it exactly."""
        factors = []
        for operand, variables in zip(node.operands, ("bmk", "bkn"), strict=True):
            loop = _Loop(operand.shape, variables)
            factors.append(self._express(operand, loop.flat_indices, loop, can_inline=False))
        output = _Loop(node.shape, "bmn")
        result = f"{name}[{self._format_index(output.flat_indices, output)}]"
        rows, columns = _Loop(node.shape[:2], "bm"), _Loop(node.shape[2:], "n")
        terms = _Loop(node.operands[0].shape[2:], "k")
        accumulate = terms.enclose(columns.enclose([f"{result} += {factors[0]} * {factors[1]};"]))
        return rows.enclose(columns.enclose([f"{result} = 0.0f;"]) + accumulate)

    def _express(self, node: Node, indices: np.ndarray, loop: _Loop, can_inline: bool = True) -> str:
        """Return the C expression of the elements of `node` at the flat `indices`, inside `loop`."""
        if isinstance(node, Constant):
            return self._express_constant(node.values, indices, loop)
        if isinstance(node, Input):
            return node.template.format(self._format_index(indices, loop))
        can_inline &= self._use_counts[node] == 1
        if isinstance(node, Gather) and node not in self._array_names:
            sources, start = np.asarray(node.indices[indices]), 0
            for operand in node.operands:
                is_within = start <= sources.min() and sources.max() < start + operand.size
                if is_within and loop.format_affine_index(sources) is not None:
                    return self._express(operand, np.asarray(sources - start), loop, can_inline)
                start += operand.size
        elif isinstance(node, Elementwise) and can_inline and len(np.unique(indices)) == indices.size:
            return node.template.format(*(self._express(x, indices, loop) for x in node.operands))
        return f"{self.compute(node)}[{self._format_index(indices, loop)}]"

    def _express_constant(self, values: np.ndarray, indices: np.ndarray, loop: _Loop) -> str:
        selected = np.ravel(values[indices])
        if (selected == selected[0]).all():
            literal = format_float(selected[0])
            return f"({literal})" if literal.startswith("-") else literal
        if loop.format_affine_index(indices) is None:
            values, indices = selected, loop.flat_indices
        return f"{self._define_constant('float', values)}[{self._format_index(indices, loop)}]"

    def _format_index(self, indices: np.ndarray, loop: _Loop) -> str:
        if (index := loop.format_affine_index(indices)) is not None:
            return index
        return (
            f"{self._define_constant('int', indices.ravel())}[{loop.format_affine_index(loop.flat_indices)}]"
        )

    def _define_constant(self, element_type: str, values: np.ndarray) -> str:
        if (key := (element_type, values.tobytes())) not in self._constant_names:
            name = self._constant_names[key] = f"policy_c{len(self._constant_names)}"
            literals = map(format_float, values) if element_type == "float" else map(str, values)
            self.constants.append(format_array(element_type, name, list(literals)))
        return self._constant_names[key]


def format_float(value: np.float32) -> str:
    """Return the shortest C literal that reads as `value`."""
    if math.isfinite(value):
        return f"{value!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def format_array(element_type: str, name: str, literals: Sequence[str]) -> str:
    row_length = _LINE_WIDTH // (max(map(len, literals)) + 2)
    rows = (", ".join(literals[start : start + row_length]) for start in range(0, len(literals), row_length))
    body = textwrap.indent(",\n".join(rows), _INDENT)
    return f"static const {element_type} {name}[{len(literals)}] = {{\n{body}\n}};"
