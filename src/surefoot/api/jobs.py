"""One run of a sweep, and its child process, whose environment is verified against the parent's."""

import contextlib
import dataclasses
import pickle
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from surefoot.api.active_run import ActiveRun
from surefoot.api.fingerprints import compute_fingerprints
from surefoot.api.resume import open_resumed_run
from surefoot.api.run import Run, StartPolicy, UserCallables
from surefoot.api.train import open_new_run
from surefoot.core.errors import RunFailed, SurefootError
from surefoot.envs.processes import ProcessState, kill_process, reseed_global_generators, start_process
from surefoot.jax_utils.runtime import JaxOptions, get_jax_options, set_jax_options
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.file_names import CONFIG_FILE
from surefoot.tasks.registry import find_task

EXIT_TIMEOUT_SECONDS = 10


class Job(NamedTuple):
    directory: Path
    definition: RunDefinition
    callables: UserCallables
    start_policy: StartPolicy | None


def open_job(job: Job) -> contextlib.AbstractContextManager[ActiveRun | Run]:
    """Start the run in this process, or resume it if its directory exists."""
    definition, callables = job.definition, job.callables
    if not (job.directory / CONFIG_FILE).exists():
        return open_new_run(definition, callables, job.start_policy, job.directory, progress=False)
    overrides = {
        "env": definition.env,
        "env_kwargs": definition.env_kwargs,
        "scenarios": definition.scenarios,
        "start_policy": job.start_policy,
    } | {name: getattr(callables, name) for name in ("cost", "reward", "network", "baseline")}
    return open_resumed_run(job.directory, overrides, callables)


def run_job(job: Job) -> None:
    with open_job(job) as run:
        if isinstance(run, ActiveRun):
            run.finish()


def describe_failure(failure: BaseException) -> str:
    return str(failure) if isinstance(failure, SurefootError) else f"{type(failure).__name__}: {failure}"


def remove_user_objects(job: Job) -> Job:
    """Return `job` without the objects in `JobContext`, so that unpickling it imports no user code."""
    return Job(
        job.directory,
        dataclasses.replace(job.definition, env=None, env_kwargs={}, scenarios={}),
        UserCallables(),
        None,
    )


class TransferFailed(RunFailed):
    """The environment cannot be reproduced in another process."""


@dataclasses.dataclass(frozen=True)
class JobContext:
    """What all the jobs of a sweep share, in a form that can be sent to any process or machine."""

    state: ProcessState
    jax_options: JaxOptions
    user_objects: bytes  # the pickle of (env, env_kwargs, scenarios, callables, start_policy)
    reference_job: Job | None = None  # whose environment is compared; None where there is no need
    fingerprint: str | None = None  # of `reference_job` in the parent process

    @staticmethod
    def create(job: Job, state: ProcessState, is_remote: bool) -> JobContext:
        """Raises TransferFailed if the user's objects in `job` cannot be pickled."""
        # Pickled before an instance is made, as a script's classes are pickled with their current globals.
        try:
            pickled = cloudpickle.dumps(
                (
                    job.definition.env,
                    job.definition.env_kwargs,
                    job.definition.scenarios,
                    job.callables,
                    job.start_policy,
                )
            )
        except Exception as error:
            raise TransferFailed(f"The sweep's arguments cannot be pickled ({error}).") from error
        context = JobContext(state, get_jax_options(portable_only=is_remote), pickled)
        if find_task(job.definition.env) and job.callables.is_empty and job.start_policy is None:
            return context
        try:
            fingerprint = _get_fingerprint(job)
        except SurefootError:  # each run reports what is wrong with the environment
            return context
        return dataclasses.replace(context, reference_job=remove_user_objects(job), fingerprint=fingerprint)

    def restore_job(self, job: Job) -> Job:
        """The inverse of `remove_user_objects`."""
        env, env_kwargs, scenarios, callables, start_policy = pickle.loads(self.user_objects)
        definition = dataclasses.replace(job.definition, env=env, env_kwargs=env_kwargs, scenarios=scenarios)
        return Job(job.directory, definition, callables, start_policy)


class JobRunner:
    """Runs each job in a fresh child process, from any number of threads. `close` kills those that remain."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._processes: set[BaseProcess] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def verify_environment(self) -> None:
        """Raise TransferFailed unless the environment behaves in a child as it does in the parent."""
        if self._context.reference_job is None:
            return
        try:
            fingerprint = self._call_in_child(_get_fingerprint, self._context.reference_job)
        except RunFailed as error:
            raise TransferFailed(f"The environment fails in another process ({error}).") from error
        if fingerprint != self._context.fingerprint:
            raise TransferFailed(
                "The environment behaves differently in another process, as when a script patches a function "
                "or changes an installed package after importing it."
            )

    def run(self, job: Job) -> None:
        """Raises RunFailed if the run fails or its process dies."""
        self._call_in_child(run_job, remove_user_objects(job))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                kill_process(process)

    def _call_in_child[T](self, function: Callable[[Job], T], job: Job) -> T:
        reader, writer = Pipe(duplex=False)
        context = dataclasses.replace(self._context, state=ProcessState())  # start_process sends the state
        with reader:
            with self._lock, writer:
                if self._is_closed:
                    raise RunFailed("The sweep was stopped.")
                process = start_process(_run_child, (writer, function, job, context), self._context.state)
                self._processes.add(process)
            try:
                result, error = _receive_reply(reader, process)
                process.join(EXIT_TIMEOUT_SECONDS)
            finally:
                with self._lock:
                    kill_process(process)
                    self._processes.discard(process)
        if error is not None:
            raise RunFailed(error)
        return result


def _receive_reply(reader: Connection, process: BaseProcess) -> tuple[Any, str | None]:
    # End-of-file alone is not enough: a program that the simulator started may hold the pipe open.
    with contextlib.suppress(EOFError, OSError):
        while process.is_alive() and not reader.poll(1):
            pass
        if reader.poll():
            return reader.recv()
    process.join(EXIT_TIMEOUT_SECONDS)
    return None, f"The run's process terminated unexpectedly with exit code {process.exitcode}."


def _run_child(
    connection: Connection, function: Callable[[Job], object], job: Job, context: JobContext
) -> None:
    try:
        set_jax_options(context.jax_options)
        job = context.restore_job(job)
        reseed_global_generators()
        connection.send((function(job), None))
    except BaseException as failure:
        connection.send((None, describe_failure(failure)))


def _get_fingerprint(job: Job) -> str:
    """Return the fingerprint of the environment's behavior or, if that is not reproducible, of its code."""
    fingerprints = compute_fingerprints(job.definition, job.callables)
    return fingerprints.get("behavior") or fingerprints["code"]
