"""The progress of a run, on standard error. User-supplied names are shown as text, never as markup."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from surefoot.constraints.limit import Limits
from surefoot.core.durations import format_duration
from surefoot.core.text import escape_control_characters
from surefoot.reporting.formatting import format_number
from surefoot.reporting.result_text import describe_comparisons
from surefoot.reporting.run_record import UpdateMetrics

if TYPE_CHECKING:
    from surefoot.storage.comparison_file import RunComparisons

LOG_INTERVAL_SECONDS = 5.0
NOTEBOOK_REFRESH_SECONDS = 0.25
_MIN_ANNOUNCED_SIMULATOR_SECONDS = 120
_shows_summary = ContextVar("shows_summary", default=True)


@contextlib.contextmanager
def suppress_summary() -> Iterator[None]:
    """For a caller that prints a run's results itself."""
    token = _shows_summary.set(False)
    try:
        yield
    finally:
        _shows_summary.reset(token)


class NotebookLive:
    """`rich.live.Live` for a notebook: one output that is updated in place, with no need for ipywidgets."""

    def __init__(self, get_renderable: Callable[[], Table]) -> None:
        self._get_renderable = get_renderable

    def start(self) -> None:
        from IPython.display import display

        self._handle = display(self._get_renderable(), display_id=True)

    def refresh(self) -> None:
        self._handle.update(self._get_renderable())

    stop = refresh


class ProgressDisplay:
    """A live panel on a terminal or in a notebook, and a line every few seconds in a log.

    Args:
        title: Printed once, on entering the context.
        steps: The run's step budget.
        limits: The limits to show beside the costs.
        enabled: None enables the display only on a terminal or in a notebook.
    """

    def __init__(self, title: str, steps: int, limits: Limits, enabled: bool | None) -> None:
        self._title, self.total_steps, self._limits = escape_control_characters(title), steps, limits
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        is_interactive = self._console.is_terminal or self._console.is_jupyter
        self._console.quiet = not (is_interactive if enabled is None else enabled)
        self._first_metrics: UpdateMetrics = {}
        self._latest_metrics: UpdateMetrics = {}
        self._last_log_seconds = -LOG_INTERVAL_SECONDS
        self._phase = "starting"
        self._next_refresh_time = 0.0
        self._live: Live | NotebookLive | None = None
        if self._console.is_jupyter and not self._console.quiet:
            self._live = NotebookLive(self._render_panel)
        elif is_interactive and not self._console.quiet:
            self._live = Live(console=self._console, get_renderable=self._render_panel, redirect_stdout=False)

    def __enter__(self) -> Self:
        self._console.print(Text(self._title, "bold"))
        if self._live:
            self._live.start()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._phase = "stopped" if error else "done"
        if self._live:
            self._live.stop()

    def update(self, metrics: UpdateMetrics) -> None:
        self._first_metrics, self._latest_metrics, self._phase = self._first_metrics or metrics, metrics, ""
        is_log_due = (
            metrics["seconds"] - self._last_log_seconds >= LOG_INTERVAL_SECONDS
            or metrics["steps"] >= self.total_steps
        )
        if is_log_due and not self._live:
            self._last_log_seconds = metrics["seconds"]
            self._console.print(Text("  ").join([Text(self._format_progress()), *self._format_estimates()]))
        # A terminal's panel has a thread that refreshes it.
        if isinstance(self._live, NotebookLive) and time.monotonic() >= self._next_refresh_time:
            self._next_refresh_time = time.monotonic() + NOTEBOOK_REFRESH_SECONDS
            self._live.refresh()

    def show_simulator_time(self, seconds_per_step: float) -> None:
        """Announce a long run before its first update, which may itself take long."""
        if (seconds := seconds_per_step * self.total_steps) >= _MIN_ANNOUNCED_SIMULATOR_SECONDS:
            self._console.print(
                f"The simulator takes {1000 * seconds_per_step:.3g} ms a step, or {format_duration(seconds)} "
                f"in one process for {self.total_steps:,} steps. steps or time_limit sets the budget."
            )

    def show_estimate(self, training_seconds: float, evaluation_seconds: float) -> None:
        self._console.print(
            f"Estimated time: {format_duration(training_seconds + evaluation_seconds)} in all, for "
            f"{self.total_steps:,} steps and {format_duration(evaluation_seconds)} of evaluation"
        )

    def show_summary(self, comparisons: RunComparisons, warnings: Sequence[str]) -> None:
        if _shows_summary.get():
            for sentence in (*describe_comparisons(comparisons), *warnings):
                self._console.print(Text(escape_control_characters(sentence)))

    def start_evaluation(self) -> None:
        self._phase = "evaluating on fresh episodes"
        if self._live:
            self._live.refresh()
        else:
            self._console.print("Evaluating on fresh episodes")

    def _render_panel(self) -> Table:
        bar = ProgressBar(total=self.total_steps, completed=self._latest_metrics.get("steps", 0), width=30)
        progress_row = Table.grid(padding=(0, 2))
        progress_row.add_row(bar, Text(self._format_progress()))
        panel = Table.grid()
        panel.add_row(progress_row)
        for estimate in self._format_estimates():
            panel.add_row(estimate)
        return panel

    def _format_progress(self) -> str:
        if not self._latest_metrics:
            return self._phase
        steps, seconds = self._latest_metrics["steps"], self._latest_metrics["seconds"]
        if self._latest_metrics is self._first_metrics:  # its time is mostly compilation
            return f"{steps:,} steps  {self._phase}".rstrip()
        rate = (steps - self._first_metrics["steps"]) / (seconds - self._first_metrics["seconds"])
        minutes_left, seconds_left = divmod(round(max(self.total_steps - steps, 0) / rate), 60)
        remaining = f"{minutes_left}:{seconds_left:02} left"
        return f"{steps:,} steps  {rate:,.0f} steps/s  {self._phase or remaining}"

    def _format_estimates(self) -> list[Text]:
        estimates = [Text(f"return {format_number(self._latest_metrics.get('return'))}")]
        for name, limit in self._limits.items():
            cost = self._latest_metrics.get("costs", {}).get(name)
            color = (
                "" if cost is None else "green" if limit.constraint.compute_violation(cost) <= 0 else "red"
            )
            label, suffix = map(escape_control_characters, (f"{name} ", f" (limit {limit})"))
            estimates.append(Text.assemble(label, (format_number(cost), color), suffix))
        return estimates
