"""Bytecode analysis that separates the user's state variables from parameters.

An attribute is state if code that runs during an episode modifies it. An attribute that only a constructor or
a setter modifies is a parameter. A method's callers are found by name, so the call graph is approximate. A
missed call makes state part of the fingerprint, which at worst repeats an evaluation.
"""

import collections
import dis
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType

_CONSTRUCTORS = {"__new__", "__init__", "__post_init__", "__setstate__", "__copy__", "__deepcopy__"}
_EPISODE_METHODS = {"reset", "step", "__call__", "__getattr__", "__getitem__", "__iter__", "__next__"}
_MUTATING_METHODS = {
    "add", "append", "appendleft", "clear", "extend", "fill", "insert", "pop", "popleft", "remove",
    "setdefault", "update",
}  # fmt: skip


class StateVariables:
    """Accumulates a call graph, from which `update_names` derives the names of state variables.

    The name of an attribute has a leading dot.

    Attributes:
        episode_names: Those modified during an episode. These attributes of an instance are state.
        shared_names: Those, and the ones that constructors modify. These globals and class attributes are
            state, such as a count of instances.
    """

    def __init__(self) -> None:
        self.episode_names: set[str] = set()
        self.shared_names: set[str] = set()
        self._entry_points: set[FunctionType] = set()
        # The functions among each function's globals and closure variables.
        self._callees: dict[FunctionType, set[FunctionType]] = {}
        # By the name that refers to them. That of a property's setter has a leading dot, as it is assigned.
        self._methods: dict[str, set[FunctionType]] = collections.defaultdict(set)

    def add_entry_point(self, function: object) -> None:
        """Register a function that may be called during an episode, such as `cost=`."""
        self._entry_points |= _unwrap_functions(function)

    def add_function(self, function: FunctionType, variables: Iterable[object]) -> None:
        self._callees.setdefault(function, set()).update(*map(_unwrap_functions, variables))

    def add_methods(self, class_members: Mapping[str, object]) -> None:
        for name, member in class_members.items():
            if isinstance(member, property):
                self._methods[name] |= _unwrap_functions(member.fget)
                self._methods[f".{name}"] |= _unwrap_functions(member.fset)
            elif isinstance(member, functools.cached_property):
                self._methods[name] |= _unwrap_functions(member.func)
                self.episode_names.add(f".{name}")
            else:
                self._methods[name] |= _unwrap_functions(member)

    def update_names(self) -> None:
        # A function with no known caller, such as one in a list of hooks, may run at any time.
        uncalled = set(self._callees).difference(*self._callees.values(), *self._methods.values())
        episode_roots = (self._entry_points | uncalled).union(*(self._methods[x] for x in _EPISODE_METHODS))
        constructors = set().union(*(self._methods[name] for name in _CONSTRUCTORS))
        self.episode_names |= self._find_reachable_names(episode_roots)
        self.shared_names |= self.episode_names | self._find_reachable_names(constructors)

    def _find_reachable_names(self, roots: set[FunctionType]) -> set[str]:
        """Return the names that `roots` modify, directly or through calls of anything but a constructor."""
        modified_names: set[str] = set()
        visited, pending = set(roots), list(roots)
        while pending:
            function = pending.pop()
            callees = set(self._callees.get(function, ()))
            for nested in iterate_code(function.__code__):
                names = _find_modified_names(nested)
                modified_names |= names
                for name in {*nested.co_names, *names} - _CONSTRUCTORS:
                    callees |= self._methods.get(name, set())
            pending += callees - visited
            visited |= callees
        return modified_names


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and that of the functions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def _unwrap_functions(value: object) -> set[FunctionType]:
    """Return a function and those that it decorates, or nothing for any other value."""
    if isinstance(value, staticmethod | classmethod):
        return _unwrap_functions(value.__func__)
    if isinstance(value, FunctionType):
        return {value} | _unwrap_functions(vars(value).get("__wrapped__"))
    return set()


@functools.lru_cache(maxsize=4096)
def _find_modified_names(code: CodeType) -> frozenset[str]:
    """The names in `x.name = ...`, `name[...] = ...` and `name.append(...)`."""

    def get_start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
        return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)

    def get_name(instruction: dis.Instruction) -> str:
        return f".{instruction.argval}" if instruction.opname.endswith("ATTR") else instruction.argval

    instructions = list(dis.get_instructions(code))
    names = {
        get_name(x)
        for x in instructions
        if x.opname in ("STORE_ATTR", "STORE_GLOBAL")
        or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
    }
    subscripted = {get_start(x) for x in instructions if x.opname in ("STORE_SUBSCR", "STORE_SLICE")}
    for load, following in itertools.pairwise(instructions):
        if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") and (
            following.argval in _MUTATING_METHODS
            if following.opname == "LOAD_ATTR"
            else get_start(load) in subscripted
        ):
            names.add(get_name(load))
    return frozenset(names)
