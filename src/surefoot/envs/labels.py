"""The user's names for a task and for the entries of its observations and actions."""

import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from surefoot.envs.instance import get_layers


class EnvLabels(NamedTuple):
    """An empty tuple means that the environment declares no names."""

    task: str | None = None
    observations: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()


def read_labels(env: object, name: str, user_factory: object) -> EnvLabels:
    """Read `metadata["name"]`, `observation_names` and `action_names`, as attributes or in `metadata`.

    Args:
        env: An open instance.
        name: The id, file reference or Python name by which the user gave it.
        user_factory: The class or function that made it, or None.
    """
    layers = get_layers(env)
    declared = _find_declared(layers, "name", search_attributes=False)
    observations, actions = (
        tuple(map(str, names)) if isinstance(names := _find_declared(layers, key), list | tuple) else ()
        for key in ("observation_names", "action_names")
    )
    task = declared if isinstance(declared, str) else _describe_task(layers, name, user_factory)
    return EnvLabels(task, observations, actions)


def _find_declared(layers: list[object], key: str, search_attributes: bool = True) -> object:
    """Return the outermost declaration. Attributes are read statically, as a proxy may forward any name."""
    for layer in layers:
        metadata = inspect.getattr_static(layer, "metadata", None)
        value = inspect.getattr_static(layer, key, None) if search_attributes else None
        if value is None and isinstance(metadata, Mapping):
            value = metadata.get(key)
        if value is not None:
            return value
    return None


def _describe_task(layers: list[object], name: str, user_factory: object) -> str:
    """A function's name, such as `make`, says nothing, so it is replaced by what it made and by its file."""
    file, _, attribute = name.rpartition(":")
    while isinstance(user_factory, functools.partial):
        user_factory = user_factory.func
    is_function = inspect.isfunction(user_factory) and user_factory.__name__ == attribute
    if not is_function:
        return attribute if file.endswith(".py") else name
    made = getattr(getattr(layers[-1], "spec", None), "id", None) or type(layers[-1]).__name__
    path = Path(file or inspect.getfile(user_factory))  # type: ignore[arg-type]
    return f"{made} ({path.name})" if path.suffix == ".py" else str(made)
