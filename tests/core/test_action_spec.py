"""The scale and range of encoded actions."""

import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from small_runs import SMALL_SHAPE
from surefoot.core.action_spec import ActionSpec
from toy_envs import Aim


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Box(-1e10, 1e10, (1,)), {"steps": 5000}),
        (spaces.Box(-np.inf, np.inf, (1,), np.float16), SMALL_SHAPE | {"steps": 20_000}),
    ],
)
def test_training_finds_small_action_within_placeholder_bounds(space, options):
    run = sf.train(Aim, {}, env_kwargs={"action_space": space, "target": [0.5]}, **options)
    assert run.policy.act(0, deterministic=True).item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-1e9, 1e9, (1,)), [-1, 0, 1]),
        (spaces.Box(-1e8, 1e8, (1,)), [-1e8, 0, 1e8]),
        (spaces.Box(0, 1e10, (1,)), [0, 1, 2]),
        (spaces.Box(-1e12, 5, (1,), np.float64), [3, 4, 5]),
        (spaces.Box(-65504, 65504, (1,), np.float16), [-1, 0, 1]),
        (spaces.Box(-np.inf, np.inf, (1,), np.int32), [-1, 0, 1]),
        (spaces.Box(-np.inf, np.inf, (1,), np.int16), [-1, 0, 1]),
        (spaces.Box(0, 2**31 - 1, (1,), np.int32), [0, 1, 2]),
        # Bounds that give the true scale.
        (spaces.Box(-1e6, 1e6, (1,)), [-1e6, 0, 1e6]),
        (spaces.Box(0, 1e9, (1,)), [0, 5e8, 1e9]),
        (spaces.Box(5e9, 6e9, (1,), np.float64), [5e9, 5.5e9, 6e9]),
        (spaces.Box(0, 255, (1,), np.uint8), [0, 128, 255]),
    ],
)
def test_action_scale_and_range(space, expected):
    spec = ActionSpec.from_space(space)
    np.testing.assert_allclose(spec.decode(np.array([[-1.0], [0], [1]]))[:, 0], expected, atol=1e-6)
    bounds = np.array([space.low, space.high])
    np.testing.assert_array_equal(spec.decode(np.array([[-1e4], [1e4]])), bounds)
    np.testing.assert_allclose(spec.decode(spec.encode(bounds)), bounds, atol=1e-6)
