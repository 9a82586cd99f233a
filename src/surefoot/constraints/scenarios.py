"""Scenarios: named variants of an environment's arguments, in each of which every limit must hold.

L limits in S scenarios are S·L ordinary constraints, or *columns*, ordered by scenario and then by limit.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping

from surefoot.constraints.limit import MAX_LIMITS, Limits
from surefoot.core.errors import BadInput, RunFailed

type Scenarios = dict[str, dict[str, object]]  # each scenario's `env_kwargs`, by name

MAX_SCENARIOS = 64
_SEPARATOR = "@"


def normalize_scenarios(requested: object) -> Scenarios:
    """Validate the argument `scenarios`, and return a copy. None and {} both mean no scenarios."""
    if requested is None:
        return {}
    if not isinstance(requested, Mapping):
        raise BadInput(
            "scenarios must map names to env_kwargs, as in {'nominal': {}, 'hot': {'feed': 352}}, "
            f"not {requested!r}."
        )
    if len(requested) > MAX_SCENARIOS:
        raise BadInput(f"scenarios has {len(requested):,} entries, more than the maximum of {MAX_SCENARIOS}.")
    for name, env_kwargs in requested.items():
        if not isinstance(name, str) or not name.strip() or _SEPARATOR in name:
            raise BadInput(f"A scenario's name must be nonempty text without {_SEPARATOR!r}, not {name!r}.")
        if not (isinstance(env_kwargs, Mapping) and all(isinstance(key, str) for key in env_kwargs)):
            raise BadInput(
                f"scenarios[{name!r}] must be a dict of the environment's arguments, not {env_kwargs!r}."
            )
    return {name: dict(env_kwargs) for name, env_kwargs in requested.items()}


@contextlib.contextmanager
def add_scenario_context(scenario: str | None) -> Iterator[None]:
    """Prefix the message of a `BadInput` or `RunFailed` with `scenario`, if there is one."""
    try:
        yield
    except (BadInput, RunFailed) as error:
        if scenario is not None:
            error.args = (f"In the scenario {scenario!r}: {error}", *error.args[1:])
        raise


def get_column_name(name: str, scenario: str) -> str:
    return f"{name}{_SEPARATOR}{scenario}"


def expand_limits(limits: Limits, scenarios: Collection[str]) -> Limits:
    """Return one limit for each column, or `limits` if there are no `scenarios`.

    A column's `cost` names its scenario too, so that `get_quantity` distinguishes the columns.
    """
    if not scenarios:
        return limits
    if len(limits) * len(scenarios) > MAX_LIMITS:
        raise BadInput(
            f"{len(limits)} limits in each of {len(scenarios)} scenarios are more than the {MAX_LIMITS} "
            "constraints that one run can take."
        )
    return {
        get_column_name(name, scenario): dataclasses.replace(
            limit, cost=get_column_name(limit.cost or name, scenario)
        )
        for scenario in scenarios
        for name, limit in limits.items()
    }


def select_scenario_entries[V](by_column: Mapping[str, V], scenario: str) -> dict[str, V]:
    """Return the entries of the columns of `scenario`, under their limits' names."""
    suffix = get_column_name("", scenario)
    return {name.removesuffix(suffix): value for name, value in by_column.items() if name.endswith(suffix)}


def select_scenario_limits(columns: Limits, scenario: str) -> Limits:
    """Invert `expand_limits` for one scenario."""
    return {
        name: dataclasses.replace(limit, cost=str(limit.cost).removesuffix(get_column_name("", scenario)))
        for name, limit in select_scenario_entries(columns, scenario).items()
    }
