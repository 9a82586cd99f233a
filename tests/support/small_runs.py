"""Settings for tests of a run's plumbing. Runs that use them share their compiled programs."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import surefoot as sf
from surefoot.api.jobs import JobRunner

SMALL_ALGORITHM = sf.CPO(hidden_sizes=(4,), critic_hidden_sizes=(4,), replay=False)
SMALL_SHAPE = {"algorithm": SMALL_ALGORITHM, "batch_size": 400, "num_envs": 4}
SMALL_RUN = SMALL_SHAPE | {"steps": 800}
# `SMALL_SHAPE` on the command line.
SMALL_ARGUMENTS = [
    f"--set={setting}"
    for setting in [
        "batch_size=400",
        "num_envs=4",
        "hidden_sizes=[4]",
        "critic_hidden_sizes=[4]",
        "replay=false",
    ]
]


def sweep_in_thread(env, limits, **options):
    """Sweep on an executor, without the child processes that test_sweep_processes.py covers."""

    def call_in_thread(runner, function, job):
        return function(runner._context.restore_job(job))

    with ThreadPoolExecutor(1) as executor, mock.patch.object(JobRunner, "_call_in_child", call_in_thread):
        return sf.sweep(env, limits, executor=executor, **SMALL_RUN | options)
