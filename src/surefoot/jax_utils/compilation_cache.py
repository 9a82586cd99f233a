"""Recovery from damaged entries in JAX's persistent compilation cache."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import jax
import wrapt


def enable_damaged_entry_removal() -> None:
    """Make JAX delete a cache entry that it cannot load, so that the recompiled program replaces it.

    JAX writes entries non-atomically and never overwrites one, so an entry truncated by a full disk would
    cause a warning and a compilation in every later run. JAX has no public hook for this.
    """
    with contextlib.suppress(ImportError, AttributeError):  # a JAX without this function keeps its warning
        wrapt.wrap_function_wrapper("jax._src.compilation_cache", "get_executable_and_time", _read_or_remove)


def _read_or_remove(
    read_entry: Callable[..., object], instance: None, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    try:
        return read_entry(*args, **kwargs)
    except Exception:
        cache_key = args[0] if args else kwargs["cache_key"]
        with contextlib.suppress(OSError):
            Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
            return None, None  # a cache miss
        raise
