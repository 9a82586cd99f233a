"""`surefoot solve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from surefoot.cli.commands.model_options import (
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
    Json,
    Quiet,
    ReportPath,
    option,
)
from surefoot.cli.output import print_infeasible_as_json, print_json, print_lines

if TYPE_CHECKING:
    from surefoot.constraints.limit import Limits
    from surefoot.tabular.base import PolicyArray, PolicyMixture
    from surefoot.tabular.model import FiniteCMDP
    from surefoot.tabular.solvers.solve import Solution

#: The policy of a larger model is not printed.
MAX_PRINTED_STATES = 20


def solve(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A model as CSV, NPZ, .tra, .pexp or .drn.")],
    discount: Annotated[
        float | None, option("--discount", "G", "Below 1; or 1 with --terminal or --horizon.")
    ] = None,
    start: Start = None,
    terminal: Terminal = None,
    horizon: Horizon = None,
    average: Average = False,
    reward: Reward = None,
    goal: Goal = None,
    minimise: Minimise = False,
    limit: Annotated[
        list[str] | None, option("--limit", "NAME=VALUE", 'Or "NAME>=VALUE". Repeatable.')
    ] = None,
    out: Annotated[Path | None, option("--out", "FILE", "A new CSV file for the policy.")] = None,
    report_path: ReportPath = None,
    columns: Columns = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Find the optimal policy of a finite model within limits."""
    from surefoot.api.report import report, validate_page_path
    from surefoot.cli.parsing import parse_limits
    from surefoot.core.atomic_io import OutputFile, validate_new_file
    from surefoot.tabular.formats.csv_writer import write_policy
    from surefoot.tabular.solvers.solve import solve

    limits = parse_limits(limit or [])
    output = OutputFile(validate_new_file("out", out)) if out else None
    if report_path:
        validate_page_path(report_path)
    model = read_model(
        file,
        discount=discount,
        horizon=horizon,
        average=average,
        start=start,
        terminal=terminal,
        reward=reward,
        goal=goal,
        minimise=minimise,
    )
    with print_infeasible_as_json(as_json):
        solution = solve(model, limits, progress=not quiet)
    if output:
        with output.stage() as path:
            write_policy(model, solution.policy, path)
    if report_path:
        report(solution, out=report_path, model=model, columns=columns)
    if as_json:
        names = {"states": model.state_names, "actions": model.action_names}
        print_json(vars(solution) | {"policy": _to_json_policy(solution.policy)} | names)
    else:
        policy_lines = (
            [f"The policy is saved in {output.path}"] if output else _format_policy(model, solution.policy)
        )
        print_lines([*_format_values(solution, limits), *policy_lines])


def _format_values(solution: Solution, limits: Limits) -> list[str]:
    lines = [f"value {solution.value:.10g} (gap {solution.gap:.1g})"]
    for name, cost in solution.costs.items():
        suffix = "".join(
            f" (limit {limit}, multiplier {solution.multipliers[key]:.6g})"
            for key, limit in limits.items()
            if limit.cost == name
        )
        lines.append(f"{name} {cost:.10g}{suffix}")
    return lines


def _to_json_policy(policy: PolicyArray | PolicyMixture) -> object:
    """Return a dense policy as it is, a mixture as its attributes, and a sparse one as its entries."""
    from surefoot.tabular.base import PolicyMixture

    if isinstance(policy, PolicyMixture):
        return {"weights": policy.weights, "policies": [*map(_to_json_policy, policy.policies)]}
    if isinstance(policy, np.ndarray):
        return policy
    entries = policy.tocoo()
    return {"shape": entries.shape, "coordinates": entries.coords, "probabilities": entries.data}


def _format_policy(model: FiniteCMDP, policy: PolicyArray | PolicyMixture) -> list[str]:
    from surefoot.tabular.base import PolicyMixture

    is_printed, lines = not model.horizon and model.states <= MAX_PRINTED_STATES, []
    if isinstance(policy, PolicyMixture):
        lines.append(f"Draw one of {len(policy.weights)} policies at the start, and keep to it.")
        for weight, component in zip(policy.weights, policy.policies, strict=True) if is_printed else ():
            lines += [f"With probability {weight:.4g}:", *_format_policy(model, component)]
    elif is_printed:
        for state in np.flatnonzero(~model.terminal).tolist():
            support = {model.get_action_name(action): x for action, x in enumerate(policy[state]) if x}
            actions = ", ".join(
                f"{name} ({probability:.4g})" if len(support) > 1 else name
                for name, probability in support.items()
            )
            lines.append(f"  state {model.get_state_name(state)}: {actions}")
    return lines if is_printed else [*lines, "Add --out policy.csv for the policy."]
