"""Step real Safety-Gymnasium environments for `transfer.py`, one JSON line each way per step.

python safety_gymnasium_server.py TASK NUM_ENVS ROUND_COUNT
"""

import json
import sys

import numpy as np
import safety_gymnasium

task, num_envs, round_count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
envs = [safety_gymnasium.make(task) for _ in range(num_envs)]
for first_seed in range(0, round_count * num_envs, num_envs):
    observations = [env.reset(seed=first_seed + index)[0] for index, env in enumerate(envs)]
    totals, active_indices = np.zeros((num_envs, 2)), set(range(num_envs))
    while active_indices:
        print(json.dumps({"obs": np.array(observations).tolist()}), flush=True)
        for index, action in enumerate(json.loads(input())):
            if index in active_indices:
                observations[index], reward, cost, terminated, truncated, _ = envs[index].step(
                    np.array(action)
                )
                totals[index] += reward, cost
                if terminated or truncated:
                    active_indices.remove(index)
    print(json.dumps({"totals": totals.tolist()}), flush=True)
