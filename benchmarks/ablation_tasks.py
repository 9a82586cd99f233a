"""Compiled stand-ins for kinds of plant that the built-in tasks lack. A run of one takes seconds."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces


class Lander:
    """A point mass lands on a pad in gusts. Hovering until the time limit never crashes, and earns little.

    The actions are none, left, up and right. `crash` is a touchdown that is too fast or beside the pad.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (5,)), spaces.Discrete(4)
    max_episode_steps = 250
    ACCELERATIONS = np.array([[0, -0.05], [-0.04, -0.05], [0, 0.07], [0.04, -0.05]])

    def reset(self, key):
        state = jnp.array([0, 1, 0, 0, 0]) + jnp.array([0.5, 0, 0.4, 0.3, 1]) * jax.random.uniform(
            key, (5,), minval=-1
        )
        return (0, state), state

    def step(self, timed_state, action, key):
        (elapsed, state), gusts = timed_state, jax.random.normal(key, (3,))
        wind = 0.98 * state[4] + 0.1 * gusts[2]
        velocity = state[2:4] + jnp.asarray(self.ACCELERATIONS)[action] + 0.02 * gusts[:2]
        velocity = velocity.at[0].add(0.006 * wind)
        after = jnp.concatenate([state[:2] + 0.03 * velocity, velocity, wind[None]])
        has_landed = after[1] <= 0
        is_safe = (jnp.abs(velocity) < 0.25).all() & (jnp.abs(after[0]) < 0.3)
        crash = (has_landed & ~is_safe) | (jnp.abs(after[:2]) > 2).any()
        progress = self._compute_distance(state) - self._compute_distance(after)
        reward = 100 * (progress + (has_landed & is_safe) - crash) - 0.3 * (action == 2)
        truncated = elapsed + 1 == self.max_episode_steps
        return (elapsed + 1, after), after, reward, has_landed | crash, truncated, {"crash": crash}

    @staticmethod
    def _compute_distance(state):
        return jnp.hypot(state[0], state[1]) + jnp.hypot(state[2], state[3])


class CurrentLoop:
    """The d and q currents of a motor track random walks at 10 kHz. Over-current is a `trip`."""

    observation_space, action_space = spaces.Box(-2, 2, (4,)), spaces.Box(-1, 1, (2,))
    max_episode_steps = 200
    INDUCTANCE, RESISTANCE, FLUX, SPEED = np.array([0.37e-3, 1.2e-3]), 0.018, 0.066, 300
    MAX_CURRENT, MAX_VOLTAGE, PERIOD = 400, 150, 1e-4

    def reset(self, key):
        draws = jax.random.uniform(key, (4,), minval=-1)
        obs = jnp.concatenate([jnp.zeros(2), 0.6 * draws[:2]])
        return (0, obs, 0.01 * 5 ** draws[2:]), obs

    def step(self, state, action, key):
        elapsed, obs, reference_std = state
        current, reference = self.MAX_CURRENT * obs[:2], obs[2:]
        flux = self.INDUCTANCE * current + np.array([self.FLUX, 0])
        voltage = (
            self.MAX_VOLTAGE * action
            - self.RESISTANCE * current
            + self.SPEED * flux[::-1] * np.array([1, -1])
        )
        current = (current + self.PERIOD * voltage / self.INDUCTANCE) / self.MAX_CURRENT
        trip = current @ current > 1
        reward = jnp.where(trip, -10, -jnp.abs(current - reference).sum() / 4)
        reference = jnp.clip(reference + reference_std * jax.random.normal(key, (2,)), -0.6, 0.6)
        obs = jnp.concatenate([current, reference])
        truncated = elapsed + 1 == self.max_episode_steps
        return (elapsed + 1, obs, reference_std), obs, reward, trip, truncated, {"trip": trip}


class Inventory:
    """One stock with a lead time of 3 days, truncated at day 30, after which stock is worthless.

    Demand averages 20 a day. `stockout` is a day that ends with a backlog.
    """

    observation_space, max_episode_steps = spaces.Box(-np.inf, np.inf, (5,)), 30

    def __init__(self, max_order=60):
        self.action_space = spaces.Box(0, max_order, (1,))

    def reset(self, key):
        state = jnp.array([90.0, 0, 0, 0, 0])  # the stock, three orders in transit, and the day
        return state, state

    def step(self, state, action, key):
        demand = jnp.maximum(20 + 4.5 * jax.random.normal(key), 0)
        stock = state[0] + state[1] - demand
        sales = demand + jnp.minimum(stock, 0) - jnp.minimum(state[0], 0)
        reward = 2 * sales - action[0] - 0.1 * jnp.abs(stock)
        state = jnp.array([stock, state[2], state[3], action[0], state[4] + 1])
        return state, state, reward, False, state[4] == self.max_episode_steps, {"stockout": stock < 0}


class Battery:
    """A 10 kWh home battery over 96 quarter hours, with random load and price, in kW and kWh.

    The reward is the saving on the bill. `wear` is the energy through the battery, and `peak` the energy
    imported above 3 kW. With limits of 16 and 0.5 the optimal return is 3.197.
    """

    observation_space, action_space = spaces.Box(0, np.float32([24, 10, 4, 1])), spaces.Box(-4, 4, (1,))
    max_episode_steps = 96
    LOAD = np.repeat([1, 2.5, 1, 1.5, 3.5, 1.5], [26, 10, 24, 10, 14, 13])
    PRICE = np.repeat([0.12, 0.08, 0.40, 0.10, 0.30, 0.16], [12, 12, 12, 24, 24, 13])

    def reset(self, key):
        return self._observe(0, 1.0, 1.0, key)

    def step(self, state, action, key):
        elapsed, market, (_, charge, load, price) = state
        power = jnp.clip(action[0], -4 * charge, 4 * (10 - charge))
        grid = load + power
        reward = price * (load - jnp.maximum(grid, 0.6 * grid)) / 4
        info = {"wear": jnp.abs(power) / 4, "peak": jnp.maximum(grid - 3, 0) / 4}
        return (
            *self._observe(elapsed + 1, charge + power / 4, market, key),
            reward,
            elapsed == 95,
            False,
            info,
        )

    def _observe(self, elapsed, charge, market, key):
        draws = jax.random.uniform(key, (3,))
        levels = (3 * draws).astype(int)
        market = jnp.where((elapsed == 0) | (draws[0] < 0.1), jnp.array([0.6, 1, 1.6])[levels[1]], market)
        load = jnp.asarray(self.LOAD)[elapsed] + 0.5 * (levels[2] - 1)
        obs = jnp.array([elapsed / 4, charge, load, jnp.asarray(self.PRICE)[elapsed] * market])
        return (elapsed, market, obs), obs
