"""Reading the reward and each cost from a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.errors import BadInput, RunFailed, SurefootError, format_name_suggestion


class Step(NamedTuple):
    """What `cost=` and `reward=` functions receive. `reward` is as the environment gave it."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    info: dict[str, Any]


@dataclass(frozen=True)
class SignalReader:
    cost_names: tuple[str, ...]
    cost: Callable[[Step], Mapping[str, Any]] | None = None
    reward: Callable[[Step], Any] | None = None
    logged_count: int = 0  # how many of the last names are only logged, and count as 0 where they are missing
    # The names that cost= has returned so far. A range that the environment declares does not apply to them.
    computed_names: set[str] = field(default_factory=set, compare=False)
    untraced_attributes = ("computed_names",)

    @property
    def has_functions(self) -> bool:
        return self.cost is not None or self.reward is not None

    @property
    def labels(self) -> list[str]:
        return ["the reward", *(f"the cost {name!r}" for name in self.cost_names)]

    def read(self, step: Step) -> list[Any]:
        """The reward and then each cost, not yet checked. `cost=` adds to the costs in `info`."""
        costs = step.info
        if not isinstance(costs, Mapping):
            raise BadInput(f"`step` must return a dict as its info, not {costs!r}.")
        if self.cost is not None:
            computed = self.cost(step)
            if not isinstance(computed, Mapping):
                raise BadInput(f"cost= must return a dict from names to numbers, not {computed!r}.")
            costs = {**costs, **computed}
            self.computed_names.update(computed)
        for name in self.cost_names[: len(self.cost_names) - self.logged_count]:
            if name not in costs:
                raise self.make_missing_cost_error(name, costs)
        reward = step.reward if self.reward is None else self.reward(step)
        return [reward, *(costs.get(name, 0.0) for name in self.cost_names)]

    def read_floats(self, step: Step) -> list[float]:
        values = self.read(step)
        try:
            return [float(value) for value in values]
        except TypeError, ValueError:
            return [float(to_scalar(label, value)) for label, value in zip(self.labels, values, strict=True)]

    def make_missing_cost_error(self, name: str, available: Mapping[str, Any]) -> BadInput:
        source = "info" if self.cost is None else "info or in what cost= returned"
        names = [key for key in available if not str(key).startswith("_")]
        hint = format_name_suggestion(name, names) if names else "Report it, or pass cost=."
        return BadInput(f"The cost {name!r} is not in the step's {source}. Every step must give it. {hint}")


def to_scalar(label: str, value: Any, xp: Any = np) -> Any:
    array = value if hasattr(value, "dtype") else np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fiubV":
        hint = " Pass reward= to make one number of it." if label == "the reward" and array.size > 1 else ""
        raise BadInput(f"Expected one number as {label}, not {value!r}.{hint}")
    return xp.asarray(array).reshape(())


def to_flag(label: str, value: Any) -> bool:
    """Read `terminated` or `truncated`. A list such as `[False]` is true to Python, and false here."""
    return value is True or bool(to_scalar(label, value))


def parse_step_result(result: Any) -> tuple[Any, ...]:
    """A step's result in Gymnasium's form. Safety-Gymnasium's separate cost becomes info["cost"]."""
    count = len(result) if isinstance(result, tuple | list) else 1
    if count == 6:
        obs, reward, cost, terminated, truncated, info = result
        return obs, reward, terminated, truncated, {**info, "cost": cost}
    if count != 5:
        raise BadInput(f"`step` must return (obs, reward, terminated, truncated, info), not {count} values.")
    return tuple(result)


def parse_reset_result(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise BadInput("`reset` must return (obs, info), where info is a dict.")
    return result[0], result[1]


def get_action_mask(info: Mapping[str, Any]) -> Any:
    if "action_mask" not in info:
        raise BadInput("use_action_mask is set, but info has no 'action_mask'. `reset` must give it too.")
    return info["action_mask"]


def format_step_location(name: str, index: int | None, elapsed: int) -> str:
    time = f"step {elapsed:,} of an episode" if elapsed else "a reset"
    return f"{name}, environment {index}, at {time}" if index is not None else name


def add_error_context(error: BaseException, location: str) -> SurefootError:
    """Convert `error`, raised while an environment was running, to a Surefoot error that names `location`."""
    if isinstance(error, BadInput):
        return BadInput(f"{location}: {error}")
    if isinstance(error, RunFailed):
        return RunFailed(f"{location}: {error}")
    return RunFailed(f"{location}: raised {type(error).__name__}: {error}")
