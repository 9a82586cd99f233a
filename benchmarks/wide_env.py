"""A plain Python environment of any size, and a controller for it."""

import gymnasium as gym
import numpy as np


class Wide(gym.Env):
    """The reward is action·obs, over the first features. Each cost is `load`·|action[0]·obs[i]|."""

    def __init__(self, observations=40, costs=2, actions=1, length=100, load=1.0):
        self.observation_space = gym.spaces.Box(-1, 1, (observations,))
        self.action_space = gym.spaces.Box(-1, 1, (actions,))
        self.cost_names, self.length, self.load = [f"cost{i}" for i in range(costs)], length, load

    def _sample_observation(self):
        self.obs = 2 * self.np_random.random(self.observation_space.shape, np.float32) - 1
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = float(action @ self.obs[: len(action)])
        costs = self.load * np.abs(action[0] * self.obs[-len(self.cost_names) :])
        info = dict(zip(self.cost_names, costs.tolist(), strict=True))
        return self._sample_observation(), reward, False, self.step_count == self.length, info


def control(obs):
    """A proportional controller for one action, whose gain is too low."""
    return 0.2 * obs[:1]
