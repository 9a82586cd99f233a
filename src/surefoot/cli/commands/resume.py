"""`surefoot resume`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from surefoot.cli.commands.options import (
    Env,
    EnvKwargs,
    Json,
    LimitOptions,
    NoEnvKwargs,
    NoLimits,
    NoScenarios,
    Quiet,
    ScenarioOptions,
    option,
)
from surefoot.cli.commands.run_options import Baseline, Deterministic, StartPolicy, TimeLimit
from surefoot.core.durations import start_clock

if TYPE_CHECKING:
    from collections.abc import Callable

    from surefoot import Improvement, Run


@start_clock()
def resume(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")],
    steps: Annotated[str | None, option("--steps", "N", "A new total, counted from the run's start.")] = None,
    limit: LimitOptions = None,
    no_limits: NoLimits = False,
    env: Env = None,
    env_kwarg: EnvKwargs = None,
    scenario: ScenarioOptions = None,
    no_scenarios: NoScenarios = False,
    no_env_kwargs: NoEnvKwargs = False,
    start_policy: StartPolicy = None,
    baseline: Baseline = None,
    time_limit: TimeLimit = None,
    deterministic: Deterministic = None,
    checkpoint: Annotated[Path | None, option("--checkpoint", "FILE", "By default, the latest.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Go on with a run that was stopped, or give a run more steps or new limits."""
    from surefoot.api.resume import resume
    from surefoot.cli.certificate_output import train_and_print
    from surefoot.cli.cpi_output import improve_and_print
    from surefoot.cli.parsing import parse_count, parse_env_kwargs, parse_scenarios
    from surefoot.cli.run_arguments import merge_run_limits
    from surefoot.storage.file_names import CPI_FILE

    resume_run = functools.partial(
        resume,
        directory,
        env_kwargs=parse_env_kwargs(env_kwarg, discard_stored=no_env_kwargs),
        scenarios=parse_scenarios(scenario, discard_stored=no_scenarios),
        steps=None if steps is None else parse_count("steps", steps),
        limits=merge_run_limits(directory, limit, no_limits=no_limits),
        env=env,
        start_policy=start_policy,
        baseline=baseline,
        time_limit=time_limit,
        deterministic=deterministic,
        checkpoint=checkpoint,
        progress=not quiet,
    )
    if (directory / CPI_FILE).exists():
        raise typer.Exit(improve_and_print(cast("Callable[[], Improvement]", resume_run), as_json=as_json))
    raise typer.Exit(train_and_print(cast("Callable[[], Run]", resume_run), as_json=as_json))
