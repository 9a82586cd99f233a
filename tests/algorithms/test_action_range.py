"""The search for the useful part of an action range."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from surefoot.algorithms.action_range import find_initial_parameters
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.inference.policy_file import PolicySpec
from surefoot.policies.neural import Actor

EPISODE_COUNT = 200


def sample_actions(actor, parameters, rng):
    distributions = actor.compute_distributions(parameters, np.zeros((EPISODE_COUNT, 1), np.float32), None)
    return actor.actions.decode(
        actor.distribution.sample(distributions, actor.draw_noise(rng, (EPISODE_COUNT,)))
    )


def search_range(low, high, compute_rewards, total_steps=100_000):
    """Return actions of the initial policy for one-step episodes, and the steps that the search took."""
    actions = ActionSpec.from_space(spaces.Box(np.float32(low), np.float32(high)))
    observations = ObservationSpec.from_space(spaces.Box(0, 1, (1,)))
    actor = Actor(
        PolicySpec(observations=observations, actions=actions, hidden_sizes=(4,), initial_noise=0.7, seed=0)
    )
    rng, batch_sizes = np.random.default_rng(0), []

    def collect(parameters, rng):
        batch_sizes.append(EPISODE_COUNT)
        rewards, zeros = compute_rewards(sample_actions(actor, parameters, rng)), np.zeros(EPISODE_COUNT, int)
        return SimpleNamespace(
            episodes=EpisodeStatistics(rewards[:, None], zeros + 1, zeros, zeros > 0, zeros > 0)
        )

    runner = SimpleNamespace(
        collect=collect, restart=lambda rng: None, collector=SimpleNamespace(env_count=EPISODE_COUNT),
        rollout_length=1, is_continuing=False, per_step=np.array([False]),
    )  # fmt: skip
    return sample_actions(actor, find_initial_parameters(actor, runner, total_steps, rng), rng), sum(
        batch_sizes
    )


def compute_profits(actions):
    orders = np.abs(actions[:, 0])
    return 3 * np.minimum(orders, 20) - orders


@pytest.mark.parametrize(("low", "high"), [(0, 3200), (-3200, 0)])
def test_only_the_oversized_one_sided_coordinate_is_narrowed(low, high):
    actions, _ = search_range([low, -5], [high, 5], compute_profits)
    assert np.abs(actions[:, 0]).mean() == pytest.approx(3200 / 2 / 64, rel=0.15)
    assert actions[:, 1].std() > 2.5


@pytest.mark.parametrize(
    ("high", "compute_rewards", "total_steps"),
    [
        pytest.param(60, compute_profits, 100_000, id="a suitable range"),
        pytest.param(3200, lambda actions: -actions[:, 0], 100_000, id="idling is best"),
        pytest.param(3200, lambda actions: 0 * actions[:, 0], 100_000, id="no reward"),
        pytest.param(3200, compute_profits, 5000, id="too few steps"),
    ],
)
def test_range_is_kept_without_evidence_of_an_interior_maximum(high, compute_rewards, total_steps):
    actions, steps = search_range([0], [high], compute_rewards, total_steps)
    assert actions.mean() == pytest.approx(high / 2, rel=0.15)
    assert 0 < steps <= total_steps / 10


def test_two_sided_range_takes_no_steps():
    assert search_range([-3200], [3200], compute_profits)[1] == 0
