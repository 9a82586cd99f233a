"""`surefoot export`."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.commands.options import (
    option,
)
from surefoot.cli.output import print_lines


def export(
    policy: Annotated[Path, typer.Argument(metavar="DIR", help="A run directory, or a policy file.")],
    out: Annotated[Path, option("--out", "FILE", "A new .onnx or .c file.")],
    mask: Annotated[
        bool, typer.Option("--mask", help="Take an action mask, even if the run used none.")
    ] = False,
    deterministic_action: Annotated[
        bool,
        typer.Option("--deterministic-action", help="Add the action without noise, which is not certified."),
    ] = False,
) -> None:
    """Write a policy as one ONNX or C file, with its limits and certificate."""
    from surefoot.api.export import export

    path = export(policy, out, mask=mask or None, deterministic_action=deterministic_action or None)
    print_lines([f"Saved {path}"])
