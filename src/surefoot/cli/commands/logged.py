"""`surefoot dataset`, `surefoot record`, and the forms of `certify` and `cpi` that take a log."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.commands import certify as certify_module
from surefoot.cli.commands import cpi as cpi_module
from surefoot.cli.commands.log_options import LogOptions, add_log_form, split_names
from surefoot.cli.commands.options import Env, EnvKwargs, Json, NoScenarios, ScenarioOptions, option
from surefoot.cli.exit_status import ExitStatus
from surefoot.cli.output import open_results_stream, print_json, print_lines

_LogSource = Annotated[str, typer.Argument(metavar="LOG", help="A CSV or Parquet file, or a Minari dataset.")]
_LogOutput = Annotated[Path | None, option("--out", "FILE", "Save the log as .parquet or .csv.")]


def dataset(source: _LogSource, log: LogOptions, out: _LogOutput = None, as_json: Json = False) -> None:
    """Read a log, and print what was read."""
    from surefoot.offline.summary import format_summary, summarize_dataset

    data = log.read_dataset(source)
    summary = summarize_dataset(data) | {"path": out and str(data.save(out))}
    print_json(summary) if as_json else print_lines(format_summary(summary))


def record(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A run, a policy file or file.py:name.")],
    out: Annotated[Path, option("--out", "FILE", "A new .parquet or .csv file.")],
    env: Env = None,
    episodes: Annotated[str, option("--episodes", "N", "1000 by default.")] = "1000",
    costs: Annotated[str | None, option("--costs", "A,B", "By default, those of the run's limits.")] = None,
    dither: Annotated[str | None, option("--dither", "STD", "Add Gaussian noise to a controller.")] = None,
    max_episode_steps: Annotated[int | None, option("--max-episode-steps", "N", "Truncate episodes.")] = None,
    seed: Annotated[int, option("--seed", "N", "0 by default.")] = 0,
    env_kwarg: EnvKwargs = None,
    scenario: ScenarioOptions = None,
    no_scenarios: NoScenarios = False,
) -> None:
    """Run a policy in a simulator, and save its episodes as a log with probabilities."""
    from surefoot.api.record_logged import record
    from surefoot.cli.parsing import parse_assignments, parse_count, parse_scenarios
    from surefoot.offline.summary import format_summary, summarize_dataset

    data = record(
        _add_dither(policy, dither), env, parse_count("episodes", episodes), seed,
        costs=split_names(costs), out=out, max_episode_steps=max_episode_steps,
        env_kwargs=parse_assignments(env_kwarg or []) or None,
        scenarios=parse_scenarios(scenario, discard_stored=no_scenarios),
    )  # fmt: skip
    print_lines(format_summary(summarize_dataset(data) | {"path": str(out)}))


def _add_dither(policy: str | Path, std: str | None) -> object:
    from surefoot.api.certify_logged import load_logged_policy
    from surefoot.offline.dither import Dither

    return policy if std is None else Dither(load_logged_policy(policy), split_names(std) or [])  # type: ignore[arg-type]


def _certify_log(
    log: LogOptions,
    policy: Path,
    limit: list[str] | None,
    no_limits: bool,
    confidence: float | None,
    deterministic: bool,
    seed: int,
    report_path: Path | None,
    as_json: bool,
    data: Annotated[
        str | None, option("--data", "LOG", "Certify from this log, and not by simulation.")
    ] = None,
    logging_policy: Annotated[
        str | None, option("--logging-policy", "POLICY", "The one that made the log.")
    ] = None,
    dither: Annotated[str | None, option("--dither", "STD", "With --data, a controller's noise.")] = None,
) -> None:
    from surefoot.api.certify_logged import certify_logged
    from surefoot.api.report import report, validate_page_path
    from surefoot.cli.certificate_output import evaluate_and_print
    from surefoot.cli.run_arguments import merge_run_limits
    from surefoot.constraints.limit import get_cost_names
    from surefoot.evaluation.certificate import Certificate

    limits = merge_run_limits(policy, limit, no_limits=no_limits)
    if report_path:
        validate_page_path(report_path)

    def evaluate() -> Certificate:
        log_data = log.read_dataset(data or "", get_cost_names(limits or {}), logging_policy)
        certificate = certify_logged(
            _add_dither(policy, dither), log_data, limits, confidence, seed, deterministic=deterministic
        )
        if report_path:
            report(certificate, out=report_path)
        return certificate

    raise typer.Exit(evaluate_and_print(evaluate, as_json=as_json))


def _improve_log(
    log: LogOptions,
    file_or_env: str,
    discount: float | None,
    delta: float,
    limit: list[str] | None,
    no_limits: bool,
    start_policy: str | None,
    max_episode_steps: int | None,
    seed: int,
    out: Path | None,
    quiet: bool,
    report_path: Path | None,
    as_json: bool,
) -> None:
    from surefoot.api.cpi_logged import run_logged_cpi
    from surefoot.api.logged_report import format_logged_result
    from surefoot.api.report import report, validate_page_path
    from surefoot.cli.parsing import parse_limit_options
    from surefoot.constraints.limit import get_cost_names

    limits = parse_limit_options(limit, no_limits=no_limits) or {}
    if report_path:
        validate_page_path(report_path)
    with open_results_stream(as_json) as results:
        result = run_logged_cpi(
            log.read_dataset(file_or_env, get_cost_names(limits)), delta, start_policy, limits=limits,
            discount=discount, seed=seed, out=out, max_episode_steps=max_episode_steps,
        )  # fmt: skip
        if report_path:
            report(result, out=report_path)
        print_json(result.as_json(), results) if as_json else print_lines(
            format_logged_result(result), results
        )
    if result.guarantees.feasible is False:
        raise typer.Exit(ExitStatus.LIMITS_NOT_MET)


def _names_log(arguments: dict[str, object]) -> bool:
    """A model is a CSV file too, so a CSV log is recognized by the options that name its columns."""
    source = Path(str(arguments["file_or_env"]))
    has_columns = any(arguments[name] for name in ("observations", "actions", "episode", "probability"))
    return has_columns or source.suffix.lower() == ".parquet" or (source / "data" / "metadata.json").is_file()


certify = add_log_form(certify_module.certify, _certify_log, lambda arguments: bool(arguments["data"]))
cpi = add_log_form(cpi_module.cpi, _improve_log, _names_log)
dataset_command = add_log_form(dataset, dataset, lambda _: True)
