"""A certificate is reused, pooled or exported only for its own policy, environment and limits."""

import errno
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time

import jax.numpy as jnp
import pytest

import surefoot as sf
from command_line import run_in_process
from small_runs import SMALL_ARGUMENTS, SMALL_RUN, sweep_in_thread
from surefoot.policies.neural import NetworkPolicy
from surefoot.storage.stored_run import StoredRun
from toy_envs import Bandit, CompiledBandit

# Each step costs load + 1 if (2, 0) is a hazard + 100 if there is a cooler, whatever the action.
OVEN = """
import gymnasium as gym
import numpy as np

class Oven(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, load=0.0, hazards=(), cooler="default", label=""):
        self.heat = load + ((2, 0) in hazards) + 100 * (cooler is not None)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        heat = self.heat + 500 * (self.np_random.random() < 1e-12)
        return np.zeros(1, np.float32), float(action), True, False, {"heat": heat}
"""
ENV_KWARGS = {"load": 3.0, "hazards": [(2, 0)], "cooler": None}


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("identity") / "original"
    directory.mkdir()
    (directory / "oven.py").write_text(OVEN)
    env, output_directory = f"{directory}/oven.py:Oven", directory / "runs" / "oven"
    sf.train(env, {"heat": 9}, env_kwargs=ENV_KWARGS, max_episode_steps=5, out=output_directory, **SMALL_RUN)
    return directory.rename(directory.with_name("moved"))


@pytest.fixture
def project(trained_project, tmp_path):
    return shutil.copytree(trained_project, tmp_path / "project")


@pytest.fixture
def run_directory(project):
    return project / "runs" / "oven"


def get_heat(policy, **options):
    return sf.certify(policy, episodes=20, **options).costs["heat"].mean


def test_run_without_a_directory_keeps_its_limits_functions_and_settings():
    def cost(step):
        return {"wear": 2.0}

    run = sf.train(Bandit, {"wear": 1}, env_kwargs={"length": 9}, cost=cost, max_episode_steps=3, **SMALL_RUN)
    for certificate in (sf.certify(run, episodes=50), sf.certify(run, Bandit, episodes=50)):
        assert (certificate.verdict, certificate.costs["wear"].mean) == ("violated", 6)
        assert certificate.fingerprints == run.certificate.fingerprints
    assert sf.certify(run.policy, Bandit, episodes=20).verdict == "undecided"
    assert sf.certify(run.policy, Bandit, {}, episodes=20).verdict == "met"


def test_moved_project_keeps_and_merges_env_kwargs(project, run_directory, capfd, monkeypatch):
    assert get_heat(run_directory) == 4
    assert get_heat(run_directory, env_kwargs={"label": "x"}) == 4
    assert get_heat(run_directory, env_kwargs={"load": 5}) == 6
    assert get_heat(run_directory, env_kwargs={}) == 100
    oven = runpy.run_path(str(project / "oven.py"))["Oven"]
    assert get_heat(run_directory, env=oven) == 4
    assert (
        get_heat(run_directory, env=oven(load=1)) == get_heat(run_directory, env=lambda: oven(load=1)) == 101
    )
    (project / "oven.py").rename(project / "renamed.py")
    monkeypatch.chdir(project)
    result = run_in_process(
        capfd, "certify", run_directory, "--env", "renamed.py:Oven", "--env-kwarg", "load=20", "--json"
    )
    assert (result.returncode, json.loads(result.stdout)["costs"]["heat"]["mean"]) == (3, 21)


def test_env_kwarg_that_no_file_can_hold_must_be_passed_again(project):
    env_kwargs = ENV_KWARGS | {"label": object()}
    run = sf.train(
        f"{project}/oven.py:Oven", {"heat": 9}, env_kwargs=env_kwargs, out=project / "new", **SMALL_RUN
    )
    for overrides in (None, {"load": 5}):
        with pytest.raises(sf.BadInput, match=r"env_kwargs\['label'\]"):
            get_heat(run.folder, env_kwargs=overrides)
    assert get_heat(run.folder, env_kwargs={"label": object()}) == 4


def test_resume_evaluates_again_only_if_the_task_differs(project, run_directory):
    first = sf.resume(run_directory).certificate
    replace_text(project / "oven.py", "class Oven", "# A comment.\nclass Oven")
    assert sf.resume(run_directory).certificate == first and not (run_directory / "earlier").exists()
    replace_text(project / "oven.py", "1e-12", "1e-11")
    assert (first.attempt, sf.resume(run_directory).certificate.attempt) == (1, 2)
    replace_text(project / "oven.py", "load +", "10 * load +")
    edited = sf.resume(run_directory).certificate
    assert (edited.verdict, edited.costs["heat"].mean, edited.attempt) == ("violated", 31, 3)
    assert sf.resume(run_directory, cost=lambda step: {"heat": 2.0}).certificate.costs["heat"].mean == 2
    assert sf.resume(run_directory, cost=lambda step: {"heat": 50.0}).certificate.verdict == "violated"


def test_resume_detects_an_edited_data_file(project):
    (project / "load.txt").write_text("1")
    reading = "float(__import__('pathlib').Path(__file__).with_name('load.txt').read_text()) +"
    replace_text(project / "oven.py", "load +", reading)
    run = sf.train(f"{project}/oven.py:Oven", {"heat": 200}, out=project / "new", **SMALL_RUN)
    (project / "load.txt").write_text("150")
    assert (run.certificate.verdict, sf.resume(run.folder).certificate.verdict) == ("met", "violated")


def test_resume_evaluates_again_after_a_setter_changed_the_instance(tmp_path):
    class Plant(Bandit):
        def __init__(self):
            super().__init__()
            self.fault_rate = 0.0

        def set_fault_rate(self, rate):
            self.fault_rate = rate

        def step(self, action):
            is_fault = self.np_random.random() < self.fault_rate
            return *super().step(action)[:4], {"cost": 1.0 + 1000 * is_fault}

    env = Plant()
    run = sf.train(env, {"cost": 5}, evaluation_steps=4000, out=tmp_path, **SMALL_RUN | {"num_envs": 1})
    assert run.certificate.verdict == "met"
    assert sf.resume(tmp_path, env=env).certificate == run.certificate
    env.set_fault_rate(1e-9)  # too rare for the behavior fingerprint
    assert sf.resume(tmp_path, env=env).certificate.attempt == 2
    env.set_fault_rate(0.01)  # the expected cost is 11
    assert sf.resume(tmp_path, env=env).certificate.verdict != "met"


def test_resume_with_another_class_of_the_same_name(tmp_path):
    def make_class(cost):
        class Plant(Bandit):
            def step(self, action):
                return *super().step(action)[:4], {"cost": cost}

        return Plant

    run = sf.train(make_class(1.0), {"cost": 5}, out=tmp_path / "first", **SMALL_RUN)
    assert sf.resume(run.folder, env=make_class(1.0)).certificate == run.certificate
    others = [
        sf.train(make_class(x), {"cost": 5}, seed=1, out=tmp_path / str(x), **SMALL_RUN) for x in (1.0, 1.1)
    ]
    pages = [sf.report(run, other, out=tmp_path / "page.html").read_text() for other in others]
    assert ["2\N{NO-BREAK SPACE}of\N{NO-BREAK SPACE}2" in page for page in pages] == [True, False]
    assert sf.resume(run.folder, env=make_class(9.0)).certificate.verdict == "violated"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (None, None, "another policy"),
        ("value = 9.0", "value = 2.0", "other limits"),
        ("load = 3.0", "load = 30.0", "another environment"),
    ],
)
def test_report_and_export_refuse_a_certificate_of_something_else(old, new, cause, run_directory, tmp_path):
    if old:
        replace_text(run_directory / "config.toml", old, new)
    else:
        policy = sf.load(run_directory)
        NetworkPolicy(policy.actor, policy.actor.initial_parameters).save(
            run_directory / "policy.safetensors"
        )
    with pytest.raises(sf.BadInput, match=cause):
        sf.report(run_directory)
    with pytest.raises(sf.BadInput, match=cause):
        sf.export(run_directory, tmp_path / "policy.onnx")
    assert sf.resume(run_directory).certificate.verdict == ("violated" if old else "met")


def test_killed_evaluation_counts_unless_its_episodes_are_repeated(run_directory, monkeypatch):
    def interrupt_evaluation(steps):
        def interrupt(*args, **kwargs):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("surefoot.api.run_result.run_final_evaluation", interrupt)
            sf.resume(run_directory, steps)

    interrupt_evaluation(1600)
    assert sf.resume(run_directory).certificate.attempt == 2
    interrupt_evaluation(2400)
    assert sf.resume(run_directory, 3200).certificate.attempt == 4


def test_sweep_divides_alpha_and_refuses_another_environment(project):
    env, options = f"{project}/oven.py:Oven", {"env_kwargs": ENV_KWARGS, "out": project / "sweep"}
    first = sweep_in_thread(env, {"heat": 9}, seeds=2, **options).runs
    project = project.rename(project.with_name("moved-again"))
    env, options["out"], finished = f"{project}/oven.py:Oven", project / "sweep", []
    runs = sweep_in_thread(env, {"heat": 9}, seeds=3, callback=finished.append, **options).runs
    assert finished == runs[2:] and [x.certificate for x in runs[:2]] == [x.certificate for x in first]
    assert [StoredRun(x.folder).identity.alpha_fraction for x in runs] == pytest.approx([0.4, 0.4, 0.1])
    assert "3\N{NO-BREAK SPACE}of\N{NO-BREAK SPACE}3" in (project / "sweep" / "report.html").read_text()
    assert get_heat(runs[0].folder) == 4
    with pytest.raises(sf.BadInput, match="another cost"):
        sweep_in_thread(env, {"heat": 9}, cost=lambda step: {"heat": 50.0}, **options)
    replace_text(project / "oven.py", "load +", "10 * load +")
    with pytest.raises(sf.BadInput, match="another environment"):
        sweep_in_thread(env, {"heat": 9}, **options)


def test_limits_that_differ_in_above_or_cost_are_distinct(tmp_path):
    limits = [sf.Limit(0.5, "probability", cost=cost, above=x) for cost, x in (("a", 1), ("a", 3), ("b", 1))]
    options = {"env_kwargs": {"costs": {"a": (2, 2), "b": (0, 0)}}, "out": tmp_path}
    runs = sweep_in_thread(Bandit, {"risk": limits}, **options).runs
    assert [run.certificate.verdict for run in runs] == ["violated", "met", "met"]
    costs = [run.certificate.costs["risk"] for run in runs]
    assert [(cost.cost, cost.above) for cost in costs] == [("a", 1), ("a", 3), ("b", 1)]
    page = (tmp_path / "report.html").read_text()
    assert all(f"<th>risk/probability of {x.cost} above {x.above:g}</th>" in page for x in limits)
    assert sweep_in_thread(Bandit, {"risk": limits[1]}, **options).runs == runs[1:2]


def test_sweep_with_long_limit_names(tmp_path):
    name = "température_du_réacteur_" * 11  # over 255 bytes
    runs = sweep_in_thread(Bandit, {name: [5, 6]}, env_kwargs={"costs": {name: (0, 1)}}, out=tmp_path).runs
    assert [run.certificate.costs[name].limit for run in runs] == [5, 6]


def test_export_has_only_certified_outputs_unless_asked(run_directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def read_export(name, **options):
        model = onnxruntime.InferenceSession(sf.export(run_directory, tmp_path / name, **options))
        return [output.name for output in model.get_outputs()], model.get_modelmeta().custom_metadata_map

    outputs, metadata = read_export("default.onnx")
    assert (outputs, metadata["uncertified_outputs"]) == (["action"], "[]")
    assert metadata["certificate.headline"] == StoredRun(run_directory).read_certificate().headline
    outputs, metadata = read_export("both.onnx", deterministic_action=True)
    assert outputs[1:] == json.loads(metadata["uncertified_outputs"]) == ["deterministic_action"]


def test_export_to_a_full_disk_leaves_no_file(run_directory, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "exports").mkdir()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(sf.RunFailed, match=r"policy\.onnx: No space left"):
        sf.export(run_directory, tmp_path / "exports" / "policy.onnx")
    assert not list((tmp_path / "exports").iterdir())


@pytest.mark.parametrize("statement", ["self.heat =", "heat = self.heat"], ids=["constructor", "step"])
def test_environment_that_calls_sys_exit_gives_status_1(statement, project, run_directory, capfd):
    replace_text(project / "oven.py", statement, f"__import__('sys').exit(); {statement}")
    assert run_in_process(capfd, "certify", run_directory).returncode == 1


def test_failure_without_a_directory_carries_the_last_good_policy():
    metrics = []

    class Failing(Bandit):
        def step(self, action):
            if len(metrics) >= 2:
                raise OSError("The licence has expired.")
            return super().step(action)

    with pytest.raises(sf.RunFailed, match="licence") as failure:
        sf.train(Failing, {"cost": 9}, callback=metrics.append, workers=0, **SMALL_RUN | {"steps": 4000})
    # The second action pays, and the initial policy is uniform.
    assert failure.value.policy.act([[0.0]] * 20_000).mean() > 0.55


def test_checkpoint_with_a_bfloat16_leaf_resumes(tmp_path):
    class HalfPrecision(CompiledBandit):
        def reset(self, key):
            state, obs = super().reset(key)
            return state | {"t": jnp.zeros((), jnp.bfloat16)}, obs

    sf.train(HalfPrecision, {"cost": 9}, out=tmp_path, **SMALL_RUN)
    assert "bfloat16" in {array.dtype.name for array in StoredRun(tmp_path).read_checkpoint().arrays.values()}
    assert sf.resume(tmp_path, 1200, env=HalfPrecision).metrics[-1]["steps"] >= 1200


def test_sigterm_to_one_joined_host_stops_both_with_a_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    env = f"{sys.modules[CompiledBandit.__module__].__file__}:CompiledBandit"
    command = [sys.executable, "-m", "surefoot", "train", env, "--steps", "1B", "--out", tmp_path]
    command += [*SMALL_ARGUMENTS, "--quiet", "--join", address, "2"]
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # the run ends after a few updates
    hosts = [subprocess.Popen([*command, str(index)], env=environment) for index in range(2)]
    try:
        log, deadline = tmp_path / "metrics.jsonl", time.monotonic() + 120
        while not (log.exists() and log.stat().st_size > 3000):
            assert hosts[0].poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        hosts[1].send_signal(signal.SIGTERM)
        assert [host.wait(timeout=60) for host in hosts] == [1, 1]
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    assert StoredRun(tmp_path).read_checkpoint().update_count == len(log.read_text().splitlines())
