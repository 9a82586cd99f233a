"""Executing a sweep's jobs: in local processes, or on an executor."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

import loky

from surefoot.api.jobs import (
    Job,
    JobContext,
    JobRunner,
    TransferFailed,
    describe_failure,
    remove_user_objects,
    run_job,
)
from surefoot.core.atomic_io import open_atomic
from surefoot.core.text import escape_control_characters
from surefoot.envs.processes import ProcessState, capture_process_state
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.storage.file_names import CERTIFICATE_FILE, CONFIG_FILE

_LOCAL_EXECUTORS = (ThreadPoolExecutor, ProcessPoolExecutor, loky.ProcessPoolExecutor)

logger = logging.getLogger(__name__)

type ResultHandler = Callable[[Job, str | None], None]  # takes a finished job and its error message


def run_in_processes(
    jobs: list[Job], processes: int | None, record_result: ResultHandler, state: ProcessState
) -> None:
    """Each run has a process of its own, so that a crash affects no other run.

    `state` must have been captured before any environment was made.
    """
    if not jobs:
        return
    try:
        runner = JobRunner(JobContext.create(jobs[0], state, is_remote=False))
        runner.verify_environment()
    except TransferFailed as error:
        _run_in_this_process(jobs, record_result, error)
        return
    # The first process to use an accelerator takes most of its memory.
    with ThreadPoolExecutor(processes or (1 if is_on_accelerator() else loky.cpu_count())) as threads:
        try:
            _record_results({threads.submit(runner.run, job): job for job in jobs}, record_result)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            runner.close()


def run_on_executor(
    jobs: list[Job], executor: Executor, record_result: ResultHandler, state: ProcessState
) -> None:
    """Each run's files are sent with its job and returned with its result, so no shared disk is needed.

    A job whose environment cannot be reproduced by its worker runs in this process if `executor` is local,
    and otherwise fails. `state` is as for `run_in_processes`.
    """
    if not jobs:
        return
    is_remote = not isinstance(executor, _LOCAL_EXECUTORS)

    def handle_transfer_failure(affected_jobs: list[Job], error: TransferFailed) -> None:
        if not is_remote:
            _run_in_this_process(affected_jobs, record_result, error)
            return
        for job in affected_jobs:
            record_result(
                job, f"{error} Pass the settings in env_kwargs, or sweep without executor= or --cluster."
            )

    try:
        context = JobContext.create(jobs[0], state, is_remote)
    except TransferFailed as error:
        handle_transfer_failure(jobs, error)
        return
    futures = {
        executor.submit(_run_on_worker, remove_user_objects(job), _read_files(job.directory), context): job
        for job in jobs
    }
    untransferred_jobs, transfer_failure = [], None
    try:
        for future in as_completed(futures):
            job = futures.pop(future)
            if isinstance(failure := future.exception(), TransferFailed):
                untransferred_jobs.append(job)
                transfer_failure = failure
                continue
            files, message = ({}, describe_failure(failure)) if failure else future.result()
            _write_files(job.directory, files)
            record_result(job, message)
    finally:
        for future in futures:
            future.cancel()
    if transfer_failure:
        handle_transfer_failure(untransferred_jobs, transfer_failure)


def _record_results(futures: dict[Future[None], Job], record_result: ResultHandler) -> None:
    for future in as_completed(futures):
        failure = future.exception()
        record_result(futures[future], describe_failure(failure) if failure else None)


def _run_in_this_process(jobs: list[Job], record_result: ResultHandler, reason: TransferFailed) -> None:
    logger.warning(
        "Running the sweep in this process, one run at a time. %s", escape_control_characters(str(reason))
    )
    for job in jobs:
        record_result(job, _get_failure_message(run_job, job))


def _run_on_worker(
    job: Job, files: dict[str, bytes], context: JobContext
) -> tuple[dict[str, bytes], str | None]:
    """Run `job` in a child process, as an executor's worker is shared by jobs and keeps their state."""
    # The child needs the ids that the worker's own start-up code registered too.
    env_specs = capture_process_state().env_specs | context.state.env_specs
    runner = JobRunner(
        dataclasses.replace(context, state=dataclasses.replace(context.state, env_specs=env_specs))
    )
    runner.verify_environment()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory, "run")
        _write_files(run_directory, files)
        message = _get_failure_message(runner.run, job._replace(directory=run_directory))
        return _read_files(run_directory), message


def _get_failure_message(run: Callable[[Job], None], job: Job) -> str | None:
    """Call `run(job)`, and return the description of its exception, or None if it succeeds."""
    try:
        run(job)
    except Exception as failure:
        return describe_failure(failure)
    return None


def _read_files(directory: Path) -> dict[str, bytes]:
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _write_files(directory: Path, files: dict[str, bytes]) -> None:
    """The config is written first and the certificate last, as they mark a run as begun and as finished."""
    for name in sorted(
        files,
        key=lambda name: (name != CONFIG_FILE, name == CERTIFICATE_FILE, name.startswith("checkpoints")),
    ):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(directory / name, "wb") as file:
            file.write(files[name])
