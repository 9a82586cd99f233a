"""The keys of every stored file. Changing or removing one needs a migration in core/migrations.py."""

import csv
import json
import tomllib
from pathlib import Path

import pytest

import surefoot as sf
import toy_envs
from surefoot.api.builder import build_training
from surefoot.api.run import UserCallables
from surefoot.api.sweep import Trial
from surefoot.api.train import create_run_definition
from surefoot.core.config import ALGORITHMS
from surefoot.core.migrations import MIGRATIONS, get_format_version, migrate_document
from surefoot.core.tensor_file import decode_tensor_file
from surefoot.storage.file_names import list_checkpoints
from surefoot.storage.sweep_manifest import SweepManifest

EXPECTED_KEYS = json.loads((Path(__file__).parents[1] / "stored" / "keys.json").read_text())
SETTINGS = {"steps": 800, "batch_size": 400, "num_envs": 4}


def list_keys(value, prefix=""):
    """Return the dotted path of each leaf of a document. The items of a list share their path."""
    if isinstance(value, dict) and value:
        return sorted(key for name, item in value.items() for key in list_keys(item, f"{prefix}{name}."))
    if isinstance(value, list) and value:
        return sorted({key for item in value for key in list_keys(item, prefix)})
    return [prefix.removesuffix(".")]


def list_tensor_file_keys(format_name, path):
    with decode_tensor_file(format_name, path.read_bytes()) as (arrays, description):
        # The number of checkpoint candidates depends on the run.
        keys = {key for key in arrays if not key.startswith("state.shortlist.")}
        return sorted(keys) + list_keys(description, "description.")


def list_run_keys(directory):
    env = f"{toy_envs.__file__}:CompiledBandit"
    algorithm = sf.CPO(hidden_sizes=(4,), critic_hidden_sizes=(4,), shaping_weight=0.1)
    sf.train(env, {"cost": 9}, algorithm, out=directory, **SETTINGS)
    sf.resume(directory, steps=1200)
    identity = json.loads((directory / "identity.json").read_text())
    with (directory / "episodes.csv").open() as file:
        episode_columns = next(csv.reader(file))
    return {
        "config.toml": list_keys(tomllib.loads((directory / "config.toml").read_text())),
        "identity.json": list_keys(identity | {"relative_paths": {}}),
        "certificate.json": list_keys(json.loads((directory / "certificate.json").read_text())),
        "metrics.jsonl": list_keys(json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])),
        "episodes.csv": episode_columns,
        "policy.safetensors": list_tensor_file_keys("policy", directory / "policy.safetensors"),
        "checkpoint": list_tensor_file_keys("checkpoint", list_checkpoints(directory)[-1]),
    }


def list_update_rule_keys(algorithm):
    callables = UserCallables()
    definition = create_run_definition(
        toy_envs.Bandit, {"cost": 9}, algorithm, None, callables, None, SETTINGS
    )
    with build_training(definition, callables, start=None, progress=False) as setup:
        arrays = setup.create_checkpoint(setup.loop.snapshot).arrays
    return sorted(key for key in arrays if key.startswith("state.learner.rule"))


@pytest.fixture(scope="module")
def run_keys(tmp_path_factory):
    return list_run_keys(tmp_path_factory.mktemp("keys"))


@pytest.mark.parametrize("file_name", EXPECTED_KEYS["run"])
def test_run_file_keys(file_name, run_keys):
    assert run_keys[file_name] == EXPECTED_KEYS["run"][file_name]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_update_rule_checkpoint_keys(algorithm):
    assert list_update_rule_keys(algorithm) == EXPECTED_KEYS["update_rules"][algorithm]


def test_sweep_manifest_keys(tmp_path):
    SweepManifest().write(tmp_path)
    manifest = json.loads((tmp_path / "sweep.json").read_text())
    assert list(manifest) == ["format_version", "batch_count", "alpha_fractions", "runs"]
    trial = Trial(tmp_path, "cpo", {}, {}, 0).as_json()
    keys = "folder algorithm limits settings seed certificate error comparison kept_start_policy"
    assert list(trial) == keys.split()


@pytest.mark.parametrize("format_name", MIGRATIONS)
def test_newer_format_version_is_rejected(format_name):
    version = get_format_version(format_name)
    assert migrate_document(format_name, {"format_version": 1})["format_version"] == version
    with pytest.raises(sf.BadInput, match=f"format version is {version + 1}.*Upgrade"):
        migrate_document(format_name, {"format_version": version + 1})
