"""The report pages of a `Certificate` and of a `Comparison`."""

from collections.abc import Mapping

from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.reporting.certificate_sections import build_certificate_sections, get_banner
from surefoot.reporting.html import render_page

_DEFAULT_TITLE = "Evaluation of a policy"


def render_certificate_page(
    result: Certificate | Comparison, title: str | None = None, labels: Mapping[str, str] | None = None
) -> str:
    """The second policy of a comparison is presented as the baseline of the first."""
    certificate, comparison = (result.first, result) if isinstance(result, Comparison) else (result, None)
    return render_page(
        title=title or certificate.task or _DEFAULT_TITLE,
        **get_banner(certificate, comparison, labels)._asdict(),
        sections=build_certificate_sections(certificate, comparison, labels),
    )
