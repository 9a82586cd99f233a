"""The state of CPI from samples between two tests, which a run directory stores."""

from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from surefoot.evaluation.certificate import Comparison

#: "screened" means that the pilot predicted too little power, so that no test was run.
type AttemptOutcome = Literal["accepted", "rejected", "screened"]


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    """The best candidate of one round, as estimated against the current policy.

    Attributes:
        steps: The run's environment steps at the end of the attempt.
        chooser_steps: Those of them that the chooser took.
        candidate: The chooser's name for it.
        mixture_weight: α.
        outcome: What became of it.
        pair_count: The pairs of episodes behind the estimates.
        gain: The estimated difference in return.
        gain_standard_error: Its standard error.
        costs: The candidate's estimate of each limited quantity.
        required_budget_ratio: The factor by which the test would have to grow to accept it, if the estimates
            are right. None if no size would.
    """

    steps: int = msgspec.field(name="steps")
    chooser_steps: int = msgspec.field(name="chooser_steps")
    candidate: str = msgspec.field(name="candidate")
    mixture_weight: float = msgspec.field(name="alpha")
    outcome: AttemptOutcome = msgspec.field(name="outcome")
    pair_count: int = msgspec.field(name="pairs")
    gain: float = msgspec.field(name="gain")
    gain_standard_error: float = msgspec.field(name="gain_standard_error")
    costs: dict[str, float] = msgspec.field(name="costs")
    required_budget_ratio: float | None = msgspec.field(name="required_budget_ratio")


class SamplingCounters(msgspec.Struct, kw_only=True):
    """What a run has spent. A resumed run continues from it, so δ and the budgets cover every attempt.

    Attributes:
        remaining_delta: The error probability that no test has used.
        round_steps: The nominal size of the next round.
        scheduled_steps: The sum of the nominal sizes of the finished rounds.
        stream_count: The streams of random numbers that have been used.
        test_count: The tests that have used a part of δ.
        step_count: The environment steps, including the chooser's.
        sample_count: The restarts, including the chooser's.
        chooser_steps: The chooser's environment steps.
        attempts: One for each round that had a candidate.
    """

    remaining_delta: float = msgspec.field(name="remaining_delta")
    round_steps: int = msgspec.field(name="round_steps")
    scheduled_steps: int = msgspec.field(name="scheduled_steps", default=0)
    stream_count: int = msgspec.field(name="streams", default=0)
    test_count: int = msgspec.field(name="tests", default=0)
    step_count: int = msgspec.field(name="steps", default=0)
    sample_count: int = msgspec.field(name="samples", default=0)
    chooser_steps: int = msgspec.field(name="chooser_steps", default=0)
    attempts: list[Attempt] = msgspec.field(name="attempts", default_factory=list)


class UsageCounts(Protocol):
    step_count: int
    sample_count: int


class SamplingState:
    """The counters, and what the last update certified.

    Attributes:
        is_feasible: Whether the current policy is certified to meet the limits.
        is_recovering: Whether an earlier policy was shown to violate them, and none since to meet them.
        write_counters: Stores the counters.
    """

    def __init__(self, counters: SamplingCounters, simulator: UsageCounts) -> None:
        self.counters, self.is_feasible, self.is_recovering = counters, False, False
        self._simulator = simulator
        self.write_counters: Callable[[], None] = lambda: None
        simulator.step_count, simulator.sample_count = counters.step_count, counters.sample_count

    def record_update(self, comparison: Comparison) -> None:
        self.is_feasible = comparison.first.verdict == "met"
        was_violated = self.is_recovering or comparison.second.verdict == "violated"
        self.is_recovering = was_violated and not self.is_feasible

    def update_counters(self) -> None:
        self.counters.step_count = self._simulator.step_count
        self.counters.sample_count = self._simulator.sample_count

    def save(self) -> None:
        self.update_counters()
        self.write_counters()

    def spend_delta(self, fraction: float) -> float:
        """Return `fraction` of the remaining δ for one test.

        The fraction depends only on earlier samples and the parts sum to at most δ, so the union bound holds.
        It is saved before the test starts, as the test may be killed.
        """
        alpha = fraction * self.counters.remaining_delta
        self.counters.remaining_delta -= alpha
        self.counters.test_count += 1
        self.save()
        return alpha

    def allocate_stream(self) -> int:
        """Return the index of a stream of random numbers that nothing has used. `save` records it."""
        self.counters.stream_count += 1
        return self.counters.stream_count
