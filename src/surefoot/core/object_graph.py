"""Traversal of the objects that a user's environment or controller can reach."""

import collections
import functools
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, ValuesView
from pathlib import Path

import numpy as np

type RandomGenerator = np.random.Generator | np.random.RandomState | random.Random

MAX_OBJECTS = 20_000
# A longer container is data: only its first items are visited.
MAX_CONTAINER_ITEMS = 1024
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_SCALAR_TYPES = (int, float, complex, str, bytes, type(None), np.generic)


def walk_objects(
    root: object, is_excluded: Callable[[object], bool] = lambda item: False
) -> Iterator[object]:
    """Yield `root` and, breadth first, up to `MAX_OBJECTS` other objects that are not scalars.

    The edges are attributes, container items, closure cells and default arguments. In the user's own modules,
    class attributes and the globals that a function references are edges too. An object that `is_excluded`
    is neither yielded nor entered.
    """
    queue, visited = collections.deque([root]), {id(root): root}
    while queue:
        yield (current := queue.popleft())
        for child in _get_children(current):
            if (
                not isinstance(child, _SCALAR_TYPES)
                and id(child) not in visited
                and len(visited) < MAX_OBJECTS
            ):
                visited[id(child)] = child
                if not is_excluded(child):
                    queue.append(child)


def select_generators(objects: Iterable[object]) -> list[RandomGenerator]:
    """Return the seedable random generators among `objects`."""
    return [x for x in objects if isinstance(x, GENERATOR_TYPES) and not isinstance(x, random.SystemRandom)]


def get_referenced_globals(function: types.FunctionType) -> list[tuple[dict[str, object], str]]:
    """Return (namespace, name) for each global that a user's `function` names, in its module or another."""
    if not is_user_module(function.__module__):
        return []
    names = _get_referenced_names(function.__code__)
    own = [function.__globals__.get(name) for name in names]
    modules = [x for x in own if isinstance(x, types.ModuleType) and is_user_module(x.__name__)]
    namespaces = [function.__globals__, *map(vars, modules)]
    return [(namespace, name) for namespace in namespaces for name in names if name in namespace]


@functools.cache
def is_user_module(name: str | None) -> bool:
    """Return True unless module `name` belongs to the standard library, an installed package or Surefoot."""
    package = (name or "").partition(".")[0]
    if package == "surefoot" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    return not (
        file and any(Path(file).is_relative_to(sysconfig.get_path(x)) for x in ("purelib", "platlib"))
    )


def _get_children(parent: object) -> list[object]:
    if isinstance(parent, (types.ModuleType, np.ndarray, *GENERATOR_TYPES)):
        return []
    if isinstance(parent, type):
        is_own = is_user_module(parent.__module__)
        return [*vars(parent).values(), *parent.__bases__] if is_own else []
    if isinstance(parent, types.FunctionType):
        return _get_function_children(parent)
    if isinstance(parent, types.MethodType):
        return [parent.__self__, parent.__func__]
    if isinstance(parent, types.BuiltinMethodType):
        return [parent.__self__]
    if isinstance(parent, staticmethod | classmethod):
        return [parent.__func__]
    if isinstance(parent, property):
        return [parent.fget]
    if isinstance(parent, functools.partial):
        return [parent.func, *parent.args, *parent.keywords.values()]
    items = parent.values() if isinstance(parent, dict) else parent
    is_container = isinstance(items, ValuesView | list | tuple | collections.deque)
    children = list(itertools.islice(items, MAX_CONTAINER_ITEMS)) if is_container else []  # type: ignore[call-overload]
    return [*children, *_get_attributes(parent), type(parent)]


def _get_attributes(parent: object) -> list[object]:
    """Read `__dict__` and `__slots__` without running the object's own `__getattr__` or `__getstate__`."""
    try:
        state = object.__getstate__(parent)
    except Exception:  # an extension type whose state is not in Python
        return []
    return [
        value for part in (state if isinstance(state, tuple) else (state,)) if part for value in part.values()
    ]


def _get_function_children(function: types.FunctionType) -> list[object]:
    children = [
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *vars(function).values(),
    ]
    for cell in function.__closure__ or ():
        try:
            children.append(cell.cell_contents)
        except ValueError:  # a variable that has not been assigned yet
            continue
    return children + [namespace[name] for namespace, name in get_referenced_globals(function)]


def _get_referenced_names(code: types.CodeType) -> list[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for inner in nested for name in _get_referenced_names(inner))]
