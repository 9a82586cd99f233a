"""The CSV model format: one row per transition, and one additional numeric column per cost."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.core.validation import SUM_TOLERANCE
from surefoot.tabular.base import FloatArray, IndexArray, StateLabel
from surefoot.tabular.formats.csv_columns import (
    INDEX_COLUMNS,
    MODEL_COLUMNS,
    CsvTable,
    parse_csv_table,
)
from surefoot.tabular.formats.csv_names import find_misspelt_states, is_literal, unescape_name
from surefoot.tabular.formats.model_arguments import ModelArguments, build_model_arguments
from surefoot.tabular.formats.spreadsheet_numbers import parse_numbers
from surefoot.tabular.validation import resolve_indices

#: The maximum number of state names in an error message.
MAX_LISTED_NAMES = 4
#: A column of these words, in any letter case, is a cost of 1 or 0.
BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


class _Encoding(NamedTuple):
    """An assignment of indices to the state and action labels. The arrays have one entry per CSV row."""

    states: IndexArray
    next_states: IndexArray
    actions: IndexArray
    pairs: IndexArray  # s·A + a
    probability_sums: FloatArray  # over the rows of the same state-action pair
    shape: tuple[int, int]
    state_names: list[str] | None
    action_names: list[str] | None

    def find_unnormalized_rows(self) -> IndexArray:
        return np.flatnonzero(np.abs(self.probability_sums - 1) > SUM_TOLERANCE)


def parse_csv_model(text: str, start: object, terminal: Sequence[StateLabel]) -> ModelArguments:
    """Parse and validate a model. Only the `terminal` states may have no rows of their own."""
    table = parse_csv_table(text, MODEL_COLUMNS)
    costs = _parse_numeric_columns(table)
    probabilities, rewards = costs.pop("probability"), costs.pop("reward")
    if len(negative := np.flatnonzero(probabilities < 0)):
        row = negative[0]
        raise BadInput(f"Line {table.line_numbers[row]}: the probability {probabilities[row]:g} is negative.")
    encoding = _select_encoding(table, probabilities)
    if len(unnormalized := encoding.find_unnormalized_rows()):
        row = unnormalized[0]
        state, action = table.columns["state"][row].strip(), table.columns["action"][row].strip()
        raise BadInput(
            f"Line {table.line_numbers[row]}: the probabilities of state {state}, action {action} sum to "
            f"{encoding.probability_sums[row]:.8g}, not 1."
        )
    arguments = build_model_arguments(
        encoding.shape,
        rows=encoding.pairs,
        next_states=encoding.next_states,
        probabilities=probabilities,
        rewards=rewards,
        costs={unescape_name(name): cost for name, cost in costs.items()},
    )
    _check_spelling(table, encoding, start)
    _check_deadlocks(table, encoding, terminal)
    return arguments | {"state_names": encoding.state_names, "action_names": encoding.action_names}


def _parse_numeric_columns(table: CsvTable) -> dict[str, FloatArray]:
    row_count = len(table.line_numbers)
    columns = {
        name: _replace_booleans(cells) for name, cells in table.columns.items() if name not in INDEX_COLUMNS
    }
    names = [name for name, cells in columns.items() if not _is_text_column(name, cells)]

    def format_location(index: int) -> str:
        return f"Line {table.line_numbers[index % row_count]}, column {names[index // row_count]!r}"

    cells = list(itertools.chain.from_iterable(columns[name] for name in names))
    values = parse_numbers(
        cells,
        prefer_decimal_point=table.delimiter == ",",
        format_location=format_location,
        probability_cells=table.columns["probability"],
    )
    is_reward = np.repeat(np.equal(names, "reward"), row_count)  # an infinite one marks an unavailable action
    if len(invalid := np.flatnonzero(np.isnan(values) | (np.isinf(values) & ~is_reward))):
        raise BadInput(f"{format_location(invalid[0])}: {cells[invalid[0]]!r} is not a finite number.")
    return dict(zip(names, values.reshape(-1, row_count), strict=True))


def _replace_booleans(cells: list[str]) -> list[str]:
    """Convert a column that has only `BOOLEANS`, 0, 1 and blanks."""
    words = {*BOOLEANS, *BOOLEANS.values(), ""}
    if not all(cell.strip().casefold() in words for cell in cells):
        return cells
    return [BOOLEANS.get(cell.strip().casefold(), cell) for cell in cells]


def _is_text_column(name: str, cells: Sequence[str]) -> bool:
    """Return True for an additional column of free text, which is ignored."""
    return (
        name not in MODEL_COLUMNS
        and not any(re.match(r"\W*\d[^a-df-z]*$", cell, re.IGNORECASE) for cell in cells)
        and not all(re.match(r"\W*\d", cell) for cell in cells)  # numbers with units
    )


def _select_encoding(table: CsvTable, probabilities: FloatArray) -> _Encoding:
    """Match labels case-insensitively, unless the probabilities sum to 1 only if case matters."""
    insensitive = _encode_table(table, probabilities, fold_case=str.casefold)
    if not (insensitive.state_names or insensitive.action_names):
        return insensitive
    sensitive = _encode_table(table, probabilities, fold_case=str)
    if len(sensitive.find_unnormalized_rows()):
        return insensitive
    if len(insensitive.find_unnormalized_rows()):
        return sensitive
    names = sensitive.state_names or []
    if len(names) > len(insensitive.state_names or ()):
        # A typo in letter case leaves a state without rows or without predecessors.
        counts = Counter(name.casefold() for name in names)
        collisions = [index for index, name in enumerate(names) if counts[name.casefold()] > 1]
        if np.isin(collisions, sensitive.states).all() and np.isin(collisions, sensitive.next_states).all():
            listed = ", ".join(repr(names[index]) for index in collisions[:MAX_LISTED_NAMES])
            raise BadInput(
                f"The states {listed} differ only in letter case, and the model is valid whether they are "
                "distinct or identical. Spell them identically, or rename one."
            )
    return insensitive


def _encode_table(table: CsvTable, probabilities: FloatArray, fold_case: Callable[[str], str]) -> _Encoding:
    columns, line_numbers = table.columns, table.line_numbers
    state_cells = [*columns["state"], *columns["next_state"]]
    state_indices, state_names = _encode_labels("state", state_cells, line_numbers, fold_case)
    actions, action_names = _encode_labels("action", columns["action"], line_numbers, fold_case)
    states, next_states = state_indices.reshape(2, -1)
    shape = (int(state_indices.max()) + 1, int(actions.max()) + 1)
    pairs = states * shape[1] + actions
    _, groups = np.unique(pairs, return_inverse=True)
    return _Encoding(
        states=states,
        next_states=next_states,
        actions=actions,
        pairs=pairs,
        probability_sums=np.asarray(np.bincount(groups, probabilities)[groups], float),
        shape=shape,
        state_names=state_names,
        action_names=action_names,
    )


def _encode_labels(
    kind: str, cells: Sequence[str], line_numbers: Sequence[int], fold_case: Callable[[str], str]
) -> tuple[IndexArray, list[str] | None]:
    """Return the index of each cell, and the names; None if the labels are exactly 0, 1, 2, ...

    Integer labels are sorted. Other labels keep the order and the spelling of their first occurrence.
    """
    names = {cell: unescape_name(cell) for cell in dict.fromkeys(cells)}
    literals = {name for cell, name in names.items() if is_literal(cell)}
    if "" in set(names.values()) - literals:
        index = next(index for index, cell in enumerate(cells) if not names[cell])
        raise BadInput(f"Line {line_numbers[index % len(line_numbers)]} names no {kind}.")
    keys: Mapping[str, int | str]
    name_by_key: dict[int | str, str] = {}
    digits = {cell: re.split("[.,]", name)[0] for cell, name in names.items()}
    is_numeric = not literals and all(
        re.fullmatch(r"-?\d{1,18}([.,]0{1,2})?", name) for name in names.values()
    )
    if is_numeric and len(set(map(int, digits.values()))) == len(set(digits.values())):  # 0 is not 00
        keys = {cell: int(text) for cell, text in digits.items()}
        name_by_key = {key: str(key) for key in sorted(set(keys.values()))}
    else:
        keys = {cell: f"'{name}" if name in literals else fold_case(name) for cell, name in names.items()}
        for cell, key in keys.items():
            name_by_key.setdefault(key, names[cell])
    index_by_key = {key: index for index, key in enumerate(name_by_key)}
    index_by_cell = {cell: index_by_key[key] for cell, key in keys.items()}
    indices = np.fromiter(map(index_by_cell.__getitem__, cells), np.int64, len(cells))
    is_identity = list(name_by_key) == list(range(len(name_by_key)))
    return indices, None if is_identity else list(name_by_key.values())


def _check_spelling(table: CsvTable, encoding: _Encoding, start: object) -> None:
    """Reject a probable misspelling in the state column, which would otherwise give another valid model."""
    if not (names := encoding.state_names):
        return
    for state, match in find_misspelt_states(
        names, encoding.states, encoding.actions, encoding.next_states
    ).items():
        row = int(np.argmax(encoding.states == state))
        is_start = isinstance(start, str) and unescape_name(start).casefold() == names[state].casefold()
        if not (is_start or is_literal(table.columns["state"][row])):
            raise BadInput(
                f"Line {table.line_numbers[row]}: nothing leads to the state {names[state]!r}. Did you mean "
                f"{names[match]!r}? If not, make it the start, or write it with the prefix '."
            )


def _check_deadlocks(table: CsvTable, encoding: _Encoding, terminal: Sequence[StateLabel]) -> None:
    """Reject a non-terminal state without actions. `FiniteCMDP` does too, but cannot name the line."""
    names, state_count = encoding.state_names, encoding.shape[0]
    is_deadlock = np.bincount(encoding.states, minlength=state_count) == 0
    is_deadlock[resolve_indices("state", np.ravel(terminal).tolist(), names, state_count)] = False
    if is_deadlock.any():
        state = int(is_deadlock.argmax())
        line_number = table.line_numbers[np.flatnonzero(encoding.next_states == state)[0]]
        raise BadInput(
            f"Line {line_number} leads to state {names[state] if names else state}, which has "
            "no action. Give it one, or make it terminal."
        )
