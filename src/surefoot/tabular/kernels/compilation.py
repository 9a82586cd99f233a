"""Tiered compilation of kernels with Numba, and their execution on several threads."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, cast

import numpy as np

#: Kernels are interpreted until the process has passed them this many array elements, which takes about as
#: long as importing Numba and loading its cache.
MAX_INTERPRETED_ELEMENTS = 300_000
#: Each thread gets at least this many nonzeros. With fewer, waking it takes longer than its work.
MIN_NONZEROS_PER_THREAD = 140_000


def compile_function[F: Callable[..., object]](function: F, *, reassociate: bool = False) -> F:
    """Compile `function` on its first call. It is cached on disk if any cache directory is writable."""
    import numba  # slow to import

    Kernel.interpreted_elements += MAX_INTERPRETED_ELEMENTS  # interpretation only served to avoid that import
    fastmath = {"reassoc", "contract"} if reassociate else False
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return cast(F, compiled)


class Kernel[**P, R]:
    """A function that is compiled once that pays off. Both tiers give bitwise identical results.

    With object arrays (of `Decimal`) it is always interpreted, so one definition serves every precision.
    """

    interpreted_elements = 0

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arrays = [argument for argument in args if isinstance(argument, np.ndarray)]
        if any(array.dtype.hasobject for array in arrays):
            return self._function(*args, **kwargs)
        if Kernel.interpreted_elements < MAX_INTERPRETED_ELEMENTS:
            Kernel.interpreted_elements += max(array.size for array in arrays)
        is_interpreted = Kernel.interpreted_elements < MAX_INTERPRETED_ELEMENTS
        return (self._function if is_interpreted else self._compiled)(*args, **kwargs)

    @functools.cached_property
    def _compiled(self) -> Callable[P, R]:
        return compile_function(self._function)


def map_ranges[**P, R](
    kernel: Callable[Concatenate[int, int, P], R],
    size: int,
    nonzero_count: int,
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[R]:
    """Call `kernel(begin, end, *args)` concurrently on ranges that partition `range(size)`.

    Numba's own default thread pool aborts the process if two threads use it at once, so it is not used.
    """
    if (count := nonzero_count // MIN_NONZEROS_PER_THREAD) > 1:
        count = min(count, _get_thread_count())
    if count <= 1:
        return [kernel(0, size, *args, **kwargs)]
    first, *others = itertools.pairwise(size * index // count for index in range(count + 1))
    executor = _get_executor(os.getpid())
    futures = [executor.submit(kernel, begin, end, *args, **kwargs) for begin, end in others]
    return [kernel(first[0], first[1], *args, **kwargs), *(future.result() for future in futures)]


def _get_thread_count() -> int:
    import numba

    return vars(numba.config)["NUMBA_NUM_THREADS"]


@functools.cache
def _get_executor(process_id: int) -> ThreadPoolExecutor:
    """Return the executor of this process. A forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(_get_thread_count())
