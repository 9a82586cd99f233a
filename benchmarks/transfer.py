"""Policies trained on the built-in tasks, evaluated in Safety-Gymnasium itself."""

import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks import physics
from benchmarks.harness import FIRST_SEED, format_table, get_option
from benchmarks.runs import GOAL, STEPS, get_task_title, train_or_resume

STEPS_BY_TASK = {GOAL: STEPS} | physics.STEPS_BY_TASK
EPISODE_COUNT, NUM_ENVS = 100, 20


def evaluate_in_reference(task, policy):
    """Return each episode's return and cost, (episodes, 2). The environments run in the peer's Python."""
    server, totals = Path(__file__).with_name("peers") / "safety_gymnasium_server.py", []
    command = [get_option("peer"), server, task, str(NUM_ENVS), str(EPISODE_COUNT // NUM_ENVS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            message = json.loads(line)
            if "obs" in message:
                print(json.dumps(policy.act(message["obs"]).tolist()), file=process.stdin, flush=True)
            else:
                totals += message["totals"]
    return np.array(totals)


def compare_with_reference(task):
    """For the return and the cost: our mean, the reference's, and the standard error of their difference."""
    run = train_or_resume(task, FIRST_SEED, STEPS_BY_TASK[task])
    reference, certificate = evaluate_in_reference(task, run.policy), run.certificate
    standard_errors = reference.std(axis=0, ddof=1) * np.sqrt(1 / len(reference) + 1 / certificate.episodes)
    return np.column_stack(
        [[certificate.return_.mean, certificate.costs["cost"].mean], reference.mean(axis=0), standard_errors]
    )


def figures(bench):
    get_option("peer")
    results = zip(
        STEPS_BY_TASK, bench.each(compare_with_reference, [(task,) for task in STEPS_BY_TASK]), strict=True
    )
    return format_table(
        ["Task", "Our return", "Real", "Standard error", "Our cost", "Real", "Standard error"],
        [
            [get_task_title(task), *(f"{x:,.2f}" for x in np.ravel(result))]
            for task, result in results
            if result
        ],
    )
