"""Capture and restore the plain data in the user's own modules, such as `module.LOAD = 2`."""

import argparse
import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import io
import os
import pathlib
import pickle
import site
import sys
import sysconfig
from collections.abc import Buffer, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType, NotImplementedType, SimpleNamespace

import numpy as np

# Attribute path from the module, such as ("Oven", "load") -> pickled value.
type ModuleState = dict[tuple[str, ...], bytes]

MAX_VALUE_BYTES = 2**20
MAX_TOTAL_BYTES = 2**24
MAX_PATH_LENGTH = 4

# Plain types beside the built-in scalars and containers, which pickle handles without `reducer_override`.
_PLAIN_TYPES = (
    complex,
    range,
    slice,
    tuple,
    np.ndarray,
    np.generic,
    np.dtype,
    pathlib.PurePath,
    enum.Enum,
    collections.OrderedDict,
    collections.defaultdict,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    decimal.Decimal,
    fractions.Fraction,
)
_REFERENCE_TYPES = (type, FunctionType, BuiltinFunctionType)  # pickled by name


def capture_module_states() -> dict[str, ModuleState]:
    """Return the state of each imported module outside the standard library, site-packages and Surefoot.

    A state holds the plain data among the module's globals, and among the attributes of its classes and
    configuration objects. Values above MAX_VALUE_BYTES, and the largest beyond MAX_TOTAL_BYTES, are omitted.
    """
    modules = {name: module for name, module in sys.modules.copy().items() if _is_user_module(name, module)}
    entries = [
        (name, path, pickled)
        for name, module in modules.items()
        for path, pickled in _iterate_plain_attributes(module, (), modules, set())
    ]
    states: dict[str, ModuleState] = {name: {} for name in modules}
    total_bytes = 0
    for name, path, pickled in sorted(entries, key=lambda entry: len(entry[2])):
        total_bytes += len(pickled)
        if total_bytes <= MAX_TOTAL_BYTES:
            states[name][path] = pickled
    return states


def restore_module_state(module: ModuleType, state: ModuleState) -> None:
    """Set the attributes of `module` that differ from `state`. One that cannot be set is skipped.

    The first pass updates containers in place, so that other references to them (default arguments,
    closures) see the change. The second rebinds names that share one container here but not in `state`.
    """
    for in_place in (True, False):
        for (*owner_path, name), pickled in state.items():
            with contextlib.suppress(Exception):
                owner = functools.reduce(getattr, owner_path, module)
                current, value = vars(owner).get(name), pickle.loads(pickled)
                if name in vars(owner) and _pickle_plain_data(current) == _pickle_plain_data(value):
                    continue
                if _is_foreign_path(value, current):
                    continue
                if in_place and _update_in_place(current, value):
                    continue
                if isinstance(owner, type):
                    setattr(owner, name, value)
                else:
                    vars(owner)[name] = value  # works for a frozen dataclass too


def _is_foreign_path(value: object, current: object) -> bool:
    """Return True if `value` is a path on another machine, and `current` is the same file's path here.

    A module computes such a path from its `__file__`, and must keep its own on a cluster's worker.
    """
    if not (isinstance(value, str | pathlib.Path) and isinstance(current, str | pathlib.Path)):
        return False
    return os.path.isabs(value) and not os.path.exists(os.path.dirname(value)) and os.path.exists(current)


def _update_in_place(current: object, value: object) -> bool:
    """Give the container `current` the contents of `value`. Return False if that is not possible."""
    if type(current) is not type(value):
        return False
    match current, value:
        case (dict() as container, dict() as items) | (set() as container, set() as items):
            container.clear()
            container.update(items)
        case list() as sequence, list() as elements:
            sequence[:] = elements
        case np.ndarray() as array, np.ndarray() as source if (
            array.flags.writeable and array.flags.owndata
        ) and (array.shape, array.dtype) == (source.shape, source.dtype):
            array[...] = source
        case _:
            return False
    return True


@functools.cache
def _get_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    directories += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(directory, "") for directory in directories)


def _is_user_module(name: str, module: object) -> bool:
    # cloudpickle sends what `__main__` defines by value, with the globals that it uses.
    if name.partition(".")[0] in ("surefoot", "__main__", "__mp_main__"):
        return False
    if not issubclass(type(module), ModuleType):
        return False
    path = object.__getattribute__(module, "__dict__").get("__file__")  # does not load a lazy module
    return (
        isinstance(path, str)
        and path.endswith((".py", ".pyc"))
        and not (path.startswith(_get_library_directories()) or "site-packages" in path)
    )


def _iterate_plain_attributes(
    owner: object, path: tuple[str, ...], user_modules: dict[str, ModuleType], visited_ids: set[int]
) -> Iterator[tuple[tuple[str, ...], bytes]]:
    """Yield (path, pickle) for the plain attributes of `owner` and of the user's objects below it."""
    visited_ids.add(id(owner))
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if not isinstance(name, str) or name.startswith("__"):
            continue
        # type() is used in place of isinstance(), which would evaluate a lazy proxy.
        value_type = type(value)
        if not callable(value) and (pickled := _pickle_plain_data(value)) is not None:
            yield (*path, name), pickled
            continue
        value_class = value if issubclass(value_type, type) else value_type
        is_namespace = value_type in (SimpleNamespace, argparse.Namespace) or (
            value_class.__module__ in user_modules and not issubclass(value_class, enum.Enum)
        )
        if is_namespace and id(value) not in visited_ids and len(path) + 1 < MAX_PATH_LENGTH:
            yield from _iterate_plain_attributes(value, (*path, name), user_modules, visited_ids)


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Buffer, /) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_VALUE_BYTES:
            raise pickle.PicklingError("The value is larger than MAX_VALUE_BYTES.")
        return super().write(data)


class _PlainDataPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> NotImplementedType:
        if not issubclass(type(value), _PLAIN_TYPES + _REFERENCE_TYPES):
            raise pickle.PicklingError(f"{type(value).__name__} is not plain data.")
        if isinstance(value, np.ndarray) and value.nbytes > MAX_VALUE_BYTES:
            raise pickle.PicklingError("The array is larger than MAX_VALUE_BYTES.")
        return NotImplemented


def _pickle_plain_data(value: object) -> bytes | None:
    """Return the pickle of `value`, or None if it is not plain data of at most MAX_VALUE_BYTES."""
    buffer = _LimitedBuffer()
    try:
        _PlainDataPickler(buffer).dump(value)
    except Exception:
        return None
    return buffer.getvalue()
