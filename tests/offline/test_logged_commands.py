"""The command-line forms for logged data."""

import json

import numpy as np
import pytest

import logged_models
import surefoot as sf
from command_line import run_in_process

MODEL = logged_models.create_random_model(0)
LOGGING = np.full((6, 3), 1 / 3)
COLUMNS = ("--observations", "observation_0", "--actions", "action_0", "--reward", "reward")


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return MODEL.sample_log(LOGGING, 3000, np.random.default_rng(0)).save(
        tmp_path_factory.mktemp("log") / "log.csv"
    )


def test_cpi_then_certify(capfd, tmp_path, log_path):
    out = tmp_path / "out"
    result = run_in_process(capfd, "cpi", log_path, *COLUMNS, "--limit", "wear=4", "--out", out, "--json")
    fields = json.loads(result.stdout)
    assert (result.returncode, fields["updates"], fields["guarantees"]["feasible"]) == (0, 1, True)
    assert MODEL.evaluate(sf.load(out))["return"] > MODEL.evaluate(LOGGING)["return"]
    assert "Candidates" in (out / "report.html").read_text("utf-8")
    page = tmp_path / "page.html"
    result = run_in_process(
        capfd, "certify", out, "--data", log_path, "--limit", "wear=3.3", "--report", page
    )
    assert result.returncode == 3
    assert "effective sample size" in result.stdout
    assert "Largest weight" in page.read_text("utf-8")


def test_dataset_converts_and_summarizes(capfd, tmp_path, log_path):
    result = run_in_process(capfd, "dataset", log_path, "--out", tmp_path / "log.parquet")
    assert result.stdout.startswith("3,000 episodes of 1 to 8 steps")
    assert sf.Dataset.read(tmp_path / "log.parquet").episode_count == 3000


def test_record_with_dither(capfd, tmp_path):
    (tmp_path / "controller.py").write_text("def act(obs):\n    return 0 * obs\n")
    arguments = ["--env", f"{logged_models.__file__}:Tank", "--dither", "0.1", "--episodes", 50]
    run_in_process(
        capfd, "record", f"{tmp_path}/controller.py:act", *arguments, "--out", tmp_path / "log.csv"
    )
    assert sf.Dataset.read(tmp_path / "log.csv").actions.std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpi", "log.parquet", "--max-steps", "5"], "--max-steps is not for logged data"),
        (["certify", "run", "--episode", "id"], "--episode is only for logged data"),
    ],
)
def test_option_of_other_form_is_refused(capfd, arguments, message):
    result = run_in_process(capfd, *arguments)
    assert result.returncode == 2
    assert message in result.stderr
