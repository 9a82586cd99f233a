"""Encoding of `env_kwargs` as TOML with their exact types.

A value that TOML cannot represent becomes a table with a `$type` key, such as `{"$type" = "tuple", ...}`.
"""

import base64
import datetime
import enum
from pathlib import Path

import numpy as np

from surefoot.core.errors import BadInput

TYPE_KEY = "$type"
MAX_ARRAY_BYTES = 2**20

_NATIVE_TYPES = (bool, int, float, str, datetime.date, datetime.datetime)
_COLLECTION_TYPES = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Unstored(enum.Enum):
    """The decoded form of a value that no file can hold. The caller must pass it again."""

    VALUE = enum.auto()


class _UnsupportedValue(TypeError):
    pass


def encode_arguments(arguments: dict[str, object]) -> dict[str, object]:
    """Encode each argument separately, so that an unsupported value does not discard the others."""
    encoded: dict[str, object] = {}
    for name, value in arguments.items():
        try:
            encoded[name] = _encode_value(value)
        except _UnsupportedValue, RecursionError:
            encoded[name] = {TYPE_KEY: "unstored"}
    return encoded


def decode_arguments(encoded: dict[str, object]) -> dict[str, object]:
    try:
        return {name: _decode_value(value) for name, value in encoded.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(f"env_kwargs has an invalid {TYPE_KEY} table: {error!r}") from None


def has_type_tags(encoded: object) -> bool:
    if isinstance(encoded, dict):
        return TYPE_KEY in encoded or any(map(has_type_tags, encoded.values()))
    return isinstance(encoded, list) and any(map(has_type_tags, encoded))


def _encode_value(value: object) -> object:
    # Types are compared exactly: a subclass, such as a named tuple or an enum, would decode as its base.
    if type(value) in _NATIVE_TYPES:
        return value
    if value is None:
        return {TYPE_KEY: "none"}
    if type(value) is list:
        return list(map(_encode_value, value))
    if type(value) is dict:
        # TOML writes nested tables after the other entries, which would reorder a dict that has both.
        entries = {key: _encode_value(item) for key, item in value.items()}
        is_table = [isinstance(item, dict) or has_type_tags(item) for item in entries.values()]
        if all(type(key) is str and key != TYPE_KEY for key in value) and is_table == sorted(is_table):
            return entries
        return {TYPE_KEY: "dict", "items": [[_encode_value(key), item] for key, item in entries.items()]}
    if isinstance(value, tuple | set | frozenset) and type(value) in _COLLECTION_TYPES.values():
        items = list(map(_encode_value, value))
        return {
            TYPE_KEY: type(value).__name__,
            "items": items if type(value) is tuple else sorted(items, key=repr),
        }
    if type(value) is range:
        return {TYPE_KEY: "range", "items": [value.start, value.stop, value.step]}
    if isinstance(value, Path):
        return {TYPE_KEY: "path", "value": str(value)}
    if type(value) is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biufcUSMm" and array.nbytes <= MAX_ARRAY_BYTES:
            return {
                TYPE_KEY: "array" if isinstance(value, np.ndarray) else "scalar",
                "dtype": array.dtype.str,
                "shape": list(array.shape),
                "base64": base64.b64encode(array.tobytes()).decode(),
            }
    raise _UnsupportedValue


def _decode_value(encoded: object) -> object:
    match encoded:
        case list():
            return list(map(_decode_value, encoded))
        case {"$type": "none"}:
            return None
        case {"$type": "unstored"}:
            return Unstored.VALUE
        case {"$type": "dict", "items": list(items)}:
            return {_decode_value(key): _decode_value(item) for key, item in items}
        case {"$type": "range", "items": list(items)}:
            return range(*items)
        case {"$type": "path", "value": str(text)}:
            return Path(text)
        case {
            "$type": "array" | "scalar" as tag,
            "dtype": str(dtype),
            "shape": list(shape),
            "base64": str(text),
        }:
            array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
            return array if tag == "array" else array[()]
        case {"$type": str(tag), "items": list(items)}:
            return _COLLECTION_TYPES[tag](map(_decode_value, items))
        case {"$type": tag}:
            raise KeyError(tag)
        case dict():
            return {key: _decode_value(item) for key, item in encoded.items()}
    return encoded
