"""One run over two hosts, which are processes on the loopback address."""

import json
import socket
import subprocess

import numpy as np
import pytest

import surefoot as sf
from command_line import COMMAND, run_in_process
from small_runs import SMALL_ARGUMENTS


def test_update_on_two_hosts_equals_update_on_one(tmp_path, capfd):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    arguments = ["train", "SafetyPointCircle1-v0", "--steps", "400", "--json", *SMALL_ARGUMENTS]
    arguments += ["--set=max_episode_steps=20", "--set=evaluation_steps=1", "--set=cg_iterations=3"]
    processes = [
        subprocess.Popen(
            [*COMMAND, *arguments, "--out", tmp_path / name, "--join", address, "2", str(index)],
            stdout=subprocess.PIPE,
        )
        for index, name in enumerate(["first", "second"])
    ]
    try:
        first, second = (json.loads(process.communicate(timeout=200)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    single = json.loads(run_in_process(capfd, *arguments, "--out", tmp_path / "single").stdout)
    assert first["certificate"] == second["certificate"] and not (tmp_path / "second").exists()
    assert first["metrics"][0]["kl"] == pytest.approx(single["metrics"][0]["kl"], rel=0.01)
    sharded_policy, single_policy = (sf.load(tmp_path / name) for name in ("first", "single"))
    start = np.asarray(sharded_policy.actor.initial_parameters.weights)
    steps = [np.asarray(policy.parameters.weights) - start for policy in (sharded_policy, single_policy)]
    assert np.linalg.norm(steps[0] - steps[1]) < 0.01 * np.linalg.norm(steps[1])
