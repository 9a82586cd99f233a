"""Classification of single objects: whether they hold state, can be copied, and what they refer to."""

import collections
import copyreg
import ctypes
import enum
import gc
import io
import logging
import re
import sys
import threading
import types
import weakref

import numpy as np

from surefoot.core.object_graph import GENERATOR_TYPES

type Definition = type | types.ModuleType | types.FunctionType
CONTAINER_TYPES = (dict, list, tuple, set, frozenset, collections.deque)
# The module and class variables of these packages hold no controller's memory. Their instances may.
_LIBRARIES = sys.stdlib_module_names | {
    "equinox", "flax", "gymnasium", "jax", "jaxlib", "numba", "numpy", "onnxruntime", "pandas", "scipy",
    "sklearn", "surefoot", "tensorflow", "torch",
}  # fmt: skip
SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, type(...)})
STATELESS_TYPES = (
    np.number, np.bool_, np.dtype, np.ufunc, enum.Enum, re.Pattern, logging.Logger, weakref.ref,
    types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType,
    types.WrapperDescriptorType, type(threading.Lock()), type(threading.RLock()),
)  # fmt: skip
#: Shared by all copies, so that episodes draw different random numbers.
RANDOM_STATE_TYPES = (*GENERATOR_TYPES, np.random.BitGenerator, np.random.SeedSequence)


class SharedByCopies:
    """The base of Surefoot's own objects that every copy of a callable refers to."""


def is_jax_array(value: object) -> bool:
    """No JAX array exists before JAX is imported, so this does not import it."""
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_library(definition: Definition) -> bool:
    """Return True if `definition` belongs to the standard library or a numerical package."""
    return get_package(definition) in _LIBRARIES


def get_package(definition: Definition) -> str:
    if isinstance(definition, types.FunctionType):
        name = definition.__globals__.get("__name__")
    else:
        name = definition.__name__ if isinstance(definition, types.ModuleType) else definition.__module__
    return str(name).partition(".")[0]


def get_children(node: object) -> list[object]:
    """Return every object that `node` refers to directly, including dict keys and C-level references."""
    children: list[object]
    if isinstance(node, dict):
        children = [*node, *node.values()]
    elif isinstance(node, CONTAINER_TYPES):
        children = list(node)
    elif isinstance(node, np.ndarray):
        return list(node.flat) if node.dtype == object else []
    elif is_opaque_library_data(node):
        return []
    else:
        # Materializes the instance's dict first: the referents differ before and after that.
        attributes = getattr(node, "__dict__", None)
        children = [x for x in gc.get_referents(node) if x is not attributes]
    return children + get_children(vars(node)) if type(getattr(node, "__dict__", None)) is dict else children


def is_opaque_library_data(value: object) -> bool:
    """Return True if `value` is library data, such as a data frame or a tensor, with private internals."""
    return hasattr(type(value), "__deepcopy__") and is_library(type(value)) and not callable(value)


def is_output_stream(value: object) -> bool:
    return isinstance(value, io.TextIOBase) and (value.closed or value.writable())


def is_handle(value: object) -> bool:
    """Return True if `value` cannot be copied, like a socket, a generator frame or a shared library.

    An object with a finalizer is a handle, as a discarded copy would release the original's resource.
    """
    if isinstance(value, ctypes.CDLL) or hasattr(type(value), "__del__"):
        return True
    if hasattr(type(value), "__deepcopy__") or type(value) in copyreg.dispatch_table:
        return False
    if isinstance(value, types.MethodType):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False
