"""The time in which a default run on gymnax's Pendulum-v1 reaches the final return of Rejax's PPO.

`--rejax` is a Python with Rejax, which needs an older JAX. This Python needs gymnax. Each side is timed in a
new process with an empty compilation cache, from before its imports. Neither side's evaluation is timed.
"""

import json
import statistics
import subprocess
import time

import surefoot as sf
from benchmarks.harness import ROOT, format_table, get_option, get_seeds, use_empty_cache

ENV, SEED_COUNT, FINAL_EPISODES = "gymnax:Pendulum-v1", 3, 10_000
WINDOW_SIZE = 2  # a run stops once the mean return of this many batches reaches the target


def measure_rejax(seed):
    command = [get_option("rejax"), "-m", "benchmarks.peers.rejax_ppo", str(seed)]
    with use_empty_cache():
        return json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])


def measure_surefoot(seed, target_return):
    start, updates = time.perf_counter(), []

    def has_reached_target(metrics):
        times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time()}
        updates.append(times | {"steps": metrics["steps"], "return": metrics["return"]})
        returns = [update["return"] for update in updates[-WINDOW_SIZE:]]
        return None not in returns and statistics.fmean(returns) >= target_return

    with use_empty_cache():
        run = sf.train(ENV, seed=seed, callback=has_reached_target, progress=False)
        final_return = sf.certify(run, limits={}, episodes=FINAL_EPISODES).return_.mean
    return updates[-1] | {"return": final_return, "updates": updates}


def format_cells(result):
    return [f"{result['seconds']:.1f} s", f"{result['steps']:,}", f"{result['return']:.0f}"]


def figures(bench):
    get_option("rejax")
    seeds, rows = get_seeds(SEED_COUNT), []
    peer_results = [bench.alone(measure_rejax, seed) for seed in seeds]
    target_return = round(statistics.fmean(result["return"] for result in peer_results), 1)
    for seed, peer in zip(seeds, peer_results, strict=True):
        own = bench.alone(measure_surefoot, seed, target_return)
        ratio = f"{peer['seconds'] / own['seconds']:.2f}" if own["return"] >= target_return else "not reached"
        rows.append([seed, *format_cells(peer), *format_cells(own), ratio])
    header = ["Seed", "Rejax's PPO", "Steps", "Return", f"Surefoot, to {target_return}", "Steps", "Return"]
    return format_table([*header, "Rejax / Surefoot"], rows)
