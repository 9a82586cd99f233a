"""What the project's own environments bring to a run: default limits, and settings that they need."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from surefoot.constraints.limit import Limit, Limits, normalize_limits
from surefoot.constraints.scenarios import Scenarios, add_scenario_context
from surefoot.core.errors import make_unknown_name_error
from surefoot.envs.factory import EnvFactory, OpenScenario
from surefoot.envs.registry import open_env_factory
from surefoot.tasks.registry import TASKS, find_task


def resolve_limits(env: Any, limits: Mapping[str, float | Limit] | None) -> Limits:
    """Return `limits`, or else a built-in task's defaults, in the kinds that measure them on `env`."""
    task = find_task(env)
    resolved = normalize_limits(limits if limits is not None else task.limits if task else {})
    if not is_finite_model(env):
        return resolved
    # A bare number bounds the model's own criterion, and its episodes already carry its discount.
    return {
        name: dataclasses.replace(limit, kind=limit.constraint.get_simulated_kind(env.criterion))
        for name, limit in resolved.items()
    }


def needs_masks(env: Any) -> bool:
    return is_finite_model(env) and not env.available.all()


def open_env(env: Any, env_kwargs: dict[str, Any], scenarios: Scenarios | None = None) -> EnvFactory:
    """Open `env`. With `scenarios`, return the first one's factory, whose `scenarios` holds them all."""
    if not scenarios:
        return _open_single_env(env, env_kwargs)
    opened = {}
    with contextlib.ExitStack() as cleanup:
        for name, overrides in scenarios.items():
            with add_scenario_context(name):
                opened[name] = OpenScenario(
                    _open_single_env(env, env_kwargs | overrides), env_kwargs | overrides
                )
            cleanup.callback(opened[name].factory.close)
        cleanup.pop_all()
    first = next(iter(opened.values())).factory
    first.scenarios = opened
    return first


def _open_single_env(env: Any, env_kwargs: dict[str, Any]) -> EnvFactory:
    if task := find_task(env):
        for name in env_kwargs.keys() - {"physics"}:
            raise make_unknown_name_error("argument of a built-in task", name, ["physics"])
        return open_env_factory(task.build, env_kwargs, label=env)
    if is_finite_model(env):
        from surefoot.tabular.simulator import Simulator

        return open_env_factory(Simulator(env), env_kwargs, label="FiniteCMDP")
    return open_env_factory(env, env_kwargs, TASKS)


def is_finite_model(env: Any) -> bool:
    """Test this without importing SciPy's solvers for every run that has no such model."""
    module = sys.modules.get("surefoot.tabular.model")
    return module is not None and isinstance(env, module.FiniteCMDP)
