"""`baseline=`, and a `start_policy` that is kept unless the trained policy is as good."""

import json
import shutil

import jax
import numpy as np
import pytest

import surefoot as sf
from command_line import run_in_process
from small_runs import SMALL_RUN, sweep_in_thread
from toy_envs import CompiledBandit

# The reward is the action, plus luck with a standard deviation of 100 that the seed determines.
LOTTERY = """
import gymnasium as gym
import numpy as np

class Lottery(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        luck = 100 * self.np_random.standard_normal()
        reward = luck - abs(float(action[0]) - 0.25)
        return np.zeros(1, np.float32), reward, self.step_count == 2, False, {"cost": abs(float(action[0]))}

def optimal(obs):
    return [0.25]

class Alternating:
    def reset(self):
        self.action = 1.0

    def __call__(self, obs):
        self.action = -self.action
        return [self.action]
"""
LIMITS = {"cost": sf.Limit(1.5, bounds=(0, 2))}
OPTIONS = SMALL_RUN | {"workers": 0}


@pytest.fixture(scope="module")
def lottery(tmp_path_factory):
    path = tmp_path_factory.mktemp("modules") / "lottery.py"
    path.write_text(LOTTERY)
    return path


@pytest.fixture(scope="module")
def compared_run(lottery):
    baseline = f"{lottery}:Alternating"
    return sf.train(f"{lottery}:Lottery", LIMITS, baseline=baseline, out=lottery.parent / "run", **OPTIONS)


@pytest.fixture(scope="module")
def kept_run(lottery):
    return sf.train(
        f"{lottery}:Lottery", LIMITS, start_policy=hold_optimum, out=lottery.parent / "kept", **OPTIONS
    )


def hold_optimum(obs):
    return [0.25]


def test_baseline_with_memory_runs_on_the_same_episodes(compared_run):
    comparison = compared_run.comparison
    assert comparison.first == compared_run.certificate and not compared_run.kept_start_policy
    assert (comparison.second.verdict, comparison.second.costs["cost"].mean) == ("violated", 2)
    # The baseline loses 1.25 + 0.75 in every episode. Independent episodes would give an error of about 20.
    actions = compared_run.policy.act(np.zeros((20_000, 1)))
    expected = 2 - 2 * np.abs(actions - 0.25).mean()
    assert comparison.better == "first" and comparison.return_.upper - comparison.return_.lower < 1
    assert comparison.return_.lower < expected < comparison.return_.upper


def test_baseline_changes_neither_policy_nor_certificate(compared_run, lottery):
    run = sf.train(f"{lottery}:Lottery", LIMITS, **OPTIONS)
    assert run.comparison is None and run.certificate == compared_run.certificate


def test_resume_reuses_the_comparison_unless_the_baseline_differs(compared_run, lottery, tmp_path, capfd):
    directory = shutil.copytree(compared_run.folder, tmp_path / "run")
    assert sf.resume(directory, baseline=f"{lottery}:Alternating").comparison == compared_run.comparison
    assert not (directory / "earlier").exists()
    result = run_in_process(capfd, "resume", directory, "--baseline", f"{lottery}:optimal", "--json")
    output = json.loads(result.stdout)
    assert output["comparison"]["better"] == "second" and output["certificate"]["attempt"] == 1
    assert result.stderr.count("The baseline has a higher return than the policy, by ") == 1
    assert sf.resume(directory, steps=1200).comparison.better == "second"


def test_python_baseline_is_required_again(compared_run, tmp_path):
    directory = shutil.copytree(compared_run.folder, tmp_path / "run")
    sf.resume(directory, baseline=hold_optimum)
    with pytest.raises(sf.BadInput, match="baseline= in Python"):
        sf.resume(directory, steps=1200)


@pytest.mark.parametrize(("baseline", "cause"), [(lambda obs: [1, 2], "one action"), (3, "must be a policy")])
def test_invalid_baseline_is_refused_before_training(baseline, cause, lottery, tmp_path):
    with pytest.raises(sf.BadInput, match=cause):
        sf.train(f"{lottery}:Lottery", LIMITS, baseline=baseline, out=tmp_path / "run", **OPTIONS)
    assert not (tmp_path / "run").exists()


def test_better_start_function_is_the_result(kept_run, tmp_path):
    run, obs = kept_run, np.zeros(1, np.float32)
    assert run.kept_start_policy and run.policy.act(obs).tolist() == [0.25]
    assert (run.certificate.verdict, run.certificate.costs["cost"].mean) == ("met", 0.5)
    assert run.start_comparison.better == "second" and run.start_comparison.second == run.certificate
    assert run.comparison.first == run.certificate and run.comparison.return_.upper == 0
    assert sf.load(run.folder, start_policy=hold_optimum).sha256 == run.certificate.policy_sha256
    assert (
        sf.load(run.folder / "trained_policy.safetensors").sha256 == run.start_comparison.first.policy_sha256
    )
    assert sf.certify(run, episodes=50).costs["cost"].mean == 0.5
    for source in (run, run.folder):
        with pytest.raises(sf.BadInput, match="kept the function"):
            sf.export(source, tmp_path / "policy.onnx")


def test_resume_needs_the_function_that_was_kept(kept_run, tmp_path):
    directory = shutil.copytree(kept_run.folder, tmp_path / "run")
    assert sf.resume(directory, start_policy=hold_optimum).comparisons == kept_run.comparisons
    for options in ({}, {"steps": 1200}):
        with pytest.raises(sf.BadInput, match="start_policy= in Python"):
            sf.resume(directory, **options)
    with pytest.raises(sf.BadInput, match="another one"):
        sf.resume(directory, start_policy=lambda obs: [0.5])
    assert sf.resume(directory, 1200, start_policy=hold_optimum).kept_start_policy


def test_start_network_is_kept_after_its_file_is_deleted(kept_run, lottery, tmp_path):
    start = kept_run.trained_policy.to_deterministic()
    start.save(tmp_path / "start.safetensors")
    run = sf.train(
        f"{lottery}:Lottery",
        LIMITS,
        start_policy=tmp_path / "start.safetensors",
        out=tmp_path / "run",
        **OPTIONS,
    )
    (tmp_path / "start.safetensors").unlink()
    resumed = sf.resume(run.folder, steps=1200)
    assert resumed.kept_start_policy and sf.load(run.folder).sha256 == start.sha256
    assert sf.resume(run.folder).certificate == resumed.certificate


def test_exact_comparison_on_a_finite_model():
    model = sf.FiniteCMDP(
        np.ones((1, 2, 1)), np.array([[0.0, 1.0]]), costs={"cost": np.array([[0.0, 1.0]])}, discount=0.5
    )
    run = sf.train(model, {"cost": 1.9}, baseline=[[0.9, 0.1]], **OPTIONS | {"workers": None})
    assert run.comparison.method == "exact" and run.comparison.second.return_.mean == pytest.approx(0.2)
    assert run.comparison.return_.lower == pytest.approx(run.certificate.return_.mean - 0.2)


def test_sweep_stores_each_comparison(lottery, tmp_path):
    options = {"baseline": f"{lottery}:optimal", "deterministic": True, "out": tmp_path}
    (trial,) = sweep_in_thread(f"{lottery}:Lottery", LIMITS, **options).runs
    assert trial.certificate.deterministic and trial.comparison.better == "second"
    assert sweep_in_thread(f"{lottery}:Lottery", LIMITS, **options).runs == [trial]


def test_compiled_environment_gives_a_function_the_same_episodes():
    class CompiledLottery(CompiledBandit):
        def step(self, state, action, key):
            state, obs, reward, *rest = super().step(state, action, key)
            return state, obs, reward + 100 * jax.random.normal(key), *rest

    run = sf.train(CompiledLottery(), {"cost": 10}, baseline=lambda obs: 0, **SMALL_RUN)
    assert (
        run.comparison.better == "first" and run.comparison.return_.upper - run.comparison.return_.lower < 4
    )
