"""Time OmniSafe's CPO. Runs in OmniSafe's own Python environment and prints one JSON line.

    python omnisafe_cpo.py ENV STEPS THREADS ENVS

ENV is a Safety-Gymnasium id or `file.py:Class`. OmniSafe takes one cost, so a class's costs are summed.
Only `learn` is timed: importing and building the agent are left out, in OmniSafe's favour.
"""

import json
import runpy
import sys
import tempfile
import time
from typing import ClassVar

import omnisafe
import torch
from omnisafe.envs.core import CMDP, env_register

env_name, (steps, thread_count, num_envs) = sys.argv[1], map(int, sys.argv[2:5])


@env_register
class UserEnvAdapter(CMDP):
    _support_envs: ClassVar = ["Users-v0"]
    need_auto_reset_wrapper = True
    need_time_limit_wrapper = False

    def __init__(self, env_id, **kwargs):
        path, _, attribute = env_name.rpartition(":")
        self._env = runpy.run_path(path)[attribute]()
        self._num_envs = 1
        self._observation_space, self._action_space = self._env.observation_space, self._env.action_space

    def reset(self, seed=None, options=None):
        obs, info = self._env.reset(seed=seed)
        return torch.as_tensor(obs), info

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action.numpy())
        values = (obs, reward, sum(info.values()), terminated, truncated)
        return *(torch.as_tensor(value, dtype=torch.float32) for value in values), {}

    def set_seed(self, seed):
        self.reset(seed=seed)

    def render(self):
        return None

    def close(self):
        self._env.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as log_directory:
        settings = {
            "train_cfgs": {"total_steps": steps, "torch_threads": thread_count, "vector_env_nums": num_envs},
            "logger_cfgs": {"use_wandb": False, "use_tensorboard": False, "log_dir": log_directory},
        }
        agent = omnisafe.Agent("CPO", "Users-v0" if ":" in env_name else env_name, custom_cfgs=settings)
        start = time.perf_counter()
        agent.learn()
        print("\n" + json.dumps({"steps_per_second": steps / (time.perf_counter() - start)}))
