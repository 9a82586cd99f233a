"""Dict and Tuple action spaces."""

import enum

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from memory_envs import CompiledPumps, Pumps, compute_pump_reward
from random_policies import SPACE_PAIRS, make_random_policy
from surefoot.core.action_spec import ActionSpec

UNIT_BOX = spaces.Box(0, 1, (1,))
STRUCTURED_SPACES = [
    SPACE_PAIRS[-1][1],
    spaces.Tuple([spaces.Box(2, 3, (2, 2)), spaces.Dict({1: spaces.Box(0, 0.1, (), np.float64)})]),
    spaces.Dict({("agent", 0): spaces.MultiDiscrete([[2, 3]]), ("agent", 1): spaces.Discrete(4, start=7)}),
]


@pytest.mark.parametrize("space", STRUCTURED_SPACES)
def test_actions_are_elements_of_the_space_after_loading(space, tmp_path):
    policy, obs = make_random_policy(UNIT_BOX, space)
    policy.save(tmp_path / "policy.safetensors")
    policy = sf.load(tmp_path / "policy.safetensors", seed=0)
    assert all(space.contains(policy.act(row)) for row in obs[:30])
    assert gym.vector.utils.batch_space(space, len(obs)).contains(policy.act(obs))

    space.seed(0)
    spec, samples = policy.actions, [space.sample() for _ in range(20)]
    restored = spec.to_elements(spec.decode(spec.encode(spec.validate_actions(samples))))
    for actual, expected in zip(restored, samples, strict=True):
        np.testing.assert_allclose(spaces.flatten(space, actual), spaces.flatten(space, expected), rtol=1e-6)


def test_masks_in_the_structure_of_the_space():
    policy, obs = make_random_policy(UNIT_BOX, Pumps.action_space)
    actions = policy.act(obs, mask={"pump": [0, 1, 1], "settings": (None, np.arange(len(obs))[:, None] % 2)})
    assert set(actions["pump"]) == {6, 7}
    np.testing.assert_array_equal(actions["settings"][1][:, 0], np.arange(len(obs)) % 2)
    for mask, message in [
        ({"pump": [1, 1, 1]}, "settings"),
        ([1, 1], "shape"),
        ([0, 0, 0, 1, 1], "no action"),
    ]:
        with pytest.raises(sf.BadInput, match=message):
            policy.act(obs[0], mask=mask)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(a=spaces.Tuple([])), r"\['a'\] is an empty Tuple"),
        (spaces.Dict({enum.Enum("Key", "a").a: UNIT_BOX}), "cannot store"),
        (spaces.Tuple([spaces.Text(3)]), "not supported"),
    ],
)
def test_unsupported_spaces_are_refused(space, message):
    with pytest.raises(sf.BadInput, match=message):
        ActionSpec.from_space(space)


@pytest.mark.parametrize("env", [Pumps, gym.vector.SyncVectorEnv([Pumps] * 2), CompiledPumps()])
def test_each_form_of_environment_and_its_cost_function_get_the_structure(env):
    certificate = sf.certify(
        lambda obs: {"pump": 6, "settings": (obs + 0.5, [1])},
        env,
        {"valve": 2},
        cost=lambda step: {"valve": step.action["settings"][1][0]},
        episodes=20,
        workers=0,
    )
    assert (certificate.return_.mean, certificate.costs["valve"].mean) == pytest.approx((0.75, 1))


def test_training_with_a_limit_on_a_discrete_part():
    """The optimum opens the valve with probability 0.5, for a return of 0.75."""
    run = sf.train(
        Pumps,
        {"valve": sf.Limit(0.5, bounds=(0, 1))},
        sf.CPO(hidden_sizes=(16,), critic_hidden_sizes=(16,)),
        cost=lambda step: {"valve": step.action["settings"][1][0]},
        steps=20_000,
        batch_size=512,
        use_action_mask=True,
    )
    assert run.certificate.verdict == "met" and run.certificate.return_.mean > 0.6
    action = run.policy.act([0.5], deterministic=True, mask={"pump": None, "settings": (None, [1])})
    assert compute_pump_reward([0.5], action) > 0.95
