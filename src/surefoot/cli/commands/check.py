"""The command that runs the conformance checks of an environment."""

import json
from typing import Annotated

import typer

from surefoot.cli.commands.options import EnvKwargs, Json, LimitOptions, option


def check(
    env: Annotated[str, typer.Argument(metavar="ENV", help="As for train.")],
    limit: LimitOptions = None,
    env_kwarg: EnvKwargs = None,
    masks: Annotated[bool, typer.Option("--use-action-mask", help='Honour info["action_mask"].')] = False,
    step_timeout: Annotated[float | None, option("--step-timeout", "SECONDS", "600 by default.")] = None,
    as_json: Json = False,
) -> None:
    """Test how copies of an environment behave, and show what Surefoot does about it."""
    from surefoot.api.check import check_env
    from surefoot.cli.output import open_results_stream
    from surefoot.cli.parsing import parse_assignments, parse_limits
    from surefoot.core.text import escape_control_characters

    with open_results_stream(as_json) as results:
        report = check_env(
            env,
            parse_limits(limit) if limit else None,
            env_kwargs=parse_assignments(env_kwarg or []),
            use_action_mask=masks,
            step_timeout=step_timeout,
        )
        text = escape_control_characters(str(report), keep_newlines=True)
        print(json.dumps(report.as_json()) if as_json else text, file=results)
    raise typer.Exit(0 if report.ok else 2)
