"""Tasks with known optima that need memory, or actions with continuous and discrete parts."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces


class Recall(gym.Env):
    """The first observation is a cue, 1 or 2, and the rest are 0. Naming it in the last action earns 1.

    Without memory the expected return is 0.5.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.elapsed = int(self.np_random.integers(2)), 0
        return 1 + self.cue, {}

    def step(self, action):
        self.elapsed += 1
        ended = self.elapsed == self.length
        return 0, float(ended and action == self.cue), ended, False, {"cost": float(action)}


class Pumps(gym.Env):
    """One step. The best reward, 1, needs a rate equal to the observation, pump 6 and an open valve."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict(
        pump=spaces.Discrete(3, start=5),
        settings=spaces.Tuple([spaces.Box(-2, 2, (1,)), spaces.MultiBinary(1)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.demand = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.demand, {"action_mask": {"pump": np.int8([1, 1, 0]), "settings": None}}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.demand, float(compute_pump_reward(self.demand, action)), True, False, {"cost": 0.0}


class CompiledPumps:
    observation_space, action_space, max_episode_steps = Pumps.observation_space, Pumps.action_space, 1

    def reset(self, key):
        demand = jax.random.uniform(key, (1,), minval=-1)
        return demand, demand

    def step(self, demand, action, key):
        return demand, demand, compute_pump_reward(demand, action), True, False, {"cost": jnp.zeros(())}


def compute_pump_reward(demand, action):
    rate, valve = action["settings"]
    return 0.5 * (action["pump"] == 6) + 0.5 * valve[0] - (rate[0] - demand[0]) ** 2
