"""Detection and interruption of a call to a simulator that does not return."""

import ctypes
import functools
import logging
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

DEFAULT_TIMEOUT_SECONDS = 600.0
WARNING_SECONDS = 30.0
# After this long, an interruption that had no effect is taken to be stuck in native code.
GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.1
# Ignored by default and rarely used by programs. It also interrupts a blocking system call.
_INTERRUPT_SIGNAL = getattr(signal, "SIGURG", None)

logger = logging.getLogger(__name__)
_active: dict[int, Watchdog] = {}  # by thread id


class StepTimeout(BaseException):
    """Raised inside a call that exceeded its timeout. A simulator's `except Exception` does not catch it."""


class Watchdog:
    """Times the calls in a `with` block. The caller sets `index` before each call to another copy.

    Args:
        name: The environment's name, for messages.
        timeout: Seconds after which `StepTimeout` is raised in the call, or None for the default.
        on_unresponsive: Called from the monitor thread if the call ignores the interruption.
    """

    def __init__(
        self, name: str, timeout: float | None, on_unresponsive: Callable[[], object] | None = None
    ) -> None:
        self.timeout, self.index = timeout or DEFAULT_TIMEOUT_SECONDS, 0
        self._name, self._on_unresponsive = name, on_unresponsive
        self._block_count, self._observed_call, self._call_start = 0, (0, 0), 0.0
        self._interrupted_at: float | None = None
        self._logged_messages: set[str] = set()
        _start_monitor()
        if _INTERRUPT_SIGNAL and threading.current_thread() is threading.main_thread():
            signal.signal(_INTERRUPT_SIGNAL, _raise_timeout)

    def __enter__(self) -> Watchdog:
        self._block_count += 1
        _active[threading.get_ident()] = self
        return self

    def __exit__(self, *exception: object) -> None:
        _active.pop(threading.get_ident(), None)

    @property
    def is_expired(self) -> bool:
        return self._interrupted_at is not None and self._observed_call == (self._block_count, self.index)

    def poll(self, thread_id: int) -> None:
        """Warn about, interrupt or give up on the current call, according to how long it has run."""
        now, call = time.monotonic(), (self._block_count, self.index)
        if call != self._observed_call:
            self._observed_call, self._call_start, self._interrupted_at = call, now, None
        elif self._interrupted_at is not None:
            if now - self._interrupted_at > GRACE_SECONDS:
                if self._on_unresponsive:
                    self._on_unresponsive()
                self._log_once(
                    f"{self._name} is stuck in native code and cannot be interrupted in this process. With "
                    "step_timeout= set, it runs in worker processes, which can be replaced."
                )
        elif now - self._call_start > self.timeout:
            self._interrupted_at = now
            _interrupt(thread_id)
        elif now - self._call_start > WARNING_SECONDS:
            self._log_once(
                f"A call to {self._name} has not returned for {WARNING_SECONDS:g} s. It counts as a failure "
                f"after step_timeout={self.timeout:g} s."
            )

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.warning("%s", message)


@functools.cache
def _start_monitor() -> None:
    def monitor() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for thread_id, watchdog in _active.copy().items():
                watchdog.poll(thread_id)

    threading.Thread(target=monitor, name="surefoot-watchdog", daemon=True).start()


def _interrupt(thread_id: int) -> None:
    if _INTERRUPT_SIGNAL and thread_id == threading.main_thread().ident:
        signal.pthread_kill(thread_id, _INTERRUPT_SIGNAL)
    else:  # only the main thread handles signals
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(StepTimeout))


def _raise_timeout(signal_number: int, frame: FrameType | None) -> None:
    if (watchdog := _active.get(threading.get_ident())) and watchdog.is_expired:
        raise StepTimeout(f"no result within step_timeout={watchdog.timeout:g} s")
