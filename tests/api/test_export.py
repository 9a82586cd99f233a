"""`sf.export` and the `export` command, on trained runs."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import surefoot as sf
from small_runs import SMALL_RUN
from toy_envs import Drift


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sf.train(Drift, {"effort": 3}, steps=1000, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def model_path(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    command = [sys.executable, "-m", "surefoot", "export", run.folder, "--out", "policy.onnx"]
    subprocess.run(command, cwd=directory, check=True)
    return directory / "policy.onnx"


def test_metadata_holds_certificate_and_limits(run, model_path):
    metadata = {entry.key: entry.value for entry in onnx.load(model_path).metadata_props}
    assert json.loads(metadata["certificate"]) == run.certificate.as_json()
    assert json.loads(metadata["limits"])["effort"]["value"] == 3


def test_existing_file_is_not_overwritten(run, model_path):
    with pytest.raises(sf.BadInput, match="already exists"):
        sf.export(run, model_path)


def test_model_runs_without_jax(run, model_path):
    pytest.importorskip("onnxruntime")
    code = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
action = session.run(["action"], {"obs": np.array([[0.5, 7]]), "noise": np.float32([[0.3]])})[0]
assert "jax" not in sys.modules
print(action.item())"""
    action = float(subprocess.check_output([sys.executable, "-c", code, model_path]))
    assert action == pytest.approx(run.policy.act([0.5, 7], noise=[0.3]).item(), abs=1e-5)


def test_run_with_action_masks_exports_mask_input(tmp_path):
    transitions = np.full((2, 2, 2), 0.5)
    model = sf.FiniteCMDP(transitions, np.eye(2), discount=0.5, available=~np.eye(2, dtype=bool))
    graph = onnx.load(sf.export(sf.train(model, **SMALL_RUN), tmp_path / "masked.onnx")).graph
    assert [value.name for value in graph.input] == ["obs", "noise", "mask"]
