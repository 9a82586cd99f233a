"""The period of a simulator that walks through a data set, one episode after another."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

MAX_EPISODES = 50_000
# A year of days, and enough of the next to recognise it.
MIN_EPISODES = 400
# Beyond its minimum, a search goes on for this much CPU time: longer if it sees variety, as of real data.
_EXTRA_SECONDS, _EXTRA_SECONDS_IF_VARIED = 0.25, 1.5
# For a simulator that waits instead of computing.
_MAX_WALL_CLOCK_SECONDS = 10.0
_DISTINCT_EPISODES_TO_CONFIRM, _REPEATS_TO_CONFIRM = 16, 3


class PeriodSearchResult(NamedTuple):
    period: int | None
    varied: bool  # whether any two episodes differed


def find_period(run_episode: Callable[[], str], min_episodes: int = MIN_EPISODES) -> PeriodSearchResult:
    """Find the least period of the digests from `run_episode`, by the Knuth-Morris-Pratt prefix function.

    A period is confirmed at once when 16 distinct episodes have recurred in order. With fewer distinct
    episodes it must have repeated three times by the end of the search.
    """
    digests, border_lengths = [run_episode()], [0]
    distinct, confirming_length, has_time_left = set(digests), MAX_EPISODES, _start_timer()
    while len(digests) < MAX_EPISODES:
        is_varied = len(distinct) >= _DISTINCT_EPISODES_TO_CONFIRM
        min_count = min_episodes * (1 if is_varied or len(distinct) == 1 else _REPEATS_TO_CONFIRM)
        if len(digests) >= min_count and not has_time_left(
            _EXTRA_SECONDS_IF_VARIED if is_varied else _EXTRA_SECONDS
        ):
            break
        digest, border = run_episode(), border_lengths[-1]
        while border and digests[border] != digest:
            border = border_lengths[border - 1]
        border_lengths.append(border + (digests[border] == digest))
        digests.append(digest)
        distinct.add(digest)
        if len(distinct) == _DISTINCT_EPISODES_TO_CONFIRM:
            confirming_length = min(confirming_length, len(digests))
        if border_lengths[-1] >= confirming_length:
            return PeriodSearchResult(len(digests) - border_lengths[-1], varied=True)
    period = len(digests) - border_lengths[-1]
    is_confirmed = period > 1 and len(digests) >= _REPEATS_TO_CONFIRM * period
    return PeriodSearchResult(period if is_confirmed else None, varied=len(distinct) > 1)


def find_recurrence(advance: Callable[[], bool], min_count: int) -> int | None:
    """Return how many calls it takes for `advance` to report that the state is back at its start."""
    has_time_left = _start_timer()
    for count in itertools.count(1):
        if advance():
            return count
        if count >= MAX_EPISODES or (count >= min_count and not has_time_left(_EXTRA_SECONDS_IF_VARIED)):
            break
    return None


def _start_timer() -> Callable[[float], bool]:
    cpu_start, wall_start = time.thread_time(), time.monotonic()
    return lambda seconds: (
        time.thread_time() - cpu_start < seconds and time.monotonic() - wall_start < _MAX_WALL_CLOCK_SECONDS
    )
