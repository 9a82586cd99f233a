"""Default runs on the application suite, against each task's conventional controller."""

import surefoot as sf
from benchmarks.applications import HELD_OUT_TASKS, load_application
from benchmarks.harness import format_table, get_seeds
from benchmarks.runs import format_mean_and_range, summarize_run

STEPS = {
    "pendulum": 30_000,
    "battery": 100_000,
    "motor": 100_000,
    "lander": 500_000,
    "supply_chain": 200_000,
    "building": 200_000,
    "lane_keeping": 100_000,
    "mobile_network": 100_000,
    "reactor": 100_000,
    "greenhouse": 200_000,
}
DETERMINISTIC_STEPS = {"motor": 300_000}
CHEETAH, CHEETAH_STEPS = "SafetyHalfCheetahVelocity-v1", 500_000  # it has no conventional controller
SEED_COUNT = 3


def train_against_controller(task, seed, deterministic=False, steps=None):
    application = load_application(task)
    run = sf.train(
        application.make_env,
        application.LIMITS,
        steps=steps or STEPS[task],
        deterministic=deterministic,
        seed=seed,
        baseline=application.baseline_policy,
        progress=False,
    )
    return {
        "return": run.certificate.return_.mean,
        "met": run.certificate.verdict == "met",
        "costs": [cost.mean for cost in run.certificate.costs.values()],
        "baseline_return": run.comparison.second.return_.mean,
        "baseline_met": run.comparison.second.verdict == "met",
    }


def get_title(task):
    return task.replace("_", " ").capitalize() + (" (held out)" if task in HELD_OUT_TASKS else "")


def format_row(title, steps, results):
    runs = [result for result in results if result]
    cells = [title, f"{steps // 1000}k", len(runs)]
    for prefix in ("", "baseline_"):
        if runs and f"{prefix}return" in runs[0]:
            returns = format_mean_and_range([run[f"{prefix}return"] for run in runs])
            cells += [returns, sum(run[f"{prefix}met"] for run in runs)]
        else:
            cells += ["" if prefix else "not measured", ""]
    return cells


def figures(bench):
    rows, seeds = [], get_seeds(SEED_COUNT)
    for task, steps in STEPS.items():
        title = get_title(task)
        rows.append(
            format_row(title, steps, bench.each(train_against_controller, [(task, x) for x in seeds]))
        )
        if longer_steps := DETERMINISTIC_STEPS.get(task):
            results = bench.each(train_against_controller, [(task, x, True, longer_steps) for x in seeds])
            rows.append(format_row(f"{title}, `deterministic=True`", longer_steps, results))
    results = bench.each(summarize_run, [(CHEETAH, seed, CHEETAH_STEPS) for seed in seeds])
    rows.append(format_row("HalfCheetah", CHEETAH_STEPS, results))
    return format_table(["Task", "Steps", "Seeds", "Return", "Met", "Controller's return", "Met"], rows)
