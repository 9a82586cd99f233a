"""`surefoot report`."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.commands.options import (
    option,
)
from surefoot.cli.output import print_lines


def report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or directories of them.")
    ],
    out: Annotated[
        Path | None, option("--out", "FILE", "report.html, in the run directory if there is only one.")
    ] = None,
    title: Annotated[str | None, option("--title", "TEXT", "The task's name.")] = None,
    label: Annotated[
        list[str] | None,
        option("--label", "NAME=TEXT", "Such as return=profit or 'action[0]=valve'. Repeatable."),
    ] = None,
) -> None:
    """Write one HTML page about a run, or comparing several."""
    from surefoot.api.report import report
    from surefoot.cli.parsing import parse_labels

    print_lines([f"Saved {report(*directories, out=out, title=title, labels=parse_labels(label or []))}"])
