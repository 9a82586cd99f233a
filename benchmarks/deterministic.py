"""`deterministic=True` against the sampling runs of the application suite, as gains over a random policy."""

import contextlib

import numpy as np

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import FIRST_SEED, format_table, get_seeds
from benchmarks.suite import SEED_COUNT, STEPS, get_title, train_against_controller

RANDOM_EPISODE_COUNT = 100


def measure_random_return(name):
    task = load_application(name)
    with contextlib.closing(task.make_env()) as env:
        space = env.action_space
    space.seed(FIRST_SEED)
    actions, rng = [space.sample() for _ in range(10_000)], np.random.default_rng(FIRST_SEED)
    return sf.certify(
        lambda obs: actions[rng.integers(len(actions))],
        task.make_env,
        {},
        episodes=RANDOM_EPISODE_COUNT,
        seed=FIRST_SEED,
    ).return_.mean


def figures(bench):
    rows, seeds = [], get_seeds(SEED_COUNT)
    random_returns = bench.each(measure_random_return, [(name,) for name in STEPS])
    for name, random_return in zip(STEPS, random_returns, strict=True):
        groups = [
            bench.each(train_against_controller, [(name, seed, *mode) for seed in seeds])
            for mode in ((), (True,))
        ]
        pairs = [pair for pair in zip(*groups, strict=True) if all(pair)]
        if random_return is None or not pairs:
            rows.append([get_title(name), 0, "not measured", *[""] * 5])
            continue
        groups = list(zip(*pairs, strict=True))
        sampling, deterministic = (np.mean([run["return"] for run in runs]) for runs in groups)
        rows.append([
            get_title(name), len(pairs), *(f"{x:.4g}" for x in (random_return, sampling, deterministic)),
            f"{(deterministic - random_return) / (sampling - random_return):.1%}",
            *(sum(run["met"] for run in runs) for runs in groups),
        ])  # fmt: skip
    header = ["Task", "Seeds", "Random", "Sampling", "Deterministic", "Gain kept"]
    return format_table([*header, "Sampling met", "Deterministic met"], rows)
