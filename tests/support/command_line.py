"""Runs the `surefoot` command in the test process or in a subprocess."""

import os
import signal
import subprocess
import sys

import pytest

import toy_envs
from surefoot.cli.main import main

BANDIT = f"{toy_envs.__file__}:Bandit"
COMMAND = [sys.executable, "-m", "surefoot"]


def run_subprocess(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment)


def parse_imported_packages(import_profile):
    """Return the top-level packages in the output of `python -X importtime`."""
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in import_profile.splitlines()}


def run_in_process(capfd, *arguments):
    """Like `run_subprocess`, without the start-up time. Restores the process state that `main` changes."""
    command = ["surefoot", *map(str, arguments)]
    stdout_descriptor, sigterm_handler = os.dup(1), signal.getsignal(signal.SIGTERM)
    capfd.readouterr()
    try:
        with pytest.MonkeyPatch.context() as patch, open(1, "w", encoding="utf-8", closefd=False) as stdout:
            patch.setattr(sys, "argv", command)
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(sys, "stdout", stdout)  # so that it follows a redirection of descriptor 1
            with pytest.raises(SystemExit) as exit_info:
                main()
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
        signal.signal(signal.SIGTERM, sigterm_handler)
    return subprocess.CompletedProcess(command, exit_info.value.code, *capfd.readouterr())
