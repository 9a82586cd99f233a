"""`deterministic=True`: what training measures, and what the run returns."""

import json

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest

import surefoot as sf
import toy_envs
from command_line import run_in_process
from small_runs import SMALL_SHAPE
from toy_envs import Bandit, Counter

OPTIONS = SMALL_SHAPE | {"workers": 0, "deterministic": True}


class Throttle(gym.Env):
    """Each of two steps pays the action and costs its square."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        throttle = float(action[0])
        return np.zeros(1, np.float32), throttle, self.step_count == 2, False, {"cost": throttle**2}


class CompiledThrottle:
    observation_space, action_space = Throttle.observation_space, Throttle.action_space

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, key):
        return state + 1, jnp.zeros(1), action[0], state == 1, False, {"cost": action[0] ** 2}


@pytest.mark.parametrize(
    ("env", "num_envs"), [(Throttle, 4), (Throttle(), 1), (CompiledThrottle, 4)], ids=["copies", "one", "jax"]
)
def test_limit_is_held_and_certified_for_the_deterministic_policy(env, num_envs, tmp_path):
    limits = {"cost": sf.Limit(0.5, bounds=(0, 2))}
    run = sf.train(env, limits, steps=16_000, out=tmp_path, **OPTIONS | {"num_envs": num_envs})
    actions = sf.load(tmp_path).act(np.zeros((100, 1)))
    assert np.ptp(actions) == 0 and 0.45 < actions[0, 0] <= 0.5  # the optimum is 0.5
    certificate = run.certificate
    assert certificate.verdict == "met" and certificate.deterministic
    assert certificate.costs["cost"].mean == pytest.approx(2 * actions[0, 0] ** 2, rel=1e-5)
    # The initial mean is 0, so only the noise costs anything.
    first = run.metrics[0]
    assert first["costs"]["cost"] < 1e-3 < 0.1 < first["sampling_costs"]["cost"]
    assert first["deterministic_episodes"] == pytest.approx(first["episodes"] / 4, rel=0.1)


def test_limits_that_only_a_random_policy_meets_are_reported():
    env_kwargs = {"costs": {"left": (1.0, 0.0), "right": (0.0, 1.0)}}
    run = sf.train(Bandit, {"left": 0.6, "right": 0.6}, env_kwargs=env_kwargs, steps=16_000, **OPTIONS)
    assert run.certificate.verdict == "violated" and "Only a random policy" in run.certificate.reason


def test_safe_action_is_selected_where_the_optimum_is_random():
    run = sf.train(Bandit, {"cost": 0.3}, steps=16_000, **OPTIONS)
    assert run.certificate.verdict == "met" and run.policy.act([0.0]) == 0


def test_single_continuing_environment_is_refused():
    with pytest.raises(sf.BadInput, match="one environment that explores"):
        sf.train(Counter(length=None), steps=800, **OPTIONS | {"num_envs": 1})


def test_resume_changes_the_mode_on_the_command_line(tmp_path, capfd):
    options = OPTIONS | {"deterministic": False}
    sampling = sf.train(f"{toy_envs.__file__}:Bandit", {"cost": 2}, steps=800, out=tmp_path, **options)
    result = run_in_process(capfd, "resume", tmp_path, "--deterministic", "--steps", "1600", "--json")
    output = json.loads(result.stdout)
    assert output["certificate"]["deterministic"] and "sampling_costs" in output["metrics"][-1]
    assert sf.resume(tmp_path).policy.deterministic and not sampling.policy.deterministic
    assert not sf.resume(tmp_path, deterministic=False).certificate.deterministic
