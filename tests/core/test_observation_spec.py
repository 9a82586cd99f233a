"""Observation spaces with unusual keys, or with many parts."""

import enum

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from random_policies import make_random_policy
from small_envs import ConstantObservation
from small_runs import SMALL_RUN, SMALL_SHAPE
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.normalization import NormalizerParameters, compute_features

UNIT_BOX = spaces.Box(0, 1, (1,))


class Sensor(enum.Enum):
    INLET = 1


class DictCue(gym.Env):
    """One step that rewards repeating observation["cue"]. `keys` sets the order of the Dict space."""

    def __init__(self, keys=("cue", "other")):
        self.observation_space = spaces.Dict([(key, spaces.Discrete(2)) for key in keys])
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {key: int(self.np_random.integers(2)) for key in ("cue", "other")}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.obs["cue"]), True, False, {}


def test_dict_key_order_is_ignored(tmp_path):
    run = sf.train(DictCue, {}, steps=8000, out=tmp_path, **SMALL_SHAPE)
    reordered = {"env_kwargs": {"keys": ("other", "cue")}}
    # Reading "other" in place of "cue" would have a return of 0.5.
    assert sf.certify(run.policy, DictCue, {}, **reordered).return_.mean > 0.75
    started = sf.train(DictCue, {}, start_policy=run.policy, **SMALL_RUN, **reordered)
    assert started.metrics[0]["return"] > 0.75
    improved = sf.cpi(DictCue, start_policy=run.policy, discount=0.5, max_steps=20_000, **reordered)
    assert improved.policy.act({"other": 0, "cue": 1}, deterministic=True) == 1
    resumed = sf.resume(tmp_path, env=DictCue, steps=9000, **reordered)
    assert resumed.metrics[-1]["return"] > 0.75


@pytest.mark.parametrize(
    "keys",
    [
        [("pump", 0), ("pump", (1, "inlet"))],
        [np.int64(3), 2.5],
        [Sensor.INLET, None],
        [b"raw", frozenset("ab")],
    ],
)
def test_policy_with_non_string_dict_keys_loads(keys, tmp_path):
    policy, obs = make_random_policy(spaces.Dict([(key, UNIT_BOX) for key in keys]), UNIT_BOX)
    policy.save(tmp_path / "policy.safetensors")
    loaded = sf.load(tmp_path / "policy.safetensors")
    assert loaded.sha256 == policy.sha256 and loaded.observations == policy.observations
    np.testing.assert_array_equal(loaded.act(obs, True), policy.act(obs, True))
    swapped = dict(zip(obs, reversed(obs.values()), strict=True))
    assert (loaded.act(swapped, True) != loaded.act(obs, True)).any()


def test_run_with_tuple_key_and_scalar_observation_resumes(tmp_path):
    obs = {("tank", 1): 0.5}

    def make_env():
        return ConstantObservation(spaces.Dict({("tank", 1): UNIT_BOX}), spaces.Discrete(2), obs)

    run = sf.train(make_env, {"cost": 1}, out=tmp_path, **SMALL_RUN)
    resumed = sf.resume(tmp_path, env=make_env, steps=2 * run.metrics[-1]["steps"])
    assert len(resumed.metrics) > len(run.metrics) and sf.load(tmp_path).act(obs).shape == ()


@pytest.mark.parametrize("pair_count", [2, 200])
def test_alternating_real_and_discrete_parts_give_a_short_program(pair_count):
    space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3], start=[1, 0])] * pair_count)
    space.seed(0)
    obs, spec = space.sample(), ObservationSpec.from_space(space)
    packed = spec.pack([part[None] for part in obs])
    identity = NormalizerParameters(np.zeros(spec.size, np.float32), np.ones(spec.size, np.float32))
    np.testing.assert_array_equal(compute_features(spec, identity, packed)[0], spaces.flatten(space, obs))
    assert len(jax.make_jaxpr(lambda x: compute_features(spec, identity, x))(packed).eqns) < 40
