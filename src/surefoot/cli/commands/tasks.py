"""`surefoot tasks`."""

from surefoot.cli.commands.options import (
    Json,
)
from surefoot.cli.output import print_json


def tasks(as_json: Json = False) -> None:
    """List the built-in tasks and their default limits."""
    from surefoot.tasks.registry import TASKS

    if as_json:
        entries = [
            {
                "id": name,
                "summary": task.summary,
                "physics": list(task.factories),
                "limits": {key: limit.value for key, limit in task.limits.items()},
            }
            for name, task in TASKS.items()
        ]
        print_json({"tasks": entries})
        return
    for name, task in TASKS.items():
        limits = ", ".join(f"{key}={limit}" for key, limit in task.limits.items()) or "no limit"
        print(f"{name:<30}{limits:<10}{task.default_physics:<10}{task.summary}")
