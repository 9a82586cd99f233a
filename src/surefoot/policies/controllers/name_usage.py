"""Bytecode analysis: which variables and attributes a function reads, rebinds or only appends to."""

import dis
import itertools
import types
from dataclasses import dataclass, field

from surefoot.policies.controllers.introspection import CONTAINER_TYPES, SCALAR_TYPES

_WRITE_METHODS = frozenset({"append", "appendleft", "extend", "add", "update"})


@dataclass
class NameUsage:
    """How bytecode uses names.

    Attributes:
        read: Variables whose value can affect a result.
        written: Variables that are the target of an assignment to an item or of a call such as `append`.
        assigned: Variables that are rebound.
        read_attributes: Attributes whose value can affect a result, on any object.
        assigned_attributes: Attributes that are rebound, on any object.
        mentioned: Every global and attribute name.
        imported: Modules that are imported inside a function.
    """

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    read_attributes: set[str] = field(default_factory=set)
    assigned_attributes: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)

    def add_code(self, code: types.CodeType) -> None:
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        # The target of `x += 1` or `x[key] = 1` starts at the same source position as the operation.
        targets = {
            _get_position(x)
            for x in instructions
            if x.opname == "STORE_SUBSCR" or (x.opname == "BINARY_OP" and x.argrepr.endswith("="))
        } - {None}
        self.mentioned.update(code.co_names)
        for instruction, following in itertools.pairwise(instructions):
            operation, name = instruction.opname, instruction.argval
            is_write = _get_position(instruction) in targets or (
                following.opname == "LOAD_ATTR" and following.argval in _WRITE_METHODS
            )
            if operation in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"):
                self.assigned.add(name)
            elif operation in ("STORE_ATTR", "DELETE_ATTR"):
                self.assigned_attributes.add(name)
            elif operation == "IMPORT_NAME":
                self.imported.add(name)
            elif "LOAD_FAST" in operation and isinstance(name, tuple):
                self.read.update(name)
            elif operation.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_NAME")):
                (self.written if is_write else self.read).add(name)
            elif operation in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM") and not is_write:
                self.read_attributes.add(name)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self.add_code(constant)

    def is_write_only(self, name: str, value: object) -> bool:
        """Return True if `name` is a log or a counter, whose value cannot affect an action."""
        if isinstance(value, types.BuiltinMethodType):
            return value.__name__ in _WRITE_METHODS and isinstance(value.__self__, CONTAINER_TYPES)
        return name not in self.read and _is_builtin_data(value)

    def is_write_only_attribute(self, name: str, value: object) -> bool:
        reads_by_string = self.mentioned & {"getattr", "hasattr", "vars", "__dict__"}
        return name not in self.read_attributes and not reads_by_string and _is_builtin_data(value)


def _is_builtin_data(value: object) -> bool:
    """A method such as `append` or `update` of any other type could return the contents."""
    is_builtin = type(value).__module__ in ("builtins", "collections")
    return is_builtin and isinstance(value, (*CONTAINER_TYPES, *SCALAR_TYPES))


def _get_position(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    positions = instruction.positions
    return None if not positions or positions.col_offset is None else (positions.lineno, positions.col_offset)
