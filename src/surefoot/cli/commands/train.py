"""`surefoot train`."""

import datetime
import re
from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.commands.options import (
    EnvKwargs,
    Json,
    LimitOptions,
    NoLimits,
    Quiet,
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
from surefoot.core.config import ALGORITHMS
from surefoot.core.durations import start_clock


@start_clock()
def train(
    env: Annotated[
        str | None,
        typer.Argument(metavar="ENV", help="A built-in task, a Gymnasium id, module:Id or file.py:name."),
    ] = None,
    limit: LimitOptions = None,
    no_limits: NoLimits = False,
    algorithm: Annotated[
        str | None,
        option(
            "--algorithm",
            "NAME",
            f"One of {', '.join(ALGORITHMS)}. The default is cpo.",
        ),
    ] = None,
    steps: Annotated[str | None, option("--steps", "N", "Such as 500k or 10M (the default).")] = None,
    seed: Annotated[int | None, option("--seed", "N", "0 by default.")] = None,
    out: Annotated[
        Path | None, option("--out", "DIR", "A new directory. By default, one under runs/.")
    ] = None,
    config: Annotated[
        Path | None, option("--config", "FILE", "A TOML file of settings; options override it.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        option("--set", "NAME=VALUE", "Any setting of the run or the algorithm. Repeatable."),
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
    join: Annotated[
        tuple[str, int, int] | None,
        option("--join", "ADDRESS HOSTS INDEX", "Share the run with other hosts."),
    ] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Train a policy within limits, then evaluate it on fresh episodes."""
    from surefoot.cli.run_arguments import build_train_arguments

    flags = {"recurrent": recurrent or None, "replay": replay}
    arguments = build_train_arguments(
        config=config,
        env=env,
        limits=limit,
        no_limits=no_limits,
        algorithm=algorithm,
        steps=steps,
        seed=seed,
        assignments=[*(assignments or []), *(f"{name}={x}" for name, x in flags.items() if x is not None)],
        env_kwargs=env_kwarg,
        scenarios=scenario,
        start_policy=start_policy,
        baseline=baseline,
        time_limit=time_limit,
        deterministic=deterministic,
        history=history,
    )
    from surefoot.api.train import train
    from surefoot.cli.certificate_output import train_and_print

    if join:
        from surefoot.jax_utils.sharding import join_hosts

        join_hosts(*join)
    directory = out or _get_default_directory(arguments["env"])
    status = train_and_print(lambda: train(**arguments, out=directory, progress=not quiet), as_json=as_json)
    raise typer.Exit(status)


def _get_default_directory(env: str) -> Path:
    from surefoot.storage.run_directory import find_unused_path

    name = re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2])
    return find_unused_path(Path("runs") / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
