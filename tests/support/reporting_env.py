"""An environment that says where it runs. It has a file of its own so that importing it imports no JAX."""

import math
import os
import sys
import time

import gymnasium as gym


class Reporting(gym.Env):
    def __init__(self, delay, output_directory):
        self.delay = delay
        self.observation_space = self.action_space = gym.spaces.Discrete(2)
        (output_directory / str(os.getpid())).write_text("JAX" if "jax" in sys.modules else "no JAX")

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        return 0, getattr(math, "reward", 1.0), True, False, {}
