"""`surefoot cpi` on a simulator, and `surefoot resume` of its directory."""

import functools
import json

from command_line import run_in_process

PLANT = """
import gymnasium as gym


class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {"service": float(self.np_random.random() < 0.95)}


def controller(obs):
    return 0
"""


def test_too_small_a_budget_is_explained_and_resumed(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    run_cli = functools.partial(run_in_process, capfd)
    (tmp_path / "plant.py").write_text(PLANT)
    first = run_cli(
        "cpi", "plant.py:Plant", "--start-policy", "plant.py:controller",
        "--limit", "service>=0.8/probability", "--max-steps", 60, "--workers", 0, "--out", "run",
    )  # fmt: skip
    assert first.stdout.startswith("No update was made") and "steps would be needed" in first.stdout
    assert first.returncode == 3 and "every update improves: not shown" in first.stdout
    second = run_cli("resume", "run", "--steps", "3k", "--json")
    result = json.loads(second.stdout)
    assert second.returncode == 0 and "accepted" in second.stderr
    assert result["policy"][0][1] > 0.99 and result["comparison"]["better"] == "first"
    assert (
        result["guarantees"]["feasible"] and result["comparison"]["first"]["costs"]["service"]["lower"] >= 0.8
    )
