"""The training runs that several sections share."""

import json
import shutil
from pathlib import Path

import numpy as np

import surefoot as sf
from benchmarks.applications import battery
from benchmarks.harness import FIRST_SEED, get_option, make_slug, measure_command
from tests.support.finite_models import build_garnet
from tests.support.solved_envs import Furnace, ServerQueue

GOAL, CIRCLE, STEPS = "SafetyPointGoal1-v0", "SafetyPointCircle1-v0", 10**7


def get_task_title(task):
    return task.removeprefix("Safety").removesuffix("-v0").removesuffix("Velocity-v1")


def get_problem(task):
    """The environment, its limits, and its exact optimum where that is known."""
    if task == "Battery":
        return f"{battery.__file__}:Battery", battery.LIMITS, battery.OPTIMUM
    if task == "Queue":
        return ServerQueue, {"energy": sf.Limit(0.8, "step")}, ServerQueue.optimum(0.8)
    if task == "Furnace":
        return Furnace, {"crack": sf.Limit(0.1, "probability")}, Furnace.optimum(0.1)
    if task.endswith(" states"):
        states = int(task.split()[0])
        model = sf.FiniteCMDP(*build_garnet(states, FIRST_SEED + states), discount=0.9, start=0)
        limits = {name: 0.9 * cost for name, cost in sf.solve(model).costs.items()}
        return model, limits, sf.solve(model, limits).value
    return task, None, None


def get_run_directory(task, seed, steps=STEPS, algorithm="cpo"):
    return Path(get_option("folder"), "runs", make_slug(task, seed, steps, algorithm))


def train_or_resume(task, seed, steps=STEPS, algorithm="cpo"):
    """Train with default settings, or resume the run if it exists."""
    (env, limits, _), directory = get_problem(task), get_run_directory(task, seed, steps, algorithm)
    if any(directory.glob("checkpoints/*.safetensors")):
        return sf.resume(directory, env=None if isinstance(env, str) else env, progress=False)
    shutil.rmtree(directory, ignore_errors=True)
    return sf.train(env, limits, algorithm, steps=steps, seed=seed, out=directory, progress=False)


def summarize_run(task, seed, steps=STEPS, algorithm="cpo"):
    run = train_or_resume(task, seed, steps, algorithm)
    certificate = run.certificate
    relative_violations = [
        sum(max((line["costs"][name] or 0) / limit.value - 1, 0) for name, limit in run.limits.items())
        for line in run.metrics
    ]
    return {
        "return": certificate.return_.mean,
        "costs": [cost.mean for cost in certificate.costs.values()],
        "limits": [cost.limit for cost in certificate.costs.values()],
        "met": certificate.verdict == "met",
        "optimum": get_problem(task)[2],
        "excess": np.mean(relative_violations),
        "seconds": run.metrics[-1]["seconds"],
    }


def time_train_command(task, seed, steps):
    """Time `surefoot train`, including start-up and compilation."""
    (env, limits, _), directory = get_problem(task), get_run_directory(task, seed, steps)
    shutil.rmtree(directory, ignore_errors=True)
    options = [f"--limit={name}={value}" for name, value in (limits or {}).items()]
    usage = measure_command(
        "train", env, *options, "--steps", steps, "--seed", seed, "--out", directory, "--quiet"
    )
    return usage | {"certificate": json.loads((directory / "certificate.json").read_text())}


def format_mean_and_range(values, digits=3):
    low, mean, high = (
        f"{x:,.0f}" if abs(x) >= 100 else f"{x:#.{digits}g}"
        for x in (min(values), np.mean(values), max(values))
    )
    return f"{mean} ({low} to {high})" if len(values) > 1 else mean


def format_result_cells(runs):
    """The cells for seeds, return, highest cost and verdicts."""
    if not (runs := [run for run in runs if run]):
        return ["0", "not measured", "", ""]
    max_costs = np.max([run["costs"] for run in runs], axis=0)
    return [
        len(runs),
        format_mean_and_range([run["return"] for run in runs]),
        " and ".join(f"{cost:.3g}" for cost in max_costs),
        sum(run["met"] for run in runs),
    ]


def measure_rows(bench, rows):
    """For each (task, number of seeds, *further arguments), its runs."""
    cases = [(task, FIRST_SEED + index, *rest) for task, count, *rest in rows for index in range(count)]
    results = iter(bench.each(summarize_run, cases))
    return [[next(results) for _ in range(count)] for _, count, *_ in rows]
