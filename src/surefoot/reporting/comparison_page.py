"""The report page of several runs. Runs that differ only in their seeds form a group."""

import dataclasses
import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import scipy
from jaxtyping import Float

from surefoot.constraints.limit import Limit, Quantity, describe_limit, get_quantity
from surefoot.reporting.certificate_sections import is_below_baseline
from surefoot.reporting.charts import Chart, Series
from surefoot.reporting.formatting import NO_BREAK_SPACE, format_number
from surefoot.reporting.html import Cell, Row, Section, render_page
from surefoot.reporting.labels import Labels
from surefoot.reporting.run_record import RunRecord

type Groups = dict[str, list[RunRecord]]  # by label

MAX_CURVE_COUNT = 8
CURVE_BIN_COUNT = 60  # intervals of the step axis, within which each run's metrics are averaged
# Attributes that are compared across algorithms. Any other distinguishes only runs of one algorithm.
_SHARED_ATTRIBUTES = ("env", "env_kwargs", "scenarios", "env_fingerprint", "steps")
_LIMIT_PREFIX = "limit "


def render_comparison_page(
    runs: list[RunRecord],
    failures: list[str],
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> str:
    """Render the page of `runs`. `failures` holds one message for each run of a sweep that failed."""
    runs, labels = _disambiguate_limit_names(runs), Labels(labels or {})
    groups = _group_runs(runs, by_limits=True)
    limit_names = list(dict.fromkeys(name for run in runs for name in run.limits))
    constrained_runs = [run for run in runs if run.limits]
    summary = []
    if unfinished_count := sum(run.certificate is None for run in runs):
        summary.append(f"{unfinished_count} did not finish.")
    if unconstrained_count := len(runs) - len(constrained_runs):
        summary.append(f"{unconstrained_count} had no limits.")
    if best_label := _find_best_group(runs, groups):
        summary.append(
            f"Of the groups that always met them, {best_label} has the highest mean return: "
            f"{format_number(_get_returns(groups[best_label]).mean())}."
        )
    if below_count := sum(is_below_baseline(run.baseline_comparison) for run in runs):
        summary.append(f"{below_count} had a lower return than the baseline.")
    if kept_count := sum(run.kept_start_policy for run in runs):
        summary.append(f"{kept_count} kept the start policy, as training was not shown to improve on it.")
    frontier_section = _build_frontier_section(runs, limit_names, labels)
    summary += frontier_section.notes[:1]
    verdict = _combine_verdicts(runs)
    headline = f"{_count_certified(constrained_runs)} of {len(constrained_runs)} runs met every limit"
    return render_page(
        title=title or f"{len(runs)} runs on {', '.join(dict.fromkeys(run.env for run in runs))}",
        headline=headline if constrained_runs else "No run had limits",
        verdict="undecided" if failures or ((below_count or kept_count) and verdict == "met") else verdict,
        summary=summary,
        sections=[
            _build_results_section(groups, limit_names, labels),
            frontier_section,
            _build_learning_section(groups, limit_names, labels),
            Section("Failed runs", rows=[[message] for message in failures]),
        ],
    )


def _disambiguate_limit_names(runs: list[RunRecord]) -> list[RunRecord]:
    """Rename the limits that share a name but differ in their kind, cost or threshold."""
    quantities: defaultdict[str, set[Quantity]] = defaultdict(set)
    for run in runs:
        for name, limit in run.limits.items():
            quantities[name].add(get_quantity(limit))
    return [_qualify_limit_names(run, {x for x in run.limits if len(quantities[x]) > 1}) for run in runs]


def _qualify_limit_names(run: RunRecord, names: set[str]) -> RunRecord:
    def rename_keys[T](mapping: dict[str, T]) -> dict[str, T]:
        return {
            _describe_quantity(name, run.limits[name]) if name in names else name: value
            for name, value in mapping.items()
        }

    if not names:
        return run
    certificate = run.certificate and dataclasses.replace(
        run.certificate, costs=rename_keys(run.certificate.costs)
    )
    curves = rename_keys({name: run.get_worst_costs(name) for name in run.limits})
    metrics = [
        line | {"costs": {name: curve[index] for name, curve in curves.items()}}
        for index, line in enumerate(run.metrics)
    ]
    return run._replace(
        limits=rename_keys(run.limits),
        certificate=certificate,
        metrics=metrics,
        resume_records=[],
        scenarios=(),
    )


def _describe_quantity(name: str, limit: Limit) -> str:
    cost = f" of {limit.cost}" if limit.cost not in (None, name) else ""
    return f"{name}/{limit.kind}{'/min' * limit.at_least}{cost}" + (
        f" above {limit.above:.12g}" if limit.above else ""
    )


def _group_runs(runs: list[RunRecord], *, by_limits: bool) -> Groups:
    """Label each group with its algorithm and with the attributes that vary between runs."""

    def get_attributes(run: RunRecord) -> dict[str, str]:
        limits = {
            _LIMIT_PREFIX + name: describe_limit(limit.cost or name, limit)
            for name, limit in run.limits.items()
        }
        settings = {name: str(value) for name, value in run.settings.items() if name != "seed"}
        return {"env": run.env} | (limits if by_limits else {}) | settings

    def get_scope(key: str, run: RunRecord) -> tuple[str, str | None]:
        return key, None if key in _SHARED_ATTRIBUTES or key.startswith(_LIMIT_PREFIX) else run.algorithm

    described_runs = [(run, get_attributes(run)) for run in runs]
    all_keys = {key for _, attributes in described_runs for key in attributes}
    distinct_values = defaultdict(set)
    for run, attributes in described_runs:
        for key in all_keys:
            distinct_values[get_scope(key, run)].add(attributes.get(key))
    groups: Groups = {}
    for run, attributes in described_runs:
        varying = [
            f"{key}={x}" for key, x in attributes.items() if len(distinct_values[get_scope(key, run)]) > 1
        ]
        groups.setdefault(", ".join([run.algorithm, *varying]), []).append(run)
    return groups


def _find_best_group(runs: list[RunRecord], groups: Groups) -> str | None:
    """Return the label of the fully certified group with the highest mean return.

    Returns None unless there are several such groups, and their task and limits are the same.
    """
    has_limits = any(run.limits for run in runs)
    candidates = [
        label
        for label, group in groups.items()
        if _combine_verdicts(group) == "met" and (group[0].limits or not has_limits)
    ]
    distinct_limits = {str(groups[label][0].limits) for label in candidates}
    distinct_tasks = {(run.task_key, run.certificate.return_unit) for run in runs if run.certificate}
    if len(candidates) < 2 or len(distinct_tasks) > 1 or len(distinct_limits) > 1:
        return None
    return max(candidates, key=lambda label: _get_returns(groups[label]).mean())


def _count_certified(runs: list[RunRecord]) -> int:
    return sum(run.is_certified for run in runs)


def _combine_verdicts(runs: list[RunRecord]) -> str:
    if all(run.is_certified for run in runs):
        return "met"
    is_violated = any(run.certificate and run.certificate.verdict == "violated" for run in runs)
    return "violated" if is_violated else "undecided"


def _get_returns(runs: list[RunRecord]) -> Float[np.ndarray, " finished_runs"]:
    return np.array([run.certificate.return_.mean for run in runs if run.certificate])


def _get_costs(runs: list[RunRecord], name: str) -> Float[np.ndarray, " finished_runs"]:
    certificates = (run.certificate for run in runs if run.certificate)
    return np.array([x.costs[name].mean for x in certificates if name in x.costs])


def _compute_t_interval(
    values: Float[np.ndarray, "seeds n"],
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the mean over seeds, ignoring NaN, and the half-width of its 95% Student's t interval.

    The half-width is NaN where there is only one seed.
    """
    counts = np.isfinite(values).sum(axis=0)
    with warnings.catch_warnings(action="ignore"):
        standard_errors = np.nanstd(values, axis=0, ddof=1) / np.sqrt(counts)
        return np.nanmean(values, axis=0), scipy.special.stdtrit(counts - 1, 0.975) * standard_errors


def _format_mean(values: Float[np.ndarray, " seeds"]) -> str:
    if not len(values):
        return ""
    (mean,), (half_width,) = _compute_t_interval(values[:, None])
    return format_number(mean) + (
        f"{NO_BREAK_SPACE}±{NO_BREAK_SPACE}{half_width:.2g}" if len(values) > 1 else ""
    )


def _build_results_section(groups: Groups, limit_names: list[str], labels: Labels) -> Section:
    rows: list[Row] = []
    for label, group in groups.items():
        limits = group[0].limits
        verdict = Cell(
            f"{_count_certified(group)}{NO_BREAK_SPACE}of{NO_BREAK_SPACE}{len(group)}",
            _combine_verdicts(group),
        )
        is_per_step = any(run.certificate and run.certificate.return_unit == "step" for run in group)
        return_ = _format_mean(_get_returns(group)) + (" per step" if is_per_step else "")
        costs = [
            f"{_format_mean(_get_costs(group, name))} (limit {limits[name]})" if name in limits else ""
            for name in limit_names
        ]
        rows.append([label, verdict if limits else "no limits", return_, *costs])
    text = "Means of the certificates, with 95% intervals over seeds."
    if any(group[0].settings.get("scenarios") for group in groups.values()):
        text += " A cost is that of its worst scenario."
    return Section(
        "Results",
        text,
        header=["Group", "Met", labels.get("return", "Return"), *(labels[x] for x in limit_names)],
        rows=rows,
    )


def _build_frontier_section(runs: list[RunRecord], limit_names: list[str], labels: Labels) -> Section:
    """Plot the return against the value of each limit that varies."""
    charts, notes = [], []
    for name in limit_names:
        constrained_runs = [run for run in runs if name in run.limits]
        if len({run.limits[name].value for run in constrained_runs}) < 2:
            continue
        groups = _group_runs([run for run in constrained_runs if run.certificate], by_limits=False)
        series = []
        for index, (label, group) in enumerate(groups.items()):
            limits, returns = np.array([run.limits[name].value for run in group]), _get_returns(group)
            certified, distinct_limits = np.array([run.is_certified for run in group]), np.unique(limits)
            mean_returns = np.array([returns[limits == limit].mean() for limit in distinct_limits])
            series += [
                Series(distinct_limits, mean_returns, label=label, color_index=index),
                Series(limits[certified], returns[certified], kind="dots", color_index=index),
                Series(limits[~certified], returns[~certified], kind="rings", color_index=index),
            ]
            if reversal := _describe_reversal(group, name, labels):
                notes.append(reversal if len(groups) == 1 else f"{reversal} ({label})")
        limit_label = f"{'lower ' * constrained_runs[0].limits[name].at_least}limit on {labels[name]}"
        charts.append(Chart(f"{labels['return']} against the {limit_label}", limit_label, series))
    text = "Each mark is a run: filled if it is certified, and hollow if not. Lines join the means."
    return Section("What each limit costs", text, charts=charts, notes=notes)


def _describe_reversal(runs: list[RunRecord], name: str, labels: Labels) -> str | None:
    """Describe the largest fall in return from a limit that is met to a looser one, the others being equal.

    Every policy that meets the tighter limit meets the looser one too, so the optimum cannot fall.
    """
    points: defaultdict[tuple[str, float], list[RunRecord]] = defaultdict(list)
    for run in runs:
        others = str({key: limit for key, limit in run.limits.items() if key != name})
        points[others, run.limits[name].constraint.upper_value].append(run)
    pairs = [
        (points[tight], points[loose])
        for tight, loose in itertools.combinations(sorted(points), 2)
        if tight[0] == loose[0] and _combine_verdicts(points[tight]) == "met"
    ]

    def compute_fall(pair: tuple[list[RunRecord], list[RunRecord]]) -> float:
        return _get_returns(pair[0]).mean() - _get_returns(pair[1]).mean()

    if not pairs or compute_fall(pair := max(pairs, key=compute_fall)) <= 0:
        return None
    tight_text, loose_text = (
        f"{format_number(_get_returns(group).mean())} at {group[0].limits[name]}" for group in pair
    )
    tight_bounds, loose_bounds = ([x.certificate.return_ for x in group if x.certificate] for group in pair)
    lower = np.array([x.lower for x in tight_bounds], float).mean()  # NaN if a bound is missing
    if lower > np.array([x.upper for x in loose_bounds], float).mean():
        cause = (
            "Training at the looser limit fell short: use the tighter limit's policy, or train for longer."
        )
    else:
        cause = "That is within the evaluations' sampling error."
    return (
        f"The frontier of {labels[name]} runs backwards: the {labels['return']} is {tight_text}, but only "
        f"{loose_text}, which is looser. {cause}"
    )


def _build_learning_section(groups: Groups, limit_names: list[str], labels: Labels) -> Section:
    charts = []
    for name in [None, *limit_names]:  # None stands for the return
        series, limits = [], set()
        for index, (label, group) in enumerate(list(groups.items())[:MAX_CURVE_COUNT]):
            if (started_runs := [run for run in group if run.metrics]) and name in (None, *group[0].limits):
                edges = np.linspace(
                    0, max(run.metrics[-1]["steps"] for run in started_runs), CURVE_BIN_COUNT + 1
                )
                curves = np.array([_compute_bin_means(run, name, edges) for run in started_runs])
                mean, half_width = _compute_t_interval(curves)
                low, high = mean - half_width, mean + half_width
                series.append(Series(edges[1:], mean, low=low, high=high, label=label, color_index=index))
                if name:
                    limits.add(group[0].limits[name].value)
        charts.append(Chart(labels[name or "return"], "steps", series, limits=sorted(limits)))
    text = "Means over seeds, with 95% intervals."
    if len(groups) > MAX_CURVE_COUNT:
        text += f" The first {MAX_CURVE_COUNT} groups are shown."
    return Section("Learning", text, charts=charts)


def _compute_bin_means(
    run: RunRecord, limit_name: str | None, step_edges: Float[np.ndarray, " bins+1"]
) -> Float[np.ndarray, " bins"]:
    """Average a limit's cost, or the return, within each bin of steps. An empty bin gives NaN."""
    values = run.get_worst_costs(limit_name) if limit_name else run.get_metric("return")
    is_finite = np.isfinite(values)
    steps = run.get_metric("steps")[is_finite]
    sums, _ = np.histogram(steps, step_edges, weights=values[is_finite])
    counts, _ = np.histogram(steps, step_edges)
    return sums / np.where(counts, counts, np.nan)
