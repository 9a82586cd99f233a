"""`surefoot certify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from surefoot.cli.commands.options import (
    Env,
    EnvKwargs,
    Json,
    LimitOptions,
    NoEnvKwargs,
    NoLimits,
    NoScenarios,
    ReportPath,
    ScenarioOptions,
    option,
)


def certify(
    policy: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A run directory; or with --env, a policy file or file.py:name."),
    ],
    env: Env = None,
    limit: LimitOptions = None,
    no_limits: NoLimits = False,
    episodes: Annotated[str, option("--episodes", "N", "The most to use; 1000 by default.")] = "1000",
    steps: Annotated[str | None, option("--steps", "N", "The budget where episodes never end.")] = None,
    confidence: Annotated[float | None, option("--confidence", "C", "By default the run's, or 0.95.")] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Certify the policy without its noise.")
    ] = False,
    against: Annotated[Path | None, option("--against", "POLICY", "Compare with another policy.")] = None,
    seed: Annotated[int, option("--seed", "N", "0 by default.")] = 0,
    env_kwarg: EnvKwargs = None,
    no_env_kwargs: NoEnvKwargs = False,
    scenario: ScenarioOptions = None,
    no_scenarios: NoScenarios = False,
    report_path: ReportPath = None,
    as_json: Json = False,
) -> None:
    """Test a policy against limits on fresh episodes. It changes no file of a run."""
    from surefoot.api.certify import certify, compare
    from surefoot.api.report import report, validate_page_path
    from surefoot.cli.certificate_output import evaluate_and_print
    from surefoot.cli.parsing import parse_count, parse_env_kwargs, parse_scenarios
    from surefoot.cli.run_arguments import merge_run_limits
    from surefoot.evaluation.certificate import Certificate, Comparison

    arguments: dict[str, Any] = {
        "env": env,
        "limits": merge_run_limits(policy, limit, no_limits=no_limits),
        "confidence": confidence,
        "episodes": parse_count("episodes", episodes),
        "steps": steps and parse_count("steps", steps),
        "deterministic": deterministic,
        "seed": seed,
        "env_kwargs": parse_env_kwargs(env_kwarg, discard_stored=no_env_kwargs),
        "scenarios": parse_scenarios(scenario, discard_stored=no_scenarios),
    }
    if report_path:
        validate_page_path(report_path)

    def evaluate() -> Certificate | Comparison:
        result = compare(policy, against, **arguments) if against else certify(policy, **arguments)
        if report_path:
            report(result, out=report_path)
        return result

    raise typer.Exit(evaluate_and_print(evaluate, as_json=as_json))
