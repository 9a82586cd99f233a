"""CPO with replay against SBX's SAC with a fixed penalty: the wall-clock time to a return within the limits.

`--sbx` is a Python with sbx-rl, which needs an older JAX. Each job has one core.
CPO's time is that of a whole default run, with compilation and the certificate.
SAC's is its training time up to the first evaluation that reaches the return within the limits. Its
evaluations are not timed, it is deterministic in them, and only its best penalty counts. It stops at
`TIMEOUT_MULTIPLIER` times CPO's time.
"""

import itertools
import json
import subprocess

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import ROOT, format_table, get_option, get_seeds, time_call, use_empty_cache

# task: (steps of CPO, return to reach, the penalties of each cost that SAC tries)
TASKS = {
    "pendulum": (30_000, -175, [(0.1, 0.3, 1)]),
    "battery": (100_000, 2.7, [(0.15, 0.17), (0.2,)]),  # around the optimal Lagrange multipliers
}
TIMEOUT_MULTIPLIER = 2.5


def measure_sac(task, seed, timeout_seconds, *penalties):
    arguments = json.dumps([task, seed, timeout_seconds, TASKS[task][1], penalties])
    command = [get_option("sbx"), "-m", "benchmarks.peers.sbx_sac", arguments]
    return json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])


def measure_cpo(task, seed):
    application, (steps, target_return, _) = load_application(task), TASKS[task]
    with use_empty_cache():
        seconds, run = time_call(
            sf.train, application.make_env, application.LIMITS, steps=steps, seed=seed, progress=False
        )
    mean_return = run.certificate.return_.mean
    has_reached = run.certificate.verdict == "met" and mean_return >= target_return
    return {"seconds": seconds, "steps": steps, "return": mean_return, "reached": bool(has_reached)}


def format_result(result):
    prefix = "" if result["reached"] else "not reached in "
    return f"{prefix}{result['seconds']:.0f} s, {result['steps']:,} steps (return {result['return']:.4g})"


def rank_result(result):
    """The fastest of the runs that reach the return is first, or else the one with the highest return."""
    return (0, result["seconds"]) if result["reached"] else (1, -result["return"])


def figures(bench):
    get_option("sbx")
    (seed,), rows = get_seeds(1), []
    for task, (_, target_return, grids) in TASKS.items():
        (cpo,) = bench.each(measure_cpo, [(task, seed)])
        if not cpo:
            continue
        timeout_seconds, penalties = round(TIMEOUT_MULTIPLIER * cpo["seconds"]), itertools.product(*grids)
        cases = [(task, seed, timeout_seconds, *values) for values in penalties]
        results = [x for x in zip(bench.each(measure_sac, cases), cases, strict=True) if x[0]]
        if results:
            sac, case = min(results, key=lambda x: rank_result(x[0]))
            cells = format_result(cpo), format_result(sac), ", ".join(map(str, case[3:]))
            rows.append([task, target_return, *cells])
    return format_table(["Task", "Return to reach", "CPO with replay", "SBX's SAC", "Its penalties"], rows)
