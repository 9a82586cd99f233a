"""ONNX export of less common layers and data types."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from random_policies import BATCH_SIZE, make_random_policy

ACTION_SPACE = spaces.Box(-1, 1, (2,))


def assert_export_matches_policy(policy, obs, path, noise_scale=1):
    onnxruntime = pytest.importorskip("onnxruntime")
    noise = noise_scale * np.random.default_rng(0).standard_normal(
        (BATCH_SIZE, policy.noise_size), np.float32
    )
    session = onnxruntime.InferenceSession(sf.export(policy, path))
    expected = policy.act(obs, noise=noise)
    assert expected.min() < expected.max()
    (actual,) = session.run(["action"], {"obs": obs, "noise": noise})
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5, start=2, dtype=np.int32),
        spaces.MultiDiscrete([2, 3], dtype=np.int32),
        spaces.MultiDiscrete([2, 3], dtype=np.uint8),
        spaces.Box(2000, 2010, (2,), np.int32),
    ],
)
def test_observation_input_has_the_dtype_of_its_space(space, tmp_path):
    policy, obs = make_random_policy(space, ACTION_SPACE)
    assert_export_matches_policy(policy, obs.astype(space.dtype), tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    "space", [spaces.Box(-1e10, 1e10, (2,)), spaces.Box(-np.inf, np.inf, (2,), np.int32)]
)
def test_actions_with_placeholder_bounds(space, tmp_path):
    policy, obs = make_random_policy(spaces.Box(0, 1, (2,)), space)
    assert_export_matches_policy(policy, obs, tmp_path / "small.onnx")
    assert_export_matches_policy(policy, obs, tmp_path / "saturated.onnx", noise_scale=1e6)


def pool_with_dilation(image):
    return jax.lax.reduce_window(
        image, jnp.inf, jax.lax.min, (1, 2, 2), (1, 3, 1), "SAME", (1, 2, 1), (1, 1, 2)
    )


def test_pooling_layers(tmp_path):
    layers = [
        eqx.nn.MaxPool2d(3, 2, padding=1),
        eqx.nn.AvgPool2d((2, 3), 2, use_ceil=True),
        eqx.nn.AdaptiveMaxPool2d(2),
        pool_with_dilation,
    ]

    def apply_pooling(features):
        return jnp.concatenate([layer(features.reshape(2, 5, 6)).ravel() for layer in layers])

    def make_network(inputs, outputs, key):
        width = apply_pooling(jnp.zeros(inputs)).size
        return eqx.nn.Sequential([eqx.nn.Lambda(apply_pooling), eqx.nn.Linear(width, outputs, key=key)])

    policy, obs = make_random_policy(spaces.Box(0, 1, (60,)), ACTION_SPACE, make_network)
    assert_export_matches_policy(policy, obs, tmp_path / "policy.onnx")


def test_unsupported_primitive_is_named(tmp_path):
    def make_network(inputs, outputs, key):
        return eqx.nn.Sequential([eqx.nn.Lambda(jnp.sort), eqx.nn.Linear(inputs, outputs, key=key)])

    policy, _ = make_random_policy(spaces.Box(0, 1, (2,)), ACTION_SPACE, make_network)
    with pytest.raises(sf.BadInput, match="JAX's 'sort'"):
        sf.export(policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())
