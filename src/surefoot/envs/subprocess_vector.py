"""A vector environment whose copies are divided between this process and worker processes."""

import contextlib
import dataclasses
import functools
import itertools
import os
import random
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from loky.backend import get_context

from surefoot.core.errors import RunFailed, SurefootError
from surefoot.core.random_generators import get_global_generators, preserve_states
from surefoot.envs.base import EnvSpec, ObservationBatch, VectorStepResult
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.traces import (
    OTHER_SEED,
    Trace,
    TraceStep,
    create_trace_spec,
)
from surefoot.envs.failures import FailureTracker
from surefoot.envs.instance import EnvInstance
from surefoot.envs.processes import ProcessState, kill_process, start_process
from surefoot.envs.sync_vector import InProcessVectorEnv, VectorEnvOptions
from surefoot.envs.watchdog import GRACE_SECONDS

_SHUTDOWN_SECONDS = 2.0
_TIMEOUT_EXIT_CODE = 124


class SubprocessVectorEnv:
    """Divides `count` copies among `worker_count` workers and, if `use_this_process`, this process.

    A worker that dies or hangs is replaced, and the episodes of its copies count as failed.
    """

    def __init__(
        self,
        instance: EnvInstance,
        process_state: ProcessState,
        env_spec: EnvSpec,
        options: VectorEnvOptions,
        count: int,
        worker_count: int,
        use_this_process: bool = True,
    ) -> None:
        assert instance.make is not None
        self.env_count, self._instance, self._env_spec, self._options = count, instance, env_spec, options
        boundaries = (
            np.linspace(0, count, min(worker_count + use_this_process, count) + 1).astype(int).tolist()
        )
        self._slices = [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
        self._workers: list[_Worker] = []
        self._local: InProcessVectorEnv | None = None
        self._failures = FailureTracker(len(self._slices))
        self._step_count = 0  # since a worker last died
        self.failed: list[int] = []  # the copies that failed in the last `step_envs`
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.close)
            for env_slice in self._slices[use_this_process:]:
                job = _Job(instance.make, env_slice, env_spec, options)
                self._workers.append(_Worker(job, process_state))
            if use_this_process:
                copies = [EnvInstance.create(instance.make) for _ in range(1, boundaries[1])]
                self._local = InProcessVectorEnv([instance, *copies], env_spec, options, owned=copies)
            for worker in self._workers:
                worker.receive(call_count=None)
            cleanup.pop_all()

    def require_reference_behavior(self, reference: Trace) -> None:
        """Raise unless each worker reproduces `reference` while the other processes step their own copies.

        That fails for state that a worker did not inherit, and for a file or server that all instances share.
        """
        env_spec = create_trace_spec(self._env_spec)
        recorder = TraceRecorder(self._instance, env_spec, self._options, len(reference.steps))
        local_steps = recorder.iterate(OTHER_SEED, action_seed=1)
        traces: list[list[TraceStep]] = [[] for _ in self._workers]
        with preserve_states(get_global_generators()):
            for _ in reference.steps:
                for worker in self._workers:
                    worker.send("advance_trace")
                for worker, steps in zip(self._workers, traces, strict=True):
                    steps.append(worker.receive())
                next(local_steps)
        for steps in traces:
            if not reference.matches(Trace(list(itertools.takewhile(lambda x: not x.failed, steps)), False)):
                raise RunFailed(
                    f"{env_spec.name} behaves differently in a worker, as when its instances share a file or "
                    "it has state that cannot be copied. Pass its settings in env_kwargs, or set workers=0."
                )

    def reset(self, seeds: list[int]) -> ObservationBatch:
        self._seed_stream = random.Random(sum(seeds))
        self._observations = _concatenate_observations(self._call_all("reset", seeds, self._retry_reset))
        return self._observations

    def step(self, actions: np.ndarray) -> VectorStepResult:
        results: list[VectorStepResult] = self._call_all("step", actions, self._fail_episodes)
        self._reset_failure_counts(results)
        self._step_count += 1

        def join_indices(field: str) -> list[int]:
            pairs = zip(self._slices, results, strict=True)
            return [
                env_slice.start + index for env_slice, result in pairs for index in getattr(result, field)
            ]

        self._observations = _concatenate_observations([result.observations for result in results])
        return VectorStepResult(
            observations=self._observations,
            signals=np.concatenate([result.signals for result in results]),
            terminated=join_indices("terminated"),
            truncated=join_indices("truncated"),
            reset_indices=[],
            final_obs=np.concatenate([result.final_obs for result in results]),
            failed=join_indices("failed"),
        )

    def step_envs(
        self, indices: Sequence[int], actions: np.ndarray
    ) -> tuple[np.ndarray, list[int], list[int]]:
        """`indices` must be sorted."""
        results = self._call_subsets(np.asarray(indices), actions)
        self._step_count += 1
        terminated, truncated, self.failed = (
            [start + index for start, result in results for index in getattr(result, field)]
            for field in ("terminated", "truncated", "failed")
        )
        return np.concatenate([result.signals for _, result in results]), terminated, truncated

    def reset_envs(self, indices: Sequence[int]) -> None:
        self._call_subsets(np.sort(indices), None)

    def get_observations(self) -> ObservationBatch:
        return self._observations

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        if self._local:
            self._local.close()

    def _call_all(self, method: str, arguments: Any, recover: Callable[[_Worker], Any]) -> list[Any]:
        for worker in self._workers:
            worker.send(method, arguments[worker.env_slice])
        results = [getattr(self._local, method)(arguments[self._slices[0]])] if self._local else []
        for worker in self._workers:
            try:
                results.append(worker.receive())
            except _WorkerDied as error:
                self._replace(worker, error)
                results.append(recover(worker))
        return results

    def _call_subsets(
        self, indices: np.ndarray, actions: np.ndarray | None
    ) -> list[tuple[int, VectorStepResult]]:
        """Step the copies `indices`, or reset them. Return each process's first index and its result."""
        requests = []
        for env_slice in self._slices:
            rows = slice(*np.searchsorted(indices, [env_slice.start, env_slice.stop]))
            local_indices = (indices[rows] - env_slice.start).tolist()
            requests.append((local_indices, None if actions is None else actions[rows]))
        worker_requests = [*zip(self._workers, requests[-len(self._workers) :], strict=False)]
        for worker, request in worker_requests:
            worker.send("advance_subset", *request)
        results = [_advance_subset(self._local, *requests[0])] if self._local else []
        for worker, (local_indices, _) in worker_requests:
            try:
                results.append(worker.receive())
            except _WorkerDied as error:
                self._replace(worker, error)
                result = self._fail_episodes(worker)
                signals = result.signals[: len(local_indices)]
                results.append(
                    result._replace(signals=signals, truncated=local_indices, failed=local_indices)
                )
        self._reset_failure_counts(results)
        self._observations = _concatenate_observations([result.observations for result in results])
        return [(env_slice.start, result) for env_slice, result in zip(self._slices, results, strict=True)]

    def _reset_failure_counts(self, results: list[VectorStepResult]) -> None:
        for process_index, result in enumerate(results):
            if result.terminated or len(result.truncated) > len(result.failed):
                self._failures.counts[process_index] = 0

    def _replace(self, worker: _Worker, error: _WorkerDied) -> None:
        step_count, self._step_count = self._step_count, 0
        self._failures.record(self._slices.index(worker.env_slice), error, worker.label, step_count)
        worker.restart()

    def _retry_reset(self, worker: _Worker) -> ObservationBatch:
        while True:
            copy_count = worker.env_slice.stop - worker.env_slice.start
            worker.send("reset", [self._seed_stream.getrandbits(31) for _ in range(copy_count)])
            try:
                return worker.receive()
            except _WorkerDied as error:
                self._replace(worker, error)

    def _fail_episodes(self, worker: _Worker) -> VectorStepResult:
        final_obs = self._observations.obs[worker.env_slice]
        indices, signals = (
            list(range(len(final_obs))),
            np.zeros((len(final_obs), len(self._env_spec.signals.labels))),
        )
        return VectorStepResult(self._retry_reset(worker), signals, [], indices, [], final_obs, indices)


class _WorkerDied(RunFailed):
    pass


@dataclasses.dataclass(frozen=True)
class _Job:
    make: Callable[[], Any]
    env_slice: slice
    env_spec: EnvSpec
    options: VectorEnvOptions


class _Worker:
    def __init__(self, job: _Job, state: ProcessState) -> None:
        self._job, self._state, self.env_slice = job, state, job.env_slice
        first, last = job.env_slice.start, job.env_slice.stop - 1
        self.label = f"The worker for environments {first} to {last} of {job.env_spec.name}"
        self._start()

    def restart(self) -> None:
        self.stop()
        self._start()
        self.receive(call_count=None)

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports the death
            self._connection.send((method, arguments))

    def receive(self, call_count: int | None = 3) -> Any:
        """Wait for a reply to a request that calls each copy up to `call_count` times, or without a limit."""
        timeout, copy_count = self._job.options.step_timeout, self.env_slice.stop - self.env_slice.start
        try:
            # A worker times its own calls, except one that holds the interpreter lock.
            if (
                timeout
                and call_count
                and not self._connection.poll(call_count * copy_count * timeout + 3 * GRACE_SECONDS)
            ):
                kill_process(self._process)
                raise _WorkerDied(f"no result within step_timeout={timeout:g} s")
            reply = self._connection.recv()
        except EOFError, OSError:
            self._process.join(_SHUTDOWN_SECONDS)
            code = self._process.exitcode
            cause = (
                "no result within step_timeout"
                if code == _TIMEOUT_EXIT_CODE
                else f"it died with exit code {code}"
            )
            raise _WorkerDied(cause) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        self._connection.close()
        self._process.join(_SHUTDOWN_SECONDS)
        kill_process(self._process)

    def _start(self) -> None:
        self._connection, child_connection = get_context("loky").Pipe()
        try:
            with child_connection:
                self._process = start_process(_serve, (child_connection, self._job), self._state)
        except Exception as error:
            name = self._job.env_spec.name
            raise RunFailed(f"{name} cannot be sent to a worker ({error}). Set workers=0.") from error


def _serve(connection: Connection, job: _Job) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process to handle
    try:
        instances = [EnvInstance.create(job.make) for _ in range(job.env_slice.start, job.env_slice.stop)]
        vector_env = InProcessVectorEnv(
            instances,
            job.env_spec,
            dataclasses.replace(job.options, generator_offset=job.env_slice.start),
            owned=instances,
            first_index=job.env_slice.start,
            on_unresponsive=lambda: os._exit(_TIMEOUT_EXIT_CODE),
        )
        trace_steps = _iterate_reference_trace(instances[0], job)
        handlers: dict[str, Callable[..., object]] = {
            "reset": vector_env.reset,
            "step": vector_env.step,
            "advance_subset": functools.partial(_advance_subset, vector_env),
            "advance_trace": lambda: next(trace_steps),
        }
        with contextlib.closing(vector_env):
            connection.send(None)
            while True:
                method, arguments = connection.recv()
                connection.send(handlers[method](*arguments))
    except Exception as error:
        reply = (
            error if isinstance(error, SurefootError) else RunFailed(f"A worker could not start: {error!r}")
        )
        reply.add_note(traceback.format_exc())
        with contextlib.suppress(OSError):  # the usual way out: the main process has closed the pipe
            connection.send(reply)


def _advance_subset(
    vector_env: InProcessVectorEnv, indices: list[int], actions: np.ndarray | None
) -> VectorStepResult:
    """Step the copies `indices` without autoreset or, if there are no `actions`, reset them."""
    if actions is None:
        vector_env.reset_envs(indices)
        indices, actions = [], np.zeros(0)
    signals, terminated, truncated = vector_env.step_envs(indices, actions)
    observations = vector_env.get_observations()
    return VectorStepResult(
        observations, signals, terminated, truncated, [], observations.obs[:0], vector_env.failed
    )


def _iterate_reference_trace(instance: EnvInstance, job: _Job) -> Iterator[TraceStep]:
    yield from (
        TraceRecorder(instance, create_trace_spec(job.env_spec), job.options, max_steps=0).warm_up().iterate()
    )


def _concatenate_observations(batches: Sequence[ObservationBatch]) -> ObservationBatch:
    obs, masks, raw = zip(*batches, strict=True)
    all_masks = None if masks[0] is None else np.concatenate(masks)
    return ObservationBatch(np.concatenate(obs), all_masks, raw[0] and [one for own in raw for one in own])
