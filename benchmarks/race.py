"""A default run of PointGoal1, stopped once its latest batches show a return within the limit.

Arguments: the seed, the return, and the time at which this process started. It prints its result as JSON.
"""

import json
import sys
import time

import surefoot as sf

WINDOW_SIZE = 4
RETURN_MARGIN, COST_MARGIN = 1.02, 0.9  # factors that allow for the window's sampling error

seed, target_return, start_time = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
returns, costs, stop = [], [], {}


def has_reached_target(metrics):
    returns.append(metrics["return"])
    costs.append(metrics["costs"]["cost"])
    stop.update(seconds=time.time() - start_time, steps=metrics["steps"])
    mean_return, mean_cost = (sum(values[-WINDOW_SIZE:]) / WINDOW_SIZE for values in (returns, costs))
    return mean_return >= RETURN_MARGIN * target_return and mean_cost <= COST_MARGIN * 25


certificate = sf.train(
    "SafetyPointGoal1-v0", seed=seed, callback=has_reached_target, progress=False
).certificate
print(json.dumps(stop | {"whole": time.time() - start_time, "certificate": certificate.as_json()}))
