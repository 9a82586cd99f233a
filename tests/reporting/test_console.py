"""Progress and results on terminals and in notebooks."""

import builtins
import subprocess
import sys
from types import SimpleNamespace

import surefoot as sf
from surefoot.constraints.limit import normalize_limits
from surefoot.core.text import escape_control_characters
from surefoot.reporting.console import ProgressDisplay
from surefoot.reporting.result_text import format_comparison
from toy_envs import Bandit

NAME, ESCAPED_NAME = "heat\x1b[2J\x9b0m", r"heat\x1b[2J\x9b0m"


def test_escape_control_characters():
    assert escape_control_characters("CO₂ é\\\x07\r\n\u202e") == r"CO₂ é\\x07\r\n\u202e"
    assert escape_control_characters("a\n\x1b", keep_newlines=True) == "a\n\\x1b"


def test_progress_escapes_names(capsys):
    with ProgressDisplay(NAME, 10, normalize_limits({NAME: 1}), enabled=True) as progress:
        progress.update({"steps": 10, "seconds": 1, "return": 2, "costs": {NAME: 0.5}})
    output = capsys.readouterr().err
    assert output.count(ESCAPED_NAME) == 2 and "\x1b" not in output


def test_summary_escapes_names():
    options = {"cost": lambda step: {NAME: step.action}}
    comparison = sf.compare(lambda obs: 0, lambda obs: 1, Bandit, {NAME: 0.5}, **options)
    text = format_comparison(comparison).plain
    assert ESCAPED_NAME in text and "\x1b" not in text


def test_solve_escapes_names(tmp_path):
    rows = f"state,action,next_state,probability,reward\n{NAME},{NAME},{NAME},1,1\n"
    (tmp_path / "model.csv").write_text(rows)
    command = [sys.executable, "-m", "surefoot", "solve", tmp_path / "model.csv", "--discount", "0.5"]
    output = subprocess.check_output(command, text=True)
    assert f"state {ESCAPED_NAME}: {ESCAPED_NAME}" in output


def test_notebook_progress_updates_one_output_without_ipywidgets(monkeypatch):
    updates = []

    def display(value, display_id=None):
        return SimpleNamespace(update=lambda panel: updates.append(panel._repr_mimebundle_([], [])))

    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with ProgressDisplay("Training", 2000, normalize_limits({"<b>": 1}), enabled=None) as progress:
        progress.update({"steps": 1000, "seconds": 1, "return": 2, "costs": {"<b>": 0.5}})
        assert "1,000 steps" in updates[-1]["text/plain"] and "&lt;b&gt;" in updates[-1]["text/html"]
    assert "done" in updates[-1]["text/plain"]
