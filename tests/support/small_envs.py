"""Deterministic environments for the tests of policies and spaces."""

import gymnasium as gym
import numpy as np

EPISODE_LENGTH = 10


class Tank(gym.Env):
    """The level starts at 0 and the setpoint is 1. The cost is the overshoot."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-100, 100, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.step_count = 0.0, 0
        return np.array([1.0]), {}

    def step(self, action):
        self.level, self.step_count = self.level + 0.5 * float(action[0]), self.step_count + 1
        is_last = self.step_count == EPISODE_LENGTH
        return np.array([1 - self.level]), 0.0, is_last, False, {"cost": max(self.level - 1, 0)}


class ConstantObservation(gym.Env):
    def __init__(self, observation_space, action_space, obs):
        self.observation_space, self.action_space, self.obs = observation_space, action_space, obs

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {"cost": float(action)}
