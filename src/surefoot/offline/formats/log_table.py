"""The columns that a file reader returns, and their assembly into the arguments of `Dataset`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium import spaces

from surefoot.core.errors import BadInput
from surefoot.offline.formats.column_roles import ColumnIndices, normalize_name
from surefoot.offline.log_columns import ErrorLocator, to_episode_ids
from surefoot.offline.row_order import find_row_order

if TYPE_CHECKING:
    from jaxtyping import Int

#: A column of text with more distinct values is free text or a time, and not a category.
MAX_LABELS = 10_000
#: A float represents every integer up to this magnitude.
MAX_EXACT_INTEGER = 2**53
#: Each integer has one such spelling, which fits in 64 bits.
_CANONICAL_INTEGER_PATTERN = r"^(0|-?[1-9]\d{0,17})$"

#: Numbers, with a second axis for a column of lists; or text, which may be dictionary-encoded.
type Column = np.ndarray | pa.ChunkedArray


class LogTable(NamedTuple):
    """The used columns of a file.

    Attributes:
        header: The name of every column.
        indices: Each column's role.
        columns: The values of each column in `indices.values`.
        episodes: The episode ids.
        format_row: Describes the row at an index, for an error message.
        are_types_inferred: Whether a column of floats without fractions is one of integers, as in CSV.
    """

    header: Sequence[str]
    indices: ColumnIndices
    columns: dict[int, Column]
    episodes: Column
    format_row: Callable[[int], str]
    are_types_inferred: bool = False


class LogArrays(NamedTuple):
    """The arguments of `Dataset` that a source supplies. `episodes` index any `episode_names`."""

    observations: np.ndarray | Mapping[str, object]
    actions: np.ndarray
    rewards: np.ndarray
    episodes: np.ndarray
    costs: dict[str, np.ndarray]
    probabilities: np.ndarray | None
    locator: ErrorLocator
    labels: dict[str, list[str]]
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    episode_names: np.ndarray | None = None


def assemble_arrays(table: LogTable, labels: Mapping[str, Sequence[str]]) -> LogArrays:
    """Replace labels by integers, group the rows by episode, and stack the observations and actions.

    It consumes `table.columns` one at a time, so that there is never a second copy of the log.
    """
    header, indices, columns = table.header, table.indices, table.columns
    for index in indices.signals:
        if not isinstance(column := columns[index], np.ndarray):
            raise BadInput(
                f"{table.format_row(0)}, column {header[index]!r}: {column[0].as_py()!r} is not a number."
            )
    episodes, episode_names = _encode_episodes(table)
    order = _order_rows(table, episodes, episode_names)
    role_counts = Counter([*indices.observations, *indices.actions, *indices.signals])
    if indices.step is not None and indices.step not in role_counts:
        del columns[indices.step]
    found_labels = _encode_label_columns(table, labels)
    pa.default_memory_pool().release_unused()
    if order is not None:
        episodes = episodes[order]
        for index in columns:
            columns[index] = columns[index][order]

    def stack_columns(stacked_indices: list[int]) -> np.ndarray:
        """Each input is released once it is copied, unless it has another role too."""
        arrays = [columns.pop(i) if role_counts[i] == 1 else columns[i] for i in stacked_indices]
        dtype = np.result_type(*arrays)
        if table.are_types_inferred and all(map(_has_only_integers, arrays)):
            dtype = np.dtype(np.int64)
        widths = [np.size(array[0]) for array in arrays]
        # In column-major order, a column's pages are allocated only when it is written.
        stacked = np.empty((len(arrays[0]), sum(widths)), dtype, order="F")
        for end, width in zip(np.cumsum(widths), widths, strict=True):
            stacked[:, end - width : end] = arrays.pop(0).reshape(-1, width)
        return stacked

    def list_names(named_indices: list[int]) -> list[str]:
        return [header[i] for i in named_indices for _ in range(np.size(columns[i][0]))]

    names = {"observations": list_names(indices.observations), "actions": list_names(indices.actions)}
    names["rewards"] = [header[indices.reward]]
    names |= {f"costs[{name!r}]": [header[index]] for name, index in indices.costs.items()}
    names |= {} if indices.probability is None else {"probabilities": [header[indices.probability]]}
    format_row = table.format_row  # the closure must not keep `table`, which holds every column
    return LogArrays(
        observations=stack_columns(indices.observations),
        actions=stack_columns(indices.actions),
        rewards=columns[indices.reward],
        episodes=episodes,
        costs={name: columns[index] for name, index in indices.costs.items()},
        probabilities=None if indices.probability is None else columns[indices.probability],
        locator=ErrorLocator(format_row if order is None else lambda row: format_row(order[row]), names),
        labels=found_labels,
        episode_names=episode_names,
    )


def _has_only_integers(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all() and np.abs(values).max() <= MAX_EXACT_INTEGER)


def _encode_text(table: LogTable, index: int, text: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index into the distinct values, which must not be two spellings of one value."""
    spellings = text.dictionary_encode().combine_chunks()
    normalized = pc.utf8_normalize(spellings.dictionary, "NFC").dictionary_encode()
    distinct = normalized.dictionary
    codes = normalized.indices.to_numpy()[spellings.indices.to_numpy()]
    keys = pc.utf8_lower(pc.utf8_normalize(distinct, "NFKC"))
    keys = pc.replace_substring_regex(keys, r"^'|[\s\p{Cc}\p{Cf}]|\.0*$", "")
    keys = pc.replace_substring_regex(keys, r"^0+(\d+)$", r"\1")
    first_spellings = pc.index_in(keys, keys).to_numpy()
    if len(repeats := np.flatnonzero(first_spellings != np.arange(len(keys)))):
        first, second = first_spellings[repeats[0]], repeats[0]
        raise BadInput(
            f"{table.format_row(int((codes == second).argmax()))}, column {table.header[index]!r}: "
            f"{distinct[second].as_py()!r} looks like another spelling of {distinct[first].as_py()!r}. "
            "Spell them identically if they are the same, and clearly differently if not."
        )
    return codes, distinct


def _encode_episodes(table: LogTable) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each row's id and None or, for text, each row's index into the distinct ids and those ids."""
    column, index = table.episodes, table.indices.episode
    names = {"episodes": [table.header[index]]}
    if isinstance(column, np.ndarray):
        return to_episode_ids(column, len(column), ErrorLocator(table.format_row, names)), None
    texts = (chunk.cast(pa.string()) for chunk in column.chunks)
    if all(pc.all(pc.match_substring_regex(x, _CANONICAL_INTEGER_PATTERN)).as_py() for x in texts):
        return np.asarray(column.cast(pa.int64())), None
    codes, distinct = _encode_text(table, index, column)
    if pc.all(pc.match_substring_regex(distinct, r"^-?\d{1,18}$")).as_py():
        return codes, distinct.cast(pa.int64()).to_numpy()
    locator = ErrorLocator(lambda code: table.format_row(int((codes == code).argmax())), names)
    return codes, to_episode_ids(distinct.to_numpy(zero_copy_only=False), len(distinct), locator)


def _encode_label_columns(table: LogTable, labels: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Replace each column of text by integers, and return its labels."""
    requested_labels = {normalize_name(name): [*map(str, values)] for name, values in labels.items()}
    found_labels = {}
    for index, column in table.columns.items():
        if not isinstance(column, np.ndarray):
            requested = requested_labels.pop(normalize_name(table.header[index]), None)
            table.columns[index], found_labels[table.header[index]] = _encode_labels(table, index, requested)
    if requested_labels:
        raise BadInput(f"labels= names {next(iter(requested_labels))!r}, which is not a used column of text.")
    return found_labels


def _encode_labels(
    table: LogTable, index: int, labels: list[str] | None
) -> tuple[Int[np.ndarray, " N"], list[str]]:
    name, (codes, distinct) = table.header[index], _encode_text(table, index, table.columns[index])
    if len(distinct) > MAX_LABELS:
        raise BadInput(f"Column {name!r} has {len(distinct):,} different texts, above {MAX_LABELS:,}.")
    labels = sorted(distinct.to_pylist()) if labels is None else labels
    positions = {label: position for position, label in enumerate(labels)}
    for code, label in enumerate(distinct.to_pylist()):
        if label not in positions:
            location = f"{table.format_row(int((codes == code).argmax()))}, column {name!r}"
            raise BadInput(f"{location}: {label!r} is not one of labels={labels}.")
    return np.array([positions[label] for label in distinct.to_pylist()])[codes], labels


def _order_rows(
    table: LogTable, episodes: np.ndarray, episode_names: np.ndarray | None
) -> Int[np.ndarray, " N"] | None:
    """Return `find_row_order` by the step column, if there is one. A step that occurs twice is an error."""
    if (index := table.indices.step) is None:
        return find_row_order(episodes)
    name, steps = table.header[index], table.columns[index]
    if not isinstance(steps, np.ndarray):
        has_offset = pc.any(pc.match_substring_regex(steps, r":\d\d.*(Z|[-+]\d\d(:?\d\d)?)$")).as_py()
        try:
            steps = steps.cast(pa.timestamp("ns", "UTC" if has_offset else None)).cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid as error:
            raise BadInput(f"Column {name!r} must have numbers or ISO 8601 times: {error}") from None
    if steps.ndim > 1:
        raise BadInput(f"Column {name!r} must have numbers or ISO 8601 times, not lists.")
    if (is_missing := steps != steps).any():
        raise BadInput(f"{table.format_row(int(is_missing.argmax()))}, column {name!r} is not a number.")
    order = find_row_order(episodes, steps)

    def equals_previous(values: np.ndarray) -> np.ndarray:
        values = values if order is None else values[order]
        return np.asarray(values[1:] == values[:-1])

    if (is_repeat := equals_previous(episodes) & equals_previous(steps)).any():
        position = int(is_repeat.argmax()) + 1
        row = position if order is None else order[position]
        episode = episodes[row] if episode_names is None else episode_names[episodes[row]]
        raise BadInput(f"{table.format_row(row)}, column {name!r}: episode {episode} has this step twice.")
    return order
