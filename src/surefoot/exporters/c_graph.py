"""The operations from which C code is generated. Every value is a flat array of `float`.

Booleans are 0 and 1, and integers are exact up to 2²⁴. No index depends on an input, so the code cannot read
outside an array.
"""

import math
from dataclasses import dataclass

import numpy as np

from surefoot.exporters.jaxpr_interpreter import Reducer


@dataclass(frozen=True, eq=False)
class Node:
    shape: tuple[int, ...]
    operands: tuple[Node, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Input(Node):
    """An argument. `template` is the C expression of the element at the index `{0}`."""

    template: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    values: np.ndarray  # flat, float32


@dataclass(frozen=True, eq=False)
class Elementwise(Node):
    """`template` is a C expression that has `{i}` once for operand i. The operands have the node's size."""

    template: str


@dataclass(frozen=True, eq=False)
class Gather(Node):
    """The elements at the flat `indices` of the concatenation of the operands."""

    indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Reduction(Node):
    """Reduces the last axis of its operand."""

    reducer: Reducer


@dataclass(frozen=True, eq=False)
class MatrixProduct(Node):
    """Of operands with the shapes (B, M, K) and (B, K, N)."""


def to_node(operand: Node | np.ndarray) -> Node:
    if isinstance(operand, Node):
        return operand
    return Constant(operand.shape, (), operand.astype(np.float32).ravel())


def gather(indices: np.ndarray, *operands: Node | np.ndarray) -> Node:
    """Return the node of the shape of `indices` that selects from the concatenated `operands`."""
    return Gather(indices.shape, tuple(map(to_node, operands)), indices.ravel())
