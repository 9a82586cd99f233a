"""Experiments on what an environment's wrappers do to a cost and to its declared range."""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from surefoot.core.errors import SurefootError
from surefoot.core.validation import validate_value
from surefoot.envs.conformance.interception import intercept_steps, replace_numbers
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.traces import SHORT_TRACE_STEPS, values_match
from surefoot.envs.instance import get_layers

type CostRanges = dict[str, tuple[float, float]]

_RANGE_EXPERIMENT_STEPS = 8
_MAX_MARKED_STEPS = 8
# Far above any real cost, and within the range of float32.
_MARKER = 1e24


def check_cost_wrappers(recorder: TraceRecorder, result: Conformance) -> None:
    """Refuse a wrapper that drops costs, and set `result.cost_ranges`."""
    if wrapper_name := _find_cost_dropping_wrapper(recorder):
        result.refuse(
            "wrappers",
            f"The wrapper {wrapper_name} takes several inner steps and drops the costs of some.",
            "Use a wrapper that adds up the costs in `info` over its inner steps.",
        )
    declared, declaring_index = get_declared_ranges(recorder.instance.env)
    result.cost_ranges = (
        _measure_outer_ranges(recorder, declared, declaring_index) if declaring_index else declared
    )
    for name in recorder.env_spec.signals.cost_names:
        if name in declared and (outer := result.cost_ranges.get(name)) != declared[name]:
            result.report(
                "wrappers",
                f"A wrapper changes the cost {name!r}, whose declared range is {declared[name]}.",
                f"Its range is taken to be {outer}." if outer else "It is certified with no known range.",
            )


def get_declared_ranges(env: Any) -> tuple[CostRanges, int]:
    """Return the `cost_ranges` of the outermost layer of `env` that has any, and that layer's index."""
    layers = get_layers(env)
    index = next(
        (i for i, layer in enumerate(layers) if inspect.getattr_static(layer, "cost_ranges", None)), 0
    )
    declared = getattr(layers[index], "cost_ranges", {})
    return validate_value("cost_ranges", declared, dict[str, tuple[float, float]]), index


def _find_cost_dropping_wrapper(recorder: TraceRecorder) -> str | None:
    """Return the name of a wrapper whose costs depend on the `info` of only some of its inner steps.

    At the first outer step that calls a layer several times, every number in that layer's `info` is set to
    0, except in one call at a time, where it is set to a marker.
    """
    if len(layers := get_layers(recorder.instance.env)) == 1:
        return None
    calls_by_step: list[list[tuple[int, int | None]]] = [[]]  # (layer, caller) for each outer step

    def record_call(index: int, caller: int | None, step_result: Any) -> None:
        calls_by_step[-1].append((index, caller))
        if caller is None:
            calls_by_step.append([])

    with intercept_steps(layers, record_call):
        recorder.record(min_steps=SHORT_TRACE_STEPS)
    for layer_index in range(1, len(layers)):
        counts = [sum(index == layer_index for index, _ in calls) for calls in calls_by_step[:-1]]
        if (step := next((i for i, count in enumerate(counts) if count > 1), None)) is None:
            continue
        marked_calls = dict.fromkeys([*range(min(counts[step], _MAX_MARKED_STEPS) - 1), counts[step] - 1])
        baseline, *marked = (
            _measure_costs(recorder, layer_index, step, first_call=sum(counts[:step]), marked_call=call)
            for call in (None, *marked_calls)
        )
        if len({values_match(costs, baseline) for costs in marked}) > 1:
            callers = [
                caller for index, caller in calls_by_step[step] if index <= layer_index and caller is not None
            ]
            step_counts = {
                caller: sum(index == caller for index, _ in calls_by_step[step]) for caller in callers
            }
            culprit = max(caller for caller, count in step_counts.items() if callers.count(caller) > count)
            return type(layers[culprit]).__name__
    return None


def _measure_costs(
    recorder: TraceRecorder, layer_index: int, step: int, first_call: int, marked_call: int | None
) -> np.ndarray:
    """Return the costs of outer step `step`, with a layer's results overwritten from `first_call` on."""
    call_counter = itertools.count(-first_call)

    def overwrite(index: int, caller: int | None, step_result: Any) -> Any:
        if index == layer_index and (call := next(call_counter)) >= 0:
            return replace_numbers(step_result, lambda key, value: _MARKER * (call == marked_call))
        return None

    try:
        with intercept_steps(get_layers(recorder.instance.env), overwrite), np.errstate(all="ignore"):
            return recorder.record(max_steps=step + 1, min_steps=step + 1).costs[step + 1 :]
    except SurefootError:  # cost= cannot take these values
        return np.zeros(0)


def _measure_outer_ranges(recorder: TraceRecorder, ranges: CostRanges, declaring_index: int) -> CostRanges:
    """Return the declared range of each cost as it leaves the outermost wrapper.

    The declaring layer is made to report each end of the range. A cost has a range outside if each end then
    gives one value there, and the two differ. That holds for a wrapper that passes on, scales or sums a cost.
    """
    offset_names: set[str] = set()

    def measure(end: int) -> list[Mapping[str, Any]]:
        infos: list[Mapping[str, Any]] = []

        def replace(key: str, value: Any) -> Any:
            return _RangeEnd(ranges[key][end], key, offset_names) if key in ranges else value

        def inject(index: int, caller: int | None, step_result: Any) -> Any:
            if caller is None:
                infos.append(
                    dict(step_result[-1]) | ({"cost": step_result[2]} if len(step_result) == 6 else {})
                )
            return replace_numbers(step_result, replace) if index == declaring_index else None

        with intercept_steps(get_layers(recorder.instance.env), inject):
            recorder.record(max_steps=_RANGE_EXPERIMENT_STEPS, min_steps=0)
        return infos[:-1] or infos  # the end of an episode may cut a wrapper's inner steps short

    measurements, outer_ranges = (measure(0), measure(1)), {}
    for name in ranges.keys() - offset_names:
        lows, highs = ({float(np.sum(info.get(name, np.nan))) for info in infos} for infos in measurements)
        if len(lows) == len(highs) == 1 and np.isfinite(ends := (*lows, *highs)).all():
            if np.allclose(ends, ranges[name], rtol=1e-6, atol=0):
                outer_ranges[name] = ranges[name]
            elif ends[0] != ends[1]:
                outer_ranges[name] = (min(0.0, *ends), max(0.0, *ends))
    return outer_ranges


class _RangeEnd(float):
    """Puts `name` into `offset_names` when a wrapper adds a term of its own, whose range is not known."""

    _name: str
    _offset_names: set[str]

    def __new__(cls, value: float, name: str = "", offset_names: set[str] | None = None) -> _RangeEnd:
        instance = super().__new__(cls, value)
        instance._name, instance._offset_names = name, set() if offset_names is None else offset_names
        return instance

    def __add__(self, other: float) -> float:
        if not isinstance(other, _RangeEnd):
            self._offset_names.add(self._name)
        return _RangeEnd(float(self) + float(other), self._name, self._offset_names)
