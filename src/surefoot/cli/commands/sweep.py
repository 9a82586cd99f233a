"""`surefoot sweep`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli.commands.options import (
    EnvKwargs,
    Json,
    NoLimits,
    ScenarioOptions,
    option,
)
from surefoot.cli.commands.run_options import (
    Baseline,
    Deterministic,
    History,
    Recurrent,
    Replay,
    StartPolicy,
    TimeLimit,
)
from surefoot.cli.exit_status import ExitStatus
from surefoot.cli.output import open_results_stream, print_lines
from surefoot.core.errors import BadInput
from surefoot.core.text import escape_control_characters

if TYPE_CHECKING:
    from surefoot.api.sweep import Trial


def sweep(
    env: Annotated[str, typer.Argument(metavar="ENV", help="As for train.")],
    out: Annotated[Path, option("--out", "DIR", "A new directory, or that of a sweep to finish.")],
    seeds: Annotated[str, option("--seeds", "N", "A count, or a list such as 7,8,9.")] = "1",
    limit: Annotated[
        list[str] | None, option("--limit", "NAME=VALUES", "Such as cost=10,25,50. Repeatable.")
    ] = None,
    no_limits: NoLimits = False,
    algorithm: Annotated[str, option("--algorithm", "NAMES", "Such as cpo,trpo.")] = "cpo",
    steps: Annotated[str | None, option("--steps", "N", "Of each run.")] = None,
    assignments: Annotated[
        list[str] | None,
        option("--set", "NAME=VALUES", "Any setting, with one value or several. Repeatable."),
    ] = None,
    env_kwarg: EnvKwargs = None,
    scenario: ScenarioOptions = None,
    start_policy: StartPolicy = None,
    baseline: Baseline = None,
    time_limit: TimeLimit = None,
    deterministic: Deterministic = None,
    history: History = None,
    recurrent: Recurrent = False,
    replay: Replay = None,
    processes: Annotated[
        int | None, option("--processes", "N", "Runs at once; one per core by default.")
    ] = None,
    cluster: Annotated[str | None, option("--cluster", "ADDRESS", "Of a Dask scheduler.")] = None,
    as_json: Json = False,
) -> None:
    """Train once for each combination of seeds, limits, algorithms and settings."""
    from surefoot.api.sweep import sweep
    from surefoot.cli import parsing

    fixed_settings, varied_settings = parsing.parse_setting_lists(assignments or [])
    arguments: dict[str, Any] = fixed_settings | {
        "vary": varied_settings,
        "seeds": parsing.parse_seeds(seeds),
        "processes": processes,
        "limits": parsing.parse_limit_lists(limit)
        if limit and not no_limits
        else parsing.parse_limit_options(limit, no_limits=no_limits),
        "algorithm": [name.strip() for name in algorithm.split(",")],
        "env_kwargs": parsing.parse_assignments(env_kwarg or []),
        "scenarios": parsing.parse_scenarios(scenario),
    }
    options = {
        "start_policy": start_policy,
        "baseline": baseline,
        "time_limit": time_limit,
        "deterministic": deterministic,
        "history": history,
        "recurrent": recurrent or None,
        "replay": replay,
    }
    arguments |= {name: value for name, value in options.items() if value is not None}
    if steps:
        arguments["steps"] = parsing.parse_count("steps", steps)
    with open_results_stream(as_json) as results, _open_executor(cluster) as executor:
        try:
            trials = sweep(env, out=out, executor=executor, callback=_print_progress, **arguments).runs
        except KeyboardInterrupt:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
            raise typer.Exit(ExitStatus.FAILURE) from None
        if as_json:
            print(json.dumps({"folder": str(out), "runs": [x.as_json() for x in trials]}), file=results)
        else:
            print(*map(format_trial, trials), sep="\n", file=results)
            print_lines([f"Saved in {out}"], results)
    if any(trial.error for trial in trials):
        raise typer.Exit(ExitStatus.FAILURE)
    if not all(trial.certificate and trial.certificate.verdict == "met" for trial in trials):
        raise typer.Exit(ExitStatus.LIMITS_NOT_MET)


@contextlib.contextmanager
def _open_executor(address: str | None) -> Iterator[Executor | None]:
    """Connect to the Dask scheduler at `address`, if there is one."""
    if not address:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise BadInput('--cluster needs Dask: pip install "surefoot[cluster]".') from None
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield client.get_executor(pure=False)


def _print_progress(trial: Trial) -> None:
    print(format_trial(trial), file=sys.stderr)


def format_trial(trial: Trial) -> str:
    from surefoot.reporting.formatting import format_estimate

    if not (certificate := trial.certificate):
        return escape_control_characters(f"{trial.folder.name}: failed. {trial.error}", keep_newlines=True)
    costs = "".join(f", {name} {cost.mean:.4g}" for name, cost in certificate.costs.items())
    text = f"{trial.folder.name}: return {certificate.return_.mean:.4g}{costs}, {certificate.verdict}"
    if trial.kept_start_policy:
        text += "; kept the start policy"
    if trial.comparison and trial.comparison.first != trial.comparison.second:
        text += f"; return less the baseline's {format_estimate(trial.comparison.return_)}"
    return escape_control_characters(text)
