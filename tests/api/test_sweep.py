"""Sweeps in local processes, and on a Dask cluster on the loopback address."""

import dataclasses
import json
import os
import signal
import threading
import time

import pytest

import surefoot as sf
import toy_envs
from command_line import run_in_process
from small_runs import SMALL_ALGORITHM, SMALL_ARGUMENTS, SMALL_SHAPE, sweep_in_thread
from surefoot.api.sweep_grid import iterate_grid
from toy_envs import Bandit

BANDIT = f"{toy_envs.__file__}:Bandit"


@pytest.mark.parametrize(
    ("vary", "expected"),
    [
        ({"gae_lambda": [0.9, 0.95]}, False),
        ({"batch_size": [None, 400]}, False),
        ({"max_kl": [0.1, 1]}, None),
    ],
)
def test_varying_an_on_policy_setting_selects_one_learner_for_every_run(vary, expected):
    points = list(iterate_grid(None, "cpo", 1, vary, {}, []))
    assert [point.algorithm_config.replay for point in points] == [expected, expected]


def test_setting_the_learner_that_a_finished_run_chose_reuses_the_run(tmp_path):
    chosen = dataclasses.replace(SMALL_ALGORITHM, replay=None)
    first = sweep_in_thread(Bandit, {"cost": 0.5}, algorithm=chosen, workers=0, out=tmp_path)
    finished_trials = []
    second = sweep_in_thread(Bandit, {"cost": 0.5}, workers=0, out=tmp_path, callback=finished_trials.append)
    assert second.runs == first.runs and not finished_trials


def test_crash_is_isolated_and_repeated_call_resumes_the_run(tmp_path):
    flag = tmp_path / "broken"
    flag.touch()
    test_pid = os.getpid()

    class CrashingBandit(Bandit):
        """Exits after a run's second update, which only the long run has."""

        def step(self, action):
            if os.getpid() != test_pid and flag.exists():
                logs = tmp_path.glob("sweep/*/metrics.jsonl")
                if any(log.read_text().count("\n") >= 2 for log in logs):
                    os._exit(9)
            return super().step(action)

    options = {"limits": {"cost": 0.5}, "vary": {"steps": [400, 6000]}, "out": tmp_path / "sweep"}
    options |= SMALL_SHAPE | {"workers": 0}
    short, long = sf.sweep(CrashingBandit, processes=1, **options).runs
    assert short.certificate and not long.certificate and "terminated" in long.error
    flag.unlink()
    finished_trials = []
    repeated = sweep_in_thread(CrashingBandit, callback=finished_trials.append, **options)
    assert (
        finished_trials == repeated.runs[1:]
        and repeated.runs[0] == short
        and repeated.runs[1].certificate.verdict == "met"
    )
    with pytest.raises(sf.BadInput, match="another algorithm"):
        sf.sweep(CrashingBandit, max_kl=0.5, **options)


def test_dask_results_match_local_results_after_worker_is_killed(tmp_path, capfd):
    from distributed import Client, LocalCluster

    local = sweep_in_thread(BANDIT, {"cost": 2}, seeds=[3], out=tmp_path / "local")
    options = {
        "host": "127.0.0.1",
        "scheduler_port": 0,
        "dashboard_address": None,
        "worker_dashboard_address": None,
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        pids, killed = client.run(os.getpid), []

        def kill_busy_worker():
            while not (busy := [worker for worker, tasks in client.processing().items() if tasks]):
                time.sleep(0.05)
            time.sleep(0.5)
            os.kill(pids[busy[0]], signal.SIGKILL)
            killed.append(busy[0])

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        command = ["sweep", BANDIT, "--limit", "cost=2", "--seeds", "3,", "--steps", "800", "--json"]
        command += [*SMALL_ARGUMENTS, "--out", tmp_path / "remote", "--cluster", cluster.scheduler_address]
        process = run_in_process(capfd, *command)
    assert killed and process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["runs"] == [trial.as_json() for trial in local.runs]
    for trial in local.runs:
        assert sf.load(tmp_path / "remote" / trial.folder.name).sha256 == trial.certificate.policy_sha256


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"algorithm": ["cpo", "cop"]}, "Did you mean 'cpo'"),
        ({"vary": {"maxkl": [1, 2]}}, "Did you mean 'max_kl'"),
        ({"proceses": 2}, "Did you mean 'processes'"),
        ({"limits": {"cost": [1, 1]}}, "twice"),
        ({"seeds": 10**9}, "100,000 runs"),
        ({"together": True}, "compiled"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(options, cause, tmp_path):
    with pytest.raises(sf.BadInput, match=cause):
        sf.sweep(Bandit, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())
