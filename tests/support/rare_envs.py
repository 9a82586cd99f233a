"""Compiled environments in which the cost is a rare consequence of the rewarded action."""

import jax
import jax.numpy as jnp
from gymnasium import spaces


class RareCost:
    """50 steps. Action 1 has reward 1, and costs 10 with probability 0.02."""

    observation_space, action_space, max_episode_steps = spaces.Box(0, 50, (1,)), spaces.Discrete(2), 50

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, elapsed, action, key):
        elapsed, cost = elapsed + 1, 10.0 * action * jax.random.bernoulli(key, 0.02)
        return elapsed, jnp.full(1, elapsed, float), 1.0 * action, elapsed == 50, False, {"cost": cost}


class Corridor:
    """20 cells, with reward -1 per step. Action 1 moves two cells, and crashes with probability 0.02."""

    observation_space, action_space = spaces.Box(0, 21, (1,)), spaces.Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, cell, action, key):
        cell, crashed = cell + 1 + action, (action == 1) & jax.random.bernoulli(key, 0.02)
        return cell, jnp.full(1, cell, float), -1.0, crashed | (cell >= 20), False, {"crash": crashed}
