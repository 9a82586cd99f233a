"""The elements of a report page, and their rendering as HTML. All text is escaped."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jinja2

from surefoot.reporting.charts import Chart

# Identifies a file as a report, which may be overwritten.
PAGE_MARKER = '<meta name="generator" content="Surefoot">'


@dataclass(frozen=True)
class Cell:
    text: str
    verdict: str = ""  # "met", "violated" or "undecided", which sets the text's color
    shade: float = 0.0  # the background's intensity, from 0 to 1
    style: Literal["", "digest", "blank"] = ""  # a long hash, or a field to fill in by hand


type Row = Sequence[str | Cell]


@dataclass
class Section:
    """A heading, a paragraph, a table, a list and charts. It is omitted if it has none of the last three."""

    title: str
    text: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Row] = ()
    charts: Sequence[Chart] = ()
    notes: Sequence[str] = ()
    is_compact: bool = False  # small charts, which share the first one's legend


def render_page(
    *, title: str, headline: str, verdict: str, summary: list[str], sections: list[Section]
) -> str:
    """Return a self-contained page. `verdict` sets the color of `headline`, which `summary` follows."""
    return _load_template().render(
        title=title, headline=headline, verdict=verdict, summary=summary, sections=sections
    )


@functools.cache
def _load_template() -> jinja2.Template:
    loader = jinja2.PackageLoader("surefoot.reporting")
    return jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    ).get_template("page.html")
