"""The checkpoints that `sf.cpi` writes to `out`."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import cpi_envs
import surefoot as sf
from cpi_envs import Choice, Corridor, run_small_cpi
from finite_models import build_garnet


def test_error_has_the_saved_policy(tmp_path, monkeypatch):
    with pytest.raises(sf.RunFailed, match="diverged") as error_info:
        run_small_cpi(
            out=tmp_path / "runs/cpi", callback=lambda *_: monkeypatch.setattr(Choice, "is_broken", True)
        )
    assert error_info.value.result.updates == 1 and error_info.value.result.ending == "failed"
    table = np.asarray(sf.load(tmp_path / "runs/cpi"))
    np.testing.assert_array_equal(table, error_info.value.policy)
    assert table[:, 1].min() > 0.5


def test_checkpoint_survives_sigkill(tmp_path):
    script = (
        "import os, sys, cpi_envs\n"
        "cpi_envs.run_small_cpi(out=sys.argv[1], callback=lambda *_: os.kill(os.getpid(), 9))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(cpi_envs.__file__).parent, check=False
    )
    assert process.returncode == -signal.SIGKILL and np.asarray(sf.load(tmp_path))[:, 1].min() > 0.5


@pytest.mark.parametrize("name", ["directory", "policy.safetensors"])
def test_policy_is_saved_when_a_callback_stops_the_run(tmp_path, name):
    model = sf.FiniteCMDP(*build_garnet(6, 2, 3), discount=0.9)
    result = sf.cpi(model, out=tmp_path / name, callback=lambda *_: True)
    np.testing.assert_allclose(np.asarray(sf.load(tmp_path / name)), result.policy)
    with pytest.raises(sf.BadInput, match="nothing is overwritten"):
        sf.cpi(model, out=tmp_path / name)


def test_concurrently_written_file_is_not_overwritten(tmp_path):
    model, path = sf.FiniteCMDP(*build_garnet(6, 2, 3), discount=0.9), tmp_path / "policy.csv"
    result = sf.cpi(model, out=path, callback=lambda *_: path.write_text("other work"))
    assert path.read_text() == "other work" and result.path == str(tmp_path / "policy-2.csv")
    assert Path(result.path).read_text().startswith("state,action,probability")


class Killed(BaseException):
    """Skips every handler, as SIGKILL does."""


def test_killed_run_resumes_with_its_update_and_its_spent_delta(tmp_path):
    def kill(record, policy):
        raise Killed

    options = {"start_policy": [1] * 5, "limits": {"crash": sf.Limit(0.1, "probability")}, "workers": 0}
    with pytest.raises(Killed):
        sf.cpi(Corridor, **options, max_steps=10_000, out=tmp_path, callback=kill)
    killed = json.loads((tmp_path / "cpi.json").read_text())["counters"]
    assert Corridor.evaluate(sf.load(tmp_path))["crash"] <= 0.1 and killed["remaining_delta"] < 0.05
    assert "1 update" in sf.report(tmp_path).read_text()

    for changes in ({"start_policy": [0] * 5}, {"limits": {"crash": 0.2}}, {"delta": 0.2}):
        with pytest.raises(sf.BadInput, match=f"cannot be resumed with another {next(iter(changes))}"):
            sf.cpi(Corridor, **options | changes, max_steps=10_000, out=tmp_path, resume=True)
    result = sf.resume(tmp_path, env=Corridor, start_policy=[1] * 5)
    resumed = json.loads((tmp_path / "cpi.json").read_text())["counters"]
    assert result.history[0]["step"] == "recovery" and result.guarantees.feasible
    assert killed["steps"] < result.steps <= 10_000 and resumed["streams"] > killed["streams"]
    assert resumed["remaining_delta"] <= killed["remaining_delta"]
    assert sf.resume(tmp_path, env=Corridor, start_policy=[1] * 5).as_json() == result.as_json()
    assert sf.certify(tmp_path, Corridor, episodes=50, workers=0).costs["crash"].limit == 0.1


def test_report_of_a_run_without_an_update_says_that_first(tmp_path):
    limits = {"<b>slow</b>": sf.Limit(5.0, cost="slow")}
    result = sf.cpi(Corridor, start_policy=[1] * 5, limits=limits, max_steps=3000, workers=0, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert (
        page.index("No update was made")
        < page.index(f"About {result.required_steps:,} steps")
        < page.index("Guarantees")
    )
    assert "<b>slow" not in page and "&lt;b&gt;slow" in page


class OneStep(gym.Env):
    observation_space, max_episode_steps = gym.spaces.Discrete(2), 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"action_mask": np.int8([1, 1, 0])}


def test_export_of_a_masked_result_takes_a_mask(tmp_path):
    class Masked(OneStep):
        action_space = gym.spaces.Discrete(3)

        def step(self, action):
            return 0, float(action == 1), True, False, {"action_mask": np.int8([1, 1, 0])}

    options = {"reward_range": (0, 1), "max_steps": 4000, "workers": 0, "use_action_mask": True}
    result = sf.cpi(Masked, chooser=lambda policy: [[0, 0.3, 0.7]] * 2, **options)
    assert re.search(r"int policy_act\([^)]*mask", sf.export(result, tmp_path / "policy.c").read_text())


def test_deterministic_start_policy_is_evaluated_without_noise():
    class Centered(OneStep):
        action_space = gym.spaces.Box(-1, 1, (1,))

        def step(self, action):
            return 0, -abs(float(action[0])), True, False, {"cost": float(abs(action[0]) < 0.05)}

    options = {"chooser": lambda policy: policy, "reward_range": (-1, 0), "max_steps": 4000, "workers": 0}
    start_policy = sf.cpi(Centered, max_updates=1, **options).policy.to_deterministic()
    result = sf.cpi(Centered, start_policy=start_policy, limits={"cost": 0.2}, **options)
    assert result.comparison.first.costs["cost"].mean == 1 and not result.guarantees.feasible
