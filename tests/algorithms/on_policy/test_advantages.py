"""Advantages, the critic and the policy gradient against independently computed values."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from rollout_runners import open_rollout_runner
from surefoot.algorithms.base import EpisodeLengthStatistics
from surefoot.algorithms.on_policy.advantage_config import (
    build_advantage_config,
    get_steps_per_unit,
)
from surefoot.algorithms.on_policy.advantages import (
    compute_gae,
    compute_td_errors,
    select_bootstraps,
    subtract_paired_control_variate,
)
from surefoot.algorithms.on_policy.surrogate import Samples, Surrogates
from surefoot.algorithms.on_policy.value_function import Critic
from surefoot.constraints.limit import normalize_limits
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.normalization import NormalizerParameters
from surefoot.statistics.estimators import estimate_means

deterministic = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.mark.parametrize(("terminated", "last_target"), [(False, 12.7), (True, 1.0)])
def test_a_truncation_bootstraps_only_the_selected_signals(terminated, last_target):
    values = np.tile(10 + np.arange(3.0)[:, None, None], 2)
    ended = np.array([[False], [False], [True]])
    errors = compute_td_errors(
        np.ones((3, 1, 2)), values, values + 1, ended & terminated, ended & (not terminated),
        np.full(2, 0.9), np.array([True, False]),
    )  # fmt: skip
    np.testing.assert_allclose((errors + values)[-1, 0], [last_target, 1.0], rtol=1e-6)


@deterministic
@given(st.integers(0, 2**32), st.floats(0.1, 1), st.floats(0, 1))
def test_gae_equals_its_definition(seed, discount, gae_lambda):
    rng = np.random.default_rng(seed)
    signals, values, final_values = rng.normal(size=(3, 12, 1, 1))
    terminated, truncated = (ends := rng.integers(8, size=(12, 1))) == 0, ends == 1
    errors = compute_td_errors(
        signals, values, final_values, terminated, truncated, np.array([discount]), np.ones(1)
    )
    actual = compute_gae(errors, terminated | truncated, np.array([discount * gae_lambda]))
    for start in range(12):
        expected = 0
        for t in range(start, 12):
            next_value = (
                0 if terminated[t, 0] else final_values[t] if truncated[t, 0] or t == 11 else values[t + 1]
            )
            expected += (discount * gae_lambda) ** (t - start) * (
                signals[t] + discount * next_value - values[t]
            )
            if ends[t, 0] < 2:
                break
        np.testing.assert_allclose(actual[start], expected, atol=1e-4)


class TwoRooms:
    """Action 1 leads to room 1 and action 0 back. Each step in room 1 costs 1; action 1 there may end it."""

    observation_space, action_space, max_episode_steps = spaces.Discrete(2), spaces.Discrete(2), 6

    def reset(self, key):
        return (0, 0), 0

    def step(self, state, action, key):
        room, t = state
        terminated = (room * action == 1) & (jax.random.uniform(key) < 0.5)
        return (action, t + 1), action, 0.0, terminated, t + 1 == 6, {"cost": room}

    @staticmethod
    def compute_exact_values(probabilities):
        """Enumerate every path. `probabilities[room]` is the probability of action 1."""

        def walk(room, costs):
            costs = [*costs, room]
            here = np.array([sum(costs), len(costs), costs @ 0.8 ** np.arange(len(costs)), sum(costs) > 1])
            if len(costs) == 6:
                return here
            onward = 0.5 * here + 0.5 * walk(1, costs) if room else walk(1, costs)
            return probabilities[room] * onward + (1 - probabilities[room]) * walk(0, costs)

        total, length, discounted, exceeded = walk(0, [])
        return np.array([total, total / length, discounted, exceeded])


def test_each_kind_of_limit_has_the_exact_value_and_gradient():
    kinds = [("episode", 0), ("step", 0), ("discounted", 0), ("probability", 1)]
    limits = normalize_limits({kind: sf.Limit(0.5, kind, cost="cost", above=above) for kind, above in kinds})
    config = sf.CPO(discount=0.8, cost_gae_lambda=1, hidden_sizes=(), critic_hidden_sizes=())
    with open_rollout_runner(TwoRooms(), limits, config, num_envs=100, batch_size=400_000) as (
        runner,
        actor,
        rng,
    ):
        rollouts = [runner.collect(actor.initial_parameters, rng) for _ in range(12)]
    np.testing.assert_allclose(
        estimate_means(rollouts[0].episodes, runner.per_step).mean[1:],
        TwoRooms.compute_exact_values([0.5, 0.5]),
        rtol=0.02,
    )

    episodes = EpisodeLengthStatistics(rollouts[0].episodes.lengths.mean(), 6, 0.5, 0.5)
    critic = Critic(config, actor.observations, limits, rng)
    compute_gradients = jax.jit(Surrogates(config, actor).compute_gradients)
    advantage_config = build_advantage_config(config, limits, episodes, is_continuing=False)

    def estimate_gradients(rollout):
        advantages = critic.estimate_advantages(
            critic.init(),
            actor.initial_parameters.normalizer,
            rollout.batch,
            rollout.annotations,
            advantage_config,
        )
        gradients, _ = compute_gradients(
            actor.initial_parameters, Samples.from_batch(rollout.batch, advantages), 0.0
        )
        return gradients * (advantages.scale * get_steps_per_unit(limits, episodes))[:, None]

    # One batch's standard error is about the tolerance.
    gradients = np.mean([estimate_gradients(rollout) for rollout in rollouts], axis=0)
    for room in range(2):
        perturbation = np.eye(2)[room] * 1e-4 / 4  # of the probability, when the logit moves by 1e-4
        exact = (
            TwoRooms.compute_exact_values(0.5 + perturbation)
            - TwoRooms.compute_exact_values(0.5 - perturbation)
        ) / 2e-4
        actual = [
            actor.flat_weights.split_by_key(np.asarray(row), np)["head.weight"][room, 1]
            for row in gradients[1:]
        ]
        np.testing.assert_allclose(actual, exact, rtol=0.02, atol=0.002)


class ConstantSignals:
    """Each of 50 steps pays 1 and costs 2, whatever is done."""

    observation_space, action_space, max_episode_steps = spaces.Discrete(1), spaces.Discrete(2), 50

    def reset(self, key):
        return 0, 0

    def step(self, t, action, key):
        return t + 1, 0, 1.0, False, t + 1 == 50, {"cost": 2.0}


def estimate_with_constant_values(env, episodes, levels):
    """Return the advantages under a constant value function, for each of `levels`."""
    config, limits = (
        sf.CPO(twins=False, hidden_sizes=(), critic_hidden_sizes=()),
        normalize_limits({"cost": 1}),
    )
    with open_rollout_runner(env, limits, config, num_envs=8, batch_size=800) as (runner, actor, rng):
        rollout = runner.collect(actor.initial_parameters, rng)
    critic, advantage_config = (
        Critic(config, actor.observations, limits, rng),
        build_advantage_config(config, limits, episodes, is_continuing=False),
    )
    states = [critic.init()._replace(mean=np.full(2, level, np.float32)) for level in levels]
    return [
        critic.estimate_advantages(
            x, actor.initial_parameters.normalizer, rollout.batch, rollout.annotations, advantage_config
        )
        for x in states
    ]


def test_constant_signals_have_zero_advantage():
    (advantages,) = estimate_with_constant_values(
        ConstantSignals(), EpisodeLengthStatistics(50, 50, 1, 1), [0]
    )
    np.testing.assert_allclose(advantages.scale, 0, atol=1e-3)


def test_advantages_are_invariant_to_a_value_offset():
    baseline, shifted = estimate_with_constant_values(
        TwoRooms(), EpisodeLengthStatistics(4, 6, 0, 0), [0, 30]
    )
    assert baseline.scale[1] > 0.1
    np.testing.assert_allclose(shifted.standardized[:, 1], baseline.standardized[:, 1], atol=1e-3)


@pytest.mark.parametrize(
    ("configured", "length", "is_continuing", "discounts", "bootstraps"),
    [
        (None, 1000, False, [0.99, 0.99], True),
        (None, 500, False, [0.99, 0.99], False),
        (None, 50, False, [0.99, 0.9999], False),
        (None, 0, True, [0.99, 0.99], True),
        (0.9, 1000, False, [0.9, 0.99], True),
    ],
)
def test_only_the_reward_of_long_or_endless_episodes_may_be_bootstrapped(
    configured, length, is_continuing, discounts, bootstraps
):
    episodes = EpisodeLengthStatistics(length, length, truncated_fraction=1, time_limit_fraction=1)
    config = build_advantage_config(
        sf.CPO(discount=configured), normalize_limits({"cost": 1}), episodes, is_continuing=is_continuing
    )
    np.testing.assert_allclose(config.discounts, discounts, rtol=1e-6)
    assert config.bootstraps.tolist() == [is_continuing, False]
    assert (config.bootstraps | config.may_bootstrap).tolist() == [bootstraps, False]


@pytest.mark.parametrize(
    ("final_rewards", "is_continuing", "expected"),
    [
        pytest.param([1, -1], False, True, id="typical steps"),
        pytest.param([50, 50], False, False, id="a harvest"),
        pytest.param([50, -50], False, False, id="a settlement with a mean of 0"),
        pytest.param([50, 50], True, True, id="a restart of a continuing task"),
    ],
)
def test_a_final_reward_ends_the_return_of_a_long_episode(final_rewards, is_continuing, expected):
    signals, truncated = np.random.default_rng(0).normal(size=(1200, 1)), np.arange(1200) % 600 == 599
    signals[truncated, 0] = final_rewards
    episodes = EpisodeLengthStatistics(600, 600, truncated_fraction=1, time_limit_fraction=1)
    config = build_advantage_config(sf.CPO(), {}, episodes, is_continuing=is_continuing)
    assert select_bootstraps(signals, truncated, np.full(1200, 1 / 1200), config).tolist() == [expected]


@pytest.mark.parametrize(
    ("time_limit_fraction", "violation", "expected_rates"),
    [(0, 1, [0.02, 0.02]), (1, 1, [0, 0.02]), (0, 0.5, [0.01, 0.01]), (0, 0, [0, 0])],
)
def test_violated_cost_that_can_saturate_is_discounted(time_limit_fraction, violation, expected_rates):
    limits = normalize_limits({"total": 1, "crash": sf.Limit(0.05, "probability")})
    episodes = EpisodeLengthStatistics(49, 100, 0, time_limit_fraction)
    config = build_advantage_config(
        sf.CPO(), limits, episodes, is_continuing=False, relative_violations=np.full(2, violation)
    )
    np.testing.assert_allclose(1 - config.discounts, [0, *expected_rates], atol=1e-4)


@pytest.mark.parametrize("unit", [1, 1e25])
def test_control_variate_removes_common_noise_without_bias(unit):
    rng = np.random.default_rng(0)
    effects, noise = rng.normal(size=(4000, 5, 1)), 5 * rng.normal(size=(4000, 5, 2))
    noise[:, 1, 0], noise[:, 3, 0] = noise[:, 0, 0], noise[:, 2, 0]
    raw = (unit * (effects + noise)).astype(np.float32).reshape(-1, 2)
    reduced = np.asarray(subtract_paired_control_variate(raw, np.full(20_000, 1 / 20_000), 5), float) / unit
    shared, unrelated = reduced.reshape(4000, 5, 2).T
    # The optimal coefficient of the control variate is 25/26, which leaves a variance of 26 − 25²/26.
    assert shared[:4].var() == pytest.approx(26 - 25**2 / 26, rel=0.05)
    np.testing.assert_allclose(shared[4], raw[4::5, 0] / unit, rtol=1e-5)
    assert unrelated.var() == pytest.approx(26, rel=0.05)
    np.testing.assert_allclose(effects.ravel() @ reduced / 20_000, 1, atol=0.1)


def test_popart_changes_the_normalization_and_preserves_the_values():
    rng, observation_spec = np.random.default_rng(0), ObservationSpec.from_space(spaces.Box(-1, 1, (3,)))
    critic = Critic(sf.CPO(), observation_spec, normalize_limits({"cost": 1}), rng)
    weights = rng.normal(scale=0.2, size=critic.init().weights.shape).astype(np.float32)
    before = critic.init()._replace(weights=weights, mean=np.float32([1, -2]), std=np.float32([3, 0.5]))
    after = jax.jit(critic.update_popart)(before, np.float32([11, 8]), np.float32([13, 5.5]))
    np.testing.assert_allclose([after.mean, after.std], [[3, 0], [5, 1.5]], atol=1e-6)

    normalizer = NormalizerParameters(np.zeros(3, np.float32), np.ones(3, np.float32))
    inputs = normalizer, rng.normal(size=(5, 3)).astype(np.float32), np.zeros((5, 2), np.float32)
    old, new = (x.mean + x.std * jax.jit(critic._apply)(x.weights, *inputs) for x in (before, after))
    assert old.std(axis=0).min() > 0.01
    np.testing.assert_allclose(new, old, atol=1e-5)
