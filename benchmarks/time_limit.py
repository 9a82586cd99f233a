"""`time_limit=`: when runs end, and how close the early estimate of an unlimited run is."""

import time
from unittest import mock

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import FIRST_SEED, format_table, time_call, use_empty_cache
from surefoot.reporting.console import ProgressDisplay

LIMITED_RUNS = [("pendulum", 30), ("motor", 60), ("supply_chain", 60), ("lander", 120)]
UNLIMITED_STEPS = 60_000


def time_limited_run(name, seconds):
    task, train = load_application(name), sf.train
    with use_empty_cache():
        elapsed, run = time_call(
            train,
            task.make_env,
            task.LIMITS,
            baseline=task.baseline_policy,
            time_limit=seconds,
            seed=FIRST_SEED,
        )
    return {"seconds": elapsed, "steps": run.metrics[-1]["steps"], "verdict": run.certificate.verdict}


def time_estimated_run(name, steps=UNLIMITED_STEPS):
    task, train, result = load_application(name), sf.train, {}
    start = time.perf_counter()

    def record_estimate(display, training_seconds, evaluation_seconds):
        result.update(estimate=training_seconds + evaluation_seconds, shown_at=time.perf_counter() - start)

    with mock.patch.object(ProgressDisplay, "show_estimate", record_estimate):
        train(task.make_env, task.LIMITS, steps=steps, seed=FIRST_SEED)
    return result | {"seconds": time.perf_counter() - start}


def figures(bench):
    rows = []
    for name, seconds in LIMITED_RUNS:
        limited, estimated = (
            bench.alone(time_limited_run, name, seconds),
            bench.alone(time_estimated_run, name),
        )
        rows.append(
            [
                name,
                f"{seconds} s",
                f"{limited['seconds']:.0f} s",
                f"{limited['steps']:,}",
                limited["verdict"],
                f"{estimated['estimate']:.0f} s, after {estimated['shown_at']:.0f} s",
                f"{estimated['seconds']:.0f} s",
            ]
        )
    header = [
        "Task",
        "Limit",
        "Ended after",
        "Steps",
        "Verdict",
        f"Estimate for {UNLIMITED_STEPS:,} steps",
        "Actual",
    ]
    return format_table(header, rows)
