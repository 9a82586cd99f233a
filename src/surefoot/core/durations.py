"""Durations as text, such as `10m` or `1h30m`, and the time from which a time limit counts."""

import contextlib
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar

from surefoot.core.errors import BadInput

_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
_NUMBER = r"(?:\d{1,12}(?:\.\d*)?|\.\d+)"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_start_time: ContextVar[float | None] = ContextVar("start_time", default=None)


@contextlib.contextmanager
def start_clock() -> Iterator[None]:
    """Count the time limit of a run in this context from now, so that it covers a command's imports."""
    token = _start_time.set(time.perf_counter())
    try:
        yield
    finally:
        _start_time.reset(token)


def get_start_time() -> float:
    """Return the `time.perf_counter()` of the enclosing `start_clock`, or else the current one."""
    start_time = _start_time.get()
    return time.perf_counter() if start_time is None else start_time


def parse_duration(name: str, text: str) -> float:
    """Return the seconds in `text`: a number of seconds, or numbers with the units s, m, h and d."""
    normalized = text.strip().lower()
    if re.fullmatch(_NUMBER, normalized):
        return float(normalized)
    terms = _TERM.findall(normalized)
    if not terms or _TERM.sub("", normalized) or any(unit not in _UNIT_SECONDS for _, unit in terms):
        raise BadInput(
            f"Cannot read {name}={text!r}. Write seconds, or a duration such as 90s, 10m or 1h30m."
        )
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which it is at least 2, as befits an estimate."""
    for unit, unit_seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
        if (count := seconds / unit_seconds) >= 2:
            return f"{count:.2g} {unit}" if count < 10 else f"{count:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
