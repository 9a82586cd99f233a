"""Small environments whose right answers can be seen at a glance.

Importing this module imports no JAX, so that workers start quickly.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bandit(gym.Env):
    """One state. Each action has a fixed reward and fixed costs."""

    def __init__(self, rewards=(0.0, 1.0), costs=None, length=1, obs=0.0):
        self.rewards, self.costs, self.length = rewards, costs or {"cost": (0.0, 1.0)}, length
        self.obs = np.array([obs], np.float32)
        self.observation_space, self.action_space = (
            spaces.Box(-np.inf, np.inf, (1,)),
            spaces.Discrete(len(rewards)),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.obs, {}

    def step(self, action):
        self.t += 1
        info = {name: costs[action] for name, costs in self.costs.items()}
        return self.obs, self.rewards[action], self.t == self.length, False, info


class Counter(gym.Env):
    """Observes the step number, and pays 1 and costs 1 at each. `length=None` never ends."""

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates = length, terminates
        self.observation_space, self.action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return (
            np.array([self.t], np.float32),
            1.0,
            over and self.terminates,
            over and not self.terminates,
            {"cost": 1.0},
        )


class Drift(gym.Env):
    """Steer a noisy point to 1 in 20 steps; pushing costs `effort`. Each quantity has a unit."""

    def __init__(self, reward_unit=1.0, cost_unit=1.0, obs_unit=1.0, obs_offset=0.0, reuse=False):
        self.reward_unit, self.cost_unit, self.obs_unit, self.obs_offset = (
            reward_unit,
            cost_unit,
            obs_unit,
            obs_offset,
        )
        self.reuse, self.buffer = reuse, np.zeros(2)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(-1, 1, (1,))

    def _observe(self):
        self.buffer[:] = self.obs_offset + self.obs_unit * np.array([self.x, 7.0])
        return self.buffer if self.reuse else self.buffer.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(-1, 1)
        return self._observe(), {}

    def step(self, action):
        push = float(action[0])
        self.t, self.x = self.t + 1, self.x + 0.2 * push + 0.04 * (self.np_random.random() - 0.5)
        reward, info = -abs(self.x - 1) * self.reward_unit, {"effort": push**2 * self.cost_unit}
        return self._observe(), reward, False, self.t == 20, info

    def mean_effort(self, policy, episodes=20_000):
        """In plain units, to about 0.01: a short run's own evaluation is six times as rough."""
        rng = np.random.default_rng(0)
        x, effort = rng.uniform(-1, 1, episodes), 0.0
        for _ in range(20):
            push = policy.act(self.obs_offset + self.obs_unit * np.column_stack([x, 7 + 0 * x]))[:, 0]
            x, effort = x + 0.2 * push + 0.04 * (rng.random(episodes) - 0.5), effort + np.mean(push**2)
        return effort


class Aim(gym.Env):
    """One step, which pays best at `target`. It refuses an action outside its space."""

    def __init__(self, action_space, target):
        self.observation_space, self.action_space, self.target = (
            spaces.Discrete(1),
            action_space,
            np.array(target),
        )

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 0, -float(np.abs(action - self.target).sum()), True, False, {}


class CompiledBandit:
    """`Bandit`'s default, compiled. Its state starts as an integer and holds a key, as users' states do."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, length=10):
        self.length = length

    def reset(self, key):
        return {"t": 0, "key": key}, np.zeros(1, np.float32)

    def step(self, state, action, key):
        import jax

        t = state["t"] + 1.0
        state = {"t": t, "key": jax.random.split(state["key"])[0]}
        return state, np.zeros(1, np.float32), action * 1.0, t == self.length, False, {"cost": action}


class CompiledDrift:
    """`Drift`, compiled. `late` costs 1 in an episode's second half. The reward is NaN from `fault_step` on.

    It has no `if`, `floor` or saturation, so it does not magnify rounding.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, length=20, fault_step=np.inf):
        self.max_episode_steps, self.fault_step = length, fault_step

    def reset(self, key):
        import jax

        x = jax.random.uniform(key, (1,), minval=-1)
        return (0, x), x

    def step(self, state, action, key):
        import jax.numpy as jnp

        t, x = state[0] + 1, state[1] + 0.2 * action
        reward = jnp.where(t >= self.fault_step, np.nan, -((x[0] - 1) ** 2))
        info = {"effort": action[0] ** 2, "late": 2 * t > self.max_episode_steps}
        return (t, x), x, reward, False, t == self.max_episode_steps, info


def frequencies(policy, obs, actions, **options):
    sampled = policy.act(np.repeat(np.asarray(obs)[None], 20_000, axis=0), **options)
    return np.bincount(sampled, minlength=actions) / len(sampled)
