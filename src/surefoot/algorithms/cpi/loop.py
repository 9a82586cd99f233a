"""The main loop of CPI, and the update rule of Theorem 4.4. The package's docstring defines the symbols."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

from surefoot.algorithms.cpi.result import Ending, HistoryRecord, PolicyMetrics, UpdateKind
from surefoot.core.errors import BadInput
from surefoot.core.validation import (
    NonNegativeInt,
    OpenUnitFloat,
    PositiveFloat,
    PositiveInt,
    ValidatedConfig,
)

if TYPE_CHECKING:
    from surefoot.evaluation.certificate import Comparison

#: The factor by which the default schedule multiplies ε each time the stopping test passes.
EPSILON_DECAY = 0.5
#: A cap on R/ε, so that its square does not overflow.
MAX_RANGE_TO_EPSILON_RATIO = 1e150
#: The seconds between checkpoints of rule="theorem", which can make thousands of updates a second.
THEOREM_CHECKPOINT_INTERVAL = 1.0

#: A user's function from a policy and a candidate to the policy advantage 𝔸, trusted to be within ε/3.
type AdvantageEstimator[P] = Callable[[P, P], float]


@dataclass(frozen=True, kw_only=True)
class CPIConfig(ValidatedConfig):
    """The scalar arguments of `surefoot.cpi`, which documents them."""

    epsilon: PositiveFloat | None = None
    delta: OpenUnitFloat = 0.05
    rule: Literal["fast", "theorem"] = "fast"
    reward_range: tuple[float, float] | None = None
    max_samples: NonNegativeInt | None = None
    max_steps: PositiveInt | None = None
    max_updates: NonNegativeInt | None = None
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_range and self.reward_range[0] > self.reward_range[1]:
            raise BadInput(f"reward_range={self.reward_range} must be (lowest, highest).")

    def validate_rewards(self, rewards: np.ndarray) -> None:
        """Raise `BadInput` if a model's `rewards` are outside `reward_range`."""
        low, high = rewards.min(), rewards.max()
        if self.reward_range and (low < self.reward_range[0] or high > self.reward_range[1]):
            raise BadInput(
                f"The model's rewards range from {low:g} to {high:g}, "
                f"outside reward_range={self.reward_range}."
            )


class CPIUpdate[P](NamedTuple):
    policy: P  # after the update
    kind: UpdateKind
    alpha: float  # the mixture weight of the candidate
    gain: float | None  # a certified lower bound on the change in η, which a recovery may lack
    advantage: float | None  # 𝔸, if the update computed it
    comparison: Comparison | None = None  # of `policy` with its predecessor, if a paired test certified it


class BudgetExhausted(Exception):
    """`max_samples`, `max_steps` or `max_updates` has been reached."""


class RemainingGainNegligible(Exception):
    """η is certified to be so near its upper bound that a smaller ε is not worth its samples."""


class CPIProblem[P](Protocol):
    """The operations that the loop needs from a known model or a simulator, for policies of type `P`."""

    discount: float
    min_epsilon: float  # the default schedule ends at this ε

    @property
    def reward_width(self) -> float:
        """R, or 1 if the reward is constant."""

    def choose_candidate(self, policy: P, epsilon: float) -> P:
        """Return the chooser's candidate π′."""

    def estimate_advantage(self, policy: P, candidate: P, epsilon: float) -> float:
        """Return 𝔸(candidate) within ε/3."""

    def mix_policies(self, policy: P, candidate: P, alpha: float) -> P:
        """Return (1 − α)·policy + α·candidate."""

    def compute_fast_update(self, policy: P, epsilon: float) -> CPIUpdate[P] | None:
        """Return an update that gains at least ε²/(72R), or None once 𝔸 < ε is certified."""

    def compute_metrics(self, policy: P) -> PolicyMetrics: ...

    def stop_sampling(self) -> None:
        """Restrict later calls of `compute_metrics` to the samples already drawn."""


@dataclass
class CPIOutcome[P]:
    policy: P
    history: list[HistoryRecord] = field(default_factory=list)
    comparisons: list[Comparison | None] = field(default_factory=list)  # `CPIUpdate.comparison` of each
    epsilon: float | None = None  # the smallest ε at which `policy` passed the stopping test
    ending: Ending = "converged"
    error: BaseException | None = None  # the exception that ended an interrupted or failed run

    def apply_update(self, update: CPIUpdate[P]) -> None:
        self.comparisons[len(self.history) - 1 :] = [update.comparison]  # repeating it changes nothing
        self.policy, self.epsilon = update.policy, None

    @property
    def update_count(self) -> int:
        return len(self.history) - 1

    @property
    def final_epsilon(self) -> float:
        """`epsilon`, or the last ε tried if the stopping test did not pass."""
        return self.epsilon or self.history[-1]["epsilon"]


class CPIHooks[P](NamedTuple):
    callback: Callable[[HistoryRecord, P], object] | None = None  # the user's; returning True stops the run
    # Receives each update as soon as it is certified. The outcome's history has no record of its policy yet.
    checkpoint: Callable[[CPIOutcome[P]], object] | None = None


def run_cpi_loop[P](
    problem: CPIProblem[P],
    outcome: CPIOutcome[P],
    config: CPIConfig,
    initial_epsilon: float,
    hooks: CPIHooks[P],
) -> CPIOutcome[P]:
    """Update `outcome.policy` until the stopping test passes.

    Without `config.epsilon`, ε starts at `initial_epsilon` and decays each time the test passes, until it
    reaches `problem.min_epsilon`. The `outcome` of a resumed run starts with its earlier updates.

    Returns:
        The last certified policy, with one history record per update and one for that policy. An exception
        ends the loop and is returned as the outcome's `error`.
    """
    epsilon = config.epsilon or initial_epsilon
    update: CPIUpdate[P] | None = None
    record_count, next_checkpoint_time = len(outcome.history), -math.inf
    with record_error(problem, outcome):
        while True:
            update, outcome.epsilon, record_count = None, None, len(outcome.history)
            try:
                if config.max_updates is not None and record_count >= config.max_updates:
                    raise BudgetExhausted
                while (update := _compute_update(problem, outcome.policy, epsilon, config.rule)) is None:
                    outcome.epsilon = epsilon
                    if config.epsilon or epsilon <= problem.min_epsilon:
                        break
                    epsilon *= EPSILON_DECAY
            except BudgetExhausted:
                outcome.ending = "budget"
            except RemainingGainNegligible:
                pass
            outcome.history.append(record := create_history_record(problem, outcome, epsilon, update))
            if update and hooks.checkpoint and time.monotonic() >= next_checkpoint_time:
                comparisons = [*outcome.comparisons, update.comparison]
                hooks.checkpoint(CPIOutcome(update.policy, outcome.history, comparisons))
                next_checkpoint_time = time.monotonic() + THEOREM_CHECKPOINT_INTERVAL * (
                    config.rule == "theorem"
                )
            should_stop = hooks.callback(record, outcome.policy) if hooks.callback else None
            if update and isinstance(should_stop, bool | np.bool_) and should_stop:
                outcome.ending, update = "stopped", None
            if update is None:
                return outcome
            outcome.apply_update(update)
    del outcome.history[record_count:]
    if update:
        outcome.history.append(create_history_record(problem, outcome, epsilon, update))
        outcome.apply_update(update)
    outcome.history.append(create_history_record(problem, outcome, epsilon, None))
    return outcome


@contextlib.contextmanager
def record_error[P](problem: CPIProblem[P], outcome: CPIOutcome[P]) -> Iterator[None]:
    """Store an exception of the block in `outcome` instead of raising it, and end all sampling."""
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        outcome.ending = "failed" if isinstance(error, Exception) else "interrupted"
        outcome.error = error
        problem.stop_sampling()


def create_history_record[P](
    problem: CPIProblem[P], outcome: CPIOutcome[P], epsilon: float, update: CPIUpdate[P] | None
) -> HistoryRecord:
    """Describe `outcome.policy`, and the `update` that is made from it."""
    return {
        "loop": len(outcome.history),
        **problem.compute_metrics(outcome.policy),
        "epsilon": epsilon,
        "step": update.kind if update else None,
        "alpha": update.alpha if update else None,
        "gain": update.gain if update else None,
        "advantage": update.advantage if update else None,
    }


def _compute_update[P](problem: CPIProblem[P], policy: P, epsilon: float, rule: str) -> CPIUpdate[P] | None:
    """Theorem 4.4 stops if the estimate Â is below 2ε/3, and otherwise steps with L = Â − ε/3."""
    if rule == "fast":
        return problem.compute_fast_update(policy, epsilon)
    candidate = problem.choose_candidate(policy, epsilon)
    advantage = problem.estimate_advantage(policy, candidate, epsilon)
    if advantage < 2 * epsilon / 3:
        return None
    return compute_theorem_update(problem, policy, candidate, advantage, lower_bound=advantage - epsilon / 3)


def compute_theorem_update[P](
    problem: CPIProblem[P], policy: P, candidate: P, advantage: float, *, lower_bound: float
) -> CPIUpdate[P]:
    """Mix in `candidate` with α = min(1, (1 − γ)·L/(4R)), which increases η by at least L²/(8R).

    This follows from Theorem 4.1: the gain is at least α/(1 − γ)·(𝔸 − 2αγe/(1 − γ(1 − α))), where
    e = max_s |E_{a∼π′} A(s, a)|.

    Args:
        problem: Gives γ and R.
        policy: π.
        candidate: π′.
        advantage: The estimate of 𝔸, which is only recorded.
        lower_bound: L, with 0 ≤ L ≤ 𝔸.
    """
    alpha = min((1 - problem.discount) * lower_bound / (4 * problem.reward_width), 1.0)
    return CPIUpdate(
        policy=problem.mix_policies(policy, candidate, alpha),
        kind="theorem",
        alpha=alpha,
        gain=lower_bound**2 / (8 * problem.reward_width),
        advantage=advantage,
    )


def get_min_gain(reward_width: float, epsilon: float) -> float:
    """Return ε²/(72R), the gain L²/(8R) at the smallest lower bound that leads to an update, L = ε/3."""
    return epsilon**2 / (72 * reward_width)


def get_max_update_count(reward_width: float, epsilon: float) -> int:
    """Return ⌊72R²/ε²⌋, the number of minimum gains that fit in the range of η."""
    return math.floor(72 * min(reward_width / epsilon, MAX_RANGE_TO_EPSILON_RATIO) ** 2)
