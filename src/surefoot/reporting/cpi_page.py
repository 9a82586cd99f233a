"""The report page of a run of CPI."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from surefoot.reporting.certificate_sections import SIMULATION_NOTE, build_certificate_sections
from surefoot.reporting.charts import Chart, Series
from surefoot.reporting.cpi_console import OUTCOME_LABELS, format_gain, format_summary
from surefoot.reporting.formatting import format_number
from surefoot.reporting.html import Cell, Row, Section, render_page
from surefoot.reporting.labels import Labels
from surefoot.reporting.tabular_pages import build_policy_section, format_title

if TYPE_CHECKING:
    from surefoot.algorithms.cpi.result import Improvement
    from surefoot.tabular.model import FiniteCMDP

MAX_BAR_COUNT = 100  # from this many updates on, the gains are drawn as a line


def render_cpi_page(
    result: Improvement,
    model: FiniteCMDP | None = None,
    columns: int | None = None,
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> str:
    """The banner is green only if the policy is shown to be better than the start and within the limits."""
    comparison, guarantees = result.comparison, result.guarantees
    labels = Labels(labels or {})
    if not result.criterion.startswith("episode"):
        labels.setdefault("return", result.criterion)
    sections = [
        _build_guarantee_section(result),
        _build_progress_section(result, labels),
        _build_attempt_section(result, labels),
    ]
    if (table := result.table) is not None:
        sections.append(build_policy_section(table, model, columns, state_values=None))
    if comparison:
        *evidence, approval = build_certificate_sections(
            comparison.first,
            comparison if result.updates else None,
            labels,
            notes=[SIMULATION_NOTE] if result.steps else [],
            names=("Policy", "Start policy"),
        )
        sections = [*evidence, *sections, approval]
    is_better = guarantees.improves or (comparison is not None and comparison.better == "first")
    return render_page(
        title=title
        or (comparison and comparison.first.task)
        or format_title("Conservative Policy Iteration", model),
        headline=result.headline,
        verdict="met" if result.updates and is_better and guarantees.feasible is not False else "undecided",
        summary=[*format_summary(result), f"The {result.criterion} is {format_number(result.value)}."],
        sections=sections,
    )


def _build_guarantee_section(result: Improvement) -> Section:
    guarantees = result.guarantees
    rows: list[Row] = [
        [claim, Cell("holds", verdict="met") if holds else Cell("not shown", verdict="undecided")]
        for claim, holds in guarantees.claims.items()
    ]
    epsilon = "" if result.epsilon is None else f", at ε = {result.epsilon:.3g}"
    text = f"With probability {guarantees.probability:g}{epsilon}."
    return Section("Guarantees", text, rows=rows, notes=guarantees.notes)


def _build_progress_section(result: Improvement, labels: Labels) -> Section:
    history, updates = result.history, np.arange(len(result.history))
    if not result.updates:
        return Section("Progress")

    def get_column(key: Literal["eta", "eta_lower", "eta_upper", "gain"]) -> list[float | None]:
        return [record.get(key) for record in history]

    eta = Series(updates, get_column("eta"), low=get_column("eta_lower"), high=get_column("eta_upper"))
    gain = Series(updates + 1, get_column("gain"), kind="bars" if len(history) < MAX_BAR_COUNT else "line")
    charts = [Chart("η", "updates", [eta]), Chart("certified gain in η", "update", [gain])]
    for name, limit in result.limits.items():
        cost = Series(updates, [record["costs"].get(name) for record in history])
        charts.append(Chart(labels[name], "updates", [cost], limits=[limit]))
    return Section(
        "Progress", f"η is the {result.criterion}, divided by its effective horizon.", charts=charts
    )


def _build_attempt_section(result: Improvement, labels: Labels) -> Section:
    rows: list[Row] = [
        [
            f"{attempt.steps:,}",
            attempt.candidate,
            f"{attempt.mixture_weight:g}",
            f"{attempt.pair_count:,}",
            format_gain(attempt),
            *map(format_number, attempt.costs.values()),
            Cell(OUTCOME_LABELS[attempt.outcome], "met" if attempt.outcome == "accepted" else ""),
        ]
        for attempt in result.attempts
    ]
    header = [
        "Steps",
        "Candidate",
        "Weight",
        "Pairs",
        "Gain",
        *(labels[name] for name in result.limits),
        "Outcome",
    ]
    text = "Each round's best candidate against the policy of that time: estimates, with one standard error."
    return Section("Attempts", text, header=header, rows=rows)
