"""Default runs on other tasks, most of them with a known optimum."""

from benchmarks.harness import format_table
from benchmarks.runs import CIRCLE, GOAL, STEPS, format_result_cells, get_task_title, measure_rows

ROWS = [
    (GOAL, 1, 10 * STEPS),
    (CIRCLE, 5, STEPS),
    ("Battery", 5, STEPS),
    ("Queue", 3, 10**6),
    ("Furnace", 3, 10**6),
    *((f"{states} states", 1, STEPS) for states in (10, 20, 30, 40)),
]


def figures(bench):
    rows = []
    for (task, _, steps), runs in zip(
        ROWS, measure_rows(bench, [(*row, "cpo") for row in ROWS]), strict=True
    ):
        first = next(filter(None, runs), {"limits": [], "optimum": None})
        limits = " and ".join(f"{limit:.3g}" for limit in first["limits"])
        optimum = f"{first['optimum']:#.3g}" if first["optimum"] else ""
        rows.append([get_task_title(task), f"{steps // 10**6}M", *format_result_cells(runs), limits, optimum])
    return format_table(
        ["Task", "Steps", "Seeds", "Return", "Highest cost", "Met", "Limit", "Exact optimum"], rows
    )
