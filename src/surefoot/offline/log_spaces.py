"""The spaces of a log: inferring them from its values, and matching them with a policy's.

Shapes: N steps, D values in one observation, A values in one action.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import MAX_FEATURES, ObservationSpec
from surefoot.offline.log_columns import ErrorLocator, to_number_array

if TYPE_CHECKING:
    from jaxtyping import Float, Int, Num

    from surefoot.offline.dataset import Dataset

MAX_JOINT_ACTIONS = 4096
#: Several integer columns are measurements, and not a table's states, above this many combinations.
MAX_INFERRED_JOINT_STATES = 10_000
#: An action's extreme value is a saturation bound if it occurs this often, as a count and as a fraction.
MIN_SATURATED_ROWS, MIN_SATURATED_FRACTION = 5, 1e-3
_NESTED_ACTIONS_MESSAGE = "A log's actions must be a Box, Discrete, MultiDiscrete or MultiBinary."


def flatten_observations(
    observations: object, space: spaces.Space | None, row_count: int, locator: ErrorLocator
) -> tuple[Num[np.ndarray, "N D"], ObservationSpec]:
    """Return the observations with their leaves concatenated. One array may already hold all leaves."""
    if space is None:
        space = _infer_observation_space(observations, "observations", row_count, locator)
    spec = ObservationSpec.from_space(space)
    if _is_nested(observations, row_count):
        arrays = [to_number_array(x.label, x.extract(observations), row_count, locator) for x in spec.leaves]
        flat = np.concatenate([array.reshape(row_count, -1) for array in arrays], axis=1)
    else:
        flat = to_number_array("observations", observations, row_count, locator).reshape(row_count, -1)
    _validate_width("observations", flat, spec.size, "observation_space")
    return flat, spec


def reject_nested_actions(space: spaces.Space | None) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        raise BadInput(_NESTED_ACTIONS_MESSAGE)


def flatten_actions(
    actions: object, space: spaces.Space | None, row_count: int, locator: ErrorLocator
) -> tuple[Num[np.ndarray, "N A"], ActionSpec]:
    reject_nested_actions(space)
    array = to_number_array("actions", actions, row_count, locator)
    flat = array.reshape(row_count, -1)
    if space is None:
        space = _infer_discrete_space(array, MAX_JOINT_ACTIONS, MAX_JOINT_ACTIONS)
    if space is None:
        low, high = (x.reshape(array.shape[1:] or 1) for x in _infer_action_bounds(flat))
        space = spaces.Box(low, high, dtype=np.float32)
    spec = ActionSpec.from_space(space)
    _validate_width("actions", flat, spec.size, "action_space")
    return flat, spec


def count_joint_actions(spec: ActionSpec) -> int:
    if (count := math.prod(spec.category_counts)) > MAX_JOINT_ACTIONS:
        raise BadInput(f"The actions have {count:,} combinations, and logs may have {MAX_JOINT_ACTIONS:,}.")
    return count


def to_joint_indices(spec: ActionSpec, actions: Num[np.ndarray, "N A"]) -> Int[np.ndarray, " N"]:
    """Return the row-major index of each discrete action among all combinations of its elements."""
    elements = tuple((actions - np.array(spec.low)).astype(np.intp).T)
    return np.asarray(np.ravel_multi_index(elements, spec.category_counts))


def is_at_bound(actions: Num[np.ndarray, "N A"], bound: Sequence[float]) -> np.ndarray:
    """Compare in float32, as a bound is often a float32 and a logged action its decimal text."""
    with np.errstate(over="ignore"):
        return np.asarray(actions.astype(np.float32) == np.array(bound).astype(np.float32))


def validate_categories(data: Dataset) -> None:
    """Raise `BadInput` if a discrete observation or action is not an integer within its space."""
    spec, ranges = data.observation_spec, []
    for leaf, columns in zip(spec.leaves, spec.columns, strict=True):
        for index, count in enumerate(leaf.category_counts):
            start = leaf.origin[index] if leaf.origin else 0
            ranges.append(("observations", columns.start + index, start, start + count - 1))
    if not (actions := data.action_spec).is_continuous:
        ranges += [("actions", i, actions.low[i], actions.high[i]) for i in range(actions.size)]
    for argument, column, low, high in ranges:
        values = getattr(data, argument)[:, column]
        if (is_invalid := (values < low) | (values > high) | (values != np.floor(values))).any():
            row = int(is_invalid.argmax())
            raise BadInput(
                f"{data.format_location(row, argument, column)} is {values[row]:g}, but its space has only "
                f"the integers {low:g} to {high:g}."
            )


def reorder_observations(data: Dataset, spec: ObservationSpec) -> Num[np.ndarray, "N D"]:
    """Return the observations with their columns in the order of `spec`. Leaves are matched by their keys."""
    _validate_width("observations", data.observations, spec.size, "the policy's observation space")
    own = data.observation_spec
    own_paths, paths = ([leaf.path for leaf in x.leaves] for x in (own, spec))
    if own_paths == paths or own_paths == [()] or paths == [()]:
        return data.observations
    columns = dict(zip(own_paths, own.columns, strict=True))
    if {x.path: x.size for x in own.leaves} != {x.path: x.size for x in spec.leaves}:
        own_labels, labels = (", ".join(f"{x.label} of size {x.size}" for x in y.leaves) for y in (own, spec))
        raise BadInput(f"The log has {own_labels}, but the policy takes {labels}.")
    return np.concatenate([data.observations[:, columns[path]] for path in paths], axis=1)


def validate_action_specs(data: Dataset, spec: ActionSpec) -> None:
    """Raise `BadInput` unless a policy with the actions `spec` acts in the log's action space."""
    if spec.space == "hybrid":
        raise BadInput(_NESTED_ACTIONS_MESSAGE)
    own = data.action_spec
    _validate_width("actions", data.actions, spec.size, "the policy's action space")
    if data.has_action_space:
        own_bounds, bounds = (np.clip([x.low, x.high], -1e30, 1e30).astype(np.float32) for x in (own, spec))
        if own.is_continuous != spec.is_continuous or (own_bounds != bounds).any():
            raise BadInput(
                f"The log's action space is {data.action_space}, but the policy's is {to_action_space(spec)}."
            )
    elif own.is_continuous and spec.is_continuous:
        for own_bound, bound in ((own.low, spec.low), (own.high, spec.high)):
            is_saturated = is_at_bound(data.actions, own_bound) & ~is_at_bound(data.actions, bound)
            if len(columns := np.flatnonzero(is_saturated.any(axis=0))):
                raise BadInput(
                    f"Coordinate {columns[0]} of the logged actions saturates at {own_bound[columns[0]]:g}, "
                    f"but the policy clips it at {bound[columns[0]]:g}. Their densities are not comparable."
                )


def nest_leaves[T](
    paths: Sequence[tuple[Hashable, ...]],
    leaves: Sequence[T],
    create_dict: Callable[[dict], T],
    create_tuple: Callable[[list], T],
) -> T:
    """Return `leaves` nested by their `paths`. The keys 0, 1, ... make a tuple, and any others a dict."""
    if paths[0] == ():
        return leaves[0]
    children = {}
    for key in dict.fromkeys(path[0] for path in paths):
        indices = [index for index, path in enumerate(paths) if path[0] == key]
        subpaths, subleaves = [paths[i][1:] for i in indices], [leaves[i] for i in indices]
        children[key] = nest_leaves(subpaths, subleaves, create_dict, create_tuple)
    is_tuple = list(children) == list(range(len(children)))
    return create_tuple(list(children.values())) if is_tuple else create_dict(children)


def to_observation_space(spec: ObservationSpec) -> spaces.Space:
    leaves: list[spaces.Space] = []
    for leaf in spec.leaves:
        dtype = np.dtype(leaf.dtype)
        if leaf.category_counts:
            starts = leaf.origin or (0,) * leaf.size
            leaves.append(_create_discrete_space(starts, leaf.category_counts, leaf.shape))
        elif dtype.kind == "f":
            leaves.append(spaces.Box(-np.inf, np.inf, leaf.shape, dtype.type))
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            leaves.append(spaces.Box(low, high, leaf.shape, dtype.type))
    paths = [leaf.path for leaf in spec.leaves]
    return nest_leaves(paths, leaves, lambda x: spaces.Dict(list(x.items())), spaces.Tuple)


def to_action_space(spec: ActionSpec) -> spaces.Space:
    if spec.is_continuous:
        low, high = (np.array(x, spec.dtype).reshape(spec.shape) for x in (spec.low, spec.high))
        return spaces.Box(low, high, dtype=np.dtype(spec.dtype).type)
    if spec.space == "multi_binary":
        return spaces.MultiBinary(spec.shape)
    return _create_discrete_space(spec.low, spec.category_counts, spec.shape)


def _is_nested(value: object, row_count: int) -> bool:
    """A tuple with one entry per row is a sequence of observations, and any other holds their leaves."""
    return isinstance(value, Mapping) or (isinstance(value, tuple) and len(value) != row_count)


def _infer_observation_space(value: object, name: str, row_count: int, locator: ErrorLocator) -> spaces.Space:
    if _is_nested(value, row_count):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)  # type: ignore[arg-type]
        children = [(k, _infer_observation_space(x, f"{name}[{k!r}]", row_count, locator)) for k, x in items]
        if isinstance(value, Mapping):
            return spaces.Dict([(key, space) for key, (_, space) in zip(value, children, strict=True)])
        return spaces.Tuple(dict(children).values())
    array = to_number_array(name, value, row_count, locator)
    space = _infer_discrete_space(array, MAX_FEATURES, MAX_INFERRED_JOINT_STATES)
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return spaces.Box(-np.inf, np.inf, array.shape[1:] or (1,), dtype) if space is None else space


def _infer_discrete_space(array: np.ndarray, max_count: int, max_joint_count: int) -> spaces.Space | None:
    """Return None unless `array` has integers, with few enough values from min(0, lowest) to the highest."""
    if array.dtype.kind == "f":
        return None
    flat = array.reshape(len(array), -1)
    starts = [min(x, 0) for x in flat.min(axis=0).tolist()]
    counts = [high - start + 1 for start, high in zip(starts, flat.max(axis=0).tolist(), strict=True)]
    if math.prod(counts) > (max_count if len(counts) == 1 else max_joint_count):
        return None
    return _create_discrete_space(starts, counts, array.shape[1:] if len(counts) > 1 else ())


def _create_discrete_space(
    starts: Sequence[float], counts: Sequence[int], shape: tuple[int, ...]
) -> spaces.Space:
    if not shape:
        return spaces.Discrete(counts[0], start=int(starts[0]))
    return spaces.MultiDiscrete(np.reshape(counts, shape), start=np.reshape(starts, shape).astype(int))


def _infer_action_bounds(actions: Num[np.ndarray, "N A"]) -> list[Float[np.ndarray, " A"]]:
    """Return each saturation bound, or else a bound so far from the log that no nearby policy reaches it."""
    low, high = actions.min(axis=0).astype(float), actions.max(axis=0).astype(float)
    min_count, bounds = max(MIN_SATURATED_ROWS, MIN_SATURATED_FRACTION * len(actions)), []
    for extreme, direction in ((low, -1), (high, 1)):
        is_saturated = (actions == extreme).sum(axis=0) >= min_count
        extended = extreme + direction * np.where(high > low, high - low, 1)
        bounds.append(np.where(is_saturated, extreme, extended).astype(np.float32))
    return bounds


def _validate_width(argument: str, flat: np.ndarray, size: int, space_name: str) -> None:
    if flat.shape[1] != size:
        raise BadInput(f"The log's {argument} have {flat.shape[1]} values each, but {space_name} has {size}.")
