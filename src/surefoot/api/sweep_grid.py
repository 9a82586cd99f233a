"""The Cartesian product of a sweep's algorithms, limits, settings and seeds."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.algorithms.off_policy.selection import select_sweep_learner
from surefoot.constraints.limit import Limit
from surefoot.core.config import AlgorithmConfig, get_algorithm_name, resolve_algorithm
from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import NonNegativeInt, PositiveInt, validate_value

MAX_RUNS = 100_000


class GridPoint(NamedTuple):
    label: str  # the algorithm's name, numbered if the sweep has several configs of it
    algorithm_config: AlgorithmConfig
    limits: dict[str, float | Limit] | None
    varied_settings: dict[str, object]
    run_settings: dict[str, object]  # fields of `RunConfig`, including the seed


def iterate_grid(
    limits: Mapping[str, object] | None,
    algorithms: object,
    seeds: int | Sequence[int],
    vary: Mapping[str, Sequence[object]],
    fixed_settings: dict[str, object],
    parameter_names: list[str],
) -> Iterator[GridPoint]:
    """Yield each combination of the arguments of `sweep`. The seed varies fastest.

    `parameter_names` are those of `sweep`, to suggest for a misspelt setting.
    """
    seeds = validate_value(
        "seeds", list(seeds) if isinstance(seeds, range) else seeds, PositiveInt | list[NonNegativeInt]
    )
    seeds = range(seeds) if isinstance(seeds, int) else seeds
    if "seed" in fixed_settings or "seed" in vary:
        raise BadInput("A sweep takes seeds=, as a count or a list.")
    if limits is not None and not isinstance(limits, Mapping):
        raise BadInput(f"limits must map names to limits or lists of them, not {limits!r}.")
    algorithm_configs = list(map(resolve_algorithm, _to_list(algorithms)))
    limit_axes = list(map(_to_list, (limits or {}).values()))
    axes = [*limit_axes, *map(_to_list, vary.values()), seeds]
    if not 0 < (run_count := len(algorithm_configs) * math.prod(map(len, axes))) <= MAX_RUNS:
        raise BadInput(f"A sweep takes from 1 to {MAX_RUNS:,} runs, and this has {run_count:,}.")
    names = list(map(get_algorithm_name, algorithm_configs))
    for index, (name, base_config) in enumerate(zip(names, algorithm_configs, strict=True)):
        for *values, seed in itertools.product(*axes):
            varied_settings = dict(zip(vary, values[len(limit_axes) :], strict=True))
            algorithm_config, run_settings = _split_settings(
                base_config, fixed_settings | varied_settings, parameter_names
            )
            yield GridPoint(
                label=f"{name}-{index + 1}" if names.count(name) > 1 else name,
                algorithm_config=select_sweep_learner(algorithm_config, vary),
                limits=None if limits is None else dict(zip(limits, values, strict=False)),
                varied_settings=varied_settings,
                run_settings=run_settings | {"seed": seed},
            )


def _to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]


def _split_settings(
    algorithm_config: AlgorithmConfig, settings: dict[str, Any], parameter_names: list[str]
) -> tuple[AlgorithmConfig, dict[str, object]]:
    """Apply the algorithm's own `settings` to `algorithm_config`, and return it with the other settings."""
    algorithm_fields, run_fields = algorithm_config.__dataclass_fields__, RunConfig.__dataclass_fields__
    for name in settings.keys() - algorithm_fields.keys() - run_fields.keys():
        choices = dict.fromkeys([*algorithm_fields, *parameter_names])
        raise make_unknown_name_error(f"setting of {get_algorithm_name(algorithm_config)}", name, choices)
    changes = {name: value for name, value in settings.items() if name in algorithm_fields}
    run_settings = {name: value for name, value in settings.items() if name not in algorithm_fields}
    return dataclasses.replace(algorithm_config, **changes), run_settings
