"""The Q critics, against exact values."""

import numpy as np
from gymnasium import spaces

from surefoot.algorithms.base import AgentSpec
from surefoot.algorithms.off_policy.critic import CriticSettings, Objectives, QCritic
from surefoot.algorithms.off_policy.replay_buffer import States, Transitions
from surefoot.constraints.limit import normalize_limits
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.neural import Actor, PolicySpec

SETTINGS = CriticSettings()
COUNT = SETTINGS.sample_size
OBJECTIVES = Objectives(np.full((2, 2), 0.9, np.float32), np.zeros(2, np.float32), np.float32(1))


def test_the_weighted_loss_estimates_the_mean_of_a_rare_cost_in_each_scenario():
    """One step with two action elements. The first sets the reward, and the second the risk of a cost."""
    rng = np.random.default_rng(0)
    observations = ObservationSpec.from_space(spaces.Box(0, 1, (1,)))
    actor = Actor(PolicySpec(observations, ActionSpec.from_space(spaces.MultiDiscrete([3, 2])), (4,), 0.7, 0))
    spec = AgentSpec(actor, normalize_limits({"cost": 1}), COUNT, scenario_env_counts=(1, 1))
    critic = QCritic(SETTINGS, (16,), spec, rng)
    zeros, scenarios = np.zeros((COUNT, 2), np.float32), np.arange(COUNT, dtype=np.int32) % 2
    states = States(zeros[:, :1], None, 0 * scenarios, zeros, scenarios)
    state, is_terminal = critic.init(), np.ones(COUNT, bool)
    for learning_rate in np.geomspace(1e-2, 3e-4, 60, dtype=np.float32):
        actions = rng.integers([3, 2], size=(COUNT, 2), dtype=np.int32)
        rewards, risks = 1e4 + actions[:, 0] + 5 * scenarios, 0.02 + 0.08 * actions[:, 1]
        increments = np.float32([rewards, 1e-6 * (rng.random(COUNT) < risks)]).T
        transitions = Transitions(states, actions, increments, is_terminal, states)
        noise = actor.distribution.draw_noise(rng, (COUNT,))
        state = critic.fit(state, actor.initial_parameters, transitions, noise, OBJECTIVES, learning_rate)
    one_hot = np.hstack([np.eye(3)[actions[:, 0]], np.eye(2)[actions[:, 1]]])
    values = np.asarray(critic.predict_values(state, states, one_hot, OBJECTIVES))
    np.testing.assert_allclose(values[:, 0], rewards, atol=0.05, rtol=0)
    np.testing.assert_allclose(values[:, 1] / 1e-6, risks, atol=0.015)  # the median is 0
