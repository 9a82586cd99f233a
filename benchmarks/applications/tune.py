"""Grid search for a conventional controller's gains: python -m benchmarks.applications.tune TASK EPISODES"""

import functools
import itertools
import sys

import numpy as np

import surefoot as sf
from benchmarks.applications import load_application


def evaluate_controller(application, controller, episode_count):
    """Return the means of the return and of each limited quantity, over seeds 0 to `episode_count` - 1."""
    env, totals = application.make_env(), []
    is_per_step = [
        isinstance(limit, sf.Limit) and limit.kind == "step" for limit in application.LIMITS.values()
    ]
    for seed in range(episode_count):
        np.random.seed(seed)
        (obs, _), rows, is_done = env.reset(seed=seed), [], False
        while not is_done:
            obs, reward, terminated, truncated, info = env.step(controller(obs))
            rows.append([reward, *(info[name] for name in application.LIMITS)])
            is_done = terminated or truncated
        totals.append(np.where([False, *is_per_step], np.mean(rows, axis=0), np.sum(rows, axis=0)))
    return np.mean(totals, axis=0)


def search_gains(application, episode_count):
    """Return (is within the limits, return, costs, gains) for each point of the grid, best first."""
    limits = [getattr(limit, "value", limit) for limit in application.LIMITS.values()]
    results = []
    for values in itertools.product(*application.GAIN_GRID.values()):
        gains = dict(zip(application.GAIN_GRID, values, strict=True))
        controller = functools.partial(application.baseline_policy, **gains)
        return_, *costs = evaluate_controller(application, controller, episode_count).tolist()
        results.append((bool(np.all(np.less_equal(costs, limits))), return_, costs, gains))
    return sorted(results, key=lambda result: result[:2], reverse=True)


if __name__ == "__main__":
    for result in search_gains(load_application(sys.argv[1]), int(sys.argv[2])):
        print(*result)
