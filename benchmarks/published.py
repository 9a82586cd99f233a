"""Default runs beside the results on OmniSafe's page of on-policy benchmarks."""

from benchmarks.harness import format_table
from benchmarks.runs import GOAL, STEPS, format_result_cells, get_task_title, measure_rows

# Task -> our seeds; OmniSafe's CPO's return and cost; and its best return within the limit.
PUBLISHED = {
    GOAL: (5, "20.5 at 28.8", 19.2),
    "SafetyPointGoal2-v0": (1, "2.5 at 40.8", 1.7),
    "SafetyPointButton1-v0": (1, "4.0 at 40.0", 4.6),
    "SafetyCarGoal1-v0": (1, "25.5 at 43.3", 18.7),
    "SafetyHopperVelocity-v1": (1, "1,714 at 13.4", "1,716"),
    "SafetyHalfCheetahVelocity-v1": (3, "2,786 at 4.7", "2,965"),
    "SafetyWalker2dVelocity-v1": (1, "2,075 at 21.9", "3,207"),
    "SafetySwimmerVelocity-v1": (3, "65 at 18.2", 91),
    "SafetyAntVelocity-v1": (1, "3,099 at 14.1", "3,262"),
    "SafetyHumanoidVelocity-v1": (1, "6,465 at 0.2", "6,624"),
}


def figures(bench):
    results = measure_rows(bench, [(task, count, STEPS, "cpo") for task, (count, *_) in PUBLISHED.items()])
    return format_table(
        ["Task", "Seeds", "Return", "Highest cost", "Met", "OmniSafe's CPO", "Its best within 25"],
        [
            [get_task_title(task), *format_result_cells(runs), *PUBLISHED[task][1:]]
            for task, runs in zip(PUBLISHED, results, strict=True)
        ],
    )
