"""The estimators of the policy advantage, against exact values."""

import numpy as np
import pytest

import surefoot as sf
from cpi_envs import Choice
from finite_models import DenseReference, build_garnet
from surefoot.algorithms.cpi import estimators
from surefoot.algorithms.cpi.criterion import Criterion
from surefoot.algorithms.cpi.restart_sampler import RestartSampler
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.core.run_config import RunConfig
from surefoot.data.runner_factory import build_env_spec
from surefoot.envs.factory import PlacementRequest
from surefoot.envs.registry import open_env_factory
from surefoot.envs.reward_cost import SignalReader
from surefoot.policies.mixture import Component, Mixture
from surefoot.statistics import confidence_sequences
from surefoot.tabular.simulator import Simulator


def create_sampler(factory, env_spec, env_count, *, discount, reward_range, max_rollout_steps=1000):
    simulator = MeteredSimulator(
        factory.create_resettable_env(env_spec, PlacementRequest(env_count=env_count)),
        env_spec,
        declared_ranges=np.array(reward_range, float)[:, None],
        max_samples=np.inf,
        max_steps=np.inf,
    )
    criterion = Criterion(
        discount=discount,
        limit_discount=discount,
        episode_length=max_rollout_steps,
        max_rollout_steps=max_rollout_steps,
        has_time_limit=False,
    )
    return RestartSampler(simulator, criterion, np.random.default_rng(0))


@pytest.mark.parametrize(("horizon", "length"), [(3, 3), (8, 5)])
def test_every_rollout_end_is_marked_when_environments_are_reused(horizon, length):
    factory = open_env_factory(Choice, {})
    env_spec = build_env_spec(factory, SignalReader(()), RunConfig())
    sampler = create_sampler(
        factory, env_spec, 7, discount=0.9, reward_range=(0, 1), max_rollout_steps=horizon
    )
    policy = Mixture(env_spec.observations, env_spec.actions, [Component("uniform")])
    transitions = sampler.collect_transitions(policy, steps=200 * length)
    time_steps = np.tile(np.arange(length), 200)
    np.testing.assert_array_equal(transitions.time_steps, time_steps)
    np.testing.assert_array_equal(transitions.rollout_ended, time_steps == length - 1)
    np.testing.assert_array_equal(transitions.episode_ended, time_steps == 4)


def test_betting_bounds_are_anytime_valid():
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(300):
        values = (rng.random(1024) < 0.02) * rng.uniform(0, 1, 1024)
        error_count += any(
            confidence_sequences.compute_upper_bound(values[:n], 1, 0.1) < 0.01
            for n in (64, 128, 256, 512, 1024)
        )
    assert error_count <= 30
    assert confidence_sequences.compute_upper_bound(np.zeros(1000), 1, 0.05) == pytest.approx(
        0.0033, abs=4e-4
    )


def test_estimators_match_the_exact_advantage():
    transitions, rewards, _ = build_garnet(6, 2, 3)
    model = sf.FiniteCMDP(transitions, rewards - 0.7, discount=0.7, terminal=[5])
    factory = open_env_factory(Simulator(model, discounting=False), {})
    env_spec = build_env_spec(factory, SignalReader(()), RunConfig())
    rng, exact = np.random.default_rng(0), DenseReference(model)
    sampler = create_sampler(factory, env_spec, 2048, discount=0.7, reward_range=(-0.7, 0.3))
    old = rng.dirichlet(np.ones(3), 6)
    new = np.eye(3)[exact.advantages(old).argmax(axis=1)]
    policy, candidate = (
        Mixture(env_spec.observations, env_spec.actions, [Component("table", x)]) for x in (old, new)
    )
    expected, baseline = exact.advantage(old, new), lambda obs: np.full(len(obs), -0.1)
    assert expected > 0.03
    estimate = estimators.estimate_advantage(sampler, policy, candidate, epsilon=0.003, sample_count=200_000)
    assert estimate == pytest.approx(expected, abs=0.008)
    options = {"epsilon": 0.003, "sample_count": 50_000, "delta": 0.01}
    _, lower, upper = estimators.compute_advantage_bounds(sampler, policy, candidate, baseline, **options)
    assert expected - 0.008 < lower < expected < upper < expected + 0.008
    assert (
        expected < estimators.compute_opt_upper_bound(sampler, policy, baseline, **options) < expected + 0.012
    )
