"""Writing models and policies as CSV, with names escaped against formula injection."""

import csv
import os
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from surefoot.core.atomic_io import open_atomic
from surefoot.core.errors import BadInput
from surefoot.core.text import normalize_name
from surefoot.tabular.base import PolicyArray, PolicyMixture, TabularModel
from surefoot.tabular.formats.csv_columns import COLUMN_ALIASES, MODEL_COLUMNS, POLICY_COLUMNS, fold_heading
from surefoot.tabular.formats.csv_names import escape_name, find_misspelt_states
from surefoot.tabular.validation import get_entry_rows

type Column = NDArray[np.generic]


def write_model(model: TabularModel, path: str | os.PathLike[str]) -> None:
    """Write one row per transition."""
    matrix = model.choice_transitions
    choices, names = get_entry_rows(matrix), model.state_names
    states, actions = model.choice_states[choices], model.choice_actions[choices]
    suspects = (
        find_misspelt_states([*map(normalize_name, names)], states, actions, matrix.indices) if names else ()
    )
    state_labels, action_labels = (
        _get_labels(names, model.states, suspects),
        _get_labels(model.action_names, model.actions),
    )
    columns = [state_labels[states], action_labels[actions], state_labels[matrix.indices], matrix.data]
    header = [
        *MODEL_COLUMNS,
        *(escape_name(x, is_forced=fold_heading(x) in COLUMN_ALIASES) for x in model.cost_names),
    ]
    _write_columns(path, header, [*columns, *model.get_transition_signals()])


def write_policy(
    model: TabularModel, policy: PolicyArray | PolicyMixture, path: str | os.PathLike[str]
) -> None:
    """Write one row per state-action pair with nonzero probability.

    The rows begin with the step if there is a horizon, and with the component and its weight for a mixture.
    """
    state_labels = _get_labels(model.state_names, model.states)
    action_labels = _get_labels(model.action_names, model.actions)

    def get_columns(array: PolicyArray) -> dict[str, Column]:
        entries = sparse.coo_array(array)
        *steps, states, actions = entries.coords
        columns = [*steps, state_labels[states], action_labels[actions], entries.data]
        return dict(zip([*["step"] * len(steps), *POLICY_COLUMNS], columns, strict=True))

    if isinstance(policy, PolicyMixture):
        parts = [*map(get_columns, policy.policies)]
        components = np.repeat(np.arange(len(parts)), [len(part["state"]) for part in parts])
        table: dict[str, Column] = {"component": components, "weight": np.array(policy.weights)[components]}
        table |= {name: np.concatenate([part[name] for part in parts]) for name in POLICY_COLUMNS}
    else:
        table = get_columns(policy)
    _write_columns(path, [*table], table.values())


def _get_labels(names: Sequence[str] | None, count: int, literal_indices: Container[int] = ()) -> Column:
    """Return the cell of each index. Names that differ only in letter case are marked as literal."""
    if not names:
        return np.arange(count)
    keys = [normalize_name(name).casefold() for name in names]
    counts = Counter(keys)
    is_literal = [counts[key] > 1 or index in literal_indices for index, key in enumerate(keys)]
    return np.array(
        [escape_name(name, is_forced=x) for name, x in zip(names, is_literal, strict=True)], object
    )


def _write_columns(path: str | os.PathLike[str], header: list[str], columns: Iterable[Column]) -> None:
    try:
        with open_atomic(Path(path), "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(header)
            writer.writerows(zip(*(column.tolist() for column in columns), strict=True))
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
