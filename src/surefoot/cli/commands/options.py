"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from typer.models import OptionInfo


def option(name: str, metavar: str, help_text: str) -> OptionInfo:
    return typer.Option(name, metavar=metavar, help=help_text, show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
EnvKwargs = Annotated[
    list[str] | None, option("--env-kwarg", "NAME=VALUE", "An argument of the environment. Repeatable.")
]
NoEnvKwargs = Annotated[bool, typer.Option("--no-env-kwargs", help="Leave out the run's env_kwargs.")]
ScenarioOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--scenario",
        "--scenarios",
        metavar="NAME[:ARG=VALUE,...]",
        help="A variant of the environment in which every limit must hold. Repeatable.",
        show_default=False,
    ),
]
NoScenarios = Annotated[bool, typer.Option("--no-scenarios", help="Leave out the run's scenarios.")]
LimitOptions = Annotated[
    list[str] | None,
    option("--limit", "NAME=VALUE", "Per episode, or add /step, /discounted or /probability. Repeatable."),
]
NoLimits = Annotated[bool, typer.Option("--no-limits", help="Leave out the task's or the run's limits.")]
Env = Annotated[str | None, option("--env", "ENV", "By default, the run's own.")]
ReportPath = Annotated[Path | None, option("--report", "FILE", "Also write an HTML page.")]
Columns = Annotated[int | None, option("--columns", "N", "Lay the page's states out as a grid this wide.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
