"""Files written by version 0.1.0, in tests/stored/released, still load, resume and report."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

import surefoot as sf
from small_runs import sweep_in_thread
from surefoot.storage.config_file import read_config
from surefoot.storage.stored_run import StoredRun

RELEASED = Path(__file__).parents[1] / "stored" / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
make_network = runpy.run_path(str(RELEASED / "pump.py"))["make_network"]


@pytest.fixture
def project(tmp_path):
    """A copy at another location than the /project that its configs name."""
    return shutil.copytree(RELEASED, tmp_path / "project")


@pytest.mark.parametrize(("name", "expected"), EXPECTED["policies"].items(), ids=EXPECTED["policies"])
def test_policy_keeps_its_actions_and_sha256(name, expected):
    policy = sf.load(RELEASED / name, network=make_network if name == "network" else None)
    assert policy.sha256 == expected["policy_sha256"]
    assert policy.act(EXPECTED["observations"], noise=EXPECTED["noise"]).tolist() == expected["actions"]
    assert policy.act(EXPECTED["observations"], True).tolist() == expected["deterministic_actions"]


def test_finished_run_is_returned_unchanged_and_reports(project):
    stored_certificate = (project / "finished" / "certificate.json").read_text()
    run = sf.resume(project / "finished")
    assert run.certificate.policy_sha256 == EXPECTED["policies"]["finished"]["policy_sha256"]
    assert (project / "finished" / "certificate.json").read_text() == stored_certificate
    assert run.certificate.headline in (project / "finished" / "report.html").read_text()


def test_moved_run_asks_for_env_and_keeps_env_kwargs(project):
    with pytest.raises(sf.BadInput, match=r"/project/pump.py.*--env"):
        sf.resume(project / "interrupted")
    old_metrics = (project / "interrupted" / "metrics.jsonl").read_text().splitlines()
    run = sf.resume(project / "interrupted", env=f"{project}/pump.py:Pump")
    assert run.metrics[:2] == list(map(json.loads, old_metrics)) and run.metrics[-1]["steps"] >= 1200
    # Each unit of return costs `load`, which was 2.
    assert run.certificate.costs["wear"].mean == pytest.approx(2 * run.certificate.return_.mean)
    assert run.certificate.attempt == 1


def test_sweep_reports_and_evaluates_unknown_fingerprints_again(project):
    assert "2 of 2 runs met" in sf.report(project / "sweep").read_text()
    options = {"steps": 1200, "batch_size": 400, "num_envs": 4, "evaluation_steps": 2000}
    algorithm = sf.CPO(hidden_sizes=(4,), critic_hidden_sizes=(4,))
    runs = sweep_in_thread(
        f"{project}/pump.py:Pump", {"wear": 30}, algorithm=algorithm, seeds=[1, 2],
        env_kwargs={"load": 2.0}, out=project / "sweep", **options,
    ).runs  # fmt: skip
    assert [(run.error, run.certificate.attempt) for run in runs] == [(None, 2), (None, 1)]
    assert StoredRun(runs[1].folder).identity.alpha_fraction == pytest.approx(0.1)
    assert json.loads((project / "sweep" / "sweep.json").read_text())["format_version"] == 2


def test_version_1_config_has_no_type_tags(tmp_path):
    (tmp_path / "run.toml").write_text('format_version = 1\n[env_kwargs]\npart = [{ "$type" = "none" }]')
    assert read_config(tmp_path / "run.toml").arguments["env_kwargs"] == {"part": [{"$type": "none"}]}
