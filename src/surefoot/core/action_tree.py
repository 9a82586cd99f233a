"""The nesting of a Dict or Tuple action space: the path to each leaf, and the value that leaves make."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from gymnasium import spaces

from surefoot.core.errors import BadInput
from surefoot.core.spaces import convert_space, normalize_key


class ActionPath(msgspec.Struct, frozen=True):
    """The Dict keys and Tuple indices that lead to a leaf, and the type of the container at each depth."""

    keys: tuple[Any, ...] = msgspec.field(name="keys", default=())
    containers: tuple[Literal["dict", "tuple"], ...] = msgspec.field(name="containers", default=())

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "keys", normalize_key(self.keys))

    @property
    def label(self) -> str:
        return "".join(f"[{key!r}]" for key in self.keys)

    def extract(self, value: Any, name: str) -> Any:
        """Return this leaf of `value`, or None if a container on the path is None. `name` is for errors."""
        item = value
        try:
            for key in self.keys:
                item = None if item is None else item[key]
        except KeyError, IndexError, TypeError:
            raise BadInput(
                f"The action space has the part {self.label}, but the {name} is {value!r}."
            ) from None
        return item


def iterate_subspaces(
    space: spaces.Space, path: ActionPath | None = None
) -> Iterator[tuple[ActionPath, spaces.Space]]:
    """Yield each leaf of `space` with its path, in the space's order."""
    space, path = convert_space(space), path or ActionPath()
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    if not space.spaces:
        raise BadInput(f"The action space{path.label} is an empty {type(space).__name__}.")
    container: Literal["dict", "tuple"] = "dict" if isinstance(space, spaces.Dict) else "tuple"
    for key, subspace in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        if normalize_key(key) != key:
            raise BadInput(
                f"The action space has the key {key!r}, which a policy file cannot store. Use strings, "
                "numbers or tuples of them."
            )
        yield from iterate_subspaces(subspace, ActionPath((*path.keys, key), (*path.containers, container)))


def build_tree(paths: Sequence[ActionPath], leaves: Sequence[object], depth: int = 0) -> object:
    """Return the nested dicts and tuples that hold each of `leaves` at its path."""
    if depth == len(paths[0].keys):
        return leaves[0]
    groups: dict[Hashable, tuple[list[ActionPath], list[object]]] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        group_paths, group_leaves = groups.setdefault(path.keys[depth], ([], []))
        group_paths.append(path)
        group_leaves.append(leaf)
    children = {key: build_tree(*group, depth + 1) for key, group in groups.items()}
    return children if paths[0].containers[depth] == "dict" else tuple(children.values())
