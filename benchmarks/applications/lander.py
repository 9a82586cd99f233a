"""LunarLander in wind; a crash in at most 5% of episodes.

pip install swig, then pip install box2d-py pygame-ce (Box2D 2.3.2 does not import on Python 3.14)
"""

import types

import gymnasium as gym
from gymnasium.envs.box2d.lunar_lander import heuristic

import surefoot as sf

LIMITS = {"crash": sf.Limit(0.05, "probability")}
_DISCRETE_ENV = types.SimpleNamespace(unwrapped=types.SimpleNamespace(continuous=False))


class CrashCost(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"crash": float(terminated and reward == -100)}


def make_env(wind_power=10.0):
    options = {"enable_wind": True, "wind_power": wind_power, "turbulence_power": 1.0}
    return CrashCost(gym.make("LunarLander-v3", max_episode_steps=500, **options))


def baseline_policy(obs):
    """Gymnasium's own PD controller."""
    return int(heuristic(_DISCRETE_ENV, obs))
