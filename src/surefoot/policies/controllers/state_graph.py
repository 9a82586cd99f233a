"""`StateGraph` finds the mutable state that a user's callable can reach."""

import enum
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

from surefoot.policies.base import Policy
from surefoot.policies.controllers.introspection import (
    CONTAINER_TYPES,
    RANDOM_STATE_TYPES,
    SCALAR_TYPES,
    STATELESS_TYPES,
    Definition,
    SharedByCopies,
    get_children,
    get_package,
    is_handle,
    is_jax_array,
    is_library,
    is_output_stream,
)
from surefoot.policies.controllers.name_usage import NameUsage
from surefoot.policies.controllers.variables import Variable

#: The code of an installed package with more loaded modules is not traversed.
_MAX_TRAVERSED_MODULES = 16


class StateGraph:
    """The objects that are reachable from `roots`, as they are at construction.

    Args:
        roots: Where the traversal starts.
        excluded_ids: Objects to put in `shared` and not traverse.
        follow_code: Whether to traverse the variables that functions and classes refer to.
        own_package: A package whose code is traversed whatever its size.

    Attributes:
        nodes: By id, the objects that `copy.deepcopy` can duplicate.
        children: By id, the objects that each node refers to.
        shared: By id, the objects that copies must not duplicate, `generators` and `handles` included.
        generators: Random number generators.
        handles: Objects that may hold state but cannot be copied.
        variables: The variables that are rebound or hold a node, except those that are only written.
        skipped_packages: Large installed packages and extension modules whose code was not traversed.
        names: The names that the traversed code uses.
    """

    def __init__(
        self,
        roots: Iterable[object],
        excluded_ids: Iterable[int] = (),
        follow_code: bool = True,
        own_package: str | None = None,
    ) -> None:
        self.nodes: dict[int, object] = {}
        self.children: dict[int, list[object]] = {}
        self.shared: dict[int, object] = {}
        self.generators: list[object] = []
        self.handles: list[object] = []
        self.names = NameUsage()
        self.skipped_packages: set[str] = set()
        self._own_package = own_package
        self._excluded_ids, self._follow_code = set(excluded_ids), follow_code
        self._pending = list(roots)
        self._namespaces: list[type | types.ModuleType] = []
        self._candidates: dict[tuple[int, str], Variable] = {}
        self._assigned: set[tuple[int, str]] = set()
        self._write_only: list[Variable] = []
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            self._add_namespace_variables()
        self.variables = [
            variable
            for key, variable in self._candidates.items()
            if key in self._assigned or self.is_mutable(variable.get_value())
        ]

    def is_mutable(self, value: object) -> bool:
        """Return True if `value` is a node other than a tuple of immutable values."""
        if id(value) not in self.nodes:
            return False
        if isinstance(value, tuple | frozenset):
            return any(map(self.is_mutable, self.children[id(value)]))
        return True

    def _visit(self, value: object) -> None:
        key = id(value)
        if type(value) in SCALAR_TYPES or key in self.nodes or key in self.shared:
            return
        if key not in self._excluded_ids and self._is_copyable(value):
            self.nodes[key], self.children[key] = value, get_children(value)
            self._pending += [*self.children[key], type(value)]
        else:
            self.shared[key] = value

    def _is_copyable(self, value: object) -> bool:
        """Return True if `value` is a node. Otherwise record it as a generator, a handle or code."""
        value_type = type(value)
        if value_type in CONTAINER_TYPES:
            return True
        if isinstance(value, types.FunctionType):
            if self._follow_code:
                self._add_function(value)
        elif isinstance(value, type | types.ModuleType):
            if self._follow_code and self._should_traverse(value) and not isinstance(value, enum.EnumType):
                self._namespaces.append(value)
                self._pending += value.__bases__ if isinstance(value, type) else ()
        elif isinstance(value, RANDOM_STATE_TYPES) or (
            is_library(value_type) and value_type.__name__ == "Generator"
        ):
            self.generators.append(value)
        elif isinstance(value, Policy) and not value.has_function_component:
            self._pending += [x for x in vars(value).values() if isinstance(x, RANDOM_STATE_TYPES)]
            if value.has_memory:  # each step rebinds it, so it is swapped like a global variable
                self._assigned.add((id(value), "_memory"))
                self._add_variable(Variable(value, "_memory"))
        elif (
            isinstance(value, (*STATELESS_TYPES, SharedByCopies))
            or is_jax_array(value)
            or is_output_stream(value)
        ):
            pass
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if isinstance(value.__self__, types.ModuleType) and not is_library(value.__self__):
                self.skipped_packages.add(get_package(value.__self__))
            return not isinstance(value.__self__, types.ModuleType | type | None)
        elif isinstance(value, property):
            self._pending += [value.fget, value.fset]
        elif is_library(value_type) and hasattr(value, "__wrapped__"):  # jit, lru_cache, staticmethod
            self._pending.append(value.__wrapped__)
        elif is_handle(value):
            self.handles.append(value)
        else:
            return True
        return False

    def _should_traverse(self, definition: Definition) -> bool:
        if is_library(definition):
            return False
        package = get_package(definition)
        directories = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
        is_installed = {"site-packages", "dist-packages"}.intersection(directories)
        if is_installed and package != self._own_package and package not in self.skipped_packages:
            module_count = sum(name.partition(".")[0] == package for name in list(sys.modules))
            if module_count > _MAX_TRAVERSED_MODULES:
                self.skipped_packages.add(package)
        return package not in self.skipped_packages

    def _add_function(self, function: types.FunctionType) -> None:
        """Add the closure cells of `function` and, unless it is library code, its globals and defaults."""
        code, usage = function.__code__, NameUsage()
        usage.add_code(code)
        variables = {
            name: Variable(cell, "cell_contents")
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        if self._should_traverse(function):
            self.names.add_code(code)
            global_names = (usage.read | usage.written | usage.assigned) & usage.mentioned
            variables = {name: Variable(function.__globals__, name) for name in global_names} | variables
            self._pending += [sys.modules.get(name) for name in usage.imported]
            self._add_defaults(function, usage)
        for name, variable in variables.items():
            if name in usage.assigned:
                self._assigned.add((id(variable.owner), variable.name))
            if usage.is_write_only(name, variable.get_value()):
                self._write_only.append(variable)
            else:
                self._add_variable(variable)

    def _add_defaults(self, function: types.FunctionType, usage: NameUsage) -> None:
        parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        positional = zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        for attribute, defaults in (
            ("__defaults__", positional),
            ("__kwdefaults__", (function.__kwdefaults__ or {}).items()),
        ):
            if any(type(x) not in SCALAR_TYPES and not usage.is_write_only(name, x) for name, x in defaults):
                self._add_variable(Variable(function, attribute))
        sets_attributes = usage.assigned_attributes or usage.mentioned & {"setattr", "__dict__", "vars"}
        is_method = parameters[:1] == ("self",) and function.__name__ not in usage.mentioned
        if vars(function) or (sets_attributes and not is_method):
            self._add_variable(Variable(function, "__dict__"))

    def _add_variable(self, variable: Variable) -> None:
        if (key := (id(variable.owner), variable.name)) not in self._candidates:
            self._candidates[key] = variable
            self._pending.append(variable.get_value())

    def _add_attribute(self, variable: Variable) -> None:
        if self.names.is_write_only_attribute(variable.name, variable.get_value()):
            self._write_only.append(variable)
        else:
            self._add_variable(variable)

    def _add_namespace_variables(self) -> None:
        """Add the attributes of modules and classes, and each log that is read under another name."""
        for namespace in self._namespaces:
            is_class, attributes = isinstance(namespace, type), vars(namespace)
            owner = namespace if is_class else attributes
            for name, value in list(attributes.items()):
                if is_class and isinstance(value, types.FunctionType):
                    if id(value) not in self.shared:
                        self._pending.append(value)
                elif name in self.names.mentioned and not name.startswith("__"):
                    self._add_attribute(Variable(owner, name))
            for name in self.names.assigned_attributes:
                if not name.startswith("__") and not hasattr(attributes.get(name), "__set__"):
                    self._assigned.add((id(owner), name))
                    self._add_attribute(Variable(owner, name))
        for variable in self._write_only:
            if id(getattr(value := variable.get_value(), "__self__", value)) in self.nodes:
                self._add_variable(variable)


def iterate_nodes(
    graph: StateGraph, roots: Iterable[object], is_leaf: Callable[[object], bool] = lambda _: False
) -> Iterator[object]:
    """Yield the nodes of `graph` that are reachable from `roots` without passing through a leaf."""
    pending, visited = list(roots), set()
    while pending:
        if (key := id(node := pending.pop())) in graph.nodes and key not in visited:
            visited.add(key)
            yield node
            if not is_leaf(node):
                pending += graph.children[key]
