"""Train sb3-contrib's RecurrentPPO with its defaults for `memory.py`, and print its steps per CPU second.

python -m benchmarks.peers.recurrent_ppo TASK STEPS SEED
"""

import sys
import time

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.memory_tasks import make_task

name, steps, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
start = time.process_time()
model = RecurrentPPO("MlpLstmPolicy", make_vec_env(lambda: make_task(name), 8, seed), seed=seed, device="cpu")
model.learn(steps)
print(model.num_timesteps / (time.process_time() - start))
