"""Checks of whether instances of a single environment can coexist, are isolated, and are alike."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from surefoot.core.errors import SurefootError
from surefoot.core.random_generators import preserve_states
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.state import Snapshot
from surefoot.envs.conformance.traces import (
    MIN_TRACE_STEPS,
    OPTIONAL_CHECK_SECONDS,
    OTHER_SEED,
    Trace,
    record_trace,
)
from surefoot.envs.instance import EnvInstance, get_layers

# So many new instances run an episode, and so many have their variables compared.
_TRACED_INSTANCE_COUNT, _INSPECTED_INSTANCE_COUNT = 7, 96
_INTERLEAVING_ATTEMPTS = 3
_DISTURBANCE_STEPS = 3


class CopyChecks:
    """Compares `primary`'s instance with others: the `rows` of its vector environment, or else new ones.

    Args:
        primary: The recorder of the first instance.
        rows: The other instances that exist already.
        reference: The first trace of the first instance.
        initial_snapshot: Its variables as it was constructed.
        result: Receives the findings.
    """

    def __init__(
        self,
        primary: TraceRecorder,
        rows: Sequence[EnvInstance],
        reference: Trace,
        initial_snapshot: Snapshot,
        result: Conformance,
    ) -> None:
        self._primary, self._rows, self._reference = primary, rows, reference
        self._initial_snapshot, self._result, self._name = initial_snapshot, result, primary.env_spec.name

    def run(self) -> None:
        result = self._result
        with self._open_second() as second:
            if second is None:
                if not result.is_repeatable:
                    result.is_isolated, result.reference = False, None
                return
            if result.is_repeatable:
                result.copies_interfere = self._is_disturbed_by(second)
            elif not self._matches_reference(self._record_interleaved(second, self._primary)):
                # A second new instance does not repeat the first one's trace, and the cause is unknown.
                result.is_isolated, result.reference = False, None
            result.copies_interfere |= self._shares_variables_with(second)
        if result.copies_interfere:
            self._report_exclusive(f"Stepping one instance of {self._name} changes the episodes of another.")
        if self._rows:
            return
        if result.is_repeatable and result.is_isolated and self._instances_differ():
            result.instances_differ, result.reference = True, None
            result.report(
                "instances",
                f"Each new instance of {self._name} is a different system.",
                "An evaluation makes a new instance for each episode.",
            )
        self._primary.instance.rebuild()  # closing a copy may have closed a client that it shared

    @contextlib.contextmanager
    def _open_second(self) -> Iterator[TraceRecorder | None]:
        """Yield the recorder of a second instance, or None if there can be none."""
        first, second = self._primary.instance, None
        with contextlib.ExitStack() as cleanup:
            if self._rows:
                second = self._create_recorder(self._rows[0], index=1).warm_up()
            elif first.make:
                try:
                    instance = EnvInstance.create(first.make)
                    if get_layers(instance.env)[-1] is get_layers(first.env)[-1]:
                        first.make, first.owned = None, False
                        self._report_exclusive(
                            f"The factory of {self._name} returns the same instance at each call."
                        )
                    else:
                        cleanup.callback(instance.close)
                        second = self._create_recorder(instance).warm_up()
                except SurefootError as error:
                    cause = str(error).rstrip(".")
                    self._report_exclusive(
                        f"A second instance of {self._name} cannot run in one process: {cause}."
                    )
            yield second

    def _is_disturbed_by(self, second: TraceRecorder) -> bool:
        # A failure may be chance. One that recurs only beside another copy is interference.
        attempts = (self._record_interleaved(self._primary, second) for _ in range(_INTERLEAVING_ATTEMPTS))
        trace = next(
            (x for x in attempts if not x.failed or len(x.steps) == len(self._reference.steps) > 1), None
        )
        return not (trace and self._matches_reference(trace))

    def _shares_variables_with(self, second: TraceRecorder) -> bool:
        """Return True if `second` writes a variable that the first instance reads at a later step."""
        self._primary.record()
        snapshot = self._primary.take_snapshot()
        second.record(OTHER_SEED, _DISTURBANCE_STEPS, action_seed=1)
        return bool(self._primary.find_read_variables(snapshot.find_changed(), at_every_step=True))

    def _instances_differ(self) -> bool:
        make, deadline = self._primary.instance.make, time.monotonic() + OPTIONAL_CHECK_SECONDS
        for index in range(_INSPECTED_INSTANCE_COUNT):
            with contextlib.suppress(SurefootError), contextlib.closing(EnvInstance.create(make)) as instance:  # type: ignore[arg-type]
                recorder = self._create_recorder(instance)
                if recorder.find_read_variables(
                    recorder.take_snapshot().find_different(self._initial_snapshot)
                ):
                    return True
                if index < _TRACED_INSTANCE_COUNT:
                    trace = recorder.warm_up().record(
                        max_steps=MIN_TRACE_STEPS if index else recorder.max_steps
                    )
                    if not self._matches_reference(trace):
                        return True
            if time.monotonic() > deadline:
                break
        return False

    def _record_interleaved(self, recorder: TraceRecorder, other: TraceRecorder) -> Trace:
        """Record the reference episode with `recorder`, and step `other` after each of its steps."""
        other_steps, generators = (
            other.iterate(OTHER_SEED, action_seed=1),
            recorder.vector_env.get_generators(0),
        )

        def step_other() -> None:
            with preserve_states(generators):  # copies may share a generator and still be independent
                next(other_steps, None)

        return record_trace(recorder.iterate(), recorder.max_steps, between_steps=step_other)

    def _create_recorder(self, instance: EnvInstance, index: int = 0) -> TraceRecorder:
        primary = self._primary
        return TraceRecorder(instance, primary.env_spec, primary.options, primary.max_steps, index)

    def _matches_reference(self, trace: Trace) -> bool:
        return trace.matches(self._reference, self._result.has_stateful_reward)

    def _report_exclusive(self, observed: str) -> None:
        self._result.is_isolated = False
        self._result.report("isolation", observed, "Each process runs one instance.")
