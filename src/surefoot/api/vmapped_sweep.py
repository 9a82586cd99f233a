"""Executing a sweep's jobs together, with the updates of a compiled environment under `jax.vmap`."""

import contextlib
import dataclasses
from collections.abc import Hashable

from surefoot.api.active_run import ActiveRun
from surefoot.api.environments import open_env
from surefoot.api.executors import ResultHandler
from surefoot.api.jobs import Job, describe_failure, open_job
from surefoot.core.errors import BadInput
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.jax_utils.runtime import configure_jax
from surefoot.training.lockstep import advance_loops

MAX_VMAP_GROUP_SIZE = 64
MAX_VMAP_GROUP_STEPS = 4_000_000_000  # summed over its runs; bounds memory, as batch size grows with steps


def can_vmap_jobs(jobs: list[Job], together: bool | None) -> bool:
    if together is False:
        return False
    configure_jax()
    if not (together or is_on_accelerator()):
        return False
    first = jobs[0]
    with contextlib.closing(
        open_env(first.definition.env, first.definition.env_kwargs, first.definition.scenarios)
    ) as factory:
        is_eligible = factory.jax_env is not None and first.callables.is_empty and first.start_policy is None
    # Batched runs wait for each other, so none could keep to a time limit of its own.
    is_eligible = is_eligible and not any(job.definition.run_config.time_limit for job in jobs)
    if together and not is_eligible:
        raise BadInput(
            "together=True needs a compiled environment, with no cost=, reward=, network=, start_policy=, "
            "baseline= or time_limit=."
        )
    return is_eligible


def run_in_vmap_groups(jobs: list[Job], record_result: ResultHandler) -> None:
    """Runs that differ only in their seeds and the values of their limits share compiled programs."""
    groups: dict[Hashable, list[Job]] = {}
    for job in jobs:
        limit_structure = tuple(
            dataclasses.replace(limit, value=0) for limit in job.definition.limits.values()
        )
        groups.setdefault(
            (
                job.definition.algorithm,
                dataclasses.replace(job.definition.run_config, seed=0),
                limit_structure,
            ),
            [],
        ).append(job)
    for group in groups.values():
        size = min(max(MAX_VMAP_GROUP_STEPS // group[0].definition.run_config.steps, 1), MAX_VMAP_GROUP_SIZE)
        for start in range(0, len(group), size):
            _run_together(group[start : start + size], record_result)


def _run_together(jobs: list[Job], record_result: ResultHandler) -> None:
    """Start every run, advance them all, and then finish each. A run that fails does not stop the others."""
    with contextlib.ExitStack() as all_scopes:
        started = []
        for job in reversed(jobs):  # their contexts nest, so the last to start is the first to finish
            scope = all_scopes.enter_context(contextlib.ExitStack())
            try:
                started.append((job, scope, scope.enter_context(open_job(job))))
            except Exception as failure:
                record_result(job, describe_failure(failure))
        advance_loops([run.setup.loop for _, _, run in started if isinstance(run, ActiveRun)])
        while started:
            job, scope, run = started.pop()
            try:
                with scope:
                    if isinstance(run, ActiveRun):
                        run.finish()
            except Exception as failure:
                record_result(job, describe_failure(failure))
            else:
                record_result(job, None)
