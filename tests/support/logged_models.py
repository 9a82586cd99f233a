"""Finite models with exact values, and a continuous task, from which tests and benchmarks sample logs."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np

import surefoot as sf


@dataclass(frozen=True)
class EpisodicModel:
    """A model of S states and J actions, whose episodes end at `horizon` steps, or in one of E end states.

    Attributes:
        transitions: (S, J, S + E).
        start: (S,).
        rewards: (S, J, S + E).
        costs: Each cost's (S, J) values.
        horizon: The time limit.
    """

    transitions: np.ndarray
    start: np.ndarray
    rewards: np.ndarray
    costs: dict[str, np.ndarray]
    horizon: int

    def evaluate(self, policy: object, discount: float = 1.0) -> dict[str, float]:
        """Return the exact expected return, length and total of each cost."""
        table = np.asarray(policy)
        signals = {"return": (self.transitions * self.rewards).sum(axis=2), "length": 1.0} | self.costs
        chain = np.einsum("sj,sjt->st", table, self.transitions[..., : len(table)])
        occupancy, visits = self.start, np.zeros(len(self.start))
        for _ in range(self.horizon):
            visits += occupancy
            occupancy = discount * occupancy @ chain
        return {name: float(visits @ (table * values).sum(axis=1)) for name, values in signals.items()}

    def sample_log(
        self, policy: np.ndarray, episode_count: int, rng: np.random.Generator, **options: object
    ) -> sf.Dataset:
        """Return a log with probabilities. `options` are further arguments of `Dataset`."""
        state_count, action_count = policy.shape
        sample_actions = _create_row_sampler(policy, rng)
        sample_successors = _create_row_sampler(self.transitions.reshape(policy.size, -1), rng)
        episodes, states = np.arange(episode_count), rng.choice(state_count, episode_count, p=self.start)
        steps = []
        while len(episodes) and len(steps) < self.horizon:
            actions = sample_actions(states)
            successors = sample_successors(states * action_count + actions)
            steps.append((episodes, states, actions, successors))
            episodes, states = episodes[successors < state_count], successors[successors < state_count]
        episodes, states, actions, successors = map(np.concatenate, zip(*steps, strict=True))
        arguments = {
            "costs": {name: values[states, actions] for name, values in self.costs.items()},
            "probabilities": policy[states, actions],
        }
        return sf.Dataset(
            states, actions, self.rewards[states, actions, successors], episodes, **arguments | options
        )


def create_random_model(
    seed: int, state_count: int = 6, action_count: int = 3, horizon: int = 8, end_probability: float = 0.1
) -> EpisodicModel:
    """Return a model with rewards of 0 or 1, and the cost "wear" in [0, 1], which rises with the reward."""
    rng, shape = np.random.default_rng(seed), (state_count, action_count)
    moves = (1 - end_probability) * rng.dirichlet(np.full(state_count, 0.5), shape)
    transitions = np.concatenate([moves, np.full((*shape, 1), end_probability)], axis=2)
    quality = rng.uniform(size=shape)
    rewards = (rng.uniform(size=transitions.shape) < quality[..., None]).astype(float)
    wear = (quality + rng.uniform(size=shape)) / 2
    return EpisodicModel(transitions, np.full(state_count, 1 / state_count), rewards, {"wear": wear}, horizon)


def _create_row_sampler(probabilities: np.ndarray, rng: np.random.Generator):
    """Return a function that draws a column for each of the given rows, by one binary search."""
    sums = probabilities.cumsum(axis=1)
    thresholds = (sums / sums[:, -1:] + np.arange(len(sums))[:, None]).ravel()
    return lambda rows: np.searchsorted(thresholds, rows + rng.random(len(rows)), "right") % sums.shape[1]


def create_rare_action_model(rare_cost: float) -> EpisodicModel:
    """Return a bandit whose second action earns nothing and costs `rare_cost`."""
    transitions = np.broadcast_to([0.0, 0.5, 0.5], (1, 2, 3))
    rewards = np.array([[[0, 1, 2], [0, 0, 0]]], float)
    return EpisodicModel(transitions, np.ones(1), rewards, {"wear": np.array([[0.2, rare_cost]])}, horizon=1)


class Tank(gym.Env):
    """A level that drifts at random for 5 steps. The reward is -level², and the cost "effort" is action²."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.normal(), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.level += float(action[0]) + 0.2 * self.np_random.normal()
        self.time += 1
        info = {"effort": float(action[0]) ** 2}
        return np.float32([self.level]), -(self.level**2), False, self.time == 5, info


def simulate_tank(select_actions, episode_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Run `Tank` on all episodes at once, and return arrays of shape (episodes, steps)."""
    level, steps = rng.normal(size=episode_count), []
    for _ in range(5):
        actions = np.clip(np.ravel(select_actions(level[:, None])), -1, 1)
        previous, level = level, level + actions + 0.2 * rng.normal(size=episode_count)
        steps.append((previous, actions, -(level**2), actions**2))
    return dict(zip(("level", "action", "return", "effort"), np.transpose(steps, (1, 2, 0)), strict=True))
