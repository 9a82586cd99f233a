"""`ChangeDetector` finds the objects and variables of a `StateGraph` that have been modified."""

import contextlib
import operator
import pickle
import types
import zlib

import numpy as np

from surefoot.policies.controllers.introspection import CONTAINER_TYPES, get_children, is_opaque_library_data
from surefoot.policies.controllers.state_graph import StateGraph
from surefoot.policies.controllers.variables import Variable


class ChangeDetector:
    """Compares the nodes and variables of `graph` with what they held at construction."""

    def __init__(self, graph: StateGraph) -> None:
        self._graph = graph
        self._checksums = {key: _compute_checksum(node) for key, node in graph.nodes.items()}
        self._values = [variable.get_value() for variable in graph.variables]

    def find_changed_nodes(self) -> list[object]:
        return [
            node
            for key, node in self._graph.nodes.items()
            if not _are_identical(get_children(node), self._graph.children[key])
            or _compute_checksum(node) != self._checksums[key]
        ]

    def find_changed_variables(self) -> list[Variable]:
        pairs = zip(self._graph.variables, self._values, strict=True)
        return [variable for variable, value in pairs if variable.get_value() is not value]


def _are_identical(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=True))


def _compute_checksum(node: object) -> int | None:
    """Return the CRC-32 of the data that `node` holds outside Python objects, such as an array's buffer."""
    if isinstance(node, np.ndarray):
        return None if node.dtype.hasobject else zlib.crc32(np.ravel(node, order="K").view(np.uint8).data)
    if not is_opaque_library_data(node) and (
        isinstance(node, CONTAINER_TYPES) or callable(node) or _is_python_object(node)
    ):
        return None
    with contextlib.suppress(Exception):
        return zlib.crc32(pickle.dumps(node))
    return None


def _is_python_object(value: object) -> bool:
    return type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
