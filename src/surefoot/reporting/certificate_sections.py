"""The parts of a page that present a certificate, and its baseline, to a reader who must approve a policy.

`get_banner` gives the top of a page, and `build_certificate_sections` the sections that follow it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.evaluation.certificate import (
    EXACT_METHOD,
    Certificate,
    Comparison,
    CostBounds,
    Verdict,
    format_probability_bound,
)
from surefoot.reporting.charts import Chart, Series
from surefoot.reporting.formatting import NO_BREAK_SPACE, format_bound, format_estimate, format_number
from surefoot.reporting.html import Cell, Row, Section
from surefoot.reporting.labels import Labels
from surefoot.reporting.trace_section import build_trace_section

SIMULATION_NOTE = (
    "The results are of the environment as simulated. They say nothing about conditions that it does not "
    "produce."
)


class Banner(NamedTuple):
    """The arguments of `render_page` that fill the top of a page."""

    headline: str
    verdict: Verdict
    summary: list[str]


def is_below_baseline(comparison: Comparison | None) -> bool:
    """Return True if the first policy's estimated return is the lower, whether or not significantly."""
    if comparison is None:
        return False
    # A paired difference may come from fewer episodes than the certificates, so both estimates count.
    return comparison.return_.mean < 0 or comparison.first.return_.mean < comparison.second.return_.mean


def get_banner(
    certificate: Certificate,
    comparison: Comparison | None = None,
    labels: Mapping[str, str] | None = None,
) -> Banner:
    """Return a banner that is green only if the limits are met and the return is not below the baseline's.

    `comparison` has the policy of `certificate` first, and the baseline second.
    """
    return_name, headline, verdict = Labels(labels or {})["return"], certificate.headline, certificate.verdict
    returns = f"{format_number(certificate.return_.mean)} per {certificate.return_unit}"
    if comparison:
        returns += f", against {format_number(comparison.second.return_.mean)} for the baseline"
    summary = [f"The {return_name} is {returns}. {certificate.basis[0].upper()}{certificate.basis[1:]}."]
    if comparison:
        outcome = {"first": "is shown to be higher", "second": "is shown to be lower"}.get(comparison.better)
        summary.append(
            f"The policy's {return_name} {outcome}." if outcome else "Neither is shown to be the higher."
        )
        if comparison.second.verdict == "violated":
            summary[-1] += " The baseline violates a limit."
        if is_below_baseline(comparison):
            qualifier = "Worse" if comparison.better == "second" else "Possibly worse"
            headline = f"{qualifier} than the baseline. {headline}"
            verdict = "undecided" if verdict == "met" else verdict
    return Banner(headline, verdict, summary + ([certificate.reason] if certificate.reason else []))


def build_certificate_sections(
    certificate: Certificate,
    comparison: Comparison | None = None,
    labels: Mapping[str, str] | None = None,
    notes: Sequence[str] = (SIMULATION_NOTE,),
    names: tuple[str, str] = ("Policy", "Baseline"),
) -> list[Section]:
    """Return the sections in reading order. One that has no content is omitted from the page.

    Args:
        certificate: The evaluation of the policy.
        comparison: That policy (first) and the baseline (second), if there is one.
        labels: Maps `return`, a limit's name or a signal's name to the text that the page shows for it.
        notes: What the evidence assumes, listed under what is proved.
        names: The column titles of the two policies.
    """
    labels = Labels(labels or {})
    return [
        build_request_section(certificate, labels),
        build_proof_section(certificate, labels, notes),
        *([build_baseline_section(comparison, labels, names)] if comparison else []),
        build_scenario_section(certificate, comparison, labels, names[1]),
        build_trace_section(certificate, comparison.second if comparison else None, labels, names[1]),
        build_distribution_section(certificate, labels),
        build_approval_section(certificate),
    ]


def describe_quantity(name: str, cost: CostBounds, labels: Labels) -> str:
    """Return what a limit bounds, such as "mean heat per episode"."""
    signal, constraint = labels[name if name in labels else cost.cost or name], cost.constraint
    if constraint.is_indicator:
        event = f"total {signal} above {cost.above:g}" if cost.above else f"any {signal}"
        return f"probability of an episode with {event}"
    if constraint.is_discounted:
        return f"mean discounted sum of {signal}"
    return f"mean {signal} {constraint.unit_label}"


def describe_requirement(cost: CostBounds) -> str:
    return f"{_get_direction(cost)} {cost.limit:g}"


def build_request_section(certificate: Certificate, labels: Labels) -> Section:
    rows: list[Row] = [["Objective", f"A high {labels['return']} per {certificate.return_unit}."]]
    rows += [
        [
            f"Limit on {labels[name]}",
            f"The {describe_quantity(name, cost, labels)} is {describe_requirement(cost)}.",
        ]
        for name, cost in certificate.costs.items()
    ]
    if certificate.scenarios:
        rows.append(["Scenarios", f"Every limit holds in each of: {', '.join(certificate.scenarios)}."])
    if certificate.costs and certificate.method != EXACT_METHOD:
        rows.append(["Confidence", f"{100 * certificate.confidence:g}%, for all the limits together."])
    return Section("What was asked", rows=rows)


def build_proof_section(certificate: Certificate, labels: Labels, notes: Sequence[str] = ()) -> Section:
    rows: list[Row] = []
    for name, cost in certificate.costs.items():
        row = [labels[name], describe_requirement(cost), format_number(cost.mean), _describe_proof(cost)]
        rows.append([*row, _make_verdict_cell(cost.verdict), *([cost.scenario] if cost.scenario else [])])
    header = [
        "Limit",
        "Asked",
        "Measured",
        "Proved",
        "Verdict",
        *["Worst scenario"] * bool(certificate.scenarios),
    ]
    statements = [
        _describe_cap(name, cost, labels, "step" if certificate.step_range else "episode")
        for name, cost in certificate.costs.items()
        if cost.exceedance_probability is not None
    ]
    if any(not cost.constraint.is_indicator for cost in certificate.costs.values()):
        statements.append("A limit on a mean does not bound every episode: single ones can be beyond it.")
    if certificate.policy_sha256 and certificate.policy_sha256 == _get_policy_digest(certificate):
        statements.append(
            "The policy was evaluated without action noise."
            if certificate.deterministic
            else "The policy was evaluated with its action noise. Without the noise it is not certified."
        )
    text = f"From {certificate.basis}. The {labels['return']} is {format_estimate(certificate.return_)}."
    return Section("What is proved", text, header=header, rows=rows, notes=[*statements, *notes])


def build_baseline_section(
    comparison: Comparison, labels: Labels, names: tuple[str, str] = ("Policy", "Baseline")
) -> Section:
    first, second = comparison.first, comparison.second
    returns = [format_number(certificate.return_.mean) for certificate in (first, second)]
    verdicts = {"first": "met", "second": "violated", "undecided": ""}
    difference = Cell(format_estimate(comparison.return_), verdicts[comparison.better])
    rows: list[Row] = [[f"{labels['return']} per {first.return_unit}", *returns, difference]]
    rows += [
        [
            f"{labels[name]} ({describe_requirement(cost)})",
            *(_make_cost_cell(certificate.costs[name]) for certificate in (first, second)),
            format_estimate(comparison.costs[name]),
        ]
        for name, cost in first.costs.items()
    ]
    text = f"The difference is {names[0].lower()} less {names[1].lower()}, with its confidence interval."
    if first.scenarios:
        text += " A limit shows its worst scenario. Returns and differences are means over the scenarios."
    title = f"{names[0]} and {names[1].lower()}"
    return Section(title, text, header=["", *names, "Difference"], rows=rows)


def build_scenario_section(
    certificate: Certificate, comparison: Comparison | None, labels: Labels, baseline_name: str = "Baseline"
) -> Section:
    baselines = comparison.second.scenarios if comparison else {}
    rows: list[Row] = []
    for name, part in certificate.scenarios.items():
        costs = [
            Cell(
                f"{format_number(cost.mean)} ({_describe_proof(cost).replace(' ', NO_BREAK_SPACE)})",
                cost.verdict,
            )
            for cost in part.costs.values()
        ]
        row: list[str | Cell] = [
            name,
            _make_verdict_cell(part.verdict),
            format_number(part.return_.mean),
            *costs,
        ]
        row.append(f"{part.episodes or part.resets:,}")
        if baseline := baselines.get(name):
            row.append(Cell(f"{format_number(baseline.return_.mean)}, {baseline.verdict}", baseline.verdict))
        rows.append(row)
    limits = [f"{labels[name]} ({describe_requirement(cost)})" for name, cost in certificate.costs.items()]
    header = [
        "Scenario",
        "Verdict",
        labels["return"],
        *limits,
        "Resets" if certificate.resets else "Episodes",
    ]
    header += [f"{baseline_name}'s {labels['return']} and verdict"] * bool(baselines)
    text = (
        "Each limit's measured value, and what is proved of it. The confidence covers all scenarios together."
    )
    return Section("Scenarios", text, header=header, rows=rows)


def build_distribution_section(certificate: Certificate, labels: Labels) -> Section:
    sample_unit = "episodes" if certificate.episodes else "resets"
    charts = [
        Chart(
            title=f"{labels[name]}: % of {sample_unit}" + (f" in {cost.scenario}" if cost.scenario else ""),
            x_label=cost.constraint.unit_label,
            series=[Series(histogram[0], 100 * np.array(histogram[1]) / sum(histogram[1]), kind="bars")],
            limits=[cost.limit],
        )
        for name, cost in certificate.costs.items()
        if (histogram := cost.histogram) and not cost.constraint.is_indicator
    ]
    return Section(f"Variation between {sample_unit}", "The limit is on the mean of each.", charts=charts)


def build_approval_section(certificate: Certificate) -> Section:
    digest = _get_policy_digest(certificate)
    rows: list[Row] = [["Policy (SHA-256)", Cell(digest, style="digest")]] if digest else []
    rows.append(["Method in each scenario" if certificate.scenarios else "Method", certificate.method])
    rows += [[field, Cell("", style="blank")] for field in ("Approved by", "Date and signature")]
    return Section("Approval", "This page applies to the policy below, and to no other.", rows=rows)


def _get_policy_digest(certificate: Certificate) -> str | None:
    """For a controller it is the digest of the code, as `policy_sha256` is of a file with only the spaces."""
    return certificate.fingerprints.get("policy") or certificate.policy_sha256


def _get_direction(cost: CostBounds) -> str:
    return "at least" if cost.at_least else "at most"


def _describe_proof(cost: CostBounds) -> str:
    """Return the confidence bound that decides the verdict, rounded so that it remains true."""
    is_lower_bound = cost.at_least != (cost.verdict == "violated")
    if (bound := cost.lower if is_lower_bound else cost.upper) is None:
        return "no bound"
    return (
        f"at least {format_bound(bound, round_up=False)}"
        if is_lower_bound
        else f"at most {format_bound(bound, round_up=True)}"
    )


def _describe_cap(name: str, cost: CostBounds, labels: Labels, sample_unit: str) -> str:
    probability = format_probability_bound(cost.exceedance_probability or 0.0)
    length = f", or an episode longer than {cost.length_cap:,} steps," if cost.length_cap else ""
    scenario = f"In {cost.scenario}, such" if cost.scenario else "Such"
    return (
        f"No range is known for {labels[name]}, so the proof counts a value {cost.constraint.violating_side} "
        f"{cost.cap:g} per {sample_unit} as {cost.cap:g}. {scenario} a value{length} has a "
        f"probability of at most {probability}."
    )


def _make_verdict_cell(verdict: Verdict) -> Cell:
    return Cell(verdict, verdict=verdict)


def _make_cost_cell(cost: CostBounds) -> Cell:
    return Cell(f"{format_number(cost.mean)}, {cost.verdict}", cost.verdict)
