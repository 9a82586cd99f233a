"""PointGoal1 on an accelerator."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import FIRST_SEED, Unavailable, format_table, get_seeds, measure_command
from benchmarks.runs import GOAL, STEPS, format_mean_and_range, get_run_directory, time_train_command

LONG_STEPS = 5 * 10**8


def measure_training(steps):
    run = time_train_command(GOAL, FIRST_SEED, steps)
    lines = (get_run_directory(GOAL, FIRST_SEED, steps) / "metrics.jsonl").read_text().splitlines()
    first, last = json.loads(lines[0]), json.loads(lines[-1])
    rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
    return {"seconds": run["seconds"], "rate": rate, "certificates": [run["certificate"]]}


def measure_sweep(count):
    with tempfile.TemporaryDirectory() as out:
        seconds = measure_command(
            "sweep", GOAL, "--seeds", ",".join(map(str, get_seeds(count))), "--out", out
        )["seconds"]
        runs = json.loads(Path(out, "sweep.json").read_text())["runs"]
    return {"seconds": seconds, "rate": None, "certificates": [run["certificate"] for run in runs]}


def figures(bench):
    # A subprocess queries the device, so that this process allocates none of its memory.
    script = "import jax; print(jax.devices()[0].device_kind)"
    if (device := subprocess.check_output([sys.executable, "-c", script], text=True).strip()) == "cpu":
        raise Unavailable("an accelerator")
    cases = [(steps, bench.alone(measure_training, steps)) for steps in (LONG_STEPS, STEPS)]
    rows = []
    for steps, run in [*cases, (STEPS, bench.alone(measure_sweep, 32))]:
        certificates = run["certificates"]
        rows.append([
            f"{steps // 10**6:,}M", len(certificates), f"{run['seconds']:.0f}",
            f"{run['rate'] / 1e6:.1f}M" if run["rate"] else "",
            format_mean_and_range([x["return"]["mean"] for x in certificates]),
            f"{max(x['costs']['cost']['mean'] for x in certificates):.1f}",
            sum(x["verdict"] == "met" for x in certificates),
        ])  # fmt: skip
    header = ["Steps", "Seeds", "Seconds", "Steps per second", "Return", "Highest cost", "Met"]
    return f"On one {device}:\n\n{format_table(header, rows)}"
