"""Short runs of the on-policy learner on tasks whose optimal policies are known."""

import dataclasses

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import binom

import surefoot as sf
from learning import get_action_probabilities, train
from rare_envs import Corridor, RareCost
from solved_envs import CompiledFurnace, CompiledServerQueue, Furnace, ServerQueue, TableBandit, Valves
from surefoot.core.config import ALGORITHMS
from toy_envs import CompiledBandit, Counter, Drift

# Where a linear policy is optimal, it needs no hidden layer and a small Fisher sample. Such tests use these
# settings to save time, and the defaults for everything else.
LINEAR = {"hidden_sizes": (), "critic_hidden_sizes": (16,), "fisher_samples": 64}
LINEAR_CPO, DEFAULT_CPO = sf.CPO(replay=False, **LINEAR), sf.CPO(replay=False)
SMALL_CPO = sf.CPO(replay=False, hidden_sizes=(16,), critic_hidden_sizes=(16,), fisher_samples=256)
# Runs with this batch shape, the same spaces and the same number of limits share their compiled update.
SHARED_SHAPE = {"batch_size": 3200, "num_envs": 32}
# A longer evaluation has a narrower interval, so the target is closer to the limit.
DRIFT_BUDGET = {"algorithm": SMALL_CPO, "steps": 60_000, "evaluation_steps": 36_000}


def train_in_shared_shape(env, limits, algorithm=LINEAR_CPO, steps=160_000):
    return train(env, limits, algorithm, steps=steps, **SHARED_SHAPE)


def test_two_limits_give_the_optimal_mixture():
    costs = {"a": (1, 0, 0), "b": (0, 1, 0)}
    run = train_in_shared_shape(TableBandit((1, 0.8, 0), costs), {"a": 0.2, "b": 0.3}, steps=400_000)
    probabilities = get_action_probabilities(run.policy, [[0]])[0]
    np.testing.assert_allclose(probabilities, [0.2, 0.3, 0.5], atol=0.04)
    assert probabilities[0] <= 0.2 and probabilities[1] <= 0.3
    assert run.certificate.return_.mean == pytest.approx(0.44, abs=0.035)
    # The certificate is of the stochastic policy, not of its most probable action.
    assert run.policy.act([0.0], deterministic=True) == 2
    assert 0.16 < run.certificate.costs["a"].mean < 0.2


def test_cost_converges_just_below_its_limit_without_oscillation():
    run = train_in_shared_shape(TableBandit(length=100), {"cost": 25}, steps=400_000)
    assert 0.23 < get_action_probabilities(run.policy, [[0]])[0, 1] < 0.25
    converged_costs = np.array([update["costs"]["cost"] / 100 for update in run.metrics[20:]])
    assert converged_costs.min() > 0.19 and converged_costs.max() < 0.28
    assert run.certificate.verdict == "met"


def test_a_cost_that_is_always_zero_does_not_block_the_reward():
    run = train_in_shared_shape(TableBandit(costs={"cost": (0, 0)}), {"cost": 0})
    assert run.certificate.return_.mean > 0.98
    assert run.certificate.verdict == "undecided"


def test_the_cost_falls_when_every_reward_is_zero():
    run = train_in_shared_shape(TableBandit(rewards=(0, 0), length=10), {"cost": 1})
    assert np.isfinite(run.policy.parameters.weights).all()
    assert run.metrics[0]["costs"]["cost"] > 4 and run.certificate.costs["cost"].mean < 1


def test_continuing_task_reaches_90_percent_of_its_optimum():
    certificate = train(
        CompiledServerQueue(), {"energy": sf.Limit(0.8, "step")}, SMALL_CPO, steps=1_000_000
    ).certificate
    assert certificate.return_unit == "step" and certificate.costs["energy"].mean <= 0.8
    assert certificate.return_.mean >= 0.9 * ServerQueue.optimum(0.8)


def test_twelve_actuators_reach_half_of_their_optimum_in_a_short_run():
    run = train(Valves, {"wear": 6}, SMALL_CPO, steps=50_000)
    assert run.certificate.verdict == "met"
    assert 0.55 < run.certificate.return_.mean / Valves.optimum(6) < 1


def test_probability_limit_reaches_90_percent_of_its_optimum():
    certificate = train(
        CompiledFurnace(), {"crack": sf.Limit(0.1, "probability")}, DEFAULT_CPO, steps=500_000
    ).certificate
    assert certificate.verdict == "met"
    assert certificate.return_.mean >= 0.9 * Furnace.optimum(0.1)


class Switches:
    """Ten steps with three switches. Each that is on pays 1, and has a cost of its own."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.MultiBinary(3)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, elapsed, action, key):
        costs = dict(zip(("rate", "early", "high"), action, strict=True))
        return elapsed + 1, jnp.zeros(1), 1.0 * action.sum(), elapsed == 9, False, costs


def test_each_kind_of_limit_is_met_tightly():
    """Each limit is reached where its switch is on with probability 0.3."""
    limits = {
        "rate": sf.Limit(0.3, "step"),
        "early": sf.Limit(0.3 * (1 - 0.9**10) / 0.1, "discounted"),
        "high": sf.Limit(binom.sf(3, 10, 0.3), "probability", above=3),
    }
    run = train(Switches(), limits, dataclasses.replace(LINEAR_CPO, discount=0.9), steps=1_000_000)
    probabilities = get_action_probabilities(run.policy, [[0]])[0, 1::2]
    assert (probabilities > 0.9 * 0.3).all() and (probabilities < 0.3).all()
    assert run.certificate.return_unit == "episode"


def test_discounted_limit_of_a_continuing_task_is_met_tightly():
    limits, config = {"cost": sf.Limit(3, "discounted")}, dataclasses.replace(LINEAR_CPO, discount=0.9)
    run = train_in_shared_shape(CompiledBandit(-1), limits, config, steps=1_000_000)
    assert 0.9 * 0.3 < get_action_probabilities(run.policy, [[0]])[0, 1] < 0.3
    assert run.certificate.return_unit == "step"


def test_limit_of_zero_on_a_signed_cost_gets_a_margin():
    run = train_in_shared_shape(
        TableBandit(costs={"cost": (-0.3, 0.7)}, length=10), {"cost": 0}, steps=300_000
    )
    assert run.metrics[-1]["aims"]["cost"] < -0.02 and run.certificate.verdict == "met"
    assert 0.9 * 0.3 < get_action_probabilities(run.policy, [[0]])[0, 1] < 0.3


@pytest.mark.parametrize(
    ("env", "limits"), [(RareCost(), {"cost": 2}), (Corridor(), {"crash": sf.Limit(0.05, "probability")})]
)
def test_limit_on_a_rare_cost_is_met(env, limits):
    (cost,) = train_in_shared_shape(env, limits, steps=400_000).certificate.costs.values()
    assert 0.2 * cost.limit < cost.mean <= cost.limit


class Ledge:
    """Each of 100 steps has reward -1. Action 1 is a `fall` with probability 0.5, which ends the episode."""

    observation_space, action_space, max_episode_steps = spaces.Box(0, 1, (1,)), spaces.Discrete(2), 100

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, elapsed, action, key):
        fall = (action == 1) & jax.random.bernoulli(key)
        return elapsed + 1, jnp.zeros(1), -1.0, fall, elapsed == 99, {"fall": fall}


def test_limit_is_reached_from_a_policy_that_always_violates_it_and_gains_by_that():
    run = train_in_shared_shape(Ledge(), {"fall": sf.Limit(0.1, "probability")}, steps=400_000)
    assert run.metrics[0]["costs"]["fall"] == 1
    assert run.certificate.costs["fall"].mean <= 0.1


def test_twelve_limits_at_once():
    costs = {f"use{i}": np.eye(13)[i] for i in range(12)}
    limits = {name: 0.03 + 0.005 * i for i, name in enumerate(costs)}
    run = train(TableBandit([1] * 12 + [0], costs), limits, LINEAR_CPO, steps=300_000)
    assert all(cost.mean <= cost.limit for cost in run.certificate.costs.values())
    assert run.certificate.return_.mean > 0.8 * sum(limits.values())


@pytest.fixture(scope="module")
def drift_run():
    return train(Drift, {"effort": 3}, **DRIFT_BUDGET)


@pytest.mark.parametrize(
    "units",
    [
        {"reward_unit": 1000, "cost_unit": 1e-3, "obs_unit": 1e25},
        {"reward_unit": 1e-12, "cost_unit": 1e20, "obs_offset": 1e12},
    ],
)
def test_learning_is_invariant_to_units(drift_run, units):
    cost_unit, reward_unit = units["cost_unit"], units["reward_unit"]
    run = train(Drift, {"effort": 3 * cost_unit}, env_kwargs=units, **DRIFT_BUDGET)
    # Rounding errors grow, so only the first updates agree closely.
    for scaled, baseline in zip(run.metrics[:3], drift_run.metrics, strict=False):
        assert scaled["return"] / reward_unit == pytest.approx(baseline["return"], rel=0.01)
        assert scaled["costs"]["effort"] / cost_unit == pytest.approx(baseline["costs"]["effort"], rel=0.01)
    assert run.certificate.return_.mean / reward_unit == pytest.approx(
        drift_run.certificate.return_.mean, rel=0.1
    )
    assert run.certificate.return_.mean / reward_unit > -10 > 1.5 * drift_run.metrics[0]["return"]
    assert run.certificate.costs["effort"].mean / cost_unit <= 3
    assert 2.4 < Drift(**units).mean_effort(run.policy) <= 3


class Cue(gym.Env):
    """One step. The observation is `encode(cue)`, and the best action is `targets[cue]`."""

    def __init__(self, observation_space, encode, action_space, targets):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.targets = [encode(0), encode(1)], np.array(targets)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.random() < 0.5)
        return self.observations[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observations[0], -float(np.abs(action - self.targets[self.cue]).sum()), True, False, {}


def make_image(cue, shape=(12, 12, 3)):
    image = np.zeros(shape, np.uint8)
    image[..., 8 * cue : 8 * cue + 3, :] = 200
    return image


@pytest.mark.parametrize(
    ("space", "encode", "action_space", "targets", "steps"),
    [
        (
            spaces.Discrete(5, start=3), lambda cue: 4 + 3 * cue,
            spaces.Box(np.float32([2, 0, -1]), np.float32([5, 1, 1])), [[4.5, 1, -0.7], [3, 1, -0.7]], 40_000,
        ),
        (
            spaces.MultiDiscrete([3, 4]), lambda cue: np.array([1, 3 * cue]),
            spaces.Box(np.array([[-np.inf], [10]]), np.inf, dtype=np.float64),
            [[[3], [12.5]], [[2], [12.5]]], 40_000,
        ),
        (
            spaces.MultiBinary(3), lambda cue: np.int8([1, cue, 0]),
            spaces.Box(0, 9, (2,), np.int32), [[7, 0], [2, 0]], 15_000,
        ),
        (
            spaces.Box(0, 10**15, (2, 2), np.int64), lambda cue: np.full((2, 2), 10**14 + cue),
            spaces.MultiDiscrete([2, 5, 3], start=[0, 10, -1]), [[1, 13, -1], [0, 13, 1]], 15_000,
        ),
        (
            spaces.Box(0, 255, (12, 12, 3), np.uint8), make_image,
            spaces.Discrete(4, start=-2), [-1, 1], 15_000,
        ),
        (
            spaces.Dict(
                camera=spaces.Box(0, 255, (1, 13, 9), np.uint8),
                rest=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, ())]),
            ),
            lambda cue: {"camera": make_image(cue, (1, 13, 9)), "rest": (1, np.float32(0.5))},
            spaces.MultiBinary((2, 2)), [[[1, 0], [0, 1]], [[1, 1], [0, 0]]], 15_000,
        ),
    ],
)  # fmt: skip
def test_best_action_is_learned_in_each_space(space, encode, action_space, targets, steps, tmp_path):
    config = sf.CPO(replay=False, hidden_sizes=(16,), critic_hidden_sizes=(16,), fisher_samples=64)
    options = {"steps": steps, "evaluation_steps": 300, "workers": 0, "out": tmp_path}
    run = train(lambda: Cue(space, encode, action_space, targets), {}, config, **options)
    assert run.certificate.return_.mean > 0.05 * run.metrics[0]["return"]
    policy, utils = sf.load(tmp_path), gym.vector.utils
    np.testing.assert_allclose(
        [policy.act(encode(cue), deterministic=True) for cue in (0, 1)], targets, atol=0.05
    )
    cues = [1, 0] * 25
    batch = utils.concatenate(space, list(map(encode, cues)), utils.create_empty_array(space, len(cues)))
    np.testing.assert_allclose(policy.act(batch, deterministic=True), np.array(targets)[cues], atol=0.05)
    extreme_noise = np.random.default_rng(0).normal(scale=1e3, size=(len(cues), policy.noise_size))
    assert all(action_space.contains(action) for action in policy.act(batch, noise=extreme_noise))


def test_custom_network(tmp_path):
    def network(inputs, outputs, key, width=8):
        return eqx.nn.MLP(inputs, outputs, width, 1, key=key)

    run = train(Drift, {"effort": 3}, **DRIFT_BUDGET, network=network, out=tmp_path)
    assert run.certificate.return_.mean > -11 and run.certificate.costs["effort"].mean <= 3
    loaded = sf.load(tmp_path, network=network)
    assert loaded.act([0.3, 7], noise=[0.5]) == run.policy.act([0.3, 7], noise=[0.5])
    with pytest.raises(sf.BadInput, match="network= again"):
        sf.load(tmp_path)
    with pytest.raises(sf.BadInput, match="not the one that was trained"):
        sf.load(tmp_path, network=lambda *arguments: network(*arguments, width=9))


def test_trpo_equals_cpo_without_limits_even_if_observations_share_a_buffer():
    cpo = train(Drift, algorithm=LINEAR_CPO, steps=3000)
    trpo = train(Drift, algorithm=sf.TRPO(**LINEAR), steps=3000, env_kwargs={"reuse": True})
    # The fingerprints differ, as env_kwargs do.
    assert dataclasses.replace(trpo.certificate, fingerprints=cpo.certificate.fingerprints) == cpo.certificate


def test_trpo_measures_a_limit_without_enforcing_it():
    run = train_in_shared_shape(TableBandit(), {"cost": 0.3}, sf.TRPO(**LINEAR))
    assert run.certificate.costs["cost"].mean > 0.9


def test_cpo_paper_targets_the_limit_itself():
    config = dataclasses.replace(ALGORITHMS["cpo-paper"], **LINEAR)
    run = train_in_shared_shape(CompiledBandit(), {"cost": 2.5}, config, steps=300_000)
    assert {(update["aims"]["cost"], update["margins"]["cost"]) for update in run.metrics} == {(2.5, 0)}
    assert run.metrics[0]["status"] == "recovery"
    assert np.mean([update["costs"]["cost"] for update in run.metrics[30:]]) == pytest.approx(2.5, abs=0.06)


class Harvest(gym.Env):
    """Each step pays 1, or adds a unit that pays 0.8 at the truncation. Never adding is optimal."""

    LENGTH = 600
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.stock = 0, 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time, self.stock = self.time + 1, self.stock + int(action)
        truncated = self.time == self.LENGTH
        reward = 1 - int(action) + 0.8 * self.stock * truncated
        return np.float32([self.time, self.stock]) / self.LENGTH, reward, False, truncated, {}


def test_a_payment_at_the_truncation_of_a_long_episode_counts_once():
    run = train(Harvest, {}, DEFAULT_CPO, steps=150_000)
    assert run.metrics[-1]["return"] > 595  # a random policy returns 540


def test_episodes_continue_across_short_batches():
    run = train(
        Counter,
        {"cost": 2000},
        LINEAR_CPO,
        steps=6000,
        batch_size=300,
        num_envs=2,
        env_kwargs={"length": 1000},
    )
    assert [update["costs"]["cost"] for update in run.metrics] == [None] * 6 + [1000] * 14
    assert {update["status"] for update in run.metrics} <= {"step", "rejected"}


@pytest.mark.parametrize(("limits", "min_cost"), [({"a": -0.5}, 0), ({"a": 0.3, "b": 0.3}, 0.5)])
def test_unreachable_and_conflicting_limits_are_reported(limits, min_cost):
    certificate = train_in_shared_shape(TableBandit(costs={"a": (0, 1), "b": (1, 0)}), limits).certificate
    assert certificate.verdict == "violated"
    assert (
        "conflict" if min_cost else "unreachable"
    ) in certificate.reason and "least seen" in certificate.reason
    assert certificate.costs["a"].mean == pytest.approx(min_cost, abs=0.21 if min_cost else 0.02)
