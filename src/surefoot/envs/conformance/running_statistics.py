"""Detection of wrappers that keep running statistics across episodes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from surefoot.core.object_graph import walk_objects
from surefoot.envs.conformance.interception import intercept_steps
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.state import Snapshot, Variable, read_values
from surefoot.envs.conformance.traces import values_match
from surefoot.envs.instance import get_layers


def check_running_statistics(
    env: Any,
    env_name: str,
    carried: list[Variable],
    record: Callable[[], object],
    observations_repeat: bool,
    result: Conformance,
) -> list[Variable]:
    """Refuse a wrapper whose statistics reach the observations, and report one where they reach the reward.

    A statistic is a real variable of a wrapper that changes over equal episodes, and not by equal increments
    as a counter or a clock does.

    Args:
        env: The outermost layer.
        env_name: For messages.
        carried: The variables that survive a reset.
        record: Runs the same episode at each call.
        observations_repeat: Whether equal episodes gave equal observations and costs.
        result: Receives the findings.

    Returns:
        `carried`, without the variables of wrappers that affect only the reward.
    """
    layers = get_layers(env)
    for index, wrapper in enumerate(layers[:-1] if carried else ()):
        own_objects = walk_objects(wrapper, is_excluded=lambda item: any(item is layer for layer in layers))
        addresses = {variable.address for variable in Snapshot(own_objects).variables}
        if not _has_statistic([x for x in carried if x.address in addresses], record):
            continue
        changes_observation, changes_reward = _compare_with_input(layers, index, record)
        if changes_observation and not observations_repeat:
            result.refuse(
                "wrappers",
                f"The observations of the wrapper {type(wrapper).__name__} depend on earlier episodes, as "
                f"with running statistics, so a policy would act differently in a new {env_name}.",
                "Remove the wrapper, as Surefoot normalises observations itself, or freeze its statistics.",
            )
        elif changes_reward:
            result.has_stateful_reward = True
            carried = [variable for variable in carried if variable.address not in addresses]
            result.report(
                "wrappers",
                f"The rewards of the wrapper {type(wrapper).__name__} depend on earlier episodes.",
                "The costs do not, so the verdict holds; the return is in that wrapper's changing units.",
            )
    return carried


def _has_statistic(variables: list[Variable], record: Callable[[], object]) -> bool:
    if not (real := [variable for variable in variables if np.asarray(variable.get()).dtype.kind == "f"]):
        return False
    history = [(record(), read_values(real))[1] for _ in range(3)]
    return any(
        len({np.shape(x) for x in (a, b, c)}) == 1 and not np.allclose(b - a, c - b, rtol=1e-6, atol=0)
        for a, b, c in zip(*history, strict=True)
    )


def _compare_with_input(layers: list[Any], index: int, record: Callable[[], object]) -> tuple[bool, bool]:
    """Return whether `layers[index]` changes the observation, and whether it changes the reward."""
    latest_input: list[np.ndarray] = []
    changed = np.zeros(2, bool)

    def compare(layer_index: int, caller: int | None, step_result: Any) -> None:
        values = list(map(_flatten, step_result[:2]))
        if layer_index == index + 1:
            latest_input[:] = values
        elif layer_index == index and latest_input:
            changed[:] |= [not values_match(*pair) for pair in zip(values, latest_input, strict=True)]

    with intercept_steps(layers, compare):
        record()
    return bool(changed[0]), bool(changed[1])


def _flatten(value: Any) -> np.ndarray:
    if isinstance(value, Mapping | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return np.concatenate([np.zeros(0), *map(_flatten, parts)])
    array = np.asarray(value)
    return array.astype(float).ravel() if array.dtype.kind in "fiub" else np.zeros(0)
