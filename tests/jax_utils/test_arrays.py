"""Array helpers that run both in NumPy and compiled."""

import jax
import numpy as np
import pytest

from surefoot.jax_utils.arrays import accumulate_segments


@pytest.mark.parametrize("accumulate", [accumulate_segments, jax.jit(accumulate_segments)])
@pytest.mark.parametrize("end_probability", [0, 0.02, 0.3, 1])
def test_segment_sums_equal_a_plain_loop_bitwise(accumulate, end_probability):
    rng = np.random.default_rng(0)
    initial, *increments = np.float32(
        rng.normal(size=(201, 3, 2)) * 10.0 ** rng.integers(20, size=(201, 3, 2))
    )
    increments[50][1, 0], ended = np.nan, rng.random((200, 3)) < end_probability
    expected = [initial]
    for increment, has_ended in zip(increments, ended, strict=True):
        expected.append(np.where(has_ended[:, None], 0, expected[-1] + increment))
    np.testing.assert_array_equal(accumulate(initial, np.array(increments), ended), expected)
