"""References to the variables outside any object in which a callable can keep memory."""

import enum
from typing import NamedTuple


class _Sentinel(enum.Enum):
    UNDEFINED = enum.auto()


#: The value of a variable that is not defined. It keeps its identity in a deep copy.
UNDEFINED = _Sentinel.UNDEFINED


class Variable(NamedTuple):
    """A closure cell, or a variable of a module, class or function. `copy.deepcopy` copies none of these."""

    owner: object  # a dict of globals, or an object with the attribute `name`
    name: str

    def get_value(self) -> object:
        owner, name = self
        if isinstance(owner, dict):
            return owner.get(name, UNDEFINED)
        if isinstance(owner, type):
            return vars(owner).get(name, UNDEFINED)
        try:
            return getattr(owner, name)
        except ValueError:  # an empty cell
            return UNDEFINED

    def set_value(self, value: object) -> None:
        owner, name = self
        if isinstance(owner, dict):
            if value is UNDEFINED:
                owner.pop(name, None)
            else:
                owner[name] = value
        elif value is not UNDEFINED:
            setattr(owner, name, value)
        elif self.get_value() is not UNDEFINED:
            delattr(owner, name)
