"""`StateCopier` copies a callable's state without duplicating generators or large read-only data."""

import collections
import contextlib
import copy
import itertools
import mmap
import os
import sys
import tempfile
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from surefoot.policies.controllers.introspection import (
    CONTAINER_TYPES,
    is_jax_array,
    is_library,
)
from surefoot.policies.controllers.state_graph import StateGraph, iterate_nodes

#: Data above this size is not copied for each episode.
LARGE_BYTES = 2**18
#: The size of an array that takes as long to copy as one Python object does.
_BYTES_PER_OBJECT = 256
#: A container with at most this many items is a record, whose items are classified individually.
_MAX_RECORD_LENGTH = 32
#: The instances of these modules' classes wrap other objects, which are also classified individually.
_WRAPPER_MODULES = ("builtins", "functools", "surefoot.policies.mixture")


class _CopyOnWriteArray:
    """Each copy is a private mapping of one temporary file: only the pages that it writes are duplicated."""

    def __init__(self, array: np.ndarray) -> None:
        self._shape, self._dtype, self._strides = array.shape, array.dtype, array.strides
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(np.ravel(array, order="K").view(np.uint8).data)
        self._file.flush()

    def create_copy(self) -> np.ndarray:
        options = {"trackfd": False} if os.name == "posix" else {}
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY, **options)
        return np.ndarray(self._shape, self._dtype, pages, strides=self._strides)


class StateCopier:
    """`copy.deepcopy` of `state`, with the exceptions below.

    Generators, handles and `excluded_ids` are shared. Views of one array remain views of one array, and a
    bound method of a built-in type is bound to the copy.

    Args:
        state: What to copy.
        excluded_ids: Objects that every copy shares.
        copy_on_write: Whether large arrays are mapped rather than copied.
        fold_keys: Whether each copy's JAX keys start their own random stream.
    """

    def __init__(
        self, state: list[object], excluded_ids: Iterable[int], *, copy_on_write: bool, fold_keys: bool
    ) -> None:
        self._state, graph = state, StateGraph(state, excluded_ids, follow_code=False)
        self._shared, self._copy_numbers = graph.shared, itertools.count()
        nodes = graph.nodes.values()
        self._methods = {
            id(x): x for x in nodes if isinstance(x, types.BuiltinMethodType) and graph.is_mutable(x.__self__)
        }
        self._method_holders = [x for x in nodes if self._methods.keys() & map(id, graph.children[id(x)])]
        self._keys = [x for x in graph.shared.values() if fold_keys and _is_jax_key(x)]
        arrays = [x for x in nodes if type(x) is np.ndarray and not x.dtype.hasobject]
        groups = collections.defaultdict(list)
        for array in arrays:
            groups[id(_get_base(array))].append(array)
        self._views = [x for x in arrays if len(groups[id(_get_base(x))]) > 1 and _get_base(x) is not x]
        self._mapped: dict[int, _CopyOnWriteArray] = {}
        for group in groups.values():
            array = _get_base(group[0]) if len(group) > 1 else group[0]
            if copy_on_write and array.nbytes > LARGE_BYTES and array.flags.forc:
                with contextlib.suppress(OSError):  # without temporary storage the array is copied
                    self._mapped[id(array)] = _CopyOnWriteArray(array)

    def create_copy(self) -> list[object]:
        return self.create_copy_with_memo()[0]

    def create_copy_with_memo(self) -> tuple[list[object], dict[int, object]]:
        """Return the copy, and the copy of each object by the id of its original."""
        memo = self._shared.copy()
        for key, mapped in self._mapped.items():
            memo[key] = mapped.create_copy()
        for view in self._views:
            base = _get_base(view)
            offset = view.ctypes.data - base.ctypes.data
            buffer = np.ravel(copy.deepcopy(base, memo), order="K")
            memo[id(view)] = np.ndarray(view.shape, view.dtype, buffer, offset, view.strides)
        for random_key in self._keys:
            memo[id(random_key)] = _fold_key(random_key, next(self._copy_numbers))
        state = [copy.deepcopy(value, memo) for value in self._state]
        if self._methods:
            for holder in (state, *(copy.deepcopy(x, memo) for x in self._method_holders)):
                self._rebind_methods(holder, memo)
        return state, memo

    def _rebind_methods(self, holder: object, memo: dict[int, object]) -> None:
        """`copy.deepcopy` leaves a built-in method, such as `errors.append`, bound to the original."""
        items: Any = holder if isinstance(holder, dict | list) else vars(holder)
        for key, value in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if method := self._methods.get(id(value)):
                items[key] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)


def find_large_nodes(graph: StateGraph, roots: list[object]) -> list[object]:
    """Return the tables and library objects, such as fitted models, too large to copy for each episode."""
    large: list[object] = []

    def is_large(node: object) -> bool:
        if isinstance(node, CONTAINER_TYPES):
            is_candidate = len(node) > _MAX_RECORD_LENGTH
        else:
            is_candidate = is_library(type(node)) and not isinstance(node, np.ndarray | types.SimpleNamespace)
            is_candidate &= type(node).__module__ not in _WRAPPER_MODULES
        sizes = itertools.accumulate(
            _estimate_size(x) + _BYTES_PER_OBJECT * len(graph.children[id(x)])
            for x in iterate_nodes(graph, [node])
        )
        # A copy of an EzPickle environment is a new one, without the state of the original.
        if isinstance(node, EzPickle) or (is_candidate and any(size > LARGE_BYTES for size in sizes)):
            large.append(node)
            return True
        return False

    collections.deque(iterate_nodes(graph, roots, is_large), maxlen=0)
    return large


def _estimate_size(node: object) -> int:
    if isinstance(size := getattr(node, "nbytes", None), int):
        return size
    if is_library(type(node)) and isinstance(state := node.__getstate__(), dict):  # as in a compiled tree
        return sys.getsizeof(node) + sum(x.nbytes for x in state.values() if isinstance(x, np.ndarray))
    return sys.getsizeof(node)


def _get_base(array: np.ndarray) -> np.ndarray:
    return array.base if type(array.base) is np.ndarray and array.base.flags.forc else array


def _is_jax_key(value: Any) -> bool:
    if not is_jax_array(value):
        return False
    import jax

    return (jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) and value.shape == ()) or (
        value.shape == (2,) and value.dtype == np.uint32
    )


def _fold_key(key: Any, number: int) -> object:
    import jax

    return jax.random.fold_in(key, number)
