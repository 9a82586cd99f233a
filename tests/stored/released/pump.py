"""The environment of the files in this directory. Do not edit it: they were trained on it."""

import equinox as eqx
import gymnasium as gym
import numpy as np


class Pump(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, load=1.0):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        obs = self.np_random.random(2, np.float32)
        return obs, float(action), self.step_count == 20, False, {"wear": self.load * action}


def make_network(inputs, outputs, key):
    return eqx.nn.MLP(inputs, outputs, 4, 1, key=key)
