"""A sweep whose runs share one program under `jax.vmap`, against the same runs made one at a time."""

import dataclasses
import json
import os
import subprocess
from unittest import mock

import numpy as np
import pytest

import surefoot as sf
import toy_envs
from command_line import COMMAND
from small_runs import SMALL_ALGORITHM, SMALL_ARGUMENTS, SMALL_SHAPE
from surefoot.storage.run_directory import RunDirectory
from surefoot.training.scanned_updates import ScannedUpdates
from toy_envs import CompiledBandit

DRIFT = f"{toy_envs.__file__}:CompiledDrift"
# A long Fisher solve would magnify rounding.
OPTIONS = SMALL_SHAPE | {"steps": 2400, "evaluation_steps": 1}
OPTIONS["algorithm"] = dataclasses.replace(SMALL_ALGORITHM, cg_iterations=3)
ARGUMENTS = [*SMALL_ARGUMENTS, "--steps=2400", "--set=evaluation_steps=1", "--set=cg_iterations=3"]
LIMIT_VALUES, SEED_COUNT = [3, 9], 4


@pytest.fixture(scope="module")
def expected_weights():
    runs = [
        sf.train(DRIFT, {"effort": value}, seed=seed, **OPTIONS)
        for value in LIMIT_VALUES
        for seed in range(SEED_COUNT)
    ]
    weights = np.array([run.policy.parameters.weights for run in runs])
    distances = np.abs(weights[:, None] - weights).max(axis=2)
    assert (distances + np.eye(len(runs))).min() > 0.01
    return weights


def load_weights(directories):
    return np.array([sf.load(directory).parameters.weights for directory in directories])


def test_failed_run_leaves_the_others_equal_to_single_runs_and_is_resumed(expected_weights, tmp_path):
    log_update = RunDirectory.log_update

    def fail_in_one_run(directory, metrics, episodes):
        if directory.path.name == "cpo_effort=3_seed=1" and metrics["update"] == 3:
            raise sf.RunFailed("The disk is full.")
        log_update(directory, metrics, episodes)

    options = OPTIONS | {"seeds": SEED_COUNT, "together": True, "out": tmp_path}
    with (
        mock.patch.object(RunDirectory, "log_update", fail_in_one_run),
        mock.patch.object(
            ScannedUpdates, "run_updates", autospec=True, side_effect=ScannedUpdates.run_updates
        ) as run_updates,
    ):
        trials = sf.sweep(DRIFT, {"effort": LIMIT_VALUES}, **options).runs
    assert {len(call.args[1]) for call in run_updates.call_args_list} == {8}
    assert sum(call.args[2] for call in run_updates.call_args_list) == 6
    assert [trial.error for trial in trials] == [None, "The disk is full.", *[None] * 6]

    trials = sf.sweep(DRIFT, {"effort": LIMIT_VALUES}, **options).runs
    np.testing.assert_allclose(load_weights(trial.folder for trial in trials), expected_weights, atol=1e-4)


def test_runs_on_two_devices_equal_single_runs(expected_weights, tmp_path):
    script = "import sys, surefoot.api.vmapped_sweep as s; s.is_on_accelerator = lambda: True"
    script += "; from surefoot.cli.main import main; main()"
    command = [COMMAND[0], "-c", script, "sweep", DRIFT, "--limit=effort=3,9", f"--seeds={SEED_COUNT}"]
    command += [*ARGUMENTS, "--set=devices=2", "--json", "--out", tmp_path]
    process = subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, stdout=subprocess.PIPE)
    trials = json.loads(process.stdout)["runs"]
    assert [trial["error"] for trial in trials] == [None] * 8
    weights = load_weights(tmp_path / trial["folder"] for trial in trials)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-4)


def test_each_run_learns_its_own_limit(tmp_path):
    options = SMALL_SHAPE | {"steps": 20_000, "evaluation_steps": 4000, "seeds": 2, "together": True}
    trials = sf.sweep(CompiledBandit(), {"cost": [2, 6]}, out=tmp_path, **options).runs
    assert len({trial.certificate.policy_sha256 for trial in trials}) == 4
    assert all(0.7 < trial.certificate.costs["cost"].mean / trial.limits["cost"] < 1 for trial in trials)
