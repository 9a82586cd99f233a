"""A serial supply chain over 30 days; out of stock on at most 5% of days.

pip install gym-invmgmt==0.2.1
The package truncates at day 30, and its action range (0 to 3,200) is 50 times the useful one.
"""

import gym_invmgmt  # noqa: F401
import gymnasium as gym
import numpy as np

import surefoot as sf

LIMITS = {"stockout": sf.Limit(0.05, "step")}


class StockoutCost(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {"stockout": float(info["total_backlog"] > 1e-6)}


def make_env(mean_demand=20):
    demand = {"type": "stationary", "base_mu": mean_demand, "use_goodwill": False}
    return StockoutCost(gym.make("GymInvMgmt/Serial-v0", disable_env_checker=True, demand_config=demand))


def baseline_policy(obs):
    """Base-stock levels from a grid search.

    obs: demand, backlog, 3 stocks, 2 pipelines of 4, day, sentiment.
    """
    position = np.array([obs[2] + obs[5:9].sum() - obs[1], obs[3] + obs[9:13].sum(), obs[4]])
    return np.clip(np.array([125, 140, 45]) - position, 0, 60) * (obs[13] <= np.array([25, 21, 20]))
