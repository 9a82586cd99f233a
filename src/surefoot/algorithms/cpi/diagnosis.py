"""Why a run from samples made no update or did not meet the limits, and the budget that it would need."""

import math
from typing import NamedTuple

from surefoot.algorithms.cpi.result import Ending
from surefoot.algorithms.cpi.state import Attempt
from surefoot.constraints.limit import Limits
from surefoot.statistics.capping import round_up

#: The episodes of the smallest useful run: a few rounds of pilots, a test, and the chooser's share.
MIN_RUN_EPISODES = 500
#: A suggested budget is between these multiples of the run's.
MIN_BUDGET_RATIO, MAX_EXTRAPOLATED_BUDGET_RATIO = 2.0, 100.0
#: The multiple of the budget that halves the smallest gain that a test can show.
HALVING_BUDGET_RATIO = 4.0


class Diagnosis(NamedTuple):
    reason: str
    required_steps: int | None = None


def diagnose_run(
    attempts: list[Attempt],
    limits: Limits,
    *,
    ending: Ending,
    steps: int,
    mean_length: float,
    has_seen_reward: bool,
    is_budget_spent: bool,
) -> Diagnosis:
    """Explain the last attempt of a run that ended without the update that it needed.

    Args:
        attempts: The run's attempts.
        limits: Its limits.
        ending: Why it ended.
        steps: Its budget.
        mean_length: The steps of an episode.
        has_seen_reward: Whether any reward was not 0, or a range was declared.
        is_budget_spent: False if `max_updates` or the caller ended it.
    """

    def suggest_budget(reason: str, ratio: float, purpose: str) -> Diagnosis:
        required_steps = int(round_up(max(ratio, MIN_BUDGET_RATIO) * max(steps, 1), 2))
        return Diagnosis(
            f"{reason} About {required_steps:,} steps would be needed {purpose}.", required_steps
        )

    if attempts:  # of the final chooser's attempts, keep the one with the most pairs
        final = [x for x in attempts if x.chooser_steps == attempts[-1].chooser_steps]
        attempts = [*attempts[: -len(final)], max(reversed(final), key=lambda x: x.pair_count)]
    if ending == "converged":
        return Diagnosis("The stopping test passed: no candidate has an advantage that is worth an update.")
    if not is_budget_spent:
        return Diagnosis("The run ended before a test accepted a candidate.")
    if steps < MIN_RUN_EPISODES * mean_length and not any(x.required_budget_ratio for x in attempts[-1:]):
        reason = f"The budget covers only {steps / mean_length:,.0f} episodes."
        return suggest_budget(reason, MIN_RUN_EPISODES * mean_length / max(steps, 1), "to learn and to test")
    if not has_seen_reward:
        reason = "No reward was seen, so no update could be tested."
        return suggest_budget(reason, HALVING_BUDGET_RATIO, "to find a reward that is four times as rare")
    if not attempts:
        reason = "The chooser proposed no other policy."
        return suggest_budget(reason, HALVING_BUDGET_RATIO, "to halve the error of its estimates")
    last = attempts[-1]
    estimate = f"The last candidate changed the return by {last.gain:+.3g} ± {last.gain_standard_error:.2g}"
    estimate += "".join(
        f", with {name} at {cost:.3g} (limit {limits[name]})" for name, cost in last.costs.items()
    )
    if last.required_budget_ratio:
        reason = f"{estimate}. Its test was too small to prove that."
        return suggest_budget(reason, last.required_budget_ratio, "if those estimates are right")
    if ratio := _extrapolate_budget_ratio(attempts, limits):
        reason = f"{estimate}. The chooser was still improving."
        return suggest_budget(reason, ratio, "at the same rate")
    reason = (
        f"{estimate}. The chooser had stopped improving, so there may be no better policy for it to find."
    )
    return suggest_budget(reason, HALVING_BUDGET_RATIO, "to detect a gain of half the size")


def _extrapolate_budget_ratio(attempts: list[Attempt], limits: Limits) -> float | None:
    """Extrapolate the last candidate's shortfall to 0, linearly in the logarithm of the chooser's steps."""
    last = attempts[-1]
    earlier = [x for x in attempts if 0 < x.chooser_steps < last.chooser_steps]
    if not earlier:
        return None
    violated = [
        name for name, limit in limits.items() if limit.constraint.compute_violation(last.costs[name]) > 0
    ]
    before, after = (
        limits[violated[0]].constraint.compute_violation(x.costs[violated[0]]) if violated else -x.gain
        for x in (earlier[-1], last)
    )
    if not before > after >= 0:
        return None
    log_ratio = math.log(last.chooser_steps / earlier[-1].chooser_steps) * after / (before - after)
    return (
        MIN_BUDGET_RATIO * math.exp(log_ratio)
        if log_ratio < math.log(MAX_EXTRAPOLATED_BUDGET_RATIO)
        else None
    )
