"""The commands, from their arguments to their output and exit status."""

import functools
import json
import signal
import subprocess
import time

import numpy as np
import pytest

import surefoot as sf
from command_line import BANDIT, COMMAND, parse_imported_packages, run_in_process, run_subprocess
from small_runs import SMALL_ARGUMENTS, SMALL_RUN
from surefoot.api.sweep import Trial
from surefoot.cli.commands.sweep import format_trial

VERBOSE_ENV_SOURCE = """
import gymnasium as gym

class Verbose(gym.Wrapper):
    def __init__(self, raises=False):
        super().__init__(gym.make("CartPole-v1"))
        self.raises = raises
        print("connected")

    def step(self, action):
        return 1 / 0 if self.raises else super().step(action)
"""


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return functools.partial(run_in_process, capfd)


def test_tasks(run_cli):
    assert "SafetyPointGoal1-v0 cost=25 compiled" in " ".join(run_cli("tasks").stdout.split())
    assert len(json.loads(run_cli("tasks", "--json").stdout)["tasks"]) == 35


def test_saved_config_reproduces_the_run(tmp_path, run_cli):
    limits = ["--limit", "cost=3", "--limit", "cost=0.4/step", "--env-kwarg", "length=10"]
    options = ["--steps", "20k", "--seed", 3, "--set", "max_kl=.02", *SMALL_ARGUMENTS]
    first = run_cli("train", BANDIT, *limits, *options)
    assert (
        first.returncode == 0 and "Every limit is met" in first.stdout and "(limit 0.4/step)" in first.stderr
    )
    (directory,) = (tmp_path / "runs").iterdir()
    second = run_cli("train", "--config", directory / "config.toml", "--out", "second", "--json")
    assert json.loads(second.stdout)["certificate"] == json.loads(
        (directory / "certificate.json").read_text()
    )
    assert (tmp_path / "second" / "config.toml").read_text() == (directory / "config.toml").read_text()


def test_progress_bar_on_a_terminal(monkeypatch, run_cli):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    options = ["--set=max_episode_steps=150", "--set=evaluation_steps=1", *SMALL_ARGUMENTS]
    result = run_cli("train", "SafetyPointCircle1-v0", "--steps", "6k", *options)
    assert result.returncode in (0, 3)
    assert all(text in result.stderr for text in ("steps/s", "return", "(limit 25)", "━"))


def test_infeasible_limit_exits_3_with_the_minimum_cost(run_cli):
    costs = 'costs={"[red]use" = [2, 3]}'
    result = run_cli(
        "train", BANDIT, "--limit", "[red]use=1", "--env-kwarg", costs, "--steps", "10k", *SMALL_ARGUMENTS
    )
    assert result.returncode == 3
    assert all(
        text in result.stdout for text in ("violated", "[red]use", "least seen in training 2", "unreachable")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["SafetyPointGoal-v0"], "Did you mean 'SafetyPointGoal"),
        ([BANDIT, "--limit", "cost"], "NAME=VALUE"),
        ([BANDIT, "--limit", "cost=1/hour"], "kind of limit"),
        ([BANDIT, "--limit", "cost=1", "--no-limits"], "contradict"),
        ([BANDIT, "--limit", "heat=1"], "'heat' is not in the step's info"),
        ([BANDIT, "--steps", "ten"], "steps='ten'"),
        ([BANDIT, "--set", "maxkl=1"], "Did you mean 'max_kl'"),
        (["--config", "none.toml"], "none.toml"),
        ([], "Name an environment"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(arguments, message, tmp_path, run_cli):
    result = run_cli("train", *arguments)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_json_is_the_only_standard_output(tmp_path, run_cli):
    (tmp_path / "verbose_env.py").write_text(VERBOSE_ENV_SOURCE)
    result = run_cli(
        "train", "verbose_env.py:Verbose", "--steps", 800, "--json", "--set=workers=1", *SMALL_ARGUMENTS
    )
    assert json.loads(result.stdout)["certificate"]["verdict"] == "met" and "connected" in result.stderr


def test_environment_exception_exits_1_with_a_traceback(tmp_path, run_cli):
    (tmp_path / "verbose_env.py").write_text(VERBOSE_ENV_SOURCE)
    result = run_cli("train", "verbose_env.py:Verbose", "--env-kwarg", "raises=True")
    assert result.returncode == 1 and "1 / 0" in result.stderr and "raised ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_leaves_a_policy_and_complete_log_lines(signal_number, tmp_path):
    # A background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [*COMMAND, "train", BANDIT, "--limit=cost=1", "--out", tmp_path, *SMALL_ARGUMENTS],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        log = tmp_path / "metrics.jsonl"
        while not (log.exists() and log.stat().st_size) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal_number)
        messages = process.communicate()[1]
    assert signal_number == signal.SIGKILL or ("last good policy" in messages and "Traceback" not in messages)
    assert process.returncode != 0 and sf.load(tmp_path).act([0.0]) in (0, 1)
    assert [json.loads(line) for line in log.read_text().splitlines()]


def test_cpi_continues_from_its_saved_policy(tmp_path, run_cli):
    model = sf.FiniteCMDP(
        [[[0.8, 0.2], [1, 0]], [[0, 1], [1, 0]]],
        [[10, 0], [6, -5]],
        {"wear": [[1, 0], [3, 0]]},
        0.9,
        state_names=["new", "=worn"],
    )
    model.to_csv(tmp_path / "pump.csv")
    common = ["cpi", "pump.csv", "--discount", 0.9, "--json"]
    first = json.loads(run_cli(*common, "--limit", "wear=7", "--out", "policy.csv").stdout)
    assert (
        first["value"] == pytest.approx(sf.solve(model, {"wear": 7}).value)
        and first["guarantees"]["feasible"]
    )
    second = json.loads(run_cli(*common, "--start-policy", "policy.csv").stdout)
    assert second["history"][0]["eta"] == pytest.approx(first["eta"])
    assert second["value"] == pytest.approx(sf.solve(model).value)


def test_cpi_on_an_environment(tmp_path, run_cli):
    result = run_cli(
        "cpi",
        "FrozenLake-v1",
        "--discount",
        0.9,
        "--max-steps",
        "60k",
        "--env-kwarg",
        "is_slippery=false",
        "--out",
        "lake",
    )
    assert result.returncode == 0 and "every update improves: yes" in result.stdout
    assert " 0 updates" not in result.stdout
    assert sf.load(tmp_path / "lake").act(0) in range(4)
    rejected = run_cli("cpi", "FrozenLake-v1", "--rule", "theorem")
    assert rejected.returncode == 2 and "samples" in rejected.stderr


def test_cpi_escapes_control_characters(tmp_path, run_cli):
    name = "wear\x1b[2J"
    sf.FiniteCMDP(np.ones((1, 2, 1)), [[0, 1]], {name: [[0, 1]]}, 0.5).to_csv(tmp_path / "model.csv")
    result = run_cli("cpi", "model.csv", "--discount", 0.5, "--out", "policy\x1b[1m.csv")
    assert result.returncode == 0 and "\x1b" not in result.stdout + result.stderr
    assert r"wear\x1b[2J" in result.stdout and r"policy\x1b[1m.csv" in result.stdout


def test_sweep_escapes_control_characters(tmp_path):
    line = format_trial(Trial(tmp_path, "cpo", {}, {}, 0, error="The cost \x1b[2J is missing."))
    assert "\x1b" not in line and r"\x1b[2J" in line


def test_resume_and_certify(tmp_path, run_cli):
    run_cli("train", BANDIT, "--limit", "cost=0.3", "--steps", "5k", "--out", "run", *SMALL_ARGUMENTS)
    resumed = run_cli("resume", "run", "--steps", "20k", "--json")
    assert resumed.returncode == 0 and json.loads(resumed.stdout)["metrics"][-1]["steps"] >= 20_000
    assert "Importing" in resumed.stderr.splitlines()[0]
    strict = run_cli("certify", "run", "--limit", "cost=0.1", "--episodes", "2k", "--json")
    assert strict.returncode == 3 and json.loads(strict.stdout)["verdict"] == "violated"
    (earlier,) = (tmp_path / "run" / "earlier").iterdir()
    assert "First less second" in run_cli("certify", "run", "--against", earlier).stdout


def test_certify_limit_option_keeps_the_other_limits(tmp_path, run_cli):
    limits = {"cost": sf.Limit(0.5, bounds=(0, 1)), "other": sf.Limit(0.4, cost="cost")}
    sf.train(BANDIT, limits, out=tmp_path / "run", **SMALL_RUN)
    certificate = json.loads(run_cli("certify", "run", "--limit", "cost=0.9", "--json").stdout)
    assert {name: x["limit"] for name, x in certificate["costs"].items()} == {"cost": 0.9, "other": 0.4}
    assert "betting" in certificate["method"]


@pytest.mark.parametrize(
    "arguments", [["--help"], ["solve", "model.csv", "--discount", 0.5, "--report", "report.html"]]
)
def test_command_imports_no_jax(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.csv").write_text("state,action,next_state,probability,reward\n0,0,0,1,1")
    result = run_subprocess(*arguments, PYTHONPROFILEIMPORTTIME="1")
    packages = parse_imported_packages(result.stderr)
    assert result.returncode == 0 and "typer" in packages and "jax" not in packages
    assert (tmp_path / "report.html").exists() == ("--report" in arguments)
