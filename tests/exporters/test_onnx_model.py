"""Exported models under ONNX Runtime, against `policy.act`."""

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from random_policies import BATCH_SIZE, SPACE_PAIRS, draw_masks, make_random_policy
from surefoot.policies.mixture import Component, Mixture

onnxruntime = pytest.importorskip("onnxruntime")


def assert_both_outputs_match(policy, obs, path, mask=None):
    noise = np.random.default_rng(1).normal(size=(BATCH_SIZE, policy.noise_size)).astype(np.float32)
    session = onnxruntime.InferenceSession(sf.export(policy, path, mask=mask is not None))
    inputs = get_observation_inputs(policy, obs) | {"noise": noise} | ({} if mask is None else {"mask": mask})
    expected_actions = {
        "action": policy.act(obs, noise=noise, mask=mask),
        "deterministic_action": policy.act(obs, deterministic=True, mask=mask),
    }
    for name, action in expected_actions.items():
        for leaf_path, spec, _ in policy.actions.leaves:
            (actual,) = session.run([".".join([name, *map(str, leaf_path.keys)])], inputs)
            expected = leaf_path.extract(action, name)
            assert np.ptp(expected) > 0
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.ptp(expected), strict=True)
            assert (actual.reshape(BATCH_SIZE, -1) >= spec.low).all()
            assert (actual.reshape(BATCH_SIZE, -1) <= spec.high).all()


def get_observation_inputs(policy, obs):
    return {".".join(["obs", *map(str, leaf.path)]): leaf.extract(obs) for leaf in policy.observations.leaves}


@pytest.mark.parametrize(("observation_space", "action_space"), SPACE_PAIRS)
def test_each_space_type(observation_space, action_space, tmp_path):
    policy, obs = make_random_policy(observation_space, action_space)
    assert_both_outputs_match(policy, obs, tmp_path / "unmasked.onnx")
    if not policy.actions.is_continuous:
        assert_both_outputs_match(policy, obs, tmp_path / "masked.onnx", draw_masks(policy.actions))


def test_memory(tmp_path):
    policy, obs = make_random_policy(*SPACE_PAIRS[0], history=3, recurrent_size=4)
    policy = policy.to_deterministic()
    session = onnxruntime.InferenceSession(sf.export(policy, tmp_path / "policy.onnx"))
    memory = np.zeros((20, policy.memory_size), np.float32)
    for batch in obs.reshape(-1, 20, 3):
        action, memory = session.run(["action", "next_memory"], {"obs": batch, "memory": memory})
        np.testing.assert_allclose(action, policy.act(batch), atol=1e-5)


def test_custom_network(tmp_path):
    def make_network(inputs, outputs, key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Lambda(lambda x: x.reshape(2, -1)),
                eqx.nn.Conv1d(2, 3, 2, padding=1, key=key),
                eqx.nn.Lambda(lambda x: jax.nn.silu(x).ravel()),
                eqx.nn.LayerNorm(12),
                eqx.nn.MLP(12, outputs, 8, 2, jax.nn.gelu, key=key),
            ]
        )

    policy, obs = make_random_policy(spaces.Box(0, 1, (6,)), spaces.Box(-1, 1, (2,)), make_network)
    assert_both_outputs_match(policy, obs, tmp_path / "policy.onnx")


def test_mixture(tmp_path):
    network, obs = make_random_policy(spaces.MultiDiscrete([2, 3]), spaces.Discrete(4))
    components = [
        Component("uniform"),
        Component("table", np.random.default_rng(0).dirichlet(np.ones(4), 6)),
        Component("network", network),
        Component("greedy", network),
    ]
    mixture = Mixture(network.observations, network.actions, components, [0.1, 0.5, 0.3, 0.1])
    assert_both_outputs_match(mixture, obs, tmp_path / "unmasked.onnx")
    mask = np.arange(4) != np.arange(BATCH_SIZE)[:, None] % 4
    assert_both_outputs_match(mixture, obs, tmp_path / "masked.onnx", mask.astype(np.int8))


def test_deterministic_policy_has_no_noise_input(tmp_path):
    policy, obs = make_random_policy(*SPACE_PAIRS[0])
    session = onnxruntime.InferenceSession(sf.export(policy.to_deterministic(), tmp_path / "policy.onnx"))
    (actual,) = session.run(None, {"obs": obs})
    np.testing.assert_allclose(actual, policy.act(obs, deterministic=True), atol=1e-5)
