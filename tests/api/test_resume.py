"""Checkpoints, `resume`, starting from a policy, and the runs that earlier versions stored."""

import csv
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import surefoot as sf
import toy_envs
from small_runs import SMALL_ALGORITHM, SMALL_RUN, SMALL_SHAPE
from surefoot.evaluation.certifier import Certifier
from surefoot.policies.neural import NetworkPolicy
from surefoot.storage import callbacks
from surefoot.storage.file_names import list_checkpoints
from surefoot.storage.stored_run import StoredRun
from toy_envs import Bandit, CompiledBandit, Drift, frequencies

STORED = Path(__file__).parents[1] / "stored"
DRIFT = f"{toy_envs.__file__}:Drift"
OPTIONS = SMALL_SHAPE | {"workers": 0}
SHAPING = dataclasses.replace(SMALL_ALGORITHM, shaping_weight=1, shaping_horizon=1, caution=0)


def make_interrupting_callback(update):
    def callback(metrics):
        if metrics["update"] == update:
            raise KeyboardInterrupt

    return callback


def read_run_files(directory):
    """Return the files' contents, without timings."""
    lines = [
        json.loads(line) | {"seconds": 0} for line in (directory / "metrics.jsonl").read_text().splitlines()
    ]
    return lines, *(
        (directory / name).read_bytes() for name in ("episodes.csv", "policy.safetensors", "certificate.json")
    )


def assert_logs_consistent(run):
    lines = (run.folder / "metrics.jsonl").read_text("utf-8").splitlines()
    assert [json.loads(line) for line in lines] == run.metrics
    assert [line["update"] for line in run.metrics] == list(range(1, len(lines) + 1))
    with (run.folder / "episodes.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == sum(line["episodes"] for line in run.metrics) and None not in rows[0].values()
    return rows


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (
            "SafetyPointCircle1-v0",
            SMALL_SHAPE | {"steps": 6000, "max_episode_steps": 150, "evaluation_steps": 1},
        ),
        (CompiledBandit(7), SMALL_SHAPE | {"limits": {"cost": 2}, "steps": 6000, "algorithm": SHAPING}),
    ],
)
def test_compiled_run_resumes_bitwise_from_checkpoint_older_than_logs(env, options, tmp_path, monkeypatch):
    original, interrupted = tmp_path / "whole", tmp_path / "broken"
    sf.train(env, out=original, **options)
    monkeypatch.setattr(callbacks, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(callbacks, "MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    with pytest.raises(KeyboardInterrupt):
        sf.train(env, out=interrupted, callback=make_interrupting_callback(13), **options)
    # Simulate SIGKILL: the logs are ahead of the checkpoint and end in a partial line.
    (interrupted / "checkpoints" / "00000013.safetensors").unlink()
    for name, partial_line in {"metrics.jsonl": '{"upd', "episodes.csv": "1"}.items():
        (interrupted / name).write_text((interrupted / name).read_text() + partial_line)
    sf.resume(interrupted, env=None if isinstance(env, str) else env)
    assert read_run_files(interrupted) == read_run_files(original)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return sf.train(
        DRIFT, {"effort": 3}, steps=20_000, out=tmp_path_factory.mktemp("runs") / "drift", **OPTIONS
    )


@pytest.fixture
def directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.folder, tmp_path / "run")


def test_finished_run_is_returned_unchanged_without_imports(finished_run, directory, capsys):
    before = read_run_files(directory)
    assert (
        sf.resume(directory).certificate == finished_run.certificate and read_run_files(directory) == before
    )
    assert not capsys.readouterr().err


def test_more_steps_preserve_state_and_archive_earlier_result(finished_run, directory, capsys):
    run = sf.resume(directory, steps=30_000)
    assert (
        "Importing" in capsys.readouterr().err
        and run.metrics[: len(finished_run.metrics)] == finished_run.metrics
    )
    assert_logs_consistent(run)
    before, after = run.metrics[len(finished_run.metrics) - 1 :][:2]
    assert (
        after["return"] == pytest.approx(before["return"], rel=0.25) and after["seconds"] > before["seconds"]
    )
    assert after["margins"]["effort"] == pytest.approx(before["margins"]["effort"], abs=0.05)
    assert run.metrics[-1]["steps"] >= 30_000 and run.certificate.verdict == "met"
    (earlier,) = (directory / "earlier").iterdir()
    assert sf.load(earlier).sha256 == finished_run.policy.sha256


@pytest.mark.parametrize("limits", [{"effort": 1}, {"rate": sf.Limit(0.05, "step", cost="effort")}])
def test_new_limits(directory, limits):
    run = sf.resume(directory, steps=36_000, limits=limits)
    rows, (name,) = assert_logs_consistent(run), limits
    assert run.certificate.verdict == "met" and list(run.certificate.costs) == [name]
    assert rows[0]["costs.effort"] and rows[-1][f"costs.{name}"]


def test_resume_in_a_changed_environment_selects_only_among_its_own_checkpoints(tmp_path):
    """Every policy of the first environment returns more than any of the second."""
    first = sf.train(Bandit, {}, env_kwargs={"rewards": (10.0, 11.0)}, steps=8000, out=tmp_path, **OPTIONS)
    run = sf.resume(tmp_path, steps=24_000, env=Bandit, env_kwargs={"rewards": (1.0, 0.0)})
    assert run.certificate.update > len(first.metrics) and run.certificate.return_.mean > 0.9
    assert run.metrics[len(first.metrics)]["step_share"] == 1


def test_evaluation_in_a_changed_environment_does_not_hide_the_change_from_later_training(tmp_path):
    first = sf.train(Bandit, {}, env_kwargs={"rewards": (10.0, 11.0)}, steps=8000, out=tmp_path, **OPTIONS)
    changes = {"env": Bandit, "env_kwargs": {"rewards": (1.0, 0.0)}}
    assert len(sf.resume(tmp_path, **changes).metrics) == len(first.metrics)
    run = sf.resume(tmp_path, steps=24_000, **changes)
    assert run.certificate.update > len(first.metrics) and run.certificate.return_.mean > 0.9


@pytest.mark.parametrize("checkpoints", [True, False])
def test_resume_preserves_initial_entropy(finished_run, directory, checkpoints):
    if not checkpoints:
        shutil.rmtree(directory / "checkpoints")
    sf.resume(directory, steps=21_000, limits={"rate": sf.Limit(0.05, "step", cost="effort")})
    initial = StoredRun(directory).read_checkpoint().arrays["state.learner.entropies.initial"]
    assert initial == pytest.approx(finished_run.metrics[0]["entropy"], abs=0.2)
    assert initial > finished_run.metrics[-1]["entropy"] + 1


def test_damaged_checkpoint_is_reported_and_previous_one_resumes(directory):
    earlier, latest = sorted((directory / "checkpoints").glob("*.safetensors"))
    original, before = latest.read_bytes(), read_run_files(directory)
    for damaged in (original[:-50], original[:-5000] + bytes([original[-5000] ^ 1]) + original[-4999:]):
        latest.write_bytes(damaged)
        with pytest.raises(sf.BadInput, match=f"{latest.name}.*damaged.*{earlier.name}"):
            sf.resume(directory, steps=30_000)
    assert read_run_files(directory) == before
    assert_logs_consistent(sf.resume(directory, checkpoint=earlier.name))


def test_missing_checkpoint_key_is_an_error_unless_the_environment_changed(tmp_path):
    sf.train(CompiledBandit(), {"cost": 9}, out=tmp_path, **SMALL_RUN)
    checkpoint, path = StoredRun(tmp_path).read_checkpoint(), list_checkpoints(tmp_path)[-1]
    for prefix in ("state.clock.updates", "state.tally.", "stream.known.", "stream.under_way."):
        missing_key = next(key for key in checkpoint.arrays if key.startswith(prefix))
        arrays = {key: array for key, array in checkpoint.arrays.items() if key != missing_key}
        path.write_bytes(dataclasses.replace(checkpoint, arrays=arrays).to_bytes())
        with pytest.raises(sf.BadInput, match=f"no array {missing_key}"):
            sf.resume(tmp_path, steps=1200, env=CompiledBandit())
    assert sf.resume(tmp_path, steps=1200, env=Bandit).metrics[-1]["steps"] == 1200


def test_invalid_arguments_leave_directory_unchanged(directory, tmp_path):
    before = read_run_files(directory)
    for options, cause in [
        ({"steps": 5000}, "already taken"),
        ({"steps": 30_000, "env": Bandit}, "other observations or actions"),
        ({"limits": {"heat": 1}}, "'heat' is not in"),
    ]:
        with pytest.raises(sf.BadInput, match=cause):
            sf.resume(directory, **options)
    assert read_run_files(directory) == before
    with pytest.raises(sf.BadInput, match="not a run directory"):
        sf.resume(tmp_path / "none")


def test_python_objects_are_required_and_active_directory_is_locked(tmp_path):
    def resume_concurrently(metrics):
        with pytest.raises(sf.BadInput, match="still going"):
            sf.resume(tmp_path, env=Drift)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sf.train(
            Drift,
            {"effort": 3},
            out=tmp_path,
            reward=lambda step: step.reward,
            callback=resume_concurrently,
            **SMALL_RUN,
        )
    with pytest.raises(sf.BadInput, match="reward=, env="):
        sf.resume(tmp_path)
    assert_logs_consistent(sf.resume(tmp_path, env=Drift, reward=lambda step: step.reward))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_killed_process_resumes(signal_number, tmp_path):
    # The settings of `finished_run`, to reuse its compiled programs. The callback leaves time for the signal.
    code = f"""
import sys, time, surefoot as sf
sys.path.append({str(Path(toy_envs.__file__).parent)!r})
from small_runs import SMALL_SHAPE
sf.train(
    {DRIFT!r}, {{"effort": 3}}, steps=6000, workers=0, out={str(tmp_path)!r}, **SMALL_SHAPE,
    callback=lambda metrics: time.sleep(0.5 * (metrics["update"] > 10)),
)"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        log = tmp_path / "metrics.jsonl"
        while not (log.exists() and log.stat().st_size > 3000) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
    written = log.read_text().splitlines()
    assert process.returncode and not (tmp_path / "certificate.json").exists()
    assert_logs_consistent(sf.resume(tmp_path))
    assert signal_number == signal.SIGKILL or log.read_text().splitlines()[: len(written) - 1] == written[:-1]


@pytest.mark.parametrize(
    "stored", [STORED / "format-1", STORED / "without-checkpoints"], ids=lambda path: path.name
)
def test_format_1_run_loads_and_resumes(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "run")
    sha256 = json.loads((directory / "certificate.json").read_text())["policy_sha256"]
    old = sf.resume(directory)
    assert sf.load(directory).sha256 == old.certificate.policy_sha256 == sha256
    assert sf.certify(directory, episodes=4).policy_sha256 == sha256
    run = sf.resume(directory, steps=12_000)
    assert run.metrics[: len(old.metrics)] == old.metrics and len(run.metrics) > len(old.metrics)
    assert_logs_consistent(run)


def get_mean_return(metrics):
    return np.mean([row["return"] for row in metrics])


def test_warm_start_from_saved_policy(finished_run):
    run = sf.train(Drift, {"effort": 3}, steps=4000, start_policy=finished_run.folder, seed=1, **OPTIONS)
    assert get_mean_return(run.metrics[:5]) == pytest.approx(finished_run.certificate.return_.mean, rel=0.25)


def test_dagger_warm_start_begins_within_the_limit(finished_run):
    def cautious_controller(obs):
        return [np.clip(1 - obs[0], -0.2, 0.2)]

    cloned = sf.train(Drift, {"effort": 3}, steps=20_000, start_policy=cautious_controller, **OPTIONS)
    assert cloned.metrics[0]["costs"]["effort"] < 2 < 3 < finished_run.metrics[0]["costs"]["effort"]
    assert get_mean_return(cloned.metrics[:5]) == pytest.approx(
        cloned.comparison.second.return_.mean, rel=0.15
    )
    assert cloned.comparison.better == "first" and not cloned.kept_start_policy
    assert cloned.metrics[-1]["total_costs"]["effort"] < finished_run.metrics[-1]["total_costs"]["effort"]
    discrete = sf.train(
        CompiledBandit(), {"cost": 9}, start_policy=lambda obs: 0, callback=lambda _: True, **SMALL_RUN
    )
    assert 0.9 < frequencies(discrete.trained_policy, [0.0], 2)[0] < 1


def test_cumulative_training_cost_metrics(finished_run):
    rows, last = assert_logs_consistent(finished_run), finished_run.metrics[-1]
    assert last["total_costs"]["effort"] == pytest.approx(sum(float(row["costs.effort"]) for row in rows))
    assert last["share_above"]["effort"] == np.mean(
        [line["costs"]["effort"] > 3 for line in finished_run.metrics]
    )


def test_shaping_holds_the_shaped_cost_at_the_limit():
    # A cost comes within one step with the risky action's chance p, so the shaped cost is (1 + weight)·p.
    run = sf.train(CompiledBandit(7), {"cost": 4.2}, steps=100_000, **SMALL_SHAPE | {"algorithm": SHAPING})
    assert run.certificate.costs["cost"].mean == pytest.approx(2.1, abs=0.14)


def test_certificate_is_not_reused_for_another_policy_or_environment(finished_run, directory):
    actor = finished_run.policy.actor
    NetworkPolicy(actor, actor.initial_parameters).save(directory / "policy.safetensors")
    assert sf.resume(directory).policy.sha256 == sf.load(directory).sha256 == finished_run.policy.sha256
    assert sf.resume(directory, env_kwargs={"cost_unit": 100}).certificate.verdict == "violated"


def test_inaccessible_directory_reports_permission_error():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0)
        os.seteuid(user or 65534)  # root may enter anything
        try:
            with pytest.raises(sf.BadInput, match="Permission denied"):
                StoredRun(directory)
        finally:
            os.seteuid(user)


class DefaultSeedVectorEnv(gym.vector.VectorEnv):
    """Episodes of 5 steps. An autoreset uses a default seed, so only first episodes are valid samples."""

    def __init__(self):
        self.num_envs, self.metadata = 4, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = gym.spaces.Box(0, 1, (1,), np.float64)
        self.single_action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, 4)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, 4)

    def reset(self, *, seed=None, options=None):
        self.elapsed, self.obs = 0, np.random.default_rng(seed or 0).random((4, 1))
        return self.obs, {}

    def step(self, actions):
        self.elapsed += 1
        if self.elapsed > 5:
            self.reset()
        rewards = actions * self.obs[:, 0] * (self.elapsed > 0)
        return self.obs, rewards, np.full(4, self.elapsed == 5), np.zeros(4, bool), {"cost": rewards}


def test_interrupted_evaluation_keeps_training_batch_size_in_checkpoint(tmp_path, monkeypatch):
    """The evaluation shortens the rollouts of the training runner to one episode."""

    def raise_interrupt(certifier, data, *arguments):
        assert data.requirements.first_episodes_only
        raise KeyboardInterrupt

    monkeypatch.setattr(Certifier, "certify", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sf.train(
            DefaultSeedVectorEnv,
            {"cost": 1},
            steps=480,
            batch_size=240,
            algorithm=SMALL_ALGORITHM,
            out=tmp_path,
        )
    assert StoredRun(tmp_path).read_checkpoint().metadata.batch_size == 240
