"""From an id, a file reference, a class or a function to an instance. Workers import this, without JAX."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym

from surefoot.core.errors import BadInput, RunFailed, make_unknown_name_error
from surefoot.envs.reward_cost import add_error_context


def is_factory(target: Any) -> bool:
    return inspect.isclass(target) or (callable(target) and not hasattr(target, "step"))


def make_env(name: str, factory: Callable[..., Any], env_kwargs: dict[str, Any]) -> Any:
    """Call `factory`, and raise its errors as Surefoot's."""
    try:
        return factory(**env_kwargs)
    except (TypeError, gym.error.Error) as error:
        raise BadInput(f"Cannot make {name} with env_kwargs={env_kwargs}: {error}") from error
    except (Exception, SystemExit) as error:
        raise add_error_context(error, f"Making {name}") from error


def import_id_module(name: str) -> str:
    """Import the module of `[module:]Id`, and return the id."""
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise BadInput(f"Cannot import the module of {name!r}: {error}") from error
    return env_id


def resolve_registered_id(
    name: str, env_kwargs: dict[str, Any], other_ids: Iterable[str]
) -> tuple[Callable[..., Any], int | None, dict[str, Any]]:
    """Return the factory of `[module:]Id`, the time limit that Surefoot is to apply, and its arguments."""
    env_id = import_id_module(name)
    if env_id not in gym.registry:
        hint = " A file needs the name in it too, as in file.py:MyEnv." if name.endswith(".py") else ""
        raise BadInput(f"{make_unknown_name_error('environment', env_id, [*other_ids, *gym.registry])}{hint}")
    # The spec travels to workers, where the id may not be registered.
    spec = gym.spec(env_id)
    make = functools.partial(gym.make, spec, disable_env_checker=True)
    if spec.additional_wrappers:
        return make, None, env_kwargs
    # Gymnasium's own time limit cannot pass on a six-value step.
    time_limit = env_kwargs.get("max_episode_steps") or spec.max_episode_steps
    return make, None if time_limit == -1 else time_limit, {**env_kwargs, "max_episode_steps": -1}


class FileReference:
    """`file.py:name`. Each process that calls it imports the file for itself."""

    def __init__(self, reference: str) -> None:
        path, _, self._attribute = reference.rpartition(":")
        self._path = Path(path).expanduser().resolve()

    def __call__(self, **env_kwargs: Any) -> Any:
        return self.load()(**env_kwargs)

    def load(self) -> Any:
        if not self._path.is_file():
            raise BadInput(f"The file {self._path} does not exist.")
        module = _import_file(self._path, self._path.stat().st_mtime_ns)
        if not hasattr(module, self._attribute):
            names = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
            raise make_unknown_name_error(f"name in {self._path.name}", self._attribute, names)
        return getattr(module, self._attribute)


@functools.cache
def _import_file(path: Path, modified_ns: int) -> Any:
    spec = importlib.util.spec_from_file_location(f"_surefoot_{path.stem}_{abs(hash(path))}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # as for a script, its neighbours can be imported
        sys.path.append(str(path.parent))
    try:
        # Python's bytecode cache misses an edit that keeps the file's size and its second of modification.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as error:
        raise RunFailed(f"Importing {path} called sys.exit({error.code!r}).") from error
    except Exception as error:
        raise BadInput(f"Importing {path} raised {type(error).__name__}: {error}") from error
    return module
