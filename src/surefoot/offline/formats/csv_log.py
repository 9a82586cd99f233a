"""A streaming reader of CSV logs, on PyArrow. Rows are numbered as in a spreadsheet, from 1."""

import array
import bisect
import csv
import io
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from surefoot.core.errors import BadInput
from surefoot.core.text import detect_encoding
from surefoot.offline.formats.column_roles import ColumnRoles, normalize_name
from surefoot.offline.formats.csv_numbers import NumberParser
from surefoot.offline.formats.log_table import Column, LogTable
from surefoot.offline.row_order import find_run_starts

if TYPE_CHECKING:
    from jaxtyping import Int

DELIMITERS = ",;\t| "
#: The encoding and the header are found within this many bytes and lines.
MAX_PREAMBLE_BYTES, MAX_PREAMBLE_LINES = 2**20, 100
#: Each column of a block costs some calls of PyArrow, so a block has `BLOCK_BYTES` per so many columns.
BLOCK_BYTES, COLUMNS_PER_BLOCK, MAX_BLOCK_BYTES = 2**20, 16, 2**26
#: What spreadsheets and data frames write for a missing value. None of these is a label or an episode id.
_MISSING_PATTERN = r'(?i)^(|-|\?|"|nan?|n/a|null|#n/a|<na>|-?inf|#[a-z/0]+[!?])$'
#: A spreadsheet rounds a long id to this form, which merges episodes.
_ROUNDED_ID_PATTERN = r"^\d[.,]\d{1,5}E\+\d\d$"
_SUMMARY_ROW_PATTERN = r"(?i)^((grand |sub)?totals?|sum|mean|average):?$"
#: A cell that starts like this is a number in an unknown format, such as "12 kg", and not a label.
_NUMBER_PREFIX_PATTERN = r"^[^\pL]*\d"

type RowNumbers = Int[np.ndarray, " N"]


class _Layout(NamedTuple):
    encoding: str
    delimiter: str
    header: list[str]
    header_row: int
    header_end_line: int  # above `header_row` if a quoted cell has a line break
    cell_count: int  # of a typical row, which can differ from the header's by trailing delimiters


class _RowNumbering:
    """Maps the index of a data row to its number in the file. It stores only where rows were skipped."""

    def __init__(self) -> None:
        self._row_count, self._starts, self._offsets = 0, array.array("q"), array.array("q")

    def add_rows(self, row_numbers: RowNumbers) -> None:
        indices = self._row_count + np.arange(len(row_numbers), dtype=np.int64)
        starts = find_run_starts(offsets := row_numbers - indices)
        self._starts.frombytes(indices[starts].tobytes())
        self._offsets.frombytes(offsets[starts].tobytes())
        self._row_count += len(row_numbers)

    def format_row(self, index: int) -> str:
        return f"Row {index + self._offsets[bisect.bisect(self._starts, index) - 1]}"


def read_csv_log(
    path: Path, roles: ColumnRoles, decimal: str | None, labelled_names: Iterable[str]
) -> LogTable:
    """Read the columns in `roles`. Blank rows, comments and repeated headers are skipped.

    A column is text if it is in `labelled_names`, or if its first block has nothing like a number.
    """
    layout = _find_layout(path, roles)
    header, indices = layout.header, roles.resolve(layout.header)
    parser = NumberParser(decimal, layout.delimiter)
    # These buffers grow in place. Concatenating blocks would double the peak memory.
    numbers, numbering = {index: array.array("d") for index in indices.values}, _RowNumbering()
    texts: dict[int, list[pa.Array]] = {index: [] for index in (*indices.values, indices.episode)}
    label_columns: set[int] | None = None
    for row_numbers, cells in _iterate_blocks(path, layout):
        if not len(row_numbers):
            continue

        def locate(row: int, index: int, row_numbers: RowNumbers = row_numbers) -> str:
            return f"Row {row_numbers[row]}, column {header[index]!r}"

        def reject(index: int, is_invalid: np.ndarray, problem: str, cells: list[pa.Array] = cells) -> None:
            if is_invalid.any():
                cell = cells[index][row := int(is_invalid.argmax())].as_py()
                raise BadInput(f"{locate(row, index)}" + (f": {cell!r} {problem}." if cell else " is empty."))

        if label_columns is None:
            labelled_keys = {*map(normalize_name, labelled_names)}
            label_columns = {
                index
                for index in numbers.keys() - indices.signals
                if normalize_name(header[index]) in labelled_keys
                or (
                    np.isnan(parser.parse(cells[index])).all()
                    and (index == indices.step or not _match(cells[index], _NUMBER_PREFIX_PATTERN).any())
                )
            }
        parser.infer_separator({i: cells[i] for i in numbers if i not in label_columns}, locate)
        for index in (*label_columns, indices.episode):
            reject(index, _match(cells[index], _MISSING_PATTERN), "is a missing value")
        is_rounded = _match(cells[indices.episode], _ROUNDED_ID_PATTERN)
        reject(indices.episode, is_rounded, "is an id that a spreadsheet has rounded")
        is_summary = _match(cells[indices.episode], _SUMMARY_ROW_PATTERN)
        reject(indices.episode, is_summary, "marks a summary row, which is not a step. Delete the row")
        for index in {*label_columns, indices.episode}:
            texts[index].append(cells[index] if index == indices.step else cells[index].dictionary_encode())
        for index in sorted(numbers.keys() - label_columns):
            values = parser.parse(cells[index])
            reject(index, np.isnan(values), "is not a number in the file's format")
            numbers[index].frombytes(values.tobytes())
        numbering.add_rows(row_numbers)
    if label_columns is None:
        raise BadInput("There are no rows below the header.")
    columns: dict[int, Column] = {
        index: pa.chunked_array(texts[index]) if index in label_columns else np.frombuffer(buffer)
        for index, buffer in numbers.items()
    }
    episodes = pa.chunked_array(texts[indices.episode])
    return LogTable(header, indices, columns, episodes, numbering.format_row, are_types_inferred=True)


def _match(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def _find_layout(path: Path, roles: ColumnRoles) -> _Layout:
    """Return the row and delimiter that give the most requested column names, or else the first row."""
    with pa.input_stream(path) as stream:  # decompresses by the suffix
        preamble = stream.read(MAX_PREAMBLE_BYTES)
    if len(preamble) == MAX_PREAMBLE_BYTES:  # end between two characters
        preamble = preamble[: preamble.rfind(b"\n") + 1]
        preamble += b"\0" * (len(preamble) % 2 if b"\0" in preamble else 0)
    encoding = detect_encoding(preamble)
    text = preamble.decode(encoding, "replace").removeprefix("\ufeff")
    candidates = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for row, cells in enumerate(itertools.islice(reader, MAX_PREAMBLE_LINES), start=1):
                names = [cell.strip() for cell in cells]
                layout = _Layout(encoding, delimiter, names, row, reader.line_num, len(names))
                candidates.append(((roles.count_matches(names), -row, len(names)), layout))
        except csv.Error:  # a cell above the size limit, as with another delimiter's quotes
            continue
    if not candidates:
        raise BadInput("The file has no header row.")
    layout = max(candidates, key=lambda candidate: candidate[0])[1]
    rows = [x for _, x in candidates if x.delimiter == layout.delimiter and x.header_row > layout.header_row]
    cell_counts = [x.cell_count for x in rows if any(x.header) and not x.header[0].startswith("#")]
    if layout.delimiter == " " or not cell_counts:  # runs of spaces were counted as one delimiter
        return layout
    return layout._replace(cell_count=statistics.mode(cell_counts))


def _iterate_blocks(path: Path, layout: _Layout) -> Iterator[tuple[RowNumbers, list[pa.Array]]]:
    """Yield the data rows' numbers and trimmed cells by column, in the order of the file."""
    names = [str(index) for index in range(layout.cell_count)]
    irregular_rows: dict[int, str] = {}  # those with another cell count, which no block has passed yet

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        irregular_rows[row.number - layout.header_end_line + layout.header_row] = row.text
        return "skip"

    def parse_irregular_rows(numbers: list[int]) -> list[pa.Array]:
        rows = [_parse_irregular_row(number, irregular_rows.pop(number), layout) for number in numbers]
        return [pa.array([row[index] for row in rows], pa.string()) for index in range(len(layout.header))]

    block_size = min(BLOCK_BYTES * math.ceil(layout.cell_count / COLUMNS_PER_BLOCK), MAX_BLOCK_BYTES)
    reader = pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=block_size, skip_rows=layout.header_end_line, column_names=names,
            encoding=layout.encoding,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, ignore_empty_lines=False,
            invalid_row_handler=defer_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )  # fmt: skip
    next_row = layout.header_row + 1
    for block in filter(len, reader):
        span = np.arange(next_row, next_row + block.num_rows + len(irregular_rows))
        row_numbers = span[~np.isin(span, list(irregular_rows))][: block.num_rows]
        columns, next_row = _match_header_width(row_numbers, block.columns, layout), int(row_numbers[-1]) + 1
        if passed := [number for number in irregular_rows if number < next_row]:
            row_numbers = np.concatenate([row_numbers, passed])
            order, pairs = row_numbers.argsort(), zip(columns, parse_irregular_rows(passed), strict=True)
            row_numbers, columns = row_numbers[order], [pa.concat_arrays(x).take(order) for x in pairs]
        yield _select_data_rows(row_numbers, columns, layout)
    remaining = list(irregular_rows)
    yield _select_data_rows(np.array(remaining, np.int64), parse_irregular_rows(remaining), layout)


def _match_header_width(row_numbers: RowNumbers, columns: list[pa.Array], layout: _Layout) -> list[pa.Array]:
    """Return one array per column of the header. Only empty cells may be added or dropped."""
    column_count = len(layout.header)
    for column in columns[column_count:]:
        if (is_filled := _match(column, r"\S")).any():
            raise _create_cell_count_error(row_numbers[is_filled.argmax()], len(columns), column_count)
    return columns[:column_count] + [pa.repeat("", len(row_numbers))] * (column_count - len(columns))


def _create_cell_count_error(row_number: int, cell_count: int, column_count: int) -> BadInput:
    return BadInput(f"Row {row_number} has {cell_count} cells, but the header has {column_count}.")


def _parse_irregular_row(number: int, text: str, layout: _Layout) -> list[str]:
    """Return one cell per column. Only empty cells may be added or dropped, at the end of the row."""
    column_count = len(layout.header)
    if text.lstrip().startswith("#") or not text.strip(" \t\x1a"):
        return [""] * column_count
    try:
        cells = next(csv.reader([text.strip(" ")], delimiter=layout.delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise BadInput(f"Row {number}: {error}. Look for an unmatched quotation mark.") from None
    if any(map(str.strip, cells[column_count:])):
        raise _create_cell_count_error(number, len(cells), column_count)
    return (cells + [""] * column_count)[:column_count]


def _select_data_rows(
    row_numbers: RowNumbers, columns: list[pa.Array], layout: _Layout
) -> tuple[RowNumbers, list[pa.Array]]:
    """Trim the cells, and drop blank rows, comments and repeated headers."""
    columns = [pc.utf8_trim_whitespace(column) for column in columns]
    if not len(row_numbers):
        return row_numbers, columns
    for index, column in enumerate(columns):
        text = bytes(column.buffers()[-1] or b"")  # one search of all cells is faster than one of each
        if not any(character in text for character in b'"\n\r'):
            continue
        if (is_quoted := np.asarray(pc.starts_with(column, '"'))).any():  # a space preceded the quote
            columns[index] = pc.if_else(is_quoted, pc.utf8_trim(column, '"'), column)
        has_line_break = pc.or_(pc.match_substring(column, "\n"), pc.match_substring(column, "\r"))
        for row in np.flatnonzero(has_line_break):
            if column[row].as_py().count(layout.delimiter) >= len(columns) - 1 and layout.delimiter != " ":
                raise BadInput(
                    f"Row {row_numbers[row]}, column {layout.header[index]!r}: a quotation mark makes the "
                    "following rows part of this cell. Remove it, or double it inside a quoted cell."
                )
    filled_counts = sum(np.asarray(pc.binary_length(column)) > 0 for column in columns)
    has_hash = np.asarray(pc.starts_with(columns[0], "#"))
    is_skipped = (filled_counts == 0) | (has_hash & (filled_counts == 1))
    if (is_disabled := has_hash & ~is_skipped).any() and not (has_hash | is_skipped).all():
        raise BadInput(
            f"Row {row_numbers[is_disabled.argmax()]} starts with '#'. Delete the row if it is a comment, "
            "and otherwise the '#'."
        )
    header_keys = [normalize_name(name) for name in layout.header]
    for row in np.flatnonzero(pc.equal(columns[-1], layout.header[-1])) if header_keys[-1] else ():
        is_skipped[row] |= [normalize_name(column[row].as_py()) for column in columns] == header_keys
    if not is_skipped.any():
        return row_numbers, columns
    return row_numbers[~is_skipped], [column.filter(~is_skipped) for column in columns]
