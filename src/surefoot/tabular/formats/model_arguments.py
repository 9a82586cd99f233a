"""The result type of the model readers, and its construction from a list of transitions."""

from collections.abc import Mapping, Sequence
from typing import Required, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from surefoot.tabular.base import FloatArray, IndexArray, MatrixLike, StateLabel

CRITERION_ARGUMENTS = {"discount", "horizon", "average"}


class ModelArguments(TypedDict, total=False):
    """Keyword arguments of `FiniteCMDP`, which validates them."""

    transitions: Required[MatrixLike]
    rewards: Required[MatrixLike]
    costs: Mapping[str, MatrixLike]
    discount: float
    start: StateLabel | ArrayLike
    terminal: Sequence[StateLabel]
    horizon: int
    average: bool
    available: MatrixLike
    state_names: Sequence[str] | None
    action_names: Sequence[str] | None
    minimise: bool
    must_terminate: bool


def apply_overrides(arguments: ModelArguments, overrides: Mapping[str, object]) -> ModelArguments:
    """Apply the `overrides` that are not None. Any of `CRITERION_ARGUMENTS` replaces all three."""
    specified = {name: value for name, value in overrides.items() if value is not None}
    discarded = CRITERION_ARGUMENTS if CRITERION_ARGUMENTS & specified.keys() else set()
    retained = {name: value for name, value in arguments.items() if name not in discarded}
    return cast(ModelArguments, retained | specified)


def build_model_arguments(
    shape: tuple[int, int],
    *,
    rows: IndexArray,
    next_states: IndexArray,
    probabilities: FloatArray,
    rewards: FloatArray,
    costs: Mapping[str, FloatArray],
) -> ModelArguments:
    """Convert transitions in coordinate (COO) form to sparse matrices.

    Duplicate transitions add their probabilities, and take the probability-weighted mean of their signals.
    A state-action pair with no transition is unavailable.

    Args:
        shape: (S, A).
        rows: s·A + a for each transition.
        next_states: The successor of each transition.
        probabilities: The probability of each transition.
        rewards: The reward of each transition.
        costs: Each cost of each transition, by name.
    """
    state_count, action_count = shape
    pairs, pair_indices = np.unique(np.asarray(rows, np.int64), return_inverse=True)
    probabilities = np.asarray(probabilities, float)
    keys, groups = np.unique(pair_indices * state_count + next_states, return_inverse=True)
    sums, coordinates = np.bincount(groups, probabilities), (pairs[keys // state_count], keys % state_count)
    weights = np.divide(probabilities, sums[groups], out=np.zeros(len(groups)), where=sums[groups] > 0)

    def to_matrix(values: FloatArray) -> sparse.coo_array:
        return sparse.coo_array((values, coordinates), (state_count * action_count, state_count))

    def average_duplicates(values: FloatArray) -> sparse.coo_array:
        return to_matrix(np.bincount(groups, weights * np.where(weights > 0, values, 0)).astype(float))

    return {
        "transitions": to_matrix(sums.astype(float)),
        "rewards": average_duplicates(rewards),
        "costs": {name: average_duplicates(cost) for name, cost in costs.items()},
        "available": sparse.coo_array((np.ones(len(pairs), bool), np.divmod(pairs, action_count)), shape),
    }
