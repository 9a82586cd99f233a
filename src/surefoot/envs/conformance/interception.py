"""Observing and changing what passes between the layers of a wrapped environment."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# From the index of a layer, that of the layer that called it (or None) and its step's result, to a
# replacement for that result or None.
type StepHook = Callable[[int, int | None, Any], Any]


@contextlib.contextmanager
def intercept_steps(layers: list[Any], hook: StepHook) -> Iterator[None]:
    """Call `hook` after each layer's `step`, until the block exits."""
    call_stack: list[int | None] = [None]

    def run_step(index: int, step: Callable[[Any], Any], action: Any) -> Any:
        call_stack.append(index)
        try:
            result = step(action)
        finally:
            call_stack.pop()
        return hook(index, call_stack[-1], result) or result

    with contextlib.ExitStack() as cleanup:
        for index, layer in enumerate(layers):
            attributes = getattr(layer, "__dict__", {})
            if "step" in attributes:
                cleanup.callback(attributes.__setitem__, "step", attributes["step"])
            else:
                cleanup.callback(attributes.pop, "step")
            attributes["step"] = functools.partial(run_step, index, layer.step)
        yield


def replace_numbers(step_result: Any, replace: Callable[[str, Any], Any]) -> tuple[Any, ...]:
    """Return `step_result` with `replace(key, value)` for each number in its `info`, at any depth.

    Safety-Gymnasium's separate cost counts as the key "cost".
    """

    def replace_in(info: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: replace_in(value)
            if isinstance(value, Mapping)
            else replace(key, value)
            if is_number(value)
            else value
            for key, value in info.items()
        }

    *values, info = step_result
    if len(values) == 5:
        values[2] = replace("cost", values[2])
    return *values, replace_in(info)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1)
