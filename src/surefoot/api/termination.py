"""Turning SIGTERM into an exception, so that a run writes a checkpoint before it exits."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import jax
import numpy as np
from jax.experimental import multihost_utils

from surefoot.training.callbacks import Callback, Metrics, TrainingSnapshot

type SignalHandler = Callable[[int, FrameType | None], object]


class TerminationCallback(Callback):
    """Calls `handler` on SIGTERM. Joined hosts call it together, between two updates."""

    def __init__(self, handler: SignalHandler) -> None:
        self._handler, self._is_deferred, self._is_requested = handler, False, False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self._is_requested = self._is_deferred
        if not self._is_deferred:
            self._handler(signal_number, frame)

    @contextlib.contextmanager
    def defer_across_hosts(self) -> Iterator[None]:
        """A host that stopped alone would leave the others blocked in a collective operation."""
        self._is_deferred = jax.process_count() > 1
        try:
            yield
        finally:
            self._is_deferred = False

    def after_commit(self, snapshot: TrainingSnapshot, metrics: Metrics) -> bool:
        if self._is_deferred and multihost_utils.process_allgather(np.array(self._is_requested)).any():
            self._is_requested = False
            self._handler(signal.SIGTERM, None)
        return False


@contextlib.contextmanager
def handle_termination(writes_checkpoints: bool) -> Iterator[TerminationCallback]:
    """Install the handler. `jax.distributed` replaces Python's with a native one that ignores the signal."""
    previous = signal.getsignal(signal.SIGTERM)
    handler = TerminationCallback(previous if callable(previous) else _exit_process)
    is_needed = (writes_checkpoints or jax.process_count() > 1) and previous not in (None, signal.SIG_IGN)
    if not is_needed or threading.current_thread() is not threading.main_thread():
        yield handler
        return
    signal.signal(signal.SIGTERM, handler)
    try:
        yield handler
    finally:
        signal.signal(signal.SIGTERM, previous)


def _exit_process(signal_number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + signal_number)
