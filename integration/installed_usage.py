"""A user's program, which test_installation.py runs in a new virtual environment. It prints JSON."""

import json

import gymnasium as gym
import numpy as np

import surefoot as sf


class Heater(gym.Env):
    """Five steps, in which the reward and the wear are both the power."""

    observation_space = action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        power = float(action[0])
        return np.zeros(1, np.float32), power, self.step_count == 5, False, {"wear": power}


run = sf.train(Heater, {"wear": 1.5}, sf.CPO(replay=False), steps=20_000, workers=1, out="run")
sf.export(run, "policy.onnx")

# One state, in which action 1 pays 1 and wears 2.
actions = np.random.default_rng(0).integers(2, size=2000)
sf.Dataset(
    np.zeros_like(actions),
    actions,
    actions,
    np.arange(len(actions)),
    probabilities=np.full(len(actions), 0.5),
).save("log.parquet")
improvement = sf.cpi(sf.Dataset.read("log.parquet"), start_policy=[[0.5, 0.5]], out="improvement")
solution = sf.solve(
    sf.FiniteCMDP(np.ones((1, 2, 1)), [[0, 1]], {"wear": [[0, 2]]}, discount=0.9), {"wear": 5}
)

results = {
    "module": sf.__file__,
    "verdict": run.certificate.verdict,
    "return": run.certificate.return_.mean,
    "improved_probability": float(improvement.policy.probabilities([0])[0, 1]),
    "optimum": solution.value,
}
print(json.dumps(results))
