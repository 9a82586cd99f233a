"""Conversion of OpenAI Gym's spaces to Gymnasium's, without importing Gym, and the keys of Dict spaces."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


def convert_space(space: Any) -> spaces.Space:
    """Return the Gymnasium equivalent of a Gym space, recognized by its class name and attributes.

    Any other value is returned unchanged. The subspaces of a Dict or Tuple are converted too.
    """
    if isinstance(space, spaces.Space):
        return space
    class_names = {cls.__name__ for cls in type(space).__mro__}

    def is_gym_space(class_name: str, attribute: str) -> bool:
        return class_name in class_names and hasattr(space, attribute)

    if is_gym_space("Box", "low"):
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        return spaces.Box(np.asarray(space.low, dtype), np.asarray(space.high, dtype), dtype=dtype.type)
    if is_gym_space("Discrete", "n"):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if is_gym_space("MultiDiscrete", "nvec"):
        return spaces.MultiDiscrete(space.nvec, start=getattr(space, "start", None))
    if is_gym_space("MultiBinary", "n"):
        return spaces.MultiBinary(space.n)
    if is_gym_space("Dict", "spaces"):
        return spaces.Dict([(key, convert_space(subspace)) for key, subspace in space.spaces.items()])
    if is_gym_space("Tuple", "spaces"):
        return spaces.Tuple(map(convert_space, space.spaces))
    return space


def describe_space(space: object) -> str:
    """Return `space` with its qualified class name, for an error message."""
    return f"{space} ({type(space).__module__}.{type(space).__qualname__})"


def normalize_key(key: object) -> Hashable:
    """Return the form of a Dict key that survives JSON. A key with no such form becomes its `str`."""
    if isinstance(key, tuple | list):
        return tuple(map(normalize_key, key))
    if isinstance(key, np.generic):
        return normalize_key(key.item())
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    return str(sorted(map(str, key)) if isinstance(key, frozenset) else key)


def get_item(container: Any, normalized_key: Hashable) -> Any:
    """Return the item of a dict or tuple whose key has the form `normalized_key`."""
    try:
        return container[normalized_key]
    except KeyError:
        if not isinstance(container, Mapping):
            raise
        return {normalize_key(key): value for key, value in container.items()}[normalized_key]
