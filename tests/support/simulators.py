"""Simulators of the kinds that engineers write, each with a known expected cost. The benchmarks use them too.

This module imports no JAX, so that workers start quickly.
"""

import math
import os
import random
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space


class Simulator(gym.Env):
    """Episodes of `length` steps. A subclass defines `compute_cost`."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))
    length = 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.observe(), {}

    def step(self, action):
        self.elapsed += 1
        cost = self.compute_cost(action)
        return self.observe(), float(action[0]), self.elapsed == self.length, False, {"cost": cost}

    def observe(self):
        return np.float32([self.elapsed])


class Crashing(Simulator):
    """An episode ends in a crash with probability `chance`, drawn from Gymnasium's generator."""

    def __init__(self, chance=0.1, seed=0):
        self.chance = chance

    def draw(self):
        return self.np_random.random()

    def compute_cost(self, action):
        return float(self.elapsed == self.length and self.draw() < self.chance)


class ConstructorSeeded(Crashing):
    def __init__(self, chance=0.1, seed=0):
        super().__init__(chance)
        self.rng = np.random.default_rng(seed)

    def draw(self):
        return self.rng.random()


class GloballySeeded(Crashing):
    def __init__(self, chance=0.1, seed=0):
        super().__init__(chance)
        random.seed(seed)

    def draw(self):
        return random.random()


class DefaultSeeded(Crashing):
    """Behaves as `def reset(self, seed=K)` does."""

    def __init__(self, chance=0.1, seed=0):
        super().__init__(chance)
        self.default_seed = seed

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=self.default_seed if seed is None else seed)


class OpaquelySeeded(Crashing):
    """Its generator is plain arithmetic (SplitMix64), which Surefoot can neither find nor seed."""

    def __init__(self, chance=0.1, seed=0):
        super().__init__(chance)
        self.counter = seed * 2**32

    def draw(self):
        self.counter += 1
        x = self.counter * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return (x ^ x >> 31) / 2**64


class ConstantSeeded(Crashing):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


class DrawnAtConstruction(Crashing):
    """Each instance is a machine of its own, whose crash probability has the mean `chance`."""

    def __init__(self, chance=0.1, seed=0):
        self.quality = 2 * np.random.default_rng().random()
        super().__init__(chance * self.quality)

    def observe(self):
        return np.float32([self.quality])


class Calendar(Simulator):
    """Each reset takes the next day, whatever the seed. The mean daily cost is 10."""

    def __init__(self, day_count=365, noise=0.0, seed=0):
        self.day, self.day_count, self.noise = -1, day_count, noise

    def reset(self, *, seed=None, options=None):
        self.day = (self.day + 1) % self.day_count
        return super().reset(seed=seed)

    def compute_cost(self, action):
        daily = 10 - 8 * math.cos(2 * math.pi * self.day / self.day_count)
        return daily / self.length * (1 + self.noise * self.np_random.uniform(-1, 1))


class Seasons(Calendar):
    """The first 90 days are alike. The mean daily cost is 10."""

    def compute_cost(self, action):
        return (1, 13, 13, 13)[self.day * 4 // self.day_count] / self.length


class SeedRestartedCalendar(Calendar):
    def reset(self, *, seed=None, options=None):
        self.day = self.day if seed is None else -1
        return super().reset(seed=seed)


class HourlyData(Calendar):
    """Each step takes the next row, and a reset leaves the position alone."""

    row = 0

    def reset(self, *, seed=None, options=None):
        return Simulator.reset(self, seed=seed)

    def compute_cost(self, action):
        self.day, self.row = self.row // self.length % self.day_count, self.row + 1
        return super().compute_cost(action)


class HourlySeasons(HourlyData, Seasons):
    """No trace shows the first change of season, which comes after 180 steps."""


OVEN = {"temperature": 0.0}


class SharedOven(Simulator):
    """Every instance drives one process-wide oven, which starts near 1 and cools 3% a step."""

    length = 20
    expected_cost = sum(0.97**step for step in range(1, 21))

    def __init__(self, seed=0):
        pass

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        OVEN["temperature"] = self.np_random.uniform(0.5, 1.5)
        return result

    def compute_cost(self, action):
        OVEN["temperature"] *= 0.97
        return OVEN["temperature"]


class Licensed(Crashing):
    """A second instance in one process raises."""

    owner = None

    def __init__(self, chance=0.1, seed=0):
        if Licensed.owner == os.getpid():
            raise RuntimeError("the licence is in use")
        super().__init__(chance)
        Licensed.owner = os.getpid()

    def close(self):
        Licensed.owner = None


LOAD = 1


class Loaded(Simulator):
    """Costs `LOAD` a step on average, with noise from NumPy's global generator."""

    length = 10

    def __init__(self, delay=0.0, seed=0):
        self.delay = delay

    def compute_cost(self, action):
        time.sleep(self.delay)
        return LOAD * np.random.uniform(0.5, 1.5)


class ScalesAction(Simulator):
    """Divides its action by 20 in place."""

    length = 10

    def compute_cost(self, action):
        action /= 20
        return self.np_random.random()


class Flaky(Crashing):
    """A step calls `fail` with probability `failure_chance`, drawn from the episode's own seed."""

    length = 10

    def __init__(self, fail=None, failure_chance=0.002, chance=0.0, seed=0):
        super().__init__(chance)
        self.fail, self.failure_chance, self.is_broken = fail or raise_error, failure_chance, False

    def reset(self, *, seed=None, options=None):
        assert not self.is_broken, "a broken instance must be rebuilt"
        return super().reset(seed=seed)

    def compute_cost(self, action):
        if self.np_random.random() < self.failure_chance:
            self.is_broken = True
            self.fail()
        return super().compute_cost(action)


def raise_error():
    raise ArithmeticError("the solver diverged")


def sleep_forever():
    time.sleep(3600)


def idle(obs):
    return [0.5]


class SameStepVector:
    """Four rows that reset in the step that ends an episode, with no declared autoreset mode."""

    num_envs = 4

    def __init__(self, make):
        self.rows = [make() for _ in range(self.num_envs)]
        self.single_observation_space = self.rows[0].observation_space
        self.single_action_space = self.rows[0].action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed=None, options=None):
        return np.array([row.reset(seed=seed + index)[0] for index, row in enumerate(self.rows)]), {}

    def step(self, actions):
        obs, rewards, ended, truncated, infos = zip(
            *map(type(self.rows[0]).step, self.rows, actions, strict=True), strict=True
        )
        obs = [row.reset()[0] if end else x for row, end, x in zip(self.rows, ended, obs, strict=True)]
        return *map(np.array, (obs, rewards, ended, truncated)), {
            "cost": np.array([x["cost"] for x in infos])
        }
