"""How long Surefoot takes to start."""

import contextlib
import subprocess
import sys

import numpy as np

from benchmarks.harness import format_table, time_call, use_empty_cache

TRIVIAL_JAX_PROGRAM = "import jax; jax.jit(lambda x: x + 1)(1).block_until_ready()"
# The callback ends the process, so that the final evaluation is not timed.
FIRST_UPDATE = (
    "import os, surefoot as sf; sf.train('Pendulum-v1', {{'effort': 100}}, steps={steps}, workers=0, "
    "cost=lambda step: {{'effort': step.action[0] ** 2}}, callback=lambda metrics: os._exit(0))"
)
COMMANDS = {
    "`import numpy, typer`": ["-c", "import numpy, typer"],
    "`import surefoot`": ["-c", "import surefoot"],
    "`surefoot --help`": ["-m", "surefoot", "--help"],
    "a trivial JAX program": ["-c", TRIVIAL_JAX_PROGRAM],
    "Pendulum's first update, with replay": ["-c", FIRST_UPDATE.format(steps=100_000)],
    "Pendulum's first update, on-policy": ["-c", FIRST_UPDATE.format(steps=2_000_000)],
}
REPEAT_COUNT = 5


def time_command(arguments, is_cached):
    with contextlib.nullcontext() if is_cached else use_empty_cache():
        return time_call(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True)[0]


def measure_startup_seconds():
    """(commands, 2): warm and cold. The commands alternate, so a drift in the host's speed affects all."""
    passes = [
        [[time_command(command, is_cached) for is_cached in (True, False)] for command in COMMANDS.values()]
        for _ in range(REPEAT_COUNT)
    ]
    return np.min(passes, axis=0)


def figures(bench):
    results = zip(COMMANDS, bench.alone(measure_startup_seconds), strict=True)
    rows = [[label, *(f"{x:.2f} s" for x in seconds)] for label, seconds in results]
    return format_table(["Call", "Warm compilation cache", "Empty cache"], rows)
