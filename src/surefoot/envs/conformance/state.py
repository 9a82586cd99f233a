"""Inspection of a simulator's variables: which of them change, and which of them it reads.

A trace of random actions misses a dependence that is rare or late, such as a row index that reaches summer
after 3,000 steps. The variable behind it changes at once, and dynamic taint tracking shows that it is read.
"""

import collections
import contextlib
import datetime
import functools
import io
import numbers
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.object_graph import MAX_CONTAINER_ITEMS, get_referenced_globals, is_user_module

# A larger array or a longer list is taken to be data or a log.
_MAX_ARRAY_SIZE, _MAX_LIST_LENGTH = 4096, 64


class Variable(NamedTuple):
    """A binding: an item of a dict or a list, or an attribute of a class or of a closure's cell."""

    owner: Any
    key: Any
    path: Hashable  # equal for the same variable of two instances

    def get(self) -> Any:
        with contextlib.suppress(LookupError, AttributeError, ValueError):
            if isinstance(self.owner, type):  # without running a descriptor
                return vars(self.owner)[self.key]
            return self.owner[self.key] if isinstance(self.owner, dict | list) else self.owner.cell_contents
        return None

    def set(self, value: object) -> None:
        (operator.setitem if isinstance(self.owner, dict | list) else setattr)(self.owner, self.key, value)

    @property
    def address(self) -> tuple[int, Hashable]:
        return id(self.owner), self.key


class Snapshot:
    """The values of the numbers, dates, small arrays and iterators that `objects` hold."""

    def __init__(self, objects: Iterable[object]) -> None:
        self.variables: list[Variable] = []
        type_counts: collections.Counter[str] = collections.Counter()
        for item in objects:
            type_counts[name := type(item).__qualname__] += 1
            bindings = (
                Variable(owner, key, (name, type_counts[name], key)) for owner, key in _get_bindings(item)
            )
            self.variables += [variable for variable in bindings if _is_tracked(variable.get())]
        self.values = read_values(self.variables)

    def find_changed(self, include_iterators: bool = False) -> list[Variable]:
        """Return the variables whose value is no longer the recorded one. An iterator hides its position."""
        changed = {
            variable.address: variable
            for variable, value in zip(self.variables, self.values, strict=True)
            if (
                include_iterators and variable.get() is value
                if isinstance(value, Iterator)
                else not _is_equal(variable.get(), value)
            )
        }
        return [variable for variable in changed.values() if _is_tracked(variable.get())]

    def find_different(self, other: Snapshot) -> list[Variable]:
        """Return the variables whose real or boolean value differs in a snapshot of another instance.

        Integers are left out, because they identify instances, as ports and client handles do.
        """
        other_values = {
            variable.path: value for variable, value in zip(other.variables, other.values, strict=True)
        }
        return [
            variable
            for variable, value in zip(self.variables, self.values, strict=True)
            if np.asarray(value).dtype.kind in "fb"
            and not _is_equal(value, other_values.get(variable.path, value))
        ]


def read_values(variables: Iterable[Variable]) -> list[Any]:
    values = (variable.get() for variable in variables)
    return [value.copy() if isinstance(value, np.ndarray) else value for value in values]


def are_equal(first: list[Any], second: list[Any]) -> bool:
    return all(map(_is_equal, first, second, strict=True))


def find_read_variables(
    variables: list[Variable], run: Callable[[Callable[[], None]], bool]
) -> list[Variable]:
    """Return the `variables` whose values an episode uses for anything but adding to them.

    The caller must `remove_taints` afterwards.

    Args:
        variables: The candidates.
        run: Runs an episode, and returns whether it succeeded. It receives a function that taints the
            variables' current values, and calls it wherever reads of those values are to be detected.
    """
    read_indices: set[int] = set()

    def taint() -> None:
        for index, variable in enumerate(variables):
            if _is_tracked(value := variable.get()):
                variable.set(_Tainted(value, functools.partial(read_indices.add, index)))

    # A proxy in place of a number fails only where it is used, as by native code that checks its type.
    return [x for index, x in enumerate(variables) if index in read_indices] if run(taint) else variables


def remove_taints(variables: list[Variable], objects: Iterable[object]) -> None:
    """Unwrap the proxies in `variables`, and those that sums with them have left in `objects`."""
    others = [Variable(owner, key, path=None) for item in objects for owner, key in _get_bindings(item)]
    for variable in (*variables, *others):
        while type(value := variable.get()) is _Tainted:
            variable.set(value.tainted_value)


class _Tainted:
    """A proxy for a value that calls `on_read` when it is used. A sum with it is tainted in turn."""

    __slots__ = ("_on_read", "tainted_value")

    def __init__(self, value: Any, on_read: Callable[[], None]) -> None:
        self.tainted_value, self._on_read = value, on_read

    def __getattr__(self, name: str) -> Any:
        return getattr(self.read(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype)

    def __add__(self, other: Any) -> _Tainted:
        return _Tainted(self.tainted_value + other, self._on_read)

    def __iadd__(self, other: Any) -> _Tainted:
        return _Tainted(operator.iadd(self.tainted_value, other), self._on_read)

    __radd__ = __add__

    def read(self) -> Any:
        self._on_read()
        return self.tainted_value


def _forward_operations() -> None:
    def forward(name: str, function: Callable[..., Any]) -> None:
        setattr(_Tainted, f"__{name}__", lambda self, *arguments: function(self.read(), *arguments))

    for name in (
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ):
        binary = getattr(operator, f"__{name}__")
        forward(name, binary)
        forward(f"i{name}", getattr(operator, f"__i{name}__"))
        forward(f"r{name}", lambda value, other, binary=binary: binary(other, value))
    for name in (
        "lt",
        "le",
        "eq",
        "ne",
        "gt",
        "ge",
        "neg",
        "pos",
        "abs",
        "invert",
        "index",
        "getitem",
        "setitem",
    ):
        forward(name, getattr(operator, name))
    for function in (bool, int, float, round, hash, len, iter, next, format, str, repr, divmod):
        forward(function.__name__, function)


_forward_operations()


def _get_bindings(item: object) -> Iterator[tuple[object, Hashable]]:
    if isinstance(item, dict):
        yield from ((item, key) for key in (list(item) if len(item) <= MAX_CONTAINER_ITEMS else ()))
    elif isinstance(item, list):
        yield from ((item, index) for index in range(len(item) * (len(item) <= _MAX_LIST_LENGTH)))
    elif isinstance(item, type):
        names = vars(item) if is_user_module(item.__module__) else ()
        yield from ((item, name) for name in names if not name.startswith("__"))
    elif isinstance(item, types.FunctionType):
        yield from get_referenced_globals(item)
        yield from ((cell, "cell_contents") for cell in item.__closure__ or ())
    elif not isinstance(item, types.ModuleType):
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(item, "__dict__")
            yield from ((attributes, name) for name in list(attributes))


def _is_tracked(value: object) -> bool:
    kind = type(value)  # not `isinstance`, which a proxy can answer for what it wraps
    if issubclass(kind, np.ndarray):
        return value.dtype.kind in "fiub" and value.size <= _MAX_ARRAY_SIZE  # type: ignore[attr-defined]
    is_iterator = issubclass(kind, Iterator) and not issubclass(kind, io.IOBase | _Tainted)
    return is_iterator or issubclass(kind, numbers.Real | np.bool_ | datetime.date)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.shape(first) == np.shape(second) and bool(((first == second) | (first != first)).all())
    return first is second or bool(first == second or (first != first and second != second))
