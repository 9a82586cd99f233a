"""The behaviour that network policies and mixtures share."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from random_policies import SPACE_PAIRS, TIMESTAMP, make_random_policy
from surefoot.policies.mixture import Component, Mixture
from surefoot.policies.normalization import compute_features

UNIT_BOX = spaces.Box(0, 1, (1,))


def test_act_ignores_axes_of_length_one():
    policy, obs = make_random_policy(UNIT_BOX, spaces.Box(-1, 1, (2,)))
    expected = policy.act(obs, True)
    np.testing.assert_allclose(policy.act(obs.item(0), True), expected[0], atol=1e-6, strict=True)
    np.testing.assert_array_equal(policy.act(obs[:, 0], True), expected, strict=True)

    policy, obs = make_random_policy(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (1, 2))), UNIT_BOX)
    action = policy.act({"a": obs["a"][:1], "b": obs["b"][0, 0]}, True)
    np.testing.assert_allclose(action, policy.act(obs, True)[0], atol=1e-6, strict=True)
    with pytest.raises(sf.BadInput, match="shape"):
        policy.act({"a": 0, "b": 0.5})


def test_policy_is_the_abstract_base_of_networks_and_mixtures():
    network, obs = make_random_policy(UNIT_BOX, spaces.Discrete(3))
    mixture = Mixture(network.observations, network.actions, [Component("network", network)])
    assert isinstance(network, sf.Policy) and isinstance(mixture, sf.Policy)
    with pytest.raises(TypeError, match="abstract"):
        sf.Policy(network.observations, network.actions)
    noise = np.random.default_rng(0).gumbel(size=(len(obs), 3))
    np.testing.assert_array_equal(mixture.act(obs, noise=noise), network.act(obs, noise=noise))
    with pytest.raises(sf.BadInput, match="seed"):
        Mixture(network.observations, network.actions, [Component("uniform")], seed=-1)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_deterministic_flag_is_stored(is_mixture, tmp_path):
    policy, obs = make_random_policy(UNIT_BOX, spaces.Discrete(3))
    if is_mixture:
        components = [Component("network", policy), Component("uniform")]
        policy = Mixture(policy.observations, policy.actions, components, [0.5, 0.5])
    policy.to_deterministic().save(tmp_path / "policy.safetensors")
    loaded = sf.load(tmp_path / "policy.safetensors")
    assert loaded.deterministic and loaded.to_stateful_policy().deterministic and not policy.deterministic
    assert loaded.sha256 == policy.to_deterministic().sha256 != policy.sha256
    assert b"deterministic" not in policy.to_bytes()
    np.testing.assert_array_equal(loaded.act(obs), policy.act(obs, deterministic=True))
    assert (policy.act(obs) != loaded.act(obs)).any()
    with pytest.raises(sf.BadInput, match="deterministic policy"):
        loaded.act(obs, noise=np.zeros(3))


def test_loading_and_acting_import_no_jax(tmp_path):
    network, obs = make_random_policy(spaces.Box(0, 255, (9, 9), np.uint8), spaces.Discrete(3))
    recurrent, _ = make_random_policy(UNIT_BOX, UNIT_BOX, history=2, recurrent_size=4)
    components = [Component("network", network), Component("uniform")]
    Mixture(network.observations, network.actions, components, [0.5, 0.5]).save(tmp_path / "mixture")
    recurrent.save(tmp_path / "recurrent")
    code = f"""
import sys, surefoot
print(surefoot.load("mixture").act({obs[0].tolist()}, True), surefoot.load("recurrent").act([0.5], True)[0])
assert not {{"jax", "equinox", "jaxtyping", "scipy", "numba"}} & set(sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()
    assert list(map(float, output)) == pytest.approx(
        [network.act(obs[0], True), recurrent.act([0.5], True)[0]]
    )


@pytest.mark.parametrize("observation_space", [SPACE_PAIRS[0][0], TIMESTAMP, spaces.Box(0, 1, (3, 9, 10))])
def test_one_observation_a_batch_and_the_equinox_network_agree(observation_space):
    policy, obs = make_random_policy(observation_space, spaces.Box(-9, 9, (2,)))
    actor, (weights, normalizer), obs = policy.actor, policy.parameters, obs[:5]
    features = compute_features(actor.observations, normalizer, actor.observations.pack([obs]))
    expected = 9 * jax.jit(jax.vmap(actor.flat_weights.unflatten(weights)))(features)[:, :2].clip(-1, 1)
    np.testing.assert_allclose(policy.act(obs, True), expected, atol=1e-4)
    np.testing.assert_allclose([policy.act(row, True) for row in obs], expected, atol=1e-4)
    with pytest.raises(sf.BadInput, match="is nan"):
        policy.act(obs[0] * np.nan)
