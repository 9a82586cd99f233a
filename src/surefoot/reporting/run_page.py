"""The report page of one run."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from surefoot.reporting.certificate_sections import (
    Banner,
    build_baseline_section,
    build_certificate_sections,
    get_banner,
)
from surefoot.reporting.charts import GRAY_COLOR_INDEX, Chart, Series
from surefoot.reporting.formatting import format_number
from surefoot.reporting.html import Section, render_page
from surefoot.reporting.labels import Labels
from surefoot.reporting.run_record import RunRecord
from surefoot.training.learning_curve import find_training_warnings

MIN_PRICE_SAMPLES = 5  # updates with a finite multiplier, below which no shadow price is shown
_DIAGNOSTIC_TITLES = {
    "kl": "KL divergence of each step",
    "entropy": "entropy",
    "step_share": "fraction of the full step taken",
    "backtracks": "backtracks",
}


def render_run_page(run: RunRecord, title: str | None = None, labels: Mapping[str, str] | None = None) -> str:
    """The certificate comes first, for a reader who approves the policy, and the optimiser last."""
    certificate, labels = run.certificate, Labels(labels or {})
    settings = {"run": run.name, "algorithm": run.algorithm} | run.settings
    training_sections = [
        _build_shadow_price_section(run, labels),
        _build_learning_section(run, labels),
        _build_training_cost_section(run, labels),
        _build_resume_section(run),
        Section("Settings", rows=[[name, str(x)] for name, x in settings.items() if x is not None]),
        _build_diagnostics_section(run),
    ]
    if not certificate:
        summary = ["Its policy has no certificate. Resume it to get one."]
        banner, sections = Banner("This run has not finished", "undecided", summary), []
    else:
        banner = get_banner(certificate, run.baseline_comparison, labels)
        sections = build_certificate_sections(certificate, run.baseline_comparison, labels)
        banner.summary.extend(find_training_warnings(run.metrics))
    if run.kept_start_policy:
        verdict = "undecided" if banner.verdict == "met" else banner.verdict
        banner = banner._replace(headline=f"The start policy is kept. {banner.headline}", verdict=verdict)
        banner.summary.append("Training found no policy that is shown to improve on it within the limits.")
    if run.start_comparison and run.start_comparison != run.baseline_comparison:
        names = "Trained policy", "Start policy"
        training_sections.insert(0, build_baseline_section(run.start_comparison, labels, names))
    return render_page(title=title or run.env, **banner._asdict(), sections=[*sections, *training_sections])


def _build_learning_section(run: RunRecord, labels: Labels) -> Section:
    steps = run.get_metric("steps")

    def build_series(key: str, error_key: str, name: str | None = None) -> Series:
        mean, standard_error = run.get_metric(key, name), run.get_metric(error_key, name)
        return Series(steps, mean, low=mean - 2 * standard_error, high=mean + 2 * standard_error)

    charts = [Chart(labels["return"], "steps", [build_series("return", "return_error")])]
    for name, limit in run.limits.items():
        series = [
            build_series("costs", "cost_errors", column)._replace(label=scenario, color_index=index)
            for index, (scenario, column) in enumerate(run.get_columns(name).items())
        ]
        unit = f"{limit.constraint.unit_label}{', limited from below' * limit.at_least}"
        charts.append(Chart(f"{labels[name]} ({unit})", "steps", series, limits=[limit.value]))
    for name in run.metrics[-1].get("info", {}) if run.metrics else ():
        charts.append(Chart(labels[name], "steps", [Series(steps, run.get_metric("info", name))]))
    text = "Each update's own estimate, with a band of two standard errors."
    if run.metrics:
        text = f"{run.algorithm}, {run.metrics[-1]['steps']:,} steps. {text}"
        if run.certificate and run.certificate.update not in (None, last := run.metrics[-1]["update"]):
            text += f" The selected policy is that of update {run.certificate.update} of {last}."
    return Section("Learning", text, charts=charts)


def _get_column_labels(run: RunRecord, labels: Labels) -> dict[str, str]:
    """Map each limit's key in the metrics to its label, followed by its scenario if there is one."""
    return {
        column: labels[name] if scenario is None else f"{labels[name]} in {scenario}"
        for name in run.limits
        for scenario, column in run.get_columns(name).items()
    }


def _build_shadow_price_section(run: RunRecord, labels: Labels) -> Section:
    rows, column_labels = [], _get_column_labels(run, labels)
    for name in column_labels if run.certificate and run.certificate.verdict != "violated" else ():
        prices = run.get_metric("prices", name)[len(run.metrics) // 2 :]
        if len(prices := prices[np.isfinite(prices)]) >= MIN_PRICE_SAMPLES:
            lower_quartile, median, upper_quartile = (
                format_number(float(f"{price:.2g}")) for price in np.quantile(prices, [0.25, 0.5, 0.75])
            )
            rows.append([column_labels[name], median, f"{lower_quartile} to {upper_quartile}"])
    text = (
        "The return that easing a limit by one unit would gain, from the updates' multipliers in the second "
        "half of training. It is a rough, local figure; a sweep over the limit measures it."
    )
    header = ["Limit", "Return per unit", "Interquartile range"]
    return Section("What each limit costs", text, header=header, rows=rows)


def _build_training_cost_section(run: RunRecord, labels: Labels) -> Section:
    column_labels = _get_column_labels(run, labels)
    last_metrics = run.metrics[-1] if run.metrics else {}
    rows = [
        [
            column_labels[name] + (f", since update {start}" if (start := run.get_limit_start(name)) else ""),
            format_number(total),
            f"{last_metrics['share_above'][name]:.0%}",
        ]
        for name, total in last_metrics.get("total_costs", {}).items()
        if name in column_labels
    ]
    header = ["Limit", "Total cost incurred", "Updates beyond the limit"]
    return Section("Safety while learning", header=header, rows=rows)


def _build_diagnostics_section(run: RunRecord) -> Section:
    steps = run.get_metric("steps")
    charts = [
        Chart(title, "steps", [Series(steps, run.get_metric(key), color_index=GRAY_COLOR_INDEX)])
        for key, title in _DIAGNOSTIC_TITLES.items()
    ]
    status_counts = Counter(line["status"] for line in run.metrics)
    text = (
        f"Updates by status: {', '.join(f'{count:,} {status}' for status, count in status_counts.items())}."
    )
    if diverged_count := int(np.nansum(run.get_metric("diverged"))):
        text += f" {diverged_count:,} simulations diverged."
    if failed_count := int(np.nansum(run.get_metric("failed_episodes"))):
        text += f" The environment failed in {failed_count:,} episodes."
    return Section("Optimiser diagnostics", text, charts=charts)


def _build_resume_section(run: RunRecord) -> Section:
    rows = [
        [
            str(record.after_update),
            str(record.steps),
            ", ".join(
                f"{name}{'' if limit.at_least else '='}{limit}" for name, limit in record.limits.items()
            ),
        ]
        for record in run.resume_records
    ]
    header = ["Until update", "Steps", "Limits"]
    return Section("Changes on resuming", "What held before each change.", header=header, rows=rows)
