"""`surefoot cpi`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from surefoot.cli.commands.model_options import (
    MODEL_SUFFIXES,
    Average,
    Goal,
    Horizon,
    Minimise,
    Reward,
    Start,
    Terminal,
    read_model,
)
from surefoot.cli.commands.options import (
    Columns,
    EnvKwargs,
    Json,
    LimitOptions,
    NoLimits,
    Quiet,
    ReportPath,
    option,
)
from surefoot.cli.cpi_output import improve_and_print
from surefoot.core.errors import BadInput

if TYPE_CHECKING:
    from surefoot.api.cpi_output import PolicyOutput
    from surefoot.tabular.model import FiniteCMDP


def cpi(
    file_or_env: Annotated[
        str, typer.Argument(metavar="FILE_OR_ENV", help="A model's file, or an environment as for train.")
    ],
    discount: Annotated[
        float | None, option("--discount", "G", "Below 1. By default an episode's return is not discounted.")
    ] = None,
    epsilon: Annotated[float | None, option("--epsilon", "E", "By default it shrinks in stages.")] = None,
    delta: Annotated[
        float, option("--delta", "D", "The chance that a guarantee fails; 0.05 by default.")
    ] = 0.05,
    rule: Annotated[str, option("--rule", "NAME", "fast (the default) or theorem.")] = "fast",
    limit: LimitOptions = None,
    no_limits: NoLimits = False,
    start: Start = None,
    terminal: Terminal = None,
    horizon: Horizon = None,
    average: Average = False,
    reward: Reward = None,
    goal: Goal = None,
    minimise: Minimise = False,
    start_policy: Annotated[
        str | None,
        option(
            "--start-policy", "POLICY", "A saved policy, or a controller as file.py:name. Uniform by default."
        ),
    ] = None,
    reward_range: Annotated[
        tuple[float, float] | None, option("--reward-range", "LOW HIGH", "Of one step. By default, as seen.")
    ] = None,
    cost_range: Annotated[
        list[str] | None, option("--cost-range", "NAME=LOW..HIGH", "Of one step. Repeatable.")
    ] = None,
    max_samples: Annotated[str | None, option("--max-samples", "N", "The most restarts.")] = None,
    max_steps: Annotated[str | None, option("--max-steps", "N", "The most steps.")] = None,
    sampled: Annotated[bool, typer.Option("--sampled", help="Use only samples of a model.")] = False,
    seed: Annotated[int, option("--seed", "N", "0 by default.")] = 0,
    step_timeout: Annotated[
        float | None, option("--step-timeout", "SECONDS", "After which a step counts as failed.")
    ] = None,
    algorithm: Annotated[
        str, option("--algorithm", "NAME", "The learner that proposes; cpo by default.")
    ] = "cpo",
    chooser: Annotated[
        str | None, option("--chooser", "NAME", "tabular or neural. By default, by the spaces.")
    ] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Accept only a policy without action noise.")
    ] = False,
    max_updates: Annotated[int | None, option("--max-updates", "N", "The most updates.")] = None,
    max_episode_steps: Annotated[int | None, option("--max-episode-steps", "N", "Truncate episodes.")] = None,
    workers: Annotated[
        int | None, option("--workers", "N", "Worker processes. By default, by timing.")
    ] = None,
    use_action_mask: Annotated[
        bool, typer.Option("--use-action-mask", help="Apply info's action_mask.")
    ] = False,
    env_kwarg: EnvKwargs = None,
    out: Annotated[
        Path | None,
        option("--out", "PATH", "A run directory, or a file for the policy: CSV for a model."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, if any.")] = False,
    quiet: Quiet = False,
    report_path: ReportPath = None,
    columns: Columns = None,
    as_json: Json = False,
) -> None:
    """Improve a policy without ever making it worse, by Conservative Policy Iteration."""
    from surefoot.api.cpi import cpi
    from surefoot.api.report import validate_page_path
    from surefoot.cli.parsing import parse_assignments, parse_count, parse_limits
    from surefoot.constraints.limit import parse_range
    from surefoot.tabular.formats.csv_policy import read_policy

    cost_ranges = {name: parse_range(str(x)) for name, x in parse_assignments(cost_range or []).items()}
    run_cpi = functools.partial(
        cpi,
        epsilon=epsilon,
        delta=delta,
        rule=cast(Literal["fast", "theorem"], rule),  # `cpi` validates it
        limits=parse_limits(limit or []) if limit or no_limits else None,
        max_samples=parse_count("max_samples", max_samples) if max_samples else None,
        max_steps=parse_count("max_steps", max_steps) if max_steps else None,
        discount=discount,
        reward_range=reward_range,
        cost_range=cost_ranges or None,
        sampled=sampled,
        seed=seed,
        env_kwargs=parse_assignments(env_kwarg or []) or None,
        step_timeout=step_timeout,
        algorithm=algorithm,
        chooser=cast(Literal["tabular", "neural"] | None, chooser),
        deterministic=deterministic,
        max_updates=max_updates,
        max_episode_steps=max_episode_steps,
        workers=workers,
        use_action_mask=use_action_mask,
        resume=resume,
        progress=not quiet,
    )
    if report_path:
        validate_page_path(report_path)
    model_options = {
        "start": start, "terminal": terminal, "horizon": horizon, "average": average, "reward": reward,
        "goal": goal, "minimise": minimise,
    }  # fmt: skip
    model = _read_model(file_or_env, discount, model_options)
    policy = read_policy(model, Path(start_policy)) if model and start_policy else start_policy
    improve = functools.partial(
        run_cpi, model or file_or_env, start_policy=policy, out=out and _create_output(out, model)
    )
    raise typer.Exit(
        improve_and_print(improve, as_json=as_json, report_path=report_path, model=model, columns=columns)
    )


def _read_model(file_or_env: str, discount: float | None, model_options: dict[str, Any]) -> FiniteCMDP | None:
    """Return None if `file_or_env` names an environment."""
    if Path(file_or_env).is_file() or file_or_env.lower().endswith(MODEL_SUFFIXES):
        return read_model(file_or_env, discount=discount, **model_options)
    for name in (name for name, value in model_options.items() if value not in (None, False, [])):
        raise BadInput(f"--{name} is for a model's file, and {file_or_env} is an environment.")
    return None


def _create_output(path: Path, model: FiniteCMDP | None) -> PolicyOutput | Path:
    """`path` is a directory if it is one or has no suffix, except that a model's may name a CSV file too."""
    from surefoot.api.cpi_output import PolicyOutput

    is_directory = path.is_dir() or not (path.suffix or (model and path.parent.exists()))
    return path if is_directory else PolicyOutput(path, model)
