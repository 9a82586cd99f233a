"""The application suite: simulators from several fields, each with limits and a conventional controller.

Each module has `make_env`, `LIMITS` and `baseline_policy`, and names the package that it needs.
"""

import importlib

HELD_OUT_TASKS = ("reactor", "greenhouse")  # no default was chosen on these


def load_application(name):
    return importlib.import_module(f"{__name__}.{name}")
