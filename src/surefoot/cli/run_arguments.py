"""Merges command-line options with a config file or a stored run."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from surefoot.cli.output import print_lines
from surefoot.cli.parsing import (
    COUNT_SETTINGS,
    parse_assignments,
    parse_count,
    parse_env_kwargs,
    parse_limit_options,
    parse_limits,
    parse_scenarios,
)
from surefoot.constraints.limit import Limits, choose_limit_name, normalize_limits
from surefoot.core.config import AlgorithmConfig, get_algorithm_name, resolve_algorithm
from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.run_config import RunConfig
from surefoot.storage.config_file import POLICY_ARGUMENTS, read_config
from surefoot.storage.file_names import CONFIG_FILE
from surefoot.storage.run_arguments import RunArguments
from surefoot.storage.stored_run import StoredRun


def build_train_arguments(
    *,
    config: Path | None = None,
    env: str | None = None,
    limits: list[str] | None = None,
    no_limits: bool = False,
    algorithm: str | None = None,
    steps: str | None = None,
    seed: int | None = None,
    assignments: list[str] | None = None,
    env_kwargs: list[str] | None = None,
    scenarios: list[str] | None = None,
    start_policy: str | None = None,
    baseline: str | None = None,
    time_limit: str | None = None,
    deterministic: bool | None = None,
    history: int | None = None,
) -> dict[str, Any]:
    """Return the keyword arguments of `surefoot.train`. Options override the file `config`."""
    arguments, python_objects = read_config(config)[:2] if config else ({}, [])
    overrides = {
        "env": env,
        "algorithm": algorithm and _switch_algorithm(arguments.get("algorithm", algorithm), algorithm),
        "steps": steps,
        "seed": seed,
        "start_policy": start_policy,
        "baseline": baseline,
        "time_limit": time_limit,
        "deterministic": deterministic,
        "history": history,
        "limits": merge_limits(normalize_limits(arguments.get("limits", {})), limits, no_limits=no_limits)
        if config
        else parse_limit_options(limits, no_limits=no_limits),
        "env_kwargs": parse_env_kwargs(env_kwargs, discard_stored=False),
        "scenarios": parse_scenarios(scenarios),
    }
    arguments = RunArguments(arguments, tuple(python_objects), config).merge(
        overrides, (*python_objects, *POLICY_ARGUMENTS)
    )
    if "env" not in arguments:
        raise BadInput("Name an environment. `surefoot tasks` lists the built-in ones.")
    algorithm_config = resolve_algorithm(arguments.get("algorithm", "cpo"))
    run_fields, algorithm_fields = (
        [field.name for field in dataclasses.fields(x)] for x in (RunConfig, algorithm_config)
    )
    for name, value in parse_assignments(assignments or []).items():
        if name in algorithm_fields:
            algorithm_config = dataclasses.replace(algorithm_config, **{name: value})
        elif name in run_fields:
            arguments[name] = value
        else:
            raise make_unknown_name_error("setting", name, run_fields + algorithm_fields)
    for name in COUNT_SETTINGS:
        if isinstance(arguments.get(name), str):
            arguments[name] = parse_count(name, arguments[name])
    return arguments | {"algorithm": algorithm_config}


def _switch_algorithm(configured: str | AlgorithmConfig, name: str) -> AlgorithmConfig:
    """Return the algorithm `name`, with the settings in which `configured` differs from its own preset."""
    current, selected = resolve_algorithm(configured), resolve_algorithm(name)
    if get_algorithm_name(current) == name.lower():
        return current
    preset = vars(resolve_algorithm(get_algorithm_name(current)))
    changed = {key: value for key, value in vars(current).items() if value != preset[key]}
    if inapplicable := sorted(changed.keys() - vars(selected).keys()):
        print_lines(
            [f"The config's {', '.join(inapplicable)} is not a setting of {name.lower()}."], sys.stderr
        )
    return dataclasses.replace(selected, **{key: x for key, x in changed.items() if key not in inapplicable})


def merge_run_limits(directory: Path, texts: list[str] | None, *, no_limits: bool) -> Limits | None:
    """Apply `merge_limits` to the limits of the run in `directory`, which may be a policy file instead."""
    stored = StoredRun(directory).limits if (directory / CONFIG_FILE).exists() else {}
    return merge_limits(stored, texts, no_limits=no_limits)


def merge_limits(stored: Limits, texts: list[str] | None, *, no_limits: bool) -> Limits | None:
    """Return `stored` with the limits in `texts` changed or added, or None if there is no override.

    `no_limits` discards the stored limits first.
    """
    merged = {} if no_limits else dict(stored)
    stored_names = set(merged)
    for name, limit in parse_limits(texts or []).items():
        names = [key for key in stored if key in stored_names and f"{key}/".startswith(f"{limit.cost}/")]
        # The command line cannot restate the cost that a limit reads, nor its threshold.
        if key := next((key for key in names if stored[key].has_same_kind(limit)), None):
            merged[key] = dataclasses.replace(
                stored[key], value=limit.value, bounds=limit.bounds or stored[key].bounds
            )
        elif limit.cost in stored_names:  # another kind bounds another quantity, so both limits apply
            added = dataclasses.replace(limit, cost=stored[limit.cost].cost)
            merged[choose_limit_name(limit.cost, added, merged)] = added
        else:
            merged[name] = limit
    return merged if texts or no_limits else None
