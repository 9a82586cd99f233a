"""`certify` and `compare`."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import surefoot as sf
from cost_laws import CostProcess, choose_first_action
from finite_models import build_garnet
from small_runs import SMALL_SHAPE
from toy_envs import Bandit, CompiledBandit, Counter, Drift


@pytest.mark.parametrize(
    "env",
    [
        lambda: Bandit(length=10),
        Bandit(length=10),
        CompiledBandit(),
        gym.vector.SyncVectorEnv([lambda: Bandit(length=10)] * 3),
    ],
)
def test_certify_function_on_each_backend(env):
    rng = np.random.default_rng(0)
    certificate = sf.certify(
        lambda obs: int(obs.shape == (1,) and rng.random() < 0.3), env, {"cost": 3.5}, episodes=301
    )
    assert (certificate.verdict, certificate.episodes, certificate.policy_sha256) == ("met", 301, None)
    assert certificate.costs["cost"].lower < 3 < certificate.costs["cost"].upper


def test_function_receives_float64_observations():
    observations = []
    sf.certify(lambda obs: observations.append(obs[1]) or [0.0], lambda: Drift(obs_unit=0.1), episodes=2)
    assert set(observations) == {0.1 * 7.0}


def test_continuing_task_and_sampled_finite_model():
    certificate = sf.certify(
        lambda obs: 0, lambda: Counter(None), {"cost": sf.Limit(1.5, "step")}, steps=20_000
    )
    assert (certificate.verdict, certificate.episodes, certificate.return_unit) == ("met", 0, "step")
    model = sf.FiniteCMDP(*build_garnet(10), discount=0.9)
    solution = sf.solve(model, {"a": 4})
    # A truncation, though never reached, makes the model be sampled and not evaluated exactly.
    options = {"episodes": 4000, "stop_early": False, "max_episode_steps": 200}
    certificate = sf.certify(solution.policy, model, {"a": 4.5}, **options)
    assert (
        certificate.verdict == "met"
        and certificate.return_.lower < solution.value < certificate.return_.upper
    )


def test_deterministic_policy_is_certified_separately(tmp_path):
    run = sf.train(Bandit, {"cost": 0.6}, steps=20_000, out=tmp_path, **SMALL_SHAPE)
    sampling, greedy = (sf.certify(tmp_path, Bandit, episodes=20_000, deterministic=x) for x in (False, True))
    assert (sampling.verdict, sampling.deterministic, sampling.policy_sha256) == (
        "met",
        False,
        run.policy.sha256,
    )
    assert (greedy.verdict, greedy.deterministic, greedy.costs["cost"].mean) == ("violated", True, 1)


def test_built_in_task_declares_cost_range():
    options = {"episodes": 32, "max_episode_steps": 100}
    certificate = sf.certify(lambda obs: [0.0, 0.0], "SafetyPointCircle1-v0", **options)
    assert certificate.verdict == "met" and "limit on cost: betting" in certificate.method


def test_rare_spike_without_range_gets_capped_claim():
    """The true mean is 6, so only the capped claim can be true."""

    def make_env():
        return CostProcess(lambda env, t: 10_000 if env.draw < 0.0005 else 1, length=1)

    certificates = [
        sf.certify(choose_first_action, make_env, {"cost": 3}, seed=seed, workers=0) for seed in range(4)
    ]
    passed = [certificate for certificate in certificates if certificate.verdict == "met"]
    assert passed
    for certificate in passed:
        cost = certificate.costs["cost"]
        assert certificate.episodes == 1000 and cost.cap == 6
        assert 0.9995 + 0.0005 * cost.cap < cost.upper <= 3
        assert stats.beta.ppf(0.95, 1, 1000) < cost.exceedance_probability < 0.006
        assert "cost capped at 6 per episode (exceeded with probability at most 0.5" in certificate.headline


def test_known_range_has_no_cap():
    cost = sf.certify(choose_first_action, Bandit, {"cost": sf.Limit(0.5, bounds=(0, 1))}).costs["cost"]
    assert (cost.verdict, cost.cap, cost.exceedance_probability) == ("met", None, None)


class RareLongEpisodes(Bandit):
    """Episodes are one free step, but one in 300 has 600 steps that each cost 1. The true rate is 2/3."""

    cost_ranges: ClassVar = {"cost": (0, 1)}

    def reset(self, **options):
        result = super().reset(**options)
        self.length, self.costs = (
            (600, {"cost": (1, 1)}) if self.np_random.random() < 1 / 300 else (1, {"cost": (0, 0)})
        )
        return result


@pytest.mark.parametrize("max_length", [None, 600])
def test_rare_long_episodes_count_in_cost_per_step(max_length):
    for seed in range(4):
        certificate = sf.certify(
            lambda obs: 0,
            RareLongEpisodes,
            {"cost": sf.Limit(0.1, "step")},
            seed=seed,
            max_episode_steps=max_length,
        )
        cost = certificate.costs["cost"]
        assert certificate.verdict != "met" and (cost.upper is None or cost.upper >= cost.mean)


def test_discounted_and_per_step_limits_are_rejected_on_continuing_task():
    limits = {"cost": sf.Limit(2, "step"), "early": sf.Limit(200, "discounted", cost="cost")}
    with pytest.raises(sf.BadInput, match="cannot measure both"):
        sf.certify(lambda obs: 0, lambda: Counter(None), limits)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda obs: 7, {}, "not in the action space"),
        (lambda obs: None, {}, "not in the action space"),
        (lambda obs: [0, 1], {}, "one action of shape"),
        (lambda obs: 0, {"episodes": 0}, "episodes=0"),
        (lambda obs: 0, {"confidence": 95}, "confidence=95"),
        (lambda obs: 0, {"stopearly": False}, "Did you mean 'stop_early'"),
        (lambda obs: 0, {"env": None}, "Name the environment"),
        (5, {}, "must be a policy or a function"),
    ],
)
def test_invalid_arguments(policy, options, message):
    with pytest.raises(sf.BadInput, match=message):
        sf.certify(policy, **{"env": Bandit} | options)


def test_compare():
    rng = np.random.default_rng(0)
    risky, safe = (
        lambda obs, probability=probability: rng.random() < probability for probability in (0.6, 0.4)
    )
    result = sf.compare(safe, risky, Bandit, {"cost": 0.5}, episodes=2000)
    assert (result.better, result.first.verdict, result.second.verdict) == ("second", "met", "violated")
    assert result.costs["cost"].lower < -0.2 < result.costs["cost"].upper < 0
    assert sf.compare(safe, safe, Bandit, episodes=500).better == "undecided"


def test_compare_unobserved_cost_has_nonzero_width():
    difference = sf.compare(
        lambda obs: 0, lambda obs: 0, Bandit, {"cost": sf.Limit(0.1, "probability")}, episodes=100
    )
    assert difference.costs["cost"].lower < -0.03 and difference.costs["cost"].upper > 0.03


def test_compare_opens_environment_once():
    class SingleInstance(Bandit):
        created = 0

        def __init__(self):
            super().__init__()
            SingleInstance.created += 1
            if SingleInstance.created > 1:
                raise RuntimeError("Only one instance may ever be created.")

    comparison = sf.compare(
        choose_first_action, lambda obs: 1, SingleInstance, {"cost": 2}, episodes=25, workers=0
    )
    assert comparison.better == "second" and comparison.costs["cost"].mean == -1


@pytest.mark.parametrize(("failing_actions", "expected"), [((1,), "undecided"), ((0, 1), "first")])
def test_compare_does_not_favor_a_policy_that_makes_the_simulator_fail(failing_actions, expected):
    class Diverging(Bandit):
        def step(self, action):
            if self.np_random.random() < 0.1 and action in failing_actions:
                raise FloatingPointError("diverged")
            return super().step(action)

    result = sf.compare(lambda obs: 1, lambda obs: 0, Diverging, {}, episodes=500, workers=0)
    assert result.better == expected and result.return_.mean == 1
