"""SBX's default SAC with a fixed penalty on each cost, until it reaches a return within the limits.

Its argument is the JSON list of `train_sac`'s arguments. It prints its result as JSON.
It runs in SBX's own virtual environment, whose Python may be older.
"""

import json
import sys
import time

import gymnasium as gym
import numpy as np
from sbx import SAC

from benchmarks.applications import load_application

EVALUATION_INTERVAL_STEPS, EVALUATION_EPISODES = 1000, 100


class PenalizedReward(gym.Wrapper):
    """Subtracts the penalties, and scales the observations to [-1, 1], which SAC does not do itself."""

    def __init__(self, env, penalties):
        super().__init__(gym.wrappers.RescaleObservation(env, np.float32(-1), np.float32(1)))
        self.penalties = penalties

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        penalty = sum(weight * info[name] for name, weight in self.penalties.items())
        return obs, reward - penalty, terminated, truncated, info | {"reward": reward}


def evaluate_sac(model, application):
    """Return the mean return, and then each mean cost."""
    envs = [PenalizedReward(application.make_env(), {}) for _ in range(EVALUATION_EPISODES)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    totals, has_ended = np.zeros(1 + len(application.LIMITS)), False
    while not has_ended:  # both tasks' episodes have a fixed length
        actions, _ = model.predict(np.array(observations), deterministic=True)
        results = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        observations, _, terminated, truncated, infos = zip(*results, strict=True)
        totals += [sum(info[name] for info in infos) for name in ("reward", *application.LIMITS)]
        has_ended = terminated[0] or truncated[0]
    return totals / EVALUATION_EPISODES


def train_sac(task, seed, timeout_seconds, target_return, penalties):
    application = load_application(task)
    env = PenalizedReward(application.make_env(), dict(zip(application.LIMITS, penalties, strict=True)))
    model, seconds, has_reached = SAC("MlpPolicy", env, seed=seed), 0.0, False
    limits = np.array([*application.LIMITS.values()])
    while seconds < timeout_seconds and not has_reached:
        start = time.perf_counter()
        model.learn(EVALUATION_INTERVAL_STEPS, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        mean_return, *costs = evaluate_sac(model, application)
        has_reached = mean_return >= target_return and np.all(costs <= limits)
    return {
        "seconds": seconds,
        "steps": model.num_timesteps,
        "return": mean_return,
        "reached": bool(has_reached),
    }


print(json.dumps(train_sac(*json.loads(sys.argv[1]))))
