"""A key that is equal for two functions only if JAX traces them to the same program.

A method's program depends on its instance, so the key describes every attribute, recursively. A class lists
those that no traced code reads, such as initial weights, in the class attribute `untraced_attributes`.
Module-level constants are not in the key: call `jax.clear_caches()` after patching one.
"""

import dataclasses
import enum
import functools
import pkgutil
from collections.abc import Callable, Hashable
from types import MethodType, NoneType

import jax
import msgspec
import numpy as np

MAX_SHARED_RESULTS = 128
MAX_KEY_ARRAY_BYTES = 2**22  # the cache keeps its keys' arrays alive
# Users' code may read mutable globals, so its programs are never shared.
_TRUSTED_PACKAGES = ("surefoot", "jax", "numpy", "builtins")


class _OpaqueValueError(Exception):
    """The value may have state that its description would omit."""


@dataclasses.dataclass(frozen=True)
class _KeyedArguments:
    key: Hashable
    arguments: tuple[object, ...] = dataclasses.field(compare=False)


def share_by_program_key[*Arguments, Result](
    create: Callable[[*Arguments], Result],
) -> Callable[[*Arguments], Result]:
    """Cache `create`, whose result holds traced programs, by the `get_program_key` of its arguments."""
    create_once = functools.lru_cache(MAX_SHARED_RESULTS)(lambda keyed: create(*keyed.arguments))

    def create_shared(*arguments: *Arguments) -> Result:
        key = get_program_key(arguments)
        return create(*arguments) if key is None else create_once(_KeyedArguments(key, arguments))

    return create_shared


def get_program_key(function: object) -> Hashable | None:
    """Return the key of `function`, or None if it depends on a closure or on a user's code or objects."""
    try:
        return _describe(function, ancestors=())
    except _OpaqueValueError:
        return None


def _describe(value: object, ancestors: tuple[int, ...]) -> Hashable:
    """`ancestors` has the `id` of each object that contains `value`, to describe reference cycles."""
    if id(value) in ancestors:
        return ancestors.index(id(value))

    def describe_all(*items: object) -> Hashable:
        return type(value), *(_describe(item, (*ancestors, id(value))) for item in items)

    match value:
        case NoneType() | int() | float() | str() | slice() | enum.Enum() | np.dtype():
            return repr(value)  # 1, 1.0 and True are equal, but trace differently
        case np.ndarray() | np.generic() if not value.dtype.hasobject and value.nbytes <= MAX_KEY_ARRAY_BYTES:
            return value.dtype, value.shape, value.tobytes()
        case jax.tree_util.PyTreeDef():
            return describe_all(value.node_data(), *value.children())
        case tuple() | list() | dict() if not _is_trusted_global(type(value)):  # it may have methods
            raise _OpaqueValueError
        case tuple() | list():
            return describe_all(*value)
        case dict():
            return describe_all(*value.items())
        case MethodType():
            return describe_all(value.__func__, value.__self__)
    if _is_trusted_global(value):
        return value
    if type(value).__module__.startswith(("surefoot.", "equinox.")):
        return describe_all(*_get_traced_attributes(value).items())
    raise _OpaqueValueError


def _is_trusted_global(value: object) -> bool:
    """Return whether `value` is a function or a class that a trusted package defines at import."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", None)
    if name is None or module.partition(".")[0] not in _TRUSTED_PACKAGES:
        return False
    try:
        return pkgutil.resolve_name(f"{module}:{name}") is value
    except AttributeError, ValueError:
        return False


def _get_traced_attributes(instance: object) -> dict[str, object]:
    if isinstance(instance, msgspec.Struct):
        attributes = msgspec.structs.asdict(instance)
    elif dataclasses.is_dataclass(instance):
        attributes = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    elif hasattr(instance, "__dict__"):
        attributes = vars(instance)
    else:
        raise _OpaqueValueError
    untraced = getattr(instance, "untraced_attributes", ())
    return {name: value for name, value in attributes.items() if name not in untraced}
