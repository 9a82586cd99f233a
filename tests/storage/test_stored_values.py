"""Encoding of `env_kwargs` and arrays, and the sweep manifest's allocation of alpha."""

import collections
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from surefoot.core import tensor_file
from surefoot.storage.stored_values import Unstored, decode_arguments, encode_arguments
from surefoot.storage.sweep_manifest import SweepManifest


def test_env_kwargs_round_trip_with_their_types():
    values = {
        "hazards": [(2, 0)], "none": None, "set": {1, 2}, "keys": {(1, 2): [None], 3: 4.0},
        "array": np.arange(6, dtype=np.float32).reshape(2, 3), "scalar": np.float32(0.1), "flag": True,
        "reserved": {"$type": "none"}, "ordered": {"table": {"a": 1}, "number": 2}, "range": range(1, 9, 2),
        "rows": {"table": [{"a": 1}, {"a": 2}], "number": 2}, "path": Path("a/b"),
    }  # fmt: skip
    point = collections.namedtuple("Point", "x y")(1, 2)
    encoded = encode_arguments(values | {"point": point, "nested": [print]})
    decoded = decode_arguments(tomllib.loads(tomli_w.dumps(encoded)))
    assert decoded.pop("point") is decoded.pop("nested") is Unstored.VALUE
    assert {name: repr(x) for name, x in decoded.items()} == {name: repr(x) for name, x in values.items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3b11fnuz", "int4", "complex128"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_arrays_of_every_dtype_round_trip(dtype, shape):
    array = np.full(shape, 3).astype(dtype)
    data = tensor_file.encode_tensor_file("checkpoint", {"leaf": array}, {})
    with tensor_file.decode_tensor_file("checkpoint", data) as (arrays, _):
        assert (arrays["leaf"].dtype, arrays["leaf"].shape) == (array.dtype, shape)
        assert arrays["leaf"].tobytes() == array.tobytes()


def test_alpha_fractions_of_a_growing_sweep_sum_to_at_most_one():
    manifest = SweepManifest()
    for seed_count in range(4, 400):
        manifest.allocate_alpha([f"seed={seed}" for seed in range(seed_count)])
    assert manifest.alpha_fractions["seed=0"] == pytest.approx(0.2)
    assert 0.99 < sum(manifest.alpha_fractions.values()) <= 1
