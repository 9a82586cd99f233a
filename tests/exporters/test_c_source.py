"""Exported C files, against `policy.act`."""

import json
import re
import subprocess

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from compiled_policies import COMPILER, FLAGS, CompiledPolicy
from random_policies import SPACE_PAIRS, draw_masks, flatten_rows, make_random_policy
from surefoot.exporters.c_source import escape_comment
from surefoot.policies.mixture import Component, Mixture

ROW_COUNT = 40


def assert_matches_act(policy, obs, path, mask=None):
    """Step through the rows of `obs` as two episodes."""
    compiled = CompiledPolicy(sf.export(policy, path, mask=mask is not None), policy)
    entry_point = "policy_act_double" if "policy_act_double" in path.read_text() else "policy_act"
    observations = flatten_rows([leaf.extract(obs) for leaf in policy.observations.leaves])
    noises = np.random.default_rng(1).normal(size=(ROW_COUNT, policy.noise_size))
    expected, actual = [], []
    for row in range(ROW_COUNT):
        if policy.has_memory and row % (ROW_COUNT // 2) == 0:
            policy.reset(), compiled.reset()
        inputs = {
            "mask": None if mask is None else mask[row],
            "noise": None if policy.deterministic else noises[row],
        }
        action = policy.act(jax.tree.map(lambda array, row=row: array[row], obs), **inputs)
        parts = [path.extract(action, "action") for path, _, _ in policy.actions.leaves]
        expected.append(np.concatenate(parts, axis=None))
        status, values = compiled.act(observations[row], **inputs, entry_point=entry_point)
        assert status == 0
        actual.append(values)
    low, high = (
        np.concatenate([getattr(spec, name) for _, spec, _ in policy.actions.leaves])
        for name in ("low", "high")
    )
    action_range = np.where(high - low < 1e9, high - low, np.ptp(expected, axis=0))
    assert np.ptp(expected, axis=0).any()
    assert (np.abs(np.subtract(actual, expected)) <= 1e-5 * action_range).all()
    assert (np.float64(actual) >= low).all() and (np.float64(actual) <= high).all()
    return compiled


@pytest.mark.parametrize(("observation_space", "action_space"), SPACE_PAIRS)
def test_each_space_type(observation_space, action_space, tmp_path):
    policy, obs = make_random_policy(observation_space, action_space)
    assert_matches_act(policy, obs, tmp_path / "policy.c", draw_masks(policy.actions))


@pytest.mark.parametrize(
    ("pair_index", "memory"), [(0, {"history": 3}), (-1, {"history": 2, "recurrent_size": 4})]
)
def test_memory(pair_index, memory, tmp_path):
    policy, obs = make_random_policy(*SPACE_PAIRS[pair_index], **memory)
    compiled = assert_matches_act(policy.to_deterministic(), obs, tmp_path / "policy.c")
    state = compiled.state.copy()
    assert compiled.act(np.full(policy.observations.size, np.nan))[0] == 1
    np.testing.assert_array_equal(compiled.state, state)


def test_mixtures(tmp_path):
    network, obs = make_random_policy(spaces.MultiDiscrete([2, 3]), spaces.Discrete(4))
    table = np.random.default_rng(0).dirichlet(np.ones(4), 6)
    components = [
        Component("uniform"),
        Component("table", table),
        *(Component(x, network) for x in ("network", "greedy")),
    ]
    mixture = Mixture(network.observations, network.actions, components, [0.1, 0.5, 0.3, 0.1])
    assert_matches_act(mixture, obs, tmp_path / "discrete.c", draw_masks(mixture.actions))

    network, obs = make_random_policy(*SPACE_PAIRS[0])
    components = [
        Component("uniform"),
        Component("network", network),
        Component("network", network.to_deterministic()),
    ]
    mixture = Mixture(network.observations, network.actions, components, [0.2, 0.5, 0.3])
    assert_matches_act(mixture, obs, tmp_path / "box.c")


def test_user_network(tmp_path):
    def make_network(inputs, outputs, key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Lambda(lambda x: x.reshape(2, -1)),
                eqx.nn.Conv1d(2, 4, 2, padding=1, groups=2, key=key),
                eqx.nn.MaxPool1d(2, padding=1),
                eqx.nn.Lambda(lambda x: jax.nn.silu(x).ravel()),
                eqx.nn.LayerNorm(20),
                eqx.nn.MLP(20, outputs, 8, 1, jax.nn.gelu, key=key),
            ]
        )

    policy, obs = make_random_policy(spaces.Box(0, 1, (6,)), spaces.Box(-1, 1, (2,)), make_network)
    assert_matches_act(policy.to_deterministic(), obs, tmp_path / "policy.c")


def test_deterministic_box_policy_has_the_documented_entry_point_and_allocates_nothing(tmp_path):
    policy, obs = make_random_policy(*SPACE_PAIRS[0])
    compiled = assert_matches_act(policy.to_deterministic(), obs, tmp_path / "policy.c")
    source = (tmp_path / "policy.c").read_text()
    assert "\nint policy_act(const float *observation, float *action);" in source
    assert re.findall(r"^#include .*", source, re.MULTILINE) == ["#include <math.h>"]
    subprocess.run([COMPILER, *FLAGS, "-c", "policy.c"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["nm", "policy.o"], cwd=tmp_path, text=True).splitlines()
    # No undefined symbol, such as malloc, and no writable data.
    assert {line.split()[-2] for line in symbols if "stack_chk" not in line} <= set("TtRr")
    for value in (np.nan, np.inf, -np.inf):
        status, action = compiled.act([0, value, 0])
        assert status == 1 and np.isnan(action).all()
    assert compiled.act([0, 3e38, 0])[0] == 0
    assert compiled.library.policy_act(None, None) == 5


def test_invalid_inputs_are_refused(tmp_path):
    policy, _ = make_random_policy(spaces.Discrete(5, start=-2), spaces.Discrete(3, start=4))
    compiled = CompiledPolicy(sf.export(policy, tmp_path / "policy.c", mask=True), policy, "-O0")
    mask, noise = [0, 1, 0], np.zeros(3)
    assert compiled.act([-2], mask, noise) == (0, 5)
    assert [compiled.act([value], mask, noise)[0] for value in (-3, 3, 0.5)] == [1, 1, 1]
    assert compiled.act([0], [0, 0, 0], noise)[0] == 2
    assert compiled.act([0], mask, [0, np.nan, 0])[0] == 3


def test_keys_cannot_end_the_header_comment(tmp_path):
    key = "*/ #error injected /* ??/\n\\"
    policy, _ = make_random_policy(
        spaces.Dict({key: spaces.Discrete(2)}), spaces.Dict({key: spaces.Discrete(2)})
    )
    CompiledPolicy(sf.export(policy, tmp_path / "policy.c"), policy, "-O0")


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.text("*/?\\\n\r\0 a\u202e\U000e0001é"))
def test_escaped_text_stays_in_a_comment_and_json_keeps_its_value(text):
    escaped = escape_comment(text)
    assert escaped.isprintable() and not re.search(r"\*/|/\*|\?\?", escaped)
    assert json.loads(escape_comment(json.dumps(text))) == text


@pytest.mark.parametrize("name", ["policy.h", "policy", "policy.onnx.txt"])
def test_unknown_extension_is_refused(name, tmp_path):
    with pytest.raises(sf.BadInput, match=r"must be \.onnx or \.c"):
        sf.export(make_random_policy(*SPACE_PAIRS[0])[0], tmp_path / name)
    assert not list(tmp_path.iterdir())
