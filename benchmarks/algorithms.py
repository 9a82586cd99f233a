"""Every on-policy algorithm with its defaults."""

import numpy as np

from benchmarks.harness import format_table
from benchmarks.runs import CIRCLE, GOAL, format_result_cells, get_task_title, measure_rows
from surefoot.core.config import ALGORITHMS

STEPS = {GOAL: 5 * 10**6, CIRCLE: 5 * 10**6, "Battery": 2 * 10**6}


def figures(bench):
    names = [name for name, config in ALGORITHMS.items() if not config.uses_replay]
    cases = [(task, 3, steps, name) for task, steps in STEPS.items() for name in names]
    rows = []
    for (task, *_, name), runs in zip(cases, measure_rows(bench, cases), strict=True):
        if measured := [run for run in runs if run]:
            excess, seconds = (np.median([run[key] for run in measured]) for key in ("excess", "seconds"))
            rows.append(
                [
                    get_task_title(task),
                    f"`{name}`",
                    *format_result_cells(runs),
                    f"{excess:.2f}",
                    f"{seconds:.0f}",
                ]
            )
    return format_table(
        ["Task", "Algorithm", "Seeds", "Return", "Highest cost", "Met", "Excess", "Seconds"], rows
    )
