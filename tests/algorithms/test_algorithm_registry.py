"""Adding an algorithm: this file defines two, and registers them with no change to the package."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import surefoot as sf
from learning import get_action_probabilities, train
from surefoot.algorithms.on_policy.agent import make_on_policy_factory
from surefoot.algorithms.on_policy.first_order import MinibatchOptimizer
from surefoot.algorithms.registry import AGENT_FACTORIES, register_algorithm
from surefoot.core.config import ALGORITHMS, AlgorithmConfig, FirstOrderConfig
from surefoot.policies.neural import PolicyParameters
from toy_envs import Bandit


@dataclass(frozen=True, kw_only=True)
class FixedPenalty(FirstOrderConfig):
    multiplier: float = 5.0


class FixedPenaltyUpdate:
    """An on-policy rule: PPO on the reward minus a fixed multiple of each cost."""

    def __init__(self, config, actor, limit_count):
        self._multipliers = np.full(limit_count, config.multiplier)
        self._optimizer = MinibatchOptimizer(config, actor, self._compute_loss)
        self.initial_state = self._optimizer.initial_state

    def step(self, state, context):
        return self._optimizer.step(state, context, self._multipliers)

    def _compute_loss(self, minibatch, multipliers):
        advantages = minibatch.compute_lagrangian_advantages(multipliers)
        return -minibatch.compute_clipped_surrogate(advantages, clip=0.2)[0]


@dataclass(frozen=True, kw_only=True)
class ReplayBandit(AlgorithmConfig):
    capacity: int = 4096
    inverse_temperature: float = 5.0


class ReplayState(NamedTuple):
    policy: PolicyParameters
    replay_buffer: np.ndarray  # (capacity, 2): action and reward
    insert_count: int

    limit_independent_fields = ("policy", "replay_buffer", "insert_count")


class ReplayBanditAgent:
    """An off-policy agent with no critic: a softmax of each action's mean reward in a replay buffer."""

    def __init__(self, config, spec, rng):
        self.config = config

    def init(self, policy):
        return ReplayState(policy, np.full((self.config.capacity, 2), np.nan), insert_count=0)

    def update(self, state, inputs, progress):
        actions, rewards = np.ravel(inputs.batch.actions), np.ravel(inputs.annotations.increments[..., 0])
        replay_buffer, insert_count = state.replay_buffer.copy(), state.insert_count + len(actions)
        rows = np.arange(state.insert_count, insert_count) % self.config.capacity
        replay_buffer[rows] = np.column_stack([actions, rewards])
        means = [replay_buffer[replay_buffer[:, 0] == action, 1].mean() for action in range(2)]
        weights = np.zeros_like(state.policy.weights)
        weights[-2:] = self.config.inverse_temperature * np.array(means)  # the output layer's bias
        state = ReplayState(state.policy._replace(weights=weights), replay_buffer, insert_count)
        return state, {"insert_count": insert_count}

    def restore_from_metrics(self, state, metrics):
        return state

    def close(self):
        pass


@pytest.fixture(autouse=True)
def registered_algorithms():
    register_algorithm("fixed-penalty", FixedPenalty(), make_on_policy_factory(FixedPenaltyUpdate))
    register_algorithm("replay-bandit", ReplayBandit(), ReplayBanditAgent)
    yield
    for name in ("fixed-penalty", "replay-bandit"):
        del AGENT_FACTORIES[type(ALGORITHMS.pop(name))]


def test_new_update_rule_trains_by_name():
    run = train(Bandit, {"cost": 0.3}, "fixed-penalty", steps=8000)
    assert run.certificate.verdict == "met" and run.metrics[-1]["costs"]["cost"] < 0.1


def test_new_agent_with_a_replay_buffer_trains_and_resumes(tmp_path):
    run = train(Bandit, {"cost": 2}, ReplayBandit(inverse_temperature=2), steps=1000, out=tmp_path)
    resumed = sf.resume(tmp_path, 2000, env=Bandit)
    assert len(resumed.metrics) > len(run.metrics)
    assert [row["insert_count"] for row in resumed.metrics] == [row["steps"] for row in resumed.metrics]
    assert get_action_probabilities(resumed.policy, [[0]])[0, 1] == pytest.approx(1 / (1 + np.exp(-2)))


@pytest.mark.parametrize(
    ("name", "preset", "message"),
    [
        ("cpo", AlgorithmConfig(), "must be lowercase and differ"),
        ("Other", AlgorithmConfig(), "must be lowercase and differ"),
        ("other", sf.CPO(max_kl=0.1), "CPO is already registered"),
    ],
)
def test_conflicting_registration_is_rejected(name, preset, message):
    with pytest.raises(sf.BadInput, match=message):
        register_algorithm(name, preset, ReplayBanditAgent)


def test_unregistered_config_is_rejected():
    with pytest.raises(sf.BadInput, match="register_algorithm"):
        sf.train(Bandit, {}, FirstOrderConfig(), steps=1000)
