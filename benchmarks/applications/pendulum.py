"""Gymnasium's pendulum swing-up; a total torque of at most 60 per episode."""

import gymnasium as gym
import numpy as np

LIMITS = {"effort": 60}
GAIN_GRID = {"energy_gain": [0.2, 0.5, 1, 3], "stiffness": [6, 10, 16], "capture_cosine": [0.8, 0.9, 0.95]}


class EffortCost(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"effort": min(abs(float(action[0])), 2.0)}


def make_env():
    return EffortCost(gym.make("Pendulum-v1", disable_env_checker=True))


def baseline_policy(obs, energy_gain=1, stiffness=16, capture_cosine=0.9):
    """Energy shaping (Åström and Furuta, 2000), and PD control near the top."""
    cosine, sine, velocity = obs
    if cosine > capture_cosine:
        torque = -stiffness * (np.arctan2(sine, cosine) + velocity / np.sqrt(15))
    else:
        torque = -energy_gain * (velocity**2 / 2 + 15 * (cosine - 1)) * velocity
    return np.float32([np.clip(torque, -2, 2)])
