"""A handle on one instance of a Python environment, which can be replaced by a new one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

from surefoot.core.errors import RunFailed, SurefootError
from surefoot.core.object_graph import RandomGenerator, select_generators, walk_objects

_CONSTRUCTION_ATTEMPTS = 4


class EnvInstance:
    """`make` builds a replacement, if there is a way to. `close` closes `env` only if it is `owned`."""

    def __init__(self, env: Any, make: Callable[[], Any] | None, owned: bool) -> None:
        self.env, self.make, self.owned = env, make, owned
        self.reset_count = 0

    @classmethod
    def create(cls, make: Callable[[], Any]) -> Self:
        return cls(_make_with_retries(make), make, owned=True)

    def rebuild(self) -> None:
        """Replace `env`. It is closed first, because some simulators allow one instance at a time."""
        if self.make is not None:
            self.close()
            # Where no replacement can be made, the next reset shows whether the old instance still works.
            with contextlib.suppress(SurefootError):
                self.env, self.owned, self.reset_count = _make_with_retries(self.make), True, 0

    def walk_objects(self) -> Iterator[object]:
        """Yield what `env` can reach, without the other copies that a shared registry leads to."""
        base = get_layers(self.env)[-1]
        return walk_objects(self.env, is_excluded=lambda item: type(item) is type(base) and item is not base)

    def find_generators(self) -> list[RandomGenerator]:
        return select_generators(self.walk_objects())

    def close(self) -> None:
        if self.owned:
            # The results are in by now, or another error is on its way; a failed close must hide neither.
            with contextlib.suppress(Exception):
                self.env.close()


def create_instances(make: Callable[[], Any], count: int) -> list[EnvInstance]:
    """Return `count` new instances, or as many as the simulator allows, as under a licence limit."""
    instances = []
    with contextlib.suppress(RunFailed):
        for _ in range(count):
            instances.append(EnvInstance.create(make))
    return instances


def get_layers(env: Any) -> list[Any]:
    """Return `env` and each environment that it wraps, from the outermost to the innermost."""
    layers = [env]
    while hasattr(inner := getattr(layers[-1], "__dict__", {}).get("env"), "step") and inner not in layers:
        layers.append(inner)
    return layers


def _make_with_retries(make: Callable[[], Any]) -> Any:
    for _ in range(_CONSTRUCTION_ATTEMPTS - 1):
        with contextlib.suppress(RunFailed):
            return make()
    return make()
