"""`surefoot train` beside OmniSafe's CPO."""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import FIRST_SEED, format_table, get_option, get_seeds, use_empty_cache
from benchmarks.runs import GOAL, STEPS, get_problem, get_task_title, time_train_command

PEER_STEPS = 20_000
OMNISAFE_RETURN = 20.5


def measure_omnisafe_throughput(task, shapes):
    """Steps per second, at the best of some (threads, environments)."""
    script = [get_option("peer"), Path(__file__).with_name("peers") / "omnisafe_cpo.py", get_problem(task)[0]]
    outputs = (
        subprocess.check_output([*script, *map(str, (PEER_STEPS, *shape))], text=True) for shape in shapes
    )
    return max(json.loads(output.splitlines()[-1])["steps_per_second"] for output in outputs)


def measure_time_to_return(seed):
    with use_empty_cache():
        command = [sys.executable, "-m", "benchmarks.race", *map(str, (seed, OMNISAFE_RETURN, time.time()))]
        return json.loads(subprocess.check_output(command))


def figures(bench):
    get_option("peer")
    omnisafe_throughput = {
        GOAL: bench.alone(measure_omnisafe_throughput, GOAL, [(1, 2), (1, 4), (2, 4), (1, 10)]),
        "Battery": bench.alone(measure_omnisafe_throughput, "Battery", [(1, 1), (2, 1)]),
    }
    rows = []
    for task, steps in [(GOAL, STEPS), (GOAL, 10 * STEPS), ("Battery", STEPS)]:
        run = bench.alone(time_train_command, task, FIRST_SEED, steps)
        rate = steps / run["seconds"]
        cells = (
            f"{x:,.0f}"
            for x in (rate, omnisafe_throughput[task], rate / omnisafe_throughput[task], run["memory"])
        )
        rows.append([get_task_title(task), f"{steps // 10**6}M", f"{run['seconds']:.1f}", *cells])
    race_rows, peer_seconds = [], STEPS / omnisafe_throughput[GOAL]
    for seed in get_seeds(5):
        run = bench.alone(measure_time_to_return, seed)
        certificate = run["certificate"]
        mean_return, mean_cost = certificate["return"]["mean"], certificate["costs"]["cost"]["mean"]
        speedup = peer_seconds / run["seconds"]
        race_rows.append([
            seed, f"{run['steps'] / 1e6:.1f}M", f"{run['seconds']:.1f}", f"{speedup:,.0f}",
            f"{mean_return:.1f}", f"{mean_cost:.1f}", certificate["verdict"],
            f"{run['whole']:.1f}",
        ])  # fmt: skip
    speed_header = ["Task", "Steps", "Seconds", "Steps per second", "OmniSafe's", "Ratio", "Peak MB"]
    header = ["Seed", "Steps", "Seconds", "Times sooner", "Return", "Cost", "Verdict", "Seconds, certified"]
    return "\n\n".join([
        format_table(speed_header, rows),
        f"At that rate OmniSafe takes {peer_seconds:,.0f} s for the 10M steps that bring PointGoal1 to "
        f"{OMNISAFE_RETURN}. Below, a default run is stopped once its last four batches show 2% more "
        "than that at 90% of the limit or less. The clock includes start-up and compilation. "
        "Its certificate follows.",
        format_table(header, race_rows),
    ])  # fmt: skip
