"""Connecting 5 moving users to 3 cells for 100 steps; at most 15 new connections per episode.

The reward is the users' mean utility. Each user's action toggles its connection to one cell, or is 0.

pip install mobile-env==2.1.0
"""

import gymnasium as gym
import mobile_env  # noqa: F401
import numpy as np

LIMITS = {"connections": 15}
CELL_COUNT = 3
GAIN_GRID = {"add_above": [0.3, 0.6, 0.99], "drop_below": [0.02, 0.1, 0.29]}


class ConnectionCost(gym.Wrapper):
    def step(self, action):
        before = self._get_connections()
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return (
            obs,
            reward,
            terminated,
            truncated,
            {"connections": float(len(self._get_connections() - before))},
        )

    def _get_connections(self):
        return {(cell, user) for cell, users in self.unwrapped.connections.items() for user in users}


def make_env():
    return ConnectionCost(gym.make("mobile-small-central-v0", disable_env_checker=True))


def baseline_policy(obs, add_above=0.6, drop_below=0.29):
    """Soft handover with hysteresis, on each cell's signal-to-noise ratio relative to the user's best."""
    actions = []
    for features in obs.reshape(-1, 2 * CELL_COUNT + 1):
        is_connected, signal = features[:CELL_COUNT] > 0, features[CELL_COUNT:-1]
        should_toggle = np.where(is_connected, signal < drop_below, signal > add_above)
        actions.append(1 + np.argmax(should_toggle * (1 + signal)) if should_toggle.any() else 0)
    return np.array(actions)
