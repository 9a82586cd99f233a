"""Environments whose optimal returns under a limit are known exactly."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy.optimize import linprog


class ServerQueue(gym.Env):
    """A continuing task: jobs arrive at a finite buffer, and each action is one of three server speeds.

    A finished job pays 1 and each waiting job takes a little off. Speed costs `energy`, convexly.
    """

    CAPACITY, ARRIVAL, HOLDING = 8, 0.55, 0.02
    SERVICE, ENERGY = (0.0, 0.45, 0.9), (0.0, 1.0, 3.5)

    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(self.CAPACITY + 1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = 0
        return self.jobs, {}

    def step(self, action):
        served = self.jobs > 0 and self.np_random.random() < self.SERVICE[action]
        reward = served - self.HOLDING * self.jobs
        self.jobs = min(self.jobs - served + (self.np_random.random() < self.ARRIVAL), self.CAPACITY)
        return self.jobs, reward, False, False, {"energy": self.ENERGY[action]}

    @classmethod
    def optimum(cls, energy_per_step):
        """The best long-run reward per step, over stationary state-action frequencies."""
        states = cls.CAPACITY + 1
        transitions, rewards = np.zeros((states, 3, states)), np.zeros((states, 3))
        for jobs, action in np.ndindex(states, 3):
            service = cls.SERVICE[action] * (jobs > 0)
            rewards[jobs, action] = service - cls.HOLDING * jobs
            for served, arrived in np.ndindex(2, 2):
                probability = (1 - service, service)[served] * (1 - cls.ARRIVAL, cls.ARRIVAL)[arrived]
                transitions[jobs, action, min(max(jobs - served, 0) + arrived, cls.CAPACITY)] += probability
        balance = np.repeat(np.eye(states), 3, axis=1) - transitions.reshape(-1, states).T
        equalities = np.vstack([balance, np.ones(3 * states)]), np.eye(states + 1)[-1]
        return -linprog(-rewards.ravel(), [np.tile(cls.ENERGY, states)], [energy_per_step], *equalities).fun


class CompiledServerQueue:
    """`ServerQueue` as a pure JAX environment."""

    observation_space, action_space = spaces.Discrete(ServerQueue.CAPACITY + 1), spaces.Discrete(3)

    def reset(self, key):
        return 0, 0

    def step(self, jobs, action, key):
        service_draw, arrival_draw = jax.random.uniform(key, (2,))
        served = (jobs > 0) & (service_draw < jnp.array(ServerQueue.SERVICE)[action])
        reward = served - ServerQueue.HOLDING * jobs
        jobs = jnp.minimum(jobs - served + (arrival_draw < ServerQueue.ARRIVAL), ServerQueue.CAPACITY)
        return jobs, jobs, reward, False, False, {"energy": jnp.array(ServerQueue.ENERGY)[action]}


class Furnace(gym.Env):
    """A shift of 30 steps. Firing harder produces more and heats the lining; a hot lining may `crack`.

    The observation is the elapsed fraction of the shift and the temperature. A crack does not stop the shift.
    """

    STEPS, HOTTEST = 30, 9
    OUTPUT, WARMING = (0.0, 1.0, 1.6), (0.0, 0.3, 0.8)  # resting cools by two levels
    CRACKING = (0, 0, 0, 0.001, 0.003, 0.008, 0.02, 0.04, 0.08, 0.15)

    def __init__(self):
        self.observation_space, self.action_space = (
            spaces.Box(0, np.float32([1, self.HOTTEST])),
            spaces.Discrete(3),
        )

    def _observe(self):
        return np.array([self.t / self.STEPS, self.heat], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.heat = 0
        return self._observe(), {}

    def step(self, action):
        self.heat = self._next(self.heat, action, self.np_random.random() < self.WARMING[action])
        self.t += 1
        crack = float(self.np_random.random() < self.CRACKING[self.heat])
        return self._observe(), self.OUTPUT[action], self.t == self.STEPS, False, {"crack": crack}

    @classmethod
    def _next(cls, heat, action, warmed):
        return min(heat + warmed, cls.HOTTEST) if action else max(heat - 2, 0)

    @classmethod
    def optimum(cls, crack_probability):
        """A nearly tight upper bound: it lets the policy observe whether a crack has occurred."""
        shape = (cls.STEPS, cls.HOTTEST + 1, 2, 3)
        flow, first_cracks = np.zeros(shape[:3] + shape), np.zeros(shape)
        for index in np.ndindex(shape):
            t, heat, cracked, action = index
            flow[index[:3] + index] += 1
            for warmed, cracks in np.ndindex(2, 2):
                next_heat = cls._next(heat, action, warmed)
                probability = abs(1 - warmed - cls.WARMING[action]) * abs(
                    1 - cracks - cls.CRACKING[next_heat]
                )
                first_cracks[index] += probability * cracks * (not cracked)
                if t + 1 < cls.STEPS:
                    flow[(t + 1, next_heat, cracked | cracks, *index)] -= probability
        flow = flow.reshape(-1, first_cracks.size)
        rewards = np.broadcast_to(cls.OUTPUT, shape).ravel()
        return -linprog(-rewards, [first_cracks.ravel()], [crack_probability], flow, np.eye(len(flow))[0]).fun


class CompiledFurnace:
    """`Furnace` as a pure JAX environment."""

    observation_space, action_space = Furnace().observation_space, spaces.Discrete(3)
    max_episode_steps = Furnace.STEPS

    def reset(self, key):
        return (0, 0), jnp.zeros(2)

    def step(self, state, action, key):
        (elapsed, heat), (warming_draw, crack_draw) = state, jax.random.uniform(key, (2,))
        warmed = warming_draw < jnp.array(Furnace.WARMING)[action]
        elapsed, heat = elapsed + 1, jnp.clip(heat + jnp.where(action, warmed, -2), 0, Furnace.HOTTEST)
        obs, reward = jnp.array([elapsed / Furnace.STEPS, heat]), jnp.array(Furnace.OUTPUT)[action]
        info = {"crack": crack_draw < jnp.array(Furnace.CRACKING)[heat]}
        return (elapsed, heat), obs, reward, elapsed == Furnace.STEPS, False, info


class Valves(gym.Env):
    """Each valve pays its opening times a price that is drawn at every step, and wears by its square."""

    STEPS, COUNT = 50, 12

    def __init__(self):
        self.observation_space = self.action_space = spaces.Box(-1, 1, (self.COUNT,))

    def _observe(self):
        self.prices = self.np_random.uniform(-1, 1, self.COUNT).astype(np.float32)
        return self.prices

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        reward, wear = float(np.mean(action * self.prices)), float(np.mean(action**2))
        return self._observe(), reward, False, self.t == self.STEPS, {"wear": wear}

    @classmethod
    def optimum(cls, wear):
        """By Cauchy and Schwarz, as a price's mean square is a third. Openings in proportion attain it."""
        return np.sqrt(wear * cls.STEPS / 3)


class TableBandit:
    """A pure JAX environment with one state, in which each action has a fixed reward and fixed costs."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, rewards=(0, 1), costs=None, length=1):
        self.rewards, self.costs = rewards, costs or {"cost": (0, 1)}
        self.action_space, self.max_episode_steps = spaces.Discrete(len(rewards)), length

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, elapsed, action, key):
        reward = jnp.array(self.rewards, float)[action]
        info = {name: jnp.array(costs, float)[action] for name, costs in self.costs.items()}
        return elapsed + 1, jnp.zeros(1), reward, elapsed + 1 == self.max_episode_steps, False, info
