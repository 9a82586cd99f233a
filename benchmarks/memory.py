"""Policies with memory on partially observed tasks, beside full observation and RecurrentPPO."""

import importlib.util
import subprocess
import time

import numpy as np

import surefoot as sf
from benchmarks.harness import (
    FIRST_SEED,
    ROOT,
    Unavailable,
    format_table,
    get_option,
    get_seeds,
    use_empty_cache,
)
from benchmarks.memory_tasks import TASKS, make_task

SEED_COUNT, RANDOM_EPISODE_COUNT = 3, 200
VARIANTS = {
    "full": "Full observation",
    "none": "No memory",
    "history": "`history=4`",
    "recurrent": "Recurrent",
}
#: RecurrentPPO's speed is constant, and it is too slow to train for the whole budget.
PEER_STEPS = 10_000


def train_variant(name, variant, seed):
    (limits, steps), start = TASKS[name], time.process_time()
    with use_empty_cache():
        run = sf.train(
            make_task,
            limits,
            sf.CPO(replay=False, recurrent=variant == "recurrent"),
            env_kwargs={"name": name, "is_fully_observed": variant == "full"},
            history=4 if variant == "history" else None,
            steps=steps,
            seed=seed,
            workers=0,
        )
    certificate, speed = run.certificate, steps / (time.process_time() - start)
    return {"return": certificate.return_.mean, "met": certificate.verdict == "met", "speed": speed}


def train_peer(name, seed):
    command = [get_option("peer"), "-m", "benchmarks.peers.recurrent_ppo", name, str(PEER_STEPS), str(seed)]
    return float(subprocess.check_output(command, cwd=ROOT))


def measure_random_return(name):
    env, total = make_task(name), 0.0
    env.action_space.seed(FIRST_SEED)
    for seed in get_seeds(RANDOM_EPISODE_COUNT):
        env.reset(seed=seed)
        has_ended = False
        while not has_ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, has_ended = total + float(reward), terminated or truncated
    return total / RANDOM_EPISODE_COUNT


def measure_row(bench, name):
    """Return the task's cells. That of a skipped measurement is empty."""
    limits, steps = TASKS[name]
    (random_return,) = bench.each(measure_random_return, [(name,)])
    (peer_speed,) = bench.each(train_peer, [(name, FIRST_SEED)])
    runs = {
        variant: [
            *filter(None, bench.each(train_variant, [(name, variant, x) for x in get_seeds(SEED_COUNT)]))
        ]
        for variant in VARIANTS
    }

    def compute_mean(variant, key):
        return np.mean([run[key] for run in runs[variant]] or np.nan)

    returns = np.array([random_return, *(compute_mean(variant, "return") for variant in VARIANTS)], float)
    gain = (compute_mean("recurrent", "return") - returns[0]) / (compute_mean("full", "return") - returns[0])
    met_count, seed_count = sum(run["met"] for run in runs["recurrent"]), len(runs["recurrent"])
    return [
        f"{name}, {steps:,} steps",
        seed_count,
        *(format_value(value, ".0f" if abs(value) >= 100 else ".3g") for value in returns),
        format_value(gain, ".0%"),
        met_count if limits else "no limit",
        *(
            format_value(speed, ",.0f")
            for speed in (compute_mean("recurrent", "speed"), peer_speed or np.nan)
        ),
    ]


def format_value(value, format_spec):
    return "" if np.isnan(value) else format(value, format_spec)


def figures(bench):
    get_option("peer")
    if not importlib.util.find_spec("popgym"):
        raise Unavailable("the package popgym")
    header = ["Task", "Seeds", "Random", *VARIANTS.values(), "Recurrent: fraction of the full gain", "Met"]
    return format_table([*header, "Steps/s", "RecurrentPPO's"], [measure_row(bench, name) for name in TASKS])
