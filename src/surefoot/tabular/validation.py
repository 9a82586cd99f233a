"""Validation of a model's arrays, and their conversion to sparse form."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.text import normalize_name
from surefoot.core.validation import SUM_TOLERANCE, Fraction, to_float_array, validate_value
from surefoot.tabular.base import Criterion, FloatArray, IndexArray, MatrixLike

#: Maps a row index to the subject of an error message.
type RowFormatter = Callable[[int], str]

MAX_TRANSITIONS = 2**31 - 2
#: The limit on an array that has an entry for every state-action pair, available or not.
MAX_DENSE_PAIRS = 200_000_000
TOOLBOX_HINT = "For pymdptoolbox's (A, S, S) layout, use FiniteCMDP.from_mdptoolbox."


def validate_dense_size(state_count: int, action_count: int) -> None:
    if state_count * action_count > MAX_DENSE_PAIRS:
        raise BadInput(
            f"{state_count:,} states by {action_count:,} actions exceed the limit of {MAX_DENSE_PAIRS:,} "
            "state-action pairs for a dense table."
        )


def resolve_criterion(
    discount: float | None, *, has_terminal: bool, horizon: int | None, average: bool
) -> tuple[Criterion, float]:
    """Return the optimality criterion that the arguments select, and its discount."""
    discount = validate_value("discount", discount, Fraction | None)
    if average:
        if discount not in (None, 1) or horizon:
            raise BadInput(
                f"The average criterion takes neither a discount nor a horizon; got {discount=}, {horizon=}."
            )
        return "average", 1.0
    if horizon:
        return "horizon", 1.0 if discount is None else discount
    if discount is not None and discount < 1:
        return "discounted", discount
    if discount is None or not has_terminal:
        raise BadInput(
            "Give a discount below 1; or a discount of 1 with terminal states; or a horizon; or average."
        )
    return "total", 1.0


class CompressedRows(NamedTuple):
    """The nonempty rows of an (S·A, S) matrix, whose memory does not depend on S·A."""

    matrix: sparse.csr_array
    pairs: IndexArray  # s·A + a of each row, ascending
    shape: tuple[int, int]  # (S, A)

    def find_rows(self, pairs: IndexArray) -> IndexArray:
        """Return the row of each pair, or −1 where it is empty."""
        if len(self.pairs) == self.shape[0] * self.shape[1]:
            return pairs
        rows = np.searchsorted(self.pairs, pairs)
        return np.where(np.append(self.pairs, -1)[rows] == pairs, rows, -1)


def compress_rows(table: MatrixLike, shape: tuple[int, int]) -> CompressedRows:
    """Return a float64 copy of a dense or sparse two-dimensional `table` without its empty rows."""
    if sparse.issparse(table) and not isinstance(table, sparse.csr_array | sparse.csr_matrix):
        entries = sparse.coo_array(table)
        pairs, rows = np.unique(entries.row, return_inverse=True)
        matrix = sparse.csr_array(
            (entries.data, (rows, entries.col)), (len(pairs), entries.shape[1]), np.float64
        )
    else:
        matrix = sparse.csr_array(table, dtype=np.float64, copy=True)
        pairs = np.arange(matrix.shape[0])
    matrix.eliminate_zeros()
    if max(matrix.nnz, matrix.shape[1]) > MAX_TRANSITIONS:
        raise BadInput(f"A model may have at most {MAX_TRANSITIONS:,} states or transitions.")
    rows = np.flatnonzero(np.diff(matrix.indptr))
    indices, indptr = matrix.indices.astype(np.int32, copy=False), np.append(matrix.indptr[rows], matrix.nnz)
    matrix = sparse.csr_array((matrix.data, indices, indptr.astype(np.int32)), (len(rows), matrix.shape[1]))
    return CompressedRows(matrix, pairs[rows].astype(np.int64, copy=False), shape)


def parse_transitions(transitions: MatrixLike) -> CompressedRows:
    """Convert dense (S, A, S) or sparse (S·A, S) `transitions`."""
    if isinstance(transitions, list | tuple) and any(map(sparse.issparse, transitions)):
        raise BadInput(f"transitions is a list of sparse matrices. {TOOLBOX_HINT}")
    if sparse.issparse(transitions):
        shape = np.shape(transitions)
        if len(shape) != 2 or not min(shape) or shape[0] % shape[1]:
            raise BadInput(f"Sparse transitions must have the shape (S·A, S), not {shape}.")
    else:
        dense = to_float_array("transitions", transitions)
        if dense.ndim != 3 or dense.shape[0] != dense.shape[2] or not dense.size:
            hint = f" {TOOLBOX_HINT}" if dense.ndim == 3 and dense.shape[1] == dense.shape[2] else ""
            raise BadInput(f"Dense transitions must have the shape (S, A, S), not {dense.shape}.{hint}")
        transitions = dense.reshape(-1, dense.shape[2])
    pair_count, state_count = np.shape(transitions)
    rows = compress_rows(transitions, (state_count, pair_count // state_count))
    indices = rows.matrix.indices
    if len(invalid := np.flatnonzero((indices < 0) | (indices >= state_count))):
        raise BadInput(
            f"Row {_find_pair(rows, invalid[0])} leads to state {indices[invalid[0]]}, out of range."
        )
    return rows


def _find_pair(rows: CompressedRows, entry_index: int) -> int:
    return int(rows.pairs[np.searchsorted(rows.matrix.indptr, entry_index, side="right") - 1])


def get_entry_rows(matrix: sparse.csr_array) -> IndexArray:
    """Return the row index of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=matrix.indptr.dtype), np.diff(matrix.indptr))


def normalize_rows(rows: CompressedRows, format_row: RowFormatter) -> None:
    """Check that each row is a distribution, and normalise it in place unless it is off only by rounding."""
    matrix = rows.matrix
    if len(invalid := np.flatnonzero(~(matrix.data >= 0))):
        raise BadInput(
            f"{format_row(_find_pair(rows, invalid[0]))} has the probability {matrix.data[invalid[0]]:g}."
        )
    sums, lengths = matrix @ np.ones(matrix.shape[1]), np.diff(matrix.indptr)
    if len(invalid := np.flatnonzero(np.abs(sums - 1) > SUM_TOLERANCE)):
        row = invalid[0]
        raise BadInput(f"{format_row(rows.pairs[row])} has probabilities that sum to {sums[row]:.8g}, not 1.")
    if (is_inexact := np.abs(sums - 1) > np.finfo(float).eps).any():
        matrix.data /= np.repeat(np.where(is_inexact, sums, 1), lengths)


def parse_available(available: MatrixLike | None, shape: tuple[int, int]) -> IndexArray:
    """Return s·A + a for each true entry of the dense or sparse (S, A) mask, ascending."""
    if available is None:
        validate_dense_size(*shape)
        return np.arange(shape[0] * shape[1])
    if np.shape(available) != shape:
        raise BadInput(f"available must have the shape {shape}, not {np.shape(available)}.")
    if sparse.issparse(available):
        states, actions = sparse.coo_array(available).nonzero()
        return np.unique(states.astype(np.int64) * shape[1] + actions)
    return np.flatnonzero(np.asarray(available, bool))


def parse_signal(
    name: str, signal: MatrixLike, transitions: CompressedRows, pairs: IndexArray
) -> tuple[FloatArray, FloatArray | None]:
    """Convert a reward or a cost.

    Args:
        name: Identifies the signal in error messages.
        signal: Its values, of shape (S, A), (S, A, S) or (S·A, S).
        transitions: The normalised transitions.
        pairs: The state-action pairs of interest.

    Returns:
        The expected value of each of `pairs`; and the value of each entry of `transitions`, or None if
        `signal` has the shape (S, A).
    """
    (state_count, action_count), matrix = transitions.shape, transitions.matrix
    table: FloatArray = sparse.coo_array(signal) if sparse.issparse(signal) else to_float_array(name, signal)
    if table.shape == transitions.shape:
        return _get_entries(table, *np.divmod(pairs, action_count)), None
    flat_shape = (state_count * action_count, state_count)
    if table.shape not in (flat_shape, (state_count, action_count, state_count)):
        raise BadInput(
            f"{name} must have the shape {transitions.shape} or that of the transitions, not {table.shape}."
        )
    rows = get_entry_rows(matrix)
    values = _get_entries(table.reshape(flat_shape), transitions.pairs[rows], matrix.indices)
    expected = np.bincount(rows, values * matrix.data, matrix.shape[0] + 1)
    return expected[transitions.find_rows(pairs)], values


def _get_entries(table: FloatArray | sparse.sparray, rows: IndexArray, columns: IndexArray) -> FloatArray:
    if isinstance(table, np.ndarray):
        return table[rows, columns]
    compressed, values = compress_rows(table, (table.shape[0], 1)), np.zeros(len(rows))
    if (is_stored := (rows := compressed.find_rows(rows)) >= 0).any():
        values[is_stored] = compressed.matrix[rows[is_stored], columns[is_stored]]
    return values


def validate_names(kind: str, labels: Sequence[object] | None, count: int) -> tuple[str, ...] | None:
    """Return `labels` as `count` distinct strings. `kind` is "state" or "action"."""
    if labels is None:
        return None
    names = tuple(map(str, labels))
    if (distinct_count := len(set(map(normalize_name, names)))) != count or len(names) != count:
        raise BadInput(f"Expected {count} distinct {kind} names, not {distinct_count} among {len(names)}.")
    return names


def resolve_indices(
    kind: str, labels: Sequence[object], names: Sequence[str] | None, count: int
) -> IndexArray:
    """Return the index of each label: by exact name, else as an index, else by unique case-insensitive name.

    If any name is a number, as in a file that counts from 1, a label is never interpreted as an index.
    """
    if not len(labels):
        return np.zeros(0, np.int64)
    if (
        not names
        and (array := np.asarray(labels)).dtype.kind == "i"
        and 0 <= array.min() <= array.max() < count
    ):
        return array
    index_by_name = {normalize_name(name): index for index, name in enumerate(names or ())}
    accepts_indices = not any(name.isdecimal() for name in index_by_name)

    def resolve_index(label: object) -> int:
        text = normalize_name(str(label))
        if text in index_by_name:
            return index_by_name[text]
        if accepts_indices and text.isdecimal() and int(text) < count:
            return int(text)
        matches = [index for name, index in index_by_name.items() if name.casefold() == text.casefold()]
        if len(matches) == 1:
            return matches[0]
        if names:
            raise make_unknown_name_error(kind, label, names)
        raise BadInput(f"The {kind} {label!r} is not among 0 to {count - 1}.")

    return np.array([resolve_index(label) for label in labels], np.int64)
