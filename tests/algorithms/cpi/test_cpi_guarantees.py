"""The guarantees of CPI with time limits, failures, data sets and stateful controllers."""

import pickle
import time

import gymnasium as gym
import numpy as np
import pytest

import surefoot as sf
from cpi_envs import Choice, Guess, run_small_cpi


class Investment(gym.Env):
    """Action 0 pays 0.2. Action 1 pays nothing until it has been taken 20 times, and then 1."""

    observation_space, action_space = gym.spaces.Discrete(21), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.invested = 0
        return 0, {}

    def step(self, action):
        reward = 1.0 if self.invested == 20 else 0.2 * (1 - action)
        self.invested = min(self.invested + int(action), 20)
        return self.invested, reward, False, False, {}


class Calendar(gym.Env):
    """Each reset takes the next of 365 days. Action 1 is better in winter, and worse on average."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self):
        self.day = -1

    def reset(self, *, seed=None, options=None):
        self.day = (self.day + 1) % 365
        return 0, {}

    def step(self, action):
        seasonal = 0.5 + 0.5 * np.cos(2 * np.pi * self.day / 365)
        return 0, seasonal**2 if action else 0.45 + 0.1 * seasonal, True, False, {}


class StepCounter:
    """Raises unless it sees the observations of one episode of `Choice`, each once and in order."""

    def __init__(self, first_rewarded_step=4):
        self.expected, self.first_rewarded_step = 0, first_rewarded_step

    def __call__(self, obs):
        assert obs == self.expected
        self.expected += 1
        return int(obs >= self.first_rewarded_step)


def test_registered_time_limit_applies(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Investment-v0", Investment, max_episode_steps=20)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    result = run_small_cpi(spec.id, discount=0.99, start_policy=[0] * 21, max_steps=300_000)
    assert result.updates == 0 and result.value == pytest.approx(0.2 * (1 - 0.99**20) / 0.01)
    assert not result.guarantees.near_greedy
    result = run_small_cpi(spec.id, discount=0.99, max_steps=100_000)
    assert result.guarantees.improves and result.value > 0.9 * 0.2 * (1 - 0.99**20) / 0.01


def test_near_greedy_requires_a_markov_state():
    options = {"epsilon": 0.2, "start_policy": [1] * 5}
    assert run_small_cpi(**options).guarantees.near_greedy
    timed = run_small_cpi(lambda: gym.wrappers.TimeLimit(Choice(), 3), **options).guarantees
    assert not timed.near_greedy and "truncated" in timed.notes[-1]
    with_memory = run_small_cpi(epsilon=0.2, start_policy=StepCounter(first_rewarded_step=0)).guarantees
    assert not with_memory.near_greedy and "memory" in with_memory.notes[-1]


def test_cyclic_data_set_is_sampled_uniformly():
    result = run_small_cpi(Calendar, start_policy=[0], max_steps=3000)
    assert result.updates == 0
    # Action 1 pays 0.375 over the year, and action 0 pays 0.5.
    result = run_small_cpi(Calendar, start_policy=[1], max_updates=0)
    assert result.history[0]["eta_lower"] < 0.2 * 0.375 < result.history[0]["eta_upper"]


def test_no_guarantees_without_random_access():
    class Wear(Choice):
        episode_count = 0

        def step(self, action):
            self.episode_count += 1
            return min(self.episode_count // 2, 4), action / self.episode_count**0.1, True, False, {}

    guarantees = run_small_cpi(Wear, max_steps=3000).guarantees
    assert not any(guarantees.claims.values()) and "not independent" in guarantees.notes[0]


def test_step_timeout_is_a_failed_rollout():
    class Hanging(Choice):
        hang_count = 0

        def step(self, action):
            if Hanging.hang_count:
                Hanging.hang_count -= 1
                time.sleep(60)
            return super().step(action)

    result = run_small_cpi(Hanging, step_timeout=0.5, callback=lambda *_: setattr(Hanging, "hang_count", 1))
    assert result.updates > 0 and any("worst case" in note for note in result.guarantees.notes)


@pytest.mark.parametrize("chooser", [None, lambda policy: policy])
def test_controller_is_called_once_per_step(chooser):
    controller = StepCounter()
    result = run_small_cpi(start_policy=controller, chooser=chooser, max_steps=20_000)
    assert result.history[0]["eta"] == pytest.approx(0.2 * 0.8**4) and controller.expected == 0
    assert (result.updates > 0) == (chooser is None)


def test_mixture_keeps_controller_state_until_reset(tmp_path):
    run_small_cpi(start_policy=StepCounter(), max_updates=0, out=tmp_path)
    policy = sf.load(tmp_path, start_policy=StepCounter())
    for _ in range(2):
        policy.reset()
        steps = [(policy.probabilities(obs)[1], policy.act(obs)) for obs in range(5)]
        assert steps == [(0, 0)] * 4 + [(1, 1)]
    for variant in (policy, pickle.loads(pickle.dumps(policy)), policy.act, lambda obs: policy.act(obs)):
        assert sf.certify(variant, Choice, {"crash": 1}, episodes=50).return_.mean == 1


def test_failed_rollout_counts_as_the_worst_case():
    result = run_small_cpi(env_kwargs={"failure_rate": 0.1}, start_policy=[1] * 5, max_updates=0)
    record, survival = result.history[0], 0.9 ** np.arange(1, 6)
    # Had no failure occurred, η would be 1 − γ⁵.
    assert record["eta_lower"] < 0.2 * 0.8 ** np.arange(5) @ survival < 1 - 0.8**5 < record["eta_upper"]
    assert any("worst case" in note for note in result.guarantees.notes)
    assert run_small_cpi(env_kwargs={"failure_rate": 0.01}).updates > 0


def test_unobserved_cost_is_not_certified_feasible():
    limits = {"never": sf.Limit(0, "discounted")}
    result = sf.cpi(
        Guess, limits=limits, cost=lambda step: {"never": 0}, chooser=lambda policy: policy, max_steps=5000
    )
    assert result.guarantees.feasible is False and any(
        "cost_range" in note for note in result.guarantees.notes
    )
