"""The report page of a certificate or a policy improvement from logged data."""

from collections.abc import Mapping

from surefoot.api.logged_improvement import LoggedImprovement
from surefoot.offline.certificate import LoggedCertificate
from surefoot.offline.improvement import Candidate
from surefoot.reporting.certificate_sections import build_certificate_sections, get_banner
from surefoot.reporting.formatting import format_estimate, format_number
from surefoot.reporting.html import Cell, Row, Section, render_page
from surefoot.reporting.result_text import format_certificate

_PROBABILITY_SOURCES = {
    "policy": "computed from the logging policy",
    "logged": "read from the log",
    "estimated": "estimated from the logged actions",
}


def render_logged_page(
    result: LoggedCertificate | LoggedImprovement,
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> str:
    if isinstance(result, LoggedCertificate):
        *sections, approval = build_certificate_sections(result, None, labels, result.assumptions)
        return render_page(
            title=title or "Evaluation of a policy from logged data",
            **get_banner(result, None, labels)._asdict(),
            sections=[*sections, _build_overlap_section(result), approval],
        )
    certificate, comparison = result.certificate, result.comparison if result.updates else None
    *sections, approval = build_certificate_sections(
        certificate, comparison, labels, result.guarantees.notes, names=("New policy", "Logged behaviour")
    )
    sections.append(_build_candidate_section(result.candidates, result.policy))
    subject = "The new policy" if result.updates else "The logged behaviour"
    return render_page(
        title=title or "Policy improvement from logged data",
        headline=result.headline,
        verdict="met" if result.updates else "undecided",
        summary=[*filter(None, [result.reason]), f"{subject}: {certificate.headline}."],
        sections=[*sections, _build_overlap_section(certificate), approval] if result.updates else sections,
    )


def format_logged_result(result: LoggedImprovement) -> list[str]:
    """Return the lines that the command line prints."""
    subject = "The new policy" if result.updates else "The logged behaviour"
    lines = [result.headline, *filter(None, [result.reason])]
    lines += f"{subject}: {format_certificate(result.certificate).plain}".splitlines()
    if result.folder or result.path:
        return [*lines, *result.guarantees.notes, f"Saved in {result.folder or result.path}"]
    return [*lines, *result.guarantees.notes, *["Add --out to save the policy."] * result.updates]


def _build_overlap_section(certificate: LoggedCertificate) -> Section:
    rows: list[Row] = [
        [
            "Episodes scored",
            f"{certificate.episodes:,}",
            f"{certificate.pilot_episodes:,} more were used only for fitting",
        ],
        ["Overlap", f"{certificate.overlap:.1%}", "the mean of min(weight, 1); 100% for the logging policy"],
        ["Effective sample size", f"{certificate.effective_sample_size:,.0f}", "(Σ weight)² / Σ weight²"],
        [
            "Mean weight",
            format_number(certificate.mean_weight),
            "far below 1 if the log lacks episodes like the policy's",
        ],
        ["Largest weight", format_number(certificate.max_weight), ""],
        [
            "The fitted model's return",
            format_number(certificate.model_return),
            "for comparison; it is not evidence",
        ],
    ]
    text = (
        "An episode's weight is its probability under the policy, divided by that under the logging policy. "
        f"The latter were {_PROBABILITY_SOURCES[certificate.probabilities]}."
    )
    return Section("Overlap", text, rows=rows)


def _build_candidate_section(candidates: list[Candidate], returned_policy: object) -> Section:
    names = list(candidates[0].certificate.costs)
    rows: list[Row] = []
    for candidate in candidates:
        certificate, outcome = (
            candidate.certificate,
            "returned" if candidate.policy is returned_policy else "passed",
        )
        rows.append(
            [
                f"{candidate.max_kl:.2g}",
                format_estimate(candidate.gain),
                *(Cell(format_estimate(x), verdict=x.verdict) for x in certificate.costs.values()),
                f"{certificate.overlap:.0%}",
                f"{certificate.effective_sample_size:,.0f}",
                Cell(candidate.rejection or outcome, verdict="undecided" if candidate.rejection else "met"),
            ]
        )
    header = ["KL bound", "Gain", *names, "Overlap", "Effective sample size", "Outcome"]
    text = (
        "Each was proposed on one part of the episodes, and tested on the rest. The KL bound is per episode."
    )
    return Section("Candidates", text, header, rows)
