"""The keys under which the fields of a class are stored, declared apart from the fields' names."""

from collections.abc import Callable

_KEYS: dict[type, dict[str, str]] = {}


def stored_as[T: type](**keys: str) -> Callable[[T], T]:
    """Declare each field's key in checkpoints and policy files, as `field_name="key"`.

    A field can then be renamed freely. Changing a key changes the format, and needs a migration.
    """

    def register(cls: T) -> T:
        _KEYS[cls] = keys
        return cls

    return register


def get_stored_key(cls: type, field_name: str) -> str:
    """Return the declared key of a field. A user's or a library's class is stored by its field names."""
    if cls not in _KEYS and not cls.__module__.startswith("surefoot."):
        return field_name
    if field_name not in _KEYS.get(cls, {}):
        raise TypeError(f"{cls.__qualname__}.{field_name} is stored, so declare its key with @stored_as.")
    return _KEYS[cls][field_name]
