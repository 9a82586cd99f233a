"""Calling a jitted function on batches of any size with few compilations."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

#: A batch above 2 ** 12 rows is padded to a multiple of that size instead of to a power of two.
_MAX_PADDING_EXPONENT = 12


def call_with_padding(
    function: Callable[..., jax.Array],
    parameters: object,
    inputs: Sequence[np.ndarray | None],
    min_batch_size: int = 1,
) -> np.ndarray:
    """Return `function(parameters, *inputs)`, with the batch axis padded to a power of two for the call.

    JAX compiles `function` once for each batch size. The first of `inputs` must not be None.
    """
    assert inputs[0] is not None
    row_count = len(inputs[0])
    multiple = max(2 ** min((row_count - 1).bit_length(), _MAX_PADDING_EXPONENT), min_batch_size)
    if padding := -row_count % multiple:
        inputs = [x if x is None else np.concatenate([x, np.repeat(x[:1], padding, axis=0)]) for x in inputs]
    return np.asarray(function(parameters, *inputs))[:row_count]
