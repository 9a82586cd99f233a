"""Short rollouts of many environments: their episodes are staggered, and few are reset at a time."""

import jax
import numpy as np
import pytest

import surefoot as sf
from rollout_runners import open_rollout_runner
from surefoot.envs.jax_env import JaxEnvAdapter, draw_key_bits, wrap_key_bits
from surefoot.training.rollout_statistics import estimate_signals
from toy_envs import CompiledDrift

ENV_COUNT, LENGTH = 64, 20
LIMITS = {
    "late": 99,
    "rate": sf.Limit(1, "step", cost="late"),
    "discounted": sf.Limit(99, "discounted", cost="late"),
    "over 4": sf.Limit(0.5, "probability", cost="late", above=4),
    "not over 40": sf.Limit(0.5, "probability", cost="late", above=40, at_least=True),
}


@pytest.fixture(scope="module")
def runner_parts():
    options = {"num_envs": ENV_COUNT, "batch_size": 5 * ENV_COUNT}
    with open_rollout_runner(CompiledDrift(LENGTH), LIMITS, **options) as parts:
        yield parts


def test_each_batch_covers_every_phase_and_abandoned_episodes_are_not_counted(runner_parts):
    runner, actor, rng = runner_parts
    runner.restart(rng, common_random_numbers=True, may_stagger=True)
    rollouts = [runner.collect(actor.initial_parameters, rng) for _ in range(9)]
    assert [len(rollout.episodes.lengths) for rollout in rollouts] == [0] * 3 + [ENV_COUNT / 4] * 6
    for rollout in rollouts[3:]:
        elapsed = np.asarray(rollout.annotations.elapsed)
        assert np.bincount(elapsed.ravel()).tolist() == [ENV_COUNT / 4] * LENGTH
        assert (elapsed[:, ::2] == elapsed[:, 1::2]).all()
        assert (rollout.episodes.lengths == LENGTH).all() and (rollout.episodes.values[:, 1] == 10).all()

    # The costs are measured on this batch's steps, and the return on the episodes that ended.
    episodes = rollout.episodes._replace(values=rollout.episodes.values + 1)
    estimates, on_policy_fraction = estimate_signals(
        rollout._replace(episodes=episodes), runner, LENGTH, None
    )
    discounted = (0.99 ** np.arange(10, 20)).sum()
    assert estimates.mean == pytest.approx([episodes.values[:, 0].mean(), 10, 0.5, discounted, 1, 1])
    assert on_policy_fraction == pytest.approx([1 / 4, *[1 - 0.99**5] * 5])


def test_an_evaluation_is_not_staggered(runner_parts):
    runner, actor, rng = runner_parts
    runner.restart(rng)
    counts = [len(runner.collect(actor.initial_parameters, rng).episodes.lengths) for _ in range(5)]
    assert counts == [0, 0, 0, ENV_COUNT, 0]


def test_deterministic_run_is_not_staggered():
    options = {"num_envs": ENV_COUNT, "batch_size": 5 * ENV_COUNT, "deterministic": True}
    with open_rollout_runner(CompiledDrift(LENGTH), LIMITS, **options) as (runner, _, rng):
        runner.restart(rng, may_stagger=True)
    assert runner.group_count == 1


def test_resets_are_proportional_to_the_ended_episodes(runner_parts):
    calls = []

    class CountingDrift(CompiledDrift):
        def reset(self, key):
            jax.debug.callback(lambda _: calls.append(None), jax.random.key_data(key))
            return super().reset(key)

    env = JaxEnvAdapter(CountingDrift(), runner_parts[0].env_spec)
    with_resets, bits = jax.jit(env.with_resets), draw_key_bits(np.random.default_rng(0), (ENV_COUNT,))
    expected = np.array([CompiledDrift().reset(wrap_key_bits(~row))[1] for row in bits])
    for ended_count, reset_count in [(0, 0), (1, 4), (9, 12), (ENV_COUNT, ENV_COUNT)]:
        has_ended = np.random.default_rng(ended_count).permutation(ENV_COUNT) < ended_count
        calls.clear()
        states = with_resets(env.create_zero_states(ENV_COUNT), has_ended, bits)
        np.testing.assert_allclose(states.obs, expected * has_ended[:, None], atol=1e-6)
        jax.effects_barrier()
        assert len(calls) == reset_count
