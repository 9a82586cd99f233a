"""The schema of policy files."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces

import surefoot as sf
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.inference.policy_file import (
    MixtureSpec,
    NetworkFingerprint,
    StoredMixture,
    StoredNetwork,
    decode_policy_file,
    encode_policy_file,
)
from surefoot.policies.decoding import decode_policy
from surefoot.policies.neural import Actor, NetworkPolicy, PolicySpec

UNIT_BOX = spaces.Box(0, 1, (1,))


def test_format_1_policy_keeps_its_action_scale_and_sha256():
    stored = Path(__file__).parents[1] / "stored" / "format-1" / "policy.safetensors"
    assert sf.load(stored).to_bytes() == stored.read_bytes()
    # Format 1 has no placeholder bounds, so [-1, 1] maps linearly to the bounds.
    actions = ActionSpec("box", (1,), "float32", (-1e10,), (1e10,))
    actor = Actor(PolicySpec(ObservationSpec.from_space(UNIT_BOX), actions, (4,), 1.0, 0))
    data = NetworkPolicy(actor, actor.initial_parameters).to_bytes()
    assert b"placeholder" not in data
    assert decode_policy(data).act([0.0], noise=[0.5]).item() == pytest.approx(5e9)


OBSERVATIONS = ObservationSpec.from_space(spaces.Discrete(2, start=1))
STORED_OBSERVATIONS = {
    "parts": [
        {"path": [], "kind": "category", "shape": [], "dtype": "int64", "categories": [2], "origin": [1.0]}
    ]
}


def read_file(data):
    """Return the names of the arrays, and the description as JSON text, whose key order is significant."""
    arrays = safetensors.numpy.load(data)
    description = json.loads(arrays.pop("description").tobytes())
    return set(arrays), json.dumps(description)


def create_network():
    actions = ActionSpec.from_space(spaces.Box(-1e10, 1e10, (1,)))
    spec = PolicySpec(OBSERVATIONS, actions, None, 0.5, 7, NetworkFingerprint(2, (1.5,)))
    return StoredNetwork(spec, {"head.bias": np.ones(2, np.float32)}, np.zeros(1), np.ones(1))


def test_network_file_keys():
    actions = {"space": "box", "shape": [1], "dtype": "float32", "low": [-1e10], "high": [1e10]}
    expected = {
        "observations": STORED_OBSERVATIONS,
        "actions": actions | {"placeholder_low_indices": [0], "placeholder_high_indices": [0]},
        "hidden_sizes": None,
        "initial_noise": 0.5,
        "seed": 7,
        "network_fingerprint": {"weight_count": 2, "outputs": [1.5]},
    }
    assert read_file(encode_policy_file(create_network())) == (
        {"network.head.bias", "scaling.mean", "scaling.gain"},
        json.dumps({"format_version": 1, "blueprint": expected}),
    )


def test_mixture_file_keys_and_round_trip():
    kinds, weights = ["uniform", "table", "function", "greedy"], [0.1, 0.2, 0.3, 0.4]
    spec = MixtureSpec(OBSERVATIONS, ActionSpec.from_space(spaces.Discrete(2)), kinds, weights)
    data = encode_policy_file(StoredMixture(spec, [None, np.eye(2), None, create_network()]))
    actions = {"space": "discrete", "shape": [], "dtype": "int64", "low": [0.0], "high": [1.0]}
    expected = {"observations": STORED_OBSERVATIONS, "actions": actions, "kinds": kinds, "weights": weights}
    assert read_file(data) == (
        {"component.1", "component.3"},
        json.dumps({"format_version": 1, "mixture": expected}),
    )
    assert encode_policy_file(decode_policy_file(data)) == data
    with pytest.raises(sf.BadInput, match="damaged"):
        decode_policy_file(encode_policy_file(StoredMixture(spec, [None] * 4)))
