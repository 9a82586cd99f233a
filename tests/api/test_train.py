"""`train`: its arguments, the run directory, and loading the policy."""

import csv
import dataclasses
import errno
import hashlib
import inspect
import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import surefoot as sf
from small_runs import SMALL_RUN
from surefoot.algorithms.off_policy.selection import ENV_COUNT
from surefoot.core.run_config import RunConfig
from toy_envs import Counter, Drift

STEPS = 2500
LIMITS = {"effort": 3, '=rate, "[red]é': sf.Limit(0.2, "step", cost="effort")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sf.train(
        Drift, LIMITS, steps=STEPS, evaluation_steps=4000, out=tmp_path_factory.mktemp("runs") / "drift"
    )


def test_stored_files_match_the_returned_run(run):
    assert [
        json.loads(line) for line in (run.folder / "metrics.jsonl").read_text("utf-8").splitlines()
    ] == run.metrics
    assert STEPS <= run.metrics[-1]["steps"] < STEPS + run.metrics[0]["steps"]
    certificate = json.loads((run.folder / "certificate.json").read_text("utf-8"))
    assert (
        certificate["policy_sha256"]
        == hashlib.sha256((run.folder / "policy.safetensors").read_bytes()).hexdigest()
    )
    assert certificate["return"]["lower"] < certificate["return"]["mean"] == run.certificate.return_.mean
    assert (
        certificate["costs"]["effort"]["limit"] == 3 and certificate["steps"] == 20 * certificate["episodes"]
    )
    config = tomllib.loads((run.folder / "config.toml").read_text("utf-8"))
    assert (config["format_version"], config["steps"], config["python_objects"]) == (1, STEPS, ["env"])
    assert (
        config["algorithm"]["caution"] == sf.CPO().caution
        and config["versions"]["surefoot"] == sf.__version__
    )


def test_episodes_csv_has_every_episode_and_keeps_names_as_text(run):
    with (run.folder / "episodes.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    episode_count = ENV_COUNT * (run.metrics[-1]["steps"] // ENV_COUNT // 20)
    assert len(rows) == sum(update["episodes"] for update in run.metrics) == episode_count
    last = [row for row in rows if int(row["update"]) == len(run.metrics)]
    for name, cost in run.metrics[-1]["costs"].items():
        assert np.mean([float(row[f"costs.{name}"]) for row in last]) == pytest.approx(cost)


def test_loaded_policy_matches_trained_policy(run):
    policy, env = sf.load(run.folder, seed=1), Drift()
    obs, noise = np.random.default_rng(0).normal(size=(2, 37, 2))
    np.testing.assert_array_equal(
        policy.act(obs, noise=noise[:, :1]), run.policy.act(obs, noise=noise[:, :1])
    )
    np.testing.assert_allclose(
        policy.act(obs[3], deterministic=True), policy.act(obs, noise=[0])[3], atol=1e-6
    )
    np.testing.assert_array_equal(
        *(sf.load(run.folder / "policy.safetensors", seed=5).act(obs) for _ in range(2))
    )
    assert (policy.act(obs) != policy.act(obs)).any() and policy.act(obs[:0]).shape == (0, 1)
    returns = []
    for seed in range(200):
        obs, steps = env.reset(seed=seed)[0], []
        while not (steps and steps[-1][3]):
            steps.append(env.step(policy.act(steps[-1][0] if steps else obs)))
        assert len(steps) == 20
        returns.append(sum(step[1] for step in steps))
    assert np.mean(returns) == pytest.approx(run.certificate.return_.mean, abs=4 * np.std(returns) / 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": [0.0, np.nan]}, r"observation\[1\] is nan"),
        ({"obs": [[0, 0], [np.inf, 0]]}, "in row 1"),
        ({"obs": [0.0, 1.0, 2.0]}, r"shape \(3,\)"),
        ({"obs": "high"}, "array of numbers"),
        ({"obs": [0, 0], "noise": [1, 2]}, "noise has shape"),
        ({"obs": [0, 0], "mask": [1]}, "Box action space takes none"),
    ],
)
def test_act_rejects_invalid_input(run, arguments, message):
    with pytest.raises(sf.BadInput, match=message):
        run.policy.act(**arguments)


@pytest.mark.parametrize("byte_count", [0, 5, 300, -1])
def test_load_rejects_truncated_policy(run, byte_count, tmp_path):
    (tmp_path / "policy.safetensors").write_bytes(
        (run.folder / "policy.safetensors").read_bytes()[:byte_count]
    )
    with pytest.raises(sf.BadInput, match="truncated"):
        sf.load(tmp_path)


def test_load_names_missing_policy_file(tmp_path):
    with pytest.raises(sf.BadInput, match=r"policy\.safetensors: No such file"):
        sf.load(tmp_path)


def test_nonempty_output_directory_is_rejected_unmodified(run):
    before = {path: path.read_bytes() for path in run.folder.rglob("*.*")}
    with pytest.raises(sf.BadInput, match=r"already in use.*drift-2"):
        sf.train(Drift, steps=1000, out=run.folder)
    assert {path: path.read_bytes() for path in run.folder.rglob("*.*")} == before


def test_output_directory_is_reserved_during_training(tmp_path):
    def start_second_run(_):
        with pytest.raises(sf.BadInput, match="already in use"):
            sf.train(Counter, steps=1000, out=tmp_path)
        return True

    assert (
        len(sf.train(Counter, {"cost": 5}, out=tmp_path, callback=start_second_run, **SMALL_RUN).metrics) == 1
    )


def test_truthy_callback_result_does_not_stop_training():
    assert sf.train(Counter, {"cost": 5}, callback=len, **SMALL_RUN).metrics[-1]["steps"] == 800


def test_seed_determines_the_run():
    def train_with_seed(seed):
        run = sf.train(
            Drift, {"effort": 3}, steps=1000, seed=seed, callback=lambda metrics: metrics["update"] == 2
        )
        return [metrics["return"] for metrics in run.metrics], run.policy.parameters.weights.tolist()

    first, repeated, other = map(train_with_seed, (0, 0, 1))
    assert first == repeated
    assert first[0][0] != other[0][0] and first[1] != other[1]


@pytest.mark.parametrize("function_name", ["train", "resume", "sweep"])
def test_every_parameter_is_documented(function_name):
    function = getattr(sf, function_name)
    assert [
        name for name in inspect.signature(function).parameters if f"{name}: " not in function.__doc__
    ] == []


@pytest.mark.parametrize("function_name", ["train", "sweep"])
def test_every_run_setting_reaches_the_run_config(function_name, tmp_path, monkeypatch):
    def capture_settings(*arguments):
        raise LookupError(arguments[6])

    monkeypatch.setattr(f"surefoot.api.{function_name}.create_run_definition", capture_settings)
    settings = {field.name: object() for field in dataclasses.fields(RunConfig)}
    if function_name == "sweep":
        del settings["seed"]
    with pytest.raises(LookupError) as error:
        getattr(sf, function_name)(Counter, out=tmp_path, **settings)
    assert error.value.args[0].items() >= settings.items()


def test_full_disk_preserves_saved_files(tmp_path, monkeypatch):
    def raise_enospc(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saved = []

    def fail_later_writes(_):
        saved.append((tmp_path / "policy.safetensors").read_bytes())
        monkeypatch.setattr(os, "fsync", raise_enospc)

    with pytest.raises(sf.RunFailed, match="No space left"):
        sf.train(Drift, {"effort": 3}, steps=1000, out=tmp_path, callback=fail_later_writes)
    assert (tmp_path / "policy.safetensors").read_bytes() == saved[0]
    assert not list(tmp_path.rglob("*.partial")) and not (tmp_path / "certificate.json").exists()
    monkeypatch.undo()
    updates = [line["update"] for line in sf.resume(tmp_path, env=Drift).metrics]
    assert updates == list(range(1, len(updates) + 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.CPO(max_kll=0.1), "Did you mean 'max_kl'"),
        (lambda: sf.CPO(max_kl=-1), "max_kl=-1"),
        (lambda: sf.CPO(max_kl=float("inf")), "finite"),
        (lambda: sf.CPO(discount=1), "discount=1"),
        (lambda: sf.Limit(1, "steps"), "Did you mean 'step'"),
        (lambda: sf.Limit(5, "probability"), "between 0 and 1"),
        (lambda: sf.Limit(5, above=1), "probability"),
        (lambda: sf.Limit(5, bounds=(1, 0)), "lowest, highest"),
        (lambda: sf.train(Counter, {"cost": float("nan")}), "'cost'.*finite"),
        (lambda: sf.train(Counter, out=5), "not a usable path"),
        (lambda: sf.load("a" * 300), "not a usable path"),
        (lambda: sf.train(Counter, out="a\0b"), "not a usable path"),
        (lambda: sf.train(Counter, 25), "must map names"),
        (lambda: sf.train(Counter, algorithm="cop"), "Did you mean 'cpo'"),
        (lambda: sf.train(Counter, stepz=1000), "Did you mean 'steps'"),
        (lambda: sf.train(Counter, calback=print), "Did you mean 'callback'"),
        (lambda: sf.resume("run", stepz=1000), "Did you mean 'steps'"),
        (lambda: sf.train(Counter, None, "p3o", penalty=1), r"sf\.P3O\(penalty"),
        (lambda: sf.train(Counter, max_kl=0.1), r"sf\.CPO\(max_kl"),
        (lambda: sf.train(Counter, steps=10), "fewer than one update, which takes 2"),
        (lambda: sf.train(Counter, steps=1.5), "steps=1.5"),
        (lambda: sf.train(Counter, steps=10**10, batch_size=10**9), "GiB"),
        (lambda: sf.train(Counter, {"cost": sf.Limit(1, bounds=(0, 2))}, steps=1000), "3 was measured"),
    ],
)
def test_invalid_settings_raise_bad_input(make, message):
    with pytest.raises(sf.BadInput, match=message):
        make()


def test_the_package_and_the_task_list_import_no_jax():
    imports = "import sys, surefoot.cli.main, surefoot.tasks.registry, surefoot as sf"
    code = f"{imports}; sf.CPO(), sf.Limit(1); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
