"""Checks of whether an episode depends on those before it, and of the period of such a sequence."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from surefoot.envs.conformance.period import MIN_EPISODES, find_period, find_recurrence
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.state import Variable, are_equal, read_values
from surefoot.envs.conformance.traces import (
    OPTIONAL_CHECK_SECONDS,
    REFERENCE_SEED,
    SHORT_TRACE_STEPS,
    Trace,
    record_trace,
)
from surefoot.envs.failures import RepeatedFailure

# Numbers of resets between repeats of the reference episode, for data that changes only by the season.
_RESET_SKIPS = (3, 9, 27, 81, 243)
# Most simulators move on at a reset, and show their position within this many steps.
_PERIOD_PROBE_STEPS = 2
# The search for a period in whole episodes may always take this many times the length of a full trace.
_PERIOD_BUDGET_RATIO = 20
# The data may show under some actions only, so this many sequences of them are tried.
_ACTION_SEQUENCE_COUNT = 8


def check_sequence(
    recorder: TraceRecorder, reference: Trace, carried: list[Variable], is_random: bool, result: Conformance
) -> None:
    """Update `result.is_repeatable`, and set the requirements where the episodes form a sequence.

    Args:
        recorder: Of the instance to check.
        reference: Its first trace.
        carried: The variables that survive a reset and that an episode reads.
        is_random: Whether another seed gave another trace.
        result: Receives the findings.
    """
    name = recorder.env_spec.name
    with contextlib.suppress(RepeatedFailure):
        if result.is_repeatable and _is_restarted_by_seed(recorder, is_random, result):
            result.is_repeatable = result.seed_every_reset = False
            recorder = recorder.with_options(seed_every_reset=False)
            recorder.vector_env.reset([REFERENCE_SEED])
        result.is_repeatable = result.is_repeatable and _repeats_after_resets(recorder, reference, result)
    if result.is_repeatable and not carried:
        return
    period = None
    with contextlib.suppress(RepeatedFailure):
        period = _PeriodSearch(recorder, len(reference.steps), result).run(carried)
    if result.is_repeatable:
        result.carries_state = True
        keys = ", ".join(f"`{variable.key}`" for variable in carried if isinstance(variable.key, str))
        result.report(
            "episodes",
            f"{name} reads state that survives a reset{f' ({keys})' * bool(keys)}, with no effect so far.",
            "An evaluation runs consecutive episodes of one instance, and its certificate is of those.",
        )
        return
    result.requirements = dataclasses.replace(result.requirements, is_sequence=True, period=period)
    if period:
        observed = f"The episodes of {name} follow a fixed sequence that repeats after {period:,}."
        result.report("episodes", observed, "An evaluation covers whole cycles of it.")
    else:
        result.report(
            "episodes",
            f"A seed and the actions do not determine an episode of {name}.",
            "An evaluation runs consecutive episodes of one instance, and its certificate is of those.",
        )


def _is_restarted_by_seed(seeded: TraceRecorder, is_random: bool, result: Conformance) -> bool:
    """Detect a walk through data that a seed restarts, so that seeded resets see only its start."""
    recorder, traces, states = seeded.with_options(seed_every_reset=False), [], []
    recorder.vector_env.reset([REFERENCE_SEED])
    recorder.vector_env.reset_envs([0])
    for _ in range(2):
        steps, generator_states = recorder.start_episode(None)
        traces.append(record_trace(steps, SHORT_TRACE_STEPS, min_steps=0))
        states.append(generator_states)
    # Different states explain different traces: the simulator derives new generators at each reset.
    if traces[0].matches(traces[1], result.has_stateful_reward) or states[0] != states[1]:
        return False

    def run_episode() -> str:
        return recorder.record(None, _PERIOD_PROBE_STEPS, min_steps=0).compute_digest(
            result.has_stateful_reward
        )

    return not is_random or find_period(run_episode, min_episodes=1).period is not None


def _repeats_after_resets(recorder: TraceRecorder, reference: Trace, result: Conformance) -> bool:
    deadline = time.monotonic() + OPTIONAL_CHECK_SECONDS
    for skip_count in _RESET_SKIPS:
        recorder.vector_env.skip_episodes(0, skip_count)
        if not recorder.record().matches(reference, result.has_stateful_reward):
            return False
        if time.monotonic() > deadline:
            break
    return True


class _PeriodSearch:
    """Looks for a cycle in the carried variables and, failing that, in the digests of the episodes."""

    def __init__(self, recorder: TraceRecorder, trace_length: int, result: Conformance) -> None:
        self._recorder, self._result, self._action_seed = recorder, result, 0
        self._seed = REFERENCE_SEED if result.seed_every_reset else None
        self._trace_length = trace_length

    def run(self, carried: list[Variable]) -> int | None:
        """Return the period, and set `supports_random_access`. Any variation clears `is_repeatable`."""
        result, max_steps = self._result, self._recorder.max_steps
        if period := self._find_state_period([x for x in carried if not isinstance(x.get(), Iterator)]):
            result.is_repeatable = False
            return period
        self._action_seed = next(filter(self._varies_under, range(_ACTION_SEQUENCE_COUNT)), 0)
        period, varied = find_period(lambda: self._digest_episode(_PERIOD_PROBE_STEPS))
        if period:
            digest = self._digest_episode(max_steps)
            self._recorder.vector_env.skip_episodes(0, period - 1)
            result.supports_random_access = digest == self._digest_episode(max_steps)
        if not result.supports_random_access:
            period, varied_in_full = find_period(
                lambda: self._digest_episode(max_steps), self._count_affordable_episodes()
            )
            varied |= varied_in_full
        result.is_repeatable &= not varied
        return period

    def _find_state_period(self, variables: list[Variable]) -> int | None:
        env = self._recorder.instance.env

        def find_cycle(advance: Callable[[], object], min_count: int) -> int | None:
            def is_back_at_start() -> bool:
                advance()
                return self._recorder.instance.env is not env or are_equal(read_values(variables), start)

            advance()
            start = read_values(variables)
            count = find_recurrence(is_back_at_start, min_count)
            return count if self._recorder.instance.env is env else None  # a rebuilt one has other variables

        if not variables:
            return None
        period = find_cycle(lambda: self._recorder.vector_env.skip_episodes(0, 1), MIN_EPISODES)
        if period == 1:  # steps move the state on, and resets do not
            period = find_cycle(
                lambda: self._digest_episode(self._recorder.max_steps), self._count_affordable_episodes()
            )
        else:
            self._result.supports_random_access = period is not None
        return period if period != 1 else None

    def _count_affordable_episodes(self) -> int:
        """Return how many whole episodes a search may always take. Their length may have grown."""
        max_steps = self._recorder.max_steps
        length = max(self._trace_length, len(self._recorder.record(self._seed, max_steps, min_steps=0).steps))
        return min(MIN_EPISODES, _PERIOD_BUDGET_RATIO * max_steps // max(length, 1))

    def _varies_under(self, action_seed: int) -> bool:
        self._action_seed = action_seed
        return len({self._digest_episode(_PERIOD_PROBE_STEPS) for _ in range(3)}) > 1

    def _digest_episode(self, max_steps: int) -> str:
        trace = self._recorder.record(self._seed, max_steps, min_steps=0, action_seed=self._action_seed)
        return trace.compute_digest(self._result.has_stateful_reward)
