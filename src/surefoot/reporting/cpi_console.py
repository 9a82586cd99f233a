"""The progress and the result of CPI as text. User-supplied names are shown as text, never as markup."""

import time
from typing import TYPE_CHECKING

from rich.text import Text

from surefoot.constraints.limit import Limits
from surefoot.core.text import escape_control_characters
from surefoot.reporting.console import ProgressDisplay
from surefoot.reporting.formatting import format_estimate, format_number

if TYPE_CHECKING:
    from surefoot.algorithms.cpi.result import Improvement
    from surefoot.algorithms.cpi.state import Attempt

OUTCOME_LABELS = {"accepted": "accepted", "rejected": "not shown", "screened": "not tested"}


class CPIProgressDisplay(ProgressDisplay):
    """Shows the steps, the estimates of the last certified policy, and one line for each attempt."""

    def __init__(self, title: str, steps: int, limits: Limits, enabled: bool | None) -> None:
        super().__init__(title, max(steps, 1), limits, enabled)
        self._start_time, self._step_count = time.perf_counter(), 0

    def update_steps(self, step_count: int, value: float | None, costs: dict[str, float]) -> None:
        if step_count > self._step_count:
            self._step_count, seconds = step_count, time.perf_counter() - self._start_time
            self.update({"steps": step_count, "seconds": seconds, "return": value, "costs": costs})

    def log_attempt(self, attempt: Attempt) -> None:
        costs = "".join(f", {name} {format_number(cost)}" for name, cost in attempt.costs.items())
        line = (
            f"{attempt.steps:,} steps  {attempt.candidate}, weight {attempt.mixture_weight:g}: return "
            f"{format_gain(attempt)}{costs}: {OUTCOME_LABELS[attempt.outcome]}"
        )
        self._console.print(Text(escape_control_characters(line), "bold" * (attempt.outcome == "accepted")))


def format_gain(attempt: Attempt) -> str:
    return f"{attempt.gain:+.3g} ± {attempt.gain_standard_error:.2g}"


def format_summary(result: Improvement) -> list[str]:
    """Return the sentences that follow the headline, in the terminal and in the report."""
    usage = f", {result.steps:,} steps" if result.steps else ""
    usage += f" and {result.samples:,} samples" if result.samples else ""
    update_text = f"{result.updates:,} update{'s' * (result.updates != 1)}"
    lines = [result.reason] if result.reason else []
    lines.append(f"{result.ending_label} after {update_text}{usage}.")
    if result.optimality_bound is not None:
        lines.append(f"η is within {result.optimality_bound:.2g} of the optimum.")
    return lines


def format_result(result: Improvement) -> list[str]:
    """Return the lines that `surefoot cpi` prints. The first says whether there was an update."""
    guarantees, comparison = result.guarantees, result.comparison
    lines = [result.headline, *format_summary(result)]
    if result.value is not None:
        lines.append(f"  {result.criterion}: {result.value:.6g}")
    if comparison and result.updates:
        lines.append(f"  change from the start policy: {format_estimate(comparison.return_)}")
    for name, cost in result.costs.items():
        if bounds := comparison and comparison.first.costs.get(name):
            lines.append(f"  {name}: {format_estimate(bounds)}, limit {bounds.constraint}: {bounds.verdict}")
        else:
            lines.append(f"  {name}: {cost:.6g}")
    epsilon = "" if result.epsilon is None else f" at epsilon {result.epsilon:.3g}"
    lines.append(f"Guarantees{epsilon}, with probability {guarantees.probability:g}:")
    lines += [f"  {claim}: {'yes' if holds else 'not shown'}" for claim, holds in guarantees.claims.items()]
    return [*lines, *guarantees.notes]
