"""The options of `surefoot train` that are settings of the algorithm."""

import pytest

import surefoot as sf
from command_line import BANDIT, run_in_process
from surefoot.api import train as train_module


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], sf.CPO()),
        (["--replay"], sf.CPO(replay=True)),
        (["--no-replay", "--recurrent"], sf.CPO(replay=False, recurrent=True)),
    ],
)
def test_flags_set_the_algorithm(flags, expected, capfd, monkeypatch):
    definitions = []

    def record_definition(definition, *arguments):
        definitions.append(definition)
        raise sf.BadInput("The test needs no training.")

    monkeypatch.setattr(train_module, "open_new_run", record_definition)
    run_in_process(capfd, "train", BANDIT, *flags)
    assert [definition.algorithm for definition in definitions] == [expected]
