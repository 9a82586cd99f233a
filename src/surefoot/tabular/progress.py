"""Progress lines and interruption for long solves."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field

#: The seconds before the first line, and between lines.
PROGRESS_INTERVAL = 3.0


@dataclass
class _Display:
    start_time: float = field(default_factory=time.monotonic)
    print_time: float = field(default_factory=time.monotonic)
    fields: dict[str, str] = field(default_factory=dict)


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def show_progress(is_enabled: bool) -> Iterator[None]:
    """Within the block, `report_progress` prints to standard error if `is_enabled`."""
    with _display.set(_Display() if is_enabled else None):
        yield


def report_progress(**fields: float) -> None:
    """Update the displayed `fields`, and print all of them if a line is due."""
    if display := _display.get():
        display.fields |= {name.replace("_", " "): f"{value:.6g}" for name, value in fields.items()}
        if (now := time.monotonic()) >= display.print_time + PROGRESS_INTERVAL:
            display.print_time = now
            parts = [f"solving for {now - display.start_time:.0f} s", *map(" ".join, display.fields.items())]
            print(", ".join(parts), file=sys.stderr, flush=True)


def call_interruptibly[R](function: Callable[[], R]) -> R:
    """Run a long native call on a daemon thread, so that this thread still handles Ctrl-C and progress."""
    future: Future[R] = Future()

    def store_result() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=store_result, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(PROGRESS_INTERVAL / 10)
        report_progress()
    return future.result()
