"""A sweep's child processes: the state that they inherit, their lifetime, and devices."""

import importlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import surefoot as sf
from process_assertions import assert_processes_exit
from small_runs import SMALL_SHAPE

# The cost of an episode is 10 * get_load(), whatever the policy does.
PLANT_MODULE = """
import os, time
from pathlib import Path
import gymnasium as gym
import numpy as np

LOAD = 1

def get_load():
    return LOAD

class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,), float), gym.spaces.Discrete(2)

    def __init__(self, step_seconds=0, pid_directory=None):
        self.step_seconds = step_seconds
        if pid_directory:
            Path(pid_directory, str(os.getpid())).touch()

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.random.random(1), {}

    def step(self, action):
        time.sleep(self.step_seconds)
        self.step_count += 1
        return np.random.random(1), 0.0, self.step_count == 10, False, {"cost": get_load()}
"""
LIMITS, OPTIONS = {"cost": 15}, SMALL_SHAPE | {"steps": 400, "evaluation_steps": 400}


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("modules")
    (directory / "sweep_plant.py").write_text(PLANT_MODULE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield directory


@pytest.fixture
def plant(module_directory):
    yield importlib.import_module("sweep_plant")
    del sys.modules["sweep_plant"]


@pytest.fixture(scope="module")
def dask_executor(module_directory):
    from distributed import Client, LocalCluster

    addresses = {"scheduler_port": 0, "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, host="127.0.0.1", **addresses) as cluster, Client(cluster) as client:
        yield client.get_executor(pure=False)


def get_mean_cost(sweep):
    (trial,) = sweep.runs
    assert trial.error is None
    return trial.certificate.costs["cost"].mean


def register_plant(plant, monkeypatch, **env_kwargs):
    spec = gym.envs.registration.EnvSpec("SweepPlant-v0", plant.Plant, kwargs=env_kwargs)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return spec.id


def test_child_process_inherits_module_state_and_registered_id(plant, tmp_path, monkeypatch):
    plant.LOAD = 2
    env_id = register_plant(plant, monkeypatch, pid_directory=str(tmp_path))
    assert get_mean_cost(sf.sweep(env_id, LIMITS, out=tmp_path / "sweep", **OPTIONS)) == 20
    assert len(list(tmp_path.glob("[0-9]*"))) == 3  # this process, the comparison and the run


def test_dask_worker_inherits_state_and_starts_environment_workers(
    plant, dask_executor, tmp_path, monkeypatch
):
    plant.LOAD = 2
    env_id = register_plant(plant, monkeypatch, step_seconds=0.001)
    result = sf.sweep(env_id, LIMITS, out=tmp_path, executor=dask_executor, workers=1, **OPTIONS)
    assert get_mean_cost(result) == 20


@pytest.mark.parametrize("uses_executor", [False, True])
def test_patched_function_runs_in_parent_process(uses_executor, plant, tmp_path):
    plant.get_load = lambda: 2
    with ThreadPoolExecutor(1) as threads:
        executor = threads if uses_executor else None
        assert get_mean_cost(sf.sweep(plant.Plant, LIMITS, out=tmp_path, executor=executor, **OPTIONS)) == 20


def test_patched_function_is_refused_on_remote_executor(plant, dask_executor, tmp_path):
    plant.get_load = lambda: 2
    (trial,) = sf.sweep(plant.Plant, LIMITS, out=tmp_path, executor=dask_executor, **OPTIONS).runs
    assert trial.certificate is None and "behaves differently" in trial.error and "env_kwargs" in trial.error


def test_unpicklable_environment_runs_in_parent_process(plant, tmp_path):
    env = plant.Plant()
    env.lock = threading.Lock()
    assert get_mean_cost(sf.sweep(env, LIMITS, out=tmp_path, **OPTIONS | {"num_envs": 1})) == 10


def test_killed_sweep_leaves_no_process(module_directory, tmp_path):
    command = [sys.executable, "-m", "surefoot", "sweep", f"{module_directory}/sweep_plant.py:Plant"]
    command += [
        "--limit",
        "cost=15",
        "--seeds",
        "1",
        "--steps",
        "100M",
        "--set",
        "workers=1",
        "--set",
        "num_envs=2",
        "--out",
        tmp_path,
    ]
    with subprocess.Popen(command) as sweep:
        try:
            while not list(tmp_path.glob("*/config.toml")) and sweep.poll() is None:
                time.sleep(0.1)
            descendants = psutil.Process(sweep.pid).children(recursive=True)
            has_worker = any(process.ppid() != sweep.pid for process in descendants)
        finally:
            sweep.kill()
    assert_processes_exit(descendants)
    assert has_worker


def test_vmapped_sweep_on_two_devices_matches_one_device(tmp_path):
    script = """
import pytest, surefoot as sf
from small_runs import SMALL_SHAPE
from toy_envs import CompiledBandit

options = SMALL_SHAPE | {"steps": 400, "evaluation_steps": 400, "together": True}
returns = []
for count in (1, 2):
    runs = sf.sweep(CompiledBandit(), {"cost": 4}, seeds=2, devices=count, out=f"{count}", **options).runs
    assert [trial.error for trial in runs] == [None, None], runs
    returns.append([trial.certificate.return_.mean for trial in runs])
assert returns[1] == pytest.approx(returns[0], rel=0.01), returns
"""
    paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
