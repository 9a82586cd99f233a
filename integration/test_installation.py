"""Surefoot as a user installs it: outside the checkout, with only its declared dependencies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = os.environ.get("SUREFOOT_TEST_PYTHON", sys.executable)


def run_command(directory, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def virtual_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    run_command(directory, PYTHON, "-m", "venv", ".")
    return directory


@pytest.fixture(params=["wheel", "git_url"])
def scripts(request, virtual_environment, tmp_path):
    """The directory of the installed commands. The git URL installs the last commit."""
    pip, url = virtual_environment / "bin" / "pip", f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run_command(tmp_path, pip, "wheel", "--no-deps", ROOT)
        url = next(tmp_path.glob("surefoot-*.whl")).as_uri()
    run_command(tmp_path, pip, "install", "--no-compile", f"surefoot[onnx] @ {url}")
    yield pip.parent
    run_command(tmp_path, pip, "uninstall", "--yes", "surefoot")


def test_installed_package_trains_improves_solves_and_exports(scripts, tmp_path):
    program = shutil.copy(ROOT / "integration" / "installed_usage.py", tmp_path)
    results = json.loads(run_command(tmp_path, scripts / "python", program))
    assert Path(results["module"]).is_relative_to(scripts.parent)
    assert results["verdict"] == "met" and 1 < results["return"] < 1.5
    assert results["improved_probability"] > 0.6
    assert results["optimum"] == pytest.approx(2.5)
    assert (tmp_path / "policy.onnx").stat().st_size
    # The report and the C file come from templates, which are package data.
    assert "Every limit is met" in (tmp_path / "run" / "report.html").read_text("utf-8")
    run_command(tmp_path, scripts / "surefoot", "export", "run", "--out", "policy.c")
    assert "int policy_act(" in (tmp_path / "policy.c").read_text("utf-8")
