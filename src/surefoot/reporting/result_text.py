"""Certificates and comparisons as terminal text. User-supplied names are shown as text, never as markup."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from surefoot.core.text import escape_control_characters
from surefoot.evaluation.certificate import Bounds, Certificate, Comparison
from surefoot.reporting.formatting import format_estimate, format_number
from surefoot.reporting.run_record import UpdateMetrics

if TYPE_CHECKING:
    from surefoot.storage.comparison_file import RunComparisons

_VERDICT_COLORS = {"met": "green", "violated": "red", "undecided": "yellow"}


def format_certificate(certificate: Certificate, metrics: Sequence[UpdateMetrics] = ()) -> Text:
    """Format the verdicts and, given a run's `metrics`, the cost incurred during training."""
    lines = [
        _make_line(
            f"{certificate.headline} ({certificate.basis})", f"bold {_VERDICT_COLORS[certificate.verdict]}"
        ),
        Text(f"  return per {certificate.return_unit}: {format_estimate(certificate.return_)}"),
    ]
    for name, cost in certificate.column_costs.items():
        description = f"  {name}: {format_estimate(cost)}, limit {cost.constraint}: "
        lines.append(Text.assemble(_make_line(description), (cost.verdict, _VERDICT_COLORS[cost.verdict])))
    if certificate.reason:
        lines.append(Text(escape_control_characters(certificate.reason, keep_newlines=True)))
    if metrics and certificate.update not in (None, metrics[-1]["update"]):
        lines.append(Text(f"The policy is that of update {certificate.update} of {metrics[-1]['update']}."))
    for name, total in metrics[-1].get("total_costs", {}).items() if metrics else ():
        fraction_above = metrics[-1]["share_above"][name]
        side = result.constraint.violating_side if (result := certificate.column_costs.get(name)) else "above"
        lines.append(
            _make_line(
                f"While learning, {name} came to {format_number(total)} in all, and was {side} its limit in "
                f"{fraction_above:.0%} of updates."
            )
        )
    return Text("\n").join(lines)


def format_comparison(comparison: Comparison) -> Text:
    verdicts = {"first": "The first has the higher return", "second": "The second has the higher return"}
    lines = [
        Text("First: ") + format_certificate(comparison.first),
        Text("Second: ") + format_certificate(comparison.second),
    ]
    lines.append(
        Text(
            f"{verdicts.get(comparison.better, 'Neither return is shown to be higher')}. First less second:",
            "bold",
        )
    )
    differences = [("return", comparison.return_), *comparison.costs.items()]
    return Text("\n").join(
        [*lines, *(_make_line(f"  {name}: {format_estimate(bounds)}") for name, bounds in differences)]
    )


def describe_comparisons(comparisons: RunComparisons) -> list[str]:
    """Return sentences on whether the start policy was kept, and on which policy is better, by how much."""
    sentences, start = [], comparisons.start_policy
    if start and comparisons.kept_start_policy:
        cause = "shown to meet the limits" if start.first.verdict != "met" else "shown to be as good"
        sentences.append(f"The start policy is kept, as the trained policy is not {cause}.")
    if start:
        sentences.append(_describe_difference(start, "trained policy", "start policy"))
    if baseline := comparisons.separate_baseline:
        sentences.append(_describe_difference(baseline, "policy", "baseline"))
    return sentences


def _describe_difference(comparison: Comparison, first: str, second: str) -> str:
    difference, unit = comparison.return_, comparison.first.return_unit
    if comparison.better == "first":
        claim = (
            f"The {first} has a higher return than the {second}, by {format_estimate(difference)} per {unit}."
        )
    elif comparison.better == "second":
        lower, upper = (None if end is None else -end for end in (difference.upper, difference.lower))
        margin = format_estimate(Bounds(-difference.mean, lower, upper))
        claim = f"The {second} has a higher return than the {first}, by {margin} per {unit}."
    else:
        claim = (
            f"Neither return is shown to be higher: the {first}'s less the {second}'s is "
            f"{format_estimate(difference)} per {unit}."
        )
    if not comparison.first.costs:
        return claim
    statuses = {
        "met": "meets the limits",
        "violated": "violates a limit",
        "undecided": "is not shown to meet the limits",
    }
    first_status, second_status = statuses[comparison.first.verdict], statuses[comparison.second.verdict]
    if first_status == second_status == statuses["met"]:
        return f"{claim} Both meet the limits."
    return f"{claim} The {first} {first_status}, and the {second} {second_status}."


def format_run(
    certificate: Certificate,
    metrics: Sequence[UpdateMetrics],
    comparisons: RunComparisons,
    warnings: Sequence[str],
) -> Text:
    """Format a run's certificate, those of the other policies that it evaluated, and its conclusions."""
    lines, others = [format_certificate(certificate, metrics)], {}
    if start := comparisons.start_policy:
        others = (
            {"Trained policy": start.first}
            if comparisons.kept_start_policy
            else {"Start policy": start.second}
        )
    if baseline := comparisons.separate_baseline:
        others["Baseline"] = baseline.second
    lines += [
        Text(f"{label}: ") + format_certificate(dataclasses.replace(x, reason=None))
        for label, x in others.items()
    ]
    lines += [_make_line(sentence, "bold") for sentence in describe_comparisons(comparisons)]
    return Text("\n").join([*lines, *(_make_line(warning, "yellow") for warning in warnings)])


def _make_line(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)
