"""`jax.jit` with less start-up: runs in one process share programs, and a short run's are not optimized."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from surefoot.jax_utils import sharding
from surefoot.jax_utils.arrays import is_on_accelerator, is_traced
from surefoot.jax_utils.program_key import share_by_program_key

MAX_NUMPY_ELEMENTS = 2**14
# Without LLVM's optimizations, a CPU program compiles in half the time and runs about four times slower.
# That saves time up to about twice this many activations (steps times the networks' inputs and hidden units).
MAX_UNOPTIMIZED_ACTIVATIONS = 1_500_000
_OPTIMIZATION_FLAG = "xla_backend_optimization_level"

_is_optimized = contextvars.ContextVar("is_optimized", default=True)


@contextlib.contextmanager
def select_optimization_level(activation_count: int) -> Iterator[None]:
    """Select the level of each `CompiledFunction` that is created in this context, unless the user set one.

    The level changes rounding, so `activation_count` must follow from a run's settings and not from timing.
    """
    is_set_by_user = (
        _OPTIMIZATION_FLAG in os.environ.get("XLA_FLAGS", "")
        or jax.config.values["jax_optimization_level"] != "UNKNOWN"
    )
    token = _is_optimized.set(
        activation_count > MAX_UNOPTIMIZED_ACTIVATIONS or is_on_accelerator() or is_set_by_user
    )
    try:
        yield
    finally:
        _is_optimized.reset(token)


class CompiledFunction:
    """Runs `function` on the current mesh. Functions with equal `get_program_key` share their programs.

    Under a trace it becomes part of the caller's program.

    Args:
        function: A pure function, or a method whose instance does not change after the first call.
        static: The indices of its static arguments.
        is_64_bit: JAX's mode for `function`, whatever the mode of its caller or of the user.
    """

    untraced_attributes = ("_jitted",)

    def __init__(
        self, function: Callable[..., PyTree], static: tuple[int, ...] = (), is_64_bit: bool = False
    ) -> None:
        self.function, self.static = function, static
        self.compiler_options = None if _is_optimized.get() else {_OPTIMIZATION_FLAG: 0}
        self._is_64_bit = is_64_bit

    def __call__(self, *arguments: PyTree) -> PyTree:
        with jax.enable_x64(self._is_64_bit):
            if is_traced(arguments):
                return jax.jit(self.function, static_argnums=self.static)(*arguments)
            return self._jitted(sharding.get_mesh(), *arguments)

    @functools.cached_property
    def _jitted(self) -> Callable[..., PyTree]:
        # The key is taken at the first call, when the method's instance is fully constructed.
        return _jit(self)


def jit_if_large(function: Callable[..., PyTree], static: tuple[int, ...] = ()) -> Callable[..., PyTree]:
    """Like `CompiledFunction`, but on a CPU small arguments are passed to `function` as NumPy arrays.

    Each shape would take 0.1 to 0.3 s to compile, and NumPy takes about a millisecond. `function` must get
    its array module from `get_namespace`. It runs in 64-bit mode.
    """
    compiled = CompiledFunction(function, static, is_64_bit=True)

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        leaves = jax.tree.leaves([x for index, x in enumerate(arguments) if index not in static])
        if is_traced(leaves):
            return function(*arguments)
        max_size = max(math.prod(np.shape(leaf)) for leaf in leaves)
        if max_size > MAX_NUMPY_ELEMENTS or is_on_accelerator() or sharding.get_mesh():
            return compiled(*arguments)
        with np.errstate(all="ignore"):  # as in JAX
            return function(
                *(x if index in static else jax.tree.map(np.asarray, x) for index, x in enumerate(arguments))
            )

    return call


@share_by_program_key
def _jit(compiled: CompiledFunction) -> Callable[..., PyTree]:
    return jax.jit(
        sharding.replicate_outputs(compiled.function),
        static_argnums=(0, *(1 + index for index in compiled.static)),
        compiler_options=compiled.compiler_options,
    )
