"""`surefoot certify` of a controller that is named as `file.py:name`."""

import json

from command_line import BANDIT, run_in_process

CONTROLLERS = """
def idle(obs):
    return 0

class Greedy:
    def __call__(self, obs):
        return 1
"""


def test_controllers_are_certified_and_compared(tmp_path, capfd):
    (path := tmp_path / "controllers.py").write_text(CONTROLLERS)
    options = "--env", BANDIT, "--limit", "cost=0.5:0..1", "--episodes", 50, "--json"
    result = run_in_process(capfd, "certify", f"{path}:idle", "--against", f"{path}:Greedy", *options)
    comparison = json.loads(result.stdout)
    assert (comparison["first"]["verdict"], comparison["second"]["verdict"]) == ("met", "violated")
    assert comparison["return"]["mean"] == -1
