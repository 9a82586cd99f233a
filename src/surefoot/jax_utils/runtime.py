"""JAX's options, and background execution. An option that the user has set is never changed."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import platformdirs
from jaxtyping import PyTree

from surefoot.jax_utils.arrays import is_traced
from surefoot.jax_utils.compilation_cache import enable_damaged_entry_removal
from surefoot.jax_utils.sharding import get_mesh

MAX_CACHE_BYTES = 2**30
MIN_CACHED_COMPILE_SECONDS = 0.05
# JAX's own defaults for the options that Surefoot sets.
_JAX_DEFAULTS = {
    "jax_cpu_enable_async_dispatch": True,
    "jax_compilation_cache_dir": None,
    "jax_compilation_cache_max_size": -1,
    "jax_persistent_cache_min_compile_time_secs": 1.0,
}
# Options that change results. The others describe one machine.
_PORTABLE_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)

type JaxOptions = dict[str, bool | int | float | str | None]


@functools.cache
def configure_jax() -> None:
    """Set Surefoot's defaults for the JAX options that the user has not set."""
    # Otherwise JAX runs CPU programs on its thread pool, where a loop of small steps migrates between cores
    # and takes nearly twice as long. It applies if JAX has not run yet, and does not change results.
    _set_default("jax_cpu_enable_async_dispatch", False)
    enable_damaged_entry_removal()
    if _is_unset("jax_compilation_cache_dir") and jax.config.values["jax_enable_compilation_cache"]:
        cache_directory = platformdirs.user_cache_path("surefoot") / "programs"
        with contextlib.suppress(OSError):  # without a cache, programs are compiled in every process
            cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            _set_default("jax_compilation_cache_dir", str(cache_directory))
            _set_default("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
            _set_default("jax_persistent_cache_min_compile_time_secs", MIN_CACHED_COMPILE_SECONDS)


def get_jax_options(portable_only: bool) -> JaxOptions:
    """Return this process's JAX options, or with `portable_only` those that apply on another machine."""
    return {
        name: value
        for name, value in jax.config.values.items()
        if isinstance(value, int | float | str | None) and (name in _PORTABLE_OPTIONS or not portable_only)
    }


def set_jax_options(options: JaxOptions) -> None:
    """Apply `options` from another process. Call it before JAX runs anything."""
    current = jax.config.values
    for name, value in options.items():
        if current.get(name, value) != value:
            jax.config.update(name, value)


def _is_unset(name: str) -> bool:
    return name.upper() not in os.environ and jax.config.values[name] == _JAX_DEFAULTS[name]


def _set_default(name: str, value: object) -> None:
    if _is_unset(name):
        jax.config.update(name, value)


class BackgroundExecutor:
    """One worker thread. Under a trace, or on a mesh, where calls must be ordered, it is synchronous."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)

    def submit[Result](self, function: Callable[..., Result], *arguments: object) -> Future[Result] | Result:
        if is_traced(arguments) or get_mesh():
            return function(*arguments)
        return self._pool.submit(function, *arguments)

    def close(self) -> None:
        self._pool.shutdown()


def resolve_futures(tree: PyTree) -> PyTree:
    """Replace each `Future` in `tree` by its result."""
    return jax.tree.map(lambda leaf: leaf.result() if isinstance(leaf, Future) else leaf, tree)
