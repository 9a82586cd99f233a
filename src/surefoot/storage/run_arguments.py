"""The arguments that a run was trained with, merged with those of a later call."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.core.errors import BadInput
from surefoot.core.text import escape_control_characters
from surefoot.core.validation import validate_value
from surefoot.storage.config_file import get_file_path
from surefoot.storage.stored_values import Unstored
from surefoot.tasks.registry import find_task


@dataclass(frozen=True)
class RunArguments:
    values: dict[str, Any]  # by the names of `train`'s parameters
    python_objects: tuple[str, ...] = ()  # the parameters whose values are not in `values`
    config_path: Path | None = None  # the file that `values` were read from

    def merge(self, overrides: Mapping[str, object], required: tuple[str, ...]) -> dict[str, Any]:
        """Return `values` updated with the `overrides` that are not None.

        `env_kwargs` are merged by name, and `env_kwargs={}` discards the run's. A Python object that is
        `required` must be among the overrides.
        """
        provided = {name: value for name, value in overrides.items() if value is not None}
        merged = self.values | provided
        stored_kwargs = self.values.get("env_kwargs", {})
        env_kwargs = dict(validate_value("env_kwargs", provided.get("env_kwargs", {}), dict[str, Any]))
        missing = [name for name in self.python_objects if name in required and name not in provided]
        keeps_kwargs = "env" not in provided or self._accepts_stored_kwargs(provided["env"])
        if keeps_kwargs and (env_kwargs or "env_kwargs" not in provided):
            env = provided.get("env")
            # The keywords of a new `functools.partial` override the run's.
            bound_kwargs = (
                env.keywords
                if isinstance(env, functools.partial) and env is not self.values.get("env")
                else {}
            )
            env_kwargs = {
                name: value for name, value in stored_kwargs.items() if name not in bound_kwargs
            } | env_kwargs
        if not keeps_kwargs and "scenarios" not in provided:  # the run's cannot apply to this environment
            merged.pop("scenarios", None)
        unstored = [f"env_kwargs[{name!r}]" for name, value in env_kwargs.items() if value is Unstored.VALUE]
        if "env_kwargs" in missing and (stored_kwargs or not keeps_kwargs):
            missing.remove("env_kwargs")  # only a version-1 config lacks the names of its env_kwargs
        if missing_names := [*(f"{name}=" for name in missing), *unstored]:
            location = f" in {self.config_path.parent}" if self.config_path else ""
            raise BadInput(
                f"The run{location} was given {', '.join(missing_names)} in Python, which a file cannot "
                "hold. Pass the same again."
            )
        if "env" not in provided and self.config_path:
            announce_import("env", merged.get("env"), self.config_path)
        for name in {"start_policy", "baseline"} & {*required} - {*provided}:
            if self.config_path and get_file_path(str(merged.get(name))):
                announce_import(name, merged[name], self.config_path)
        return merged | {"env_kwargs": env_kwargs}

    def select_first_scenario(self) -> RunArguments:
        """Return the arguments of one environment: with scenarios, the first one's are in `env_kwargs`."""
        scenario: dict[str, object] = next(iter(self.values.get("scenarios", {}).values()), {})
        env_kwargs: dict[str, object] = self.values.get("env_kwargs", {}) | scenario
        return dataclasses.replace(self, values={**self.values, "env_kwargs": env_kwargs, "scenarios": {}})

    def _accepts_stored_kwargs(self, env: object) -> bool:
        """Whether the run's `env_kwargs` can apply to `env`. An instance already has its arguments."""
        if "env" not in self.values and "env" not in self.python_objects:
            return True  # a config that leaves the environment to the command line
        if find_task(env) or find_task(self.values.get("env")):
            return bool(find_task(env) and find_task(self.values.get("env")))
        if isinstance(env, str | Path) or inspect.isclass(env):
            return True
        if not callable(env) or hasattr(env, "step"):
            return False
        code = getattr(env, "__code__", None)
        return code is None or bool(
            code.co_argcount or code.co_kwonlyargcount or code.co_flags & inspect.CO_VARKEYWORDS
        )


def announce_import(parameter: str, reference: object, config_path: Path) -> None:
    """Report on stderr that a config, which may be another person's, causes code to be imported."""
    if isinstance(reference, str) and ":" in reference:
        module = reference.rpartition(":")[0]
        if module.endswith(".py") and not Path(module).expanduser().is_file():
            raise BadInput(
                f"The file {module}, which {config_path} names, does not exist. If it has moved, pass "
                f"{parameter}= (--{parameter.replace('_', '-')}) with its new path."
                + (" The run's env_kwargs are kept." if parameter == "env" else "")
            )
        message = f"Importing {module!r}, which {config_path} names."
        print(escape_control_characters(message), file=sys.stderr, flush=True)
