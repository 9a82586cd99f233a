"""Parsing of CSV text into named columns, with detection of the header row and the delimiter."""

import array
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from surefoot.core.errors import BadInput
from surefoot.core.text import normalize_name
from surefoot.tabular.formats.csv_names import is_literal

INDEX_COLUMNS = ("state", "action", "next_state")
MODEL_COLUMNS = (*INDEX_COLUMNS, "probability", "reward")
POLICY_COLUMNS = ("state", "action", "probability")
#: Maps a header cell, case-folded and without punctuation, to its column. The last three are CRAAM's.
COLUMN_ALIASES = {name.replace("_", ""): name for name in MODEL_COLUMNS} | {
    "idstatefrom": "state",
    "idaction": "action",
    "idstateto": "next_state",
}
DELIMITERS = ",;\t| "
#: The header is searched for within this many lines and characters. It may span some lines and characters.
MAX_PREAMBLE_LINES = 100
MAX_PREAMBLE_CHARACTERS = 10**7
MAX_HEADER_LINES = 20
MAX_HEADER_CHARACTERS = 100_000
#: Rows are transposed in chunks of this size, which bounds the memory for duplicate strings.
ROWS_PER_CHUNK = 500


class CsvTable(NamedTuple):
    delimiter: str
    line_numbers: Sequence[int]  # of each row, from 1
    columns: dict[str, list[str]]


def parse_csv_table(text: str, required: tuple[str, ...], state_names: Sequence[str] = ()) -> CsvTable:
    """Parse the rows below the first line that names the `required` columns, which must include "state".

    Blank rows, comments and repeated headers are skipped. A row for one of `state_names` is not a comment.
    """
    delimiter, header_line, header = _find_header(text, required)
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise BadInput(f"Line {header_line}: the column {duplicates[0]!r} appears twice.")
    if delimiter != " " and '" ' in text:  # padding after a closing quote
        text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    body = itertools.islice(_iterate_lines(text), header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_numbers, column_count, state_column = array.array("q"), len(header), header.index("state")
    last_line = header_line

    def iterate_rows() -> Iterator[list[str]]:
        nonlocal last_line
        for row in reader:
            line_number, last_line = last_line + 1, header_line + reader.line_num
            if last_line > line_number and any(_has_row(cell, delimiter, len(required)) for cell in row):
                raise BadInput(
                    f"Line {line_number} opens a quote that closes on line {last_line}, so the rows between "
                    'would be the text of one cell. Remove it, or write a literal quote as """".'
                )
            if len(row) != column_count or not row[state_column][:1].isdigit():
                nonempty = [cell for cell in row if cell.strip()]
                if not nonempty or (nonempty[0].startswith("#") and len(nonempty) < len(required)):
                    continue
                if _normalize_heading(nonempty[0]) in header and [*map(_normalize_heading, row)] == header:
                    continue  # concatenated files
                if any(map(str.strip, row[column_count:])) or any(header[len(row) :]):
                    if row[0].startswith("# "):
                        continue
                    raise BadInput(f"Line {line_number} has {len(row)} cells; the header has {column_count}.")
                row = (row + [""] * column_count)[:column_count]
            line_numbers.append(line_number)
            yield row

    try:
        columns = _transpose_rows(iterate_rows(), column_count)
    except csv.Error as error:
        raise BadInput(f"Line {last_line + 1} is not valid CSV: {error}. Check its quotes.") from None
    if "#" in text:
        successors = columns[header.index("next_state")] if "next_state" in header else state_names
        comments = _find_commented_cells(columns[0], successors if header[0] == "state" else None)
        is_data = [cell not in comments for cell in columns[0]]
        columns = [[*itertools.compress(cells, is_data)] for cells in columns]
        line_numbers = array.array("q", itertools.compress(line_numbers, is_data))
    if not line_numbers:
        raise BadInput("There are no rows below the header.")
    # An unnamed first column is a row index; any other unnamed column must be empty.
    for index in (index for index, name in enumerate(header) if index and not name):
        for line_number, cell in zip(line_numbers, columns[index], strict=True):
            if cell.strip():
                raise BadInput(f"Line {line_number} has a value in column {index + 1}, which has no heading.")
    named_columns = {name: cells for name, cells in zip(header, columns, strict=True) if name}
    return CsvTable(delimiter, line_numbers, named_columns)


def fold_heading(name: str) -> str:
    """Return the key of `name` in `COLUMN_ALIASES`."""
    return re.sub(r"[\W_]", "", name).casefold()


def _has_row(cell: str, delimiter: str, min_cell_count: int) -> bool:
    """Return whether a line of `cell` after the first has enough cells and numbers to be a row."""
    rows = (line.split(delimiter) for line in cell.split("\n")[1:])
    return any(
        len(row) >= min_cell_count
        and sum(bool(re.fullmatch(r"\W*\d[\d\We]*", part)) for part in row) >= min_cell_count // 2
        for row in rows
    )


def _find_commented_cells(cells: Sequence[str], state_names: Sequence[str] | None) -> set[str]:
    """Return the first-column cells whose # starts a comment, and not a name such as #1.

    `state_names` are the states that are known to exist, or None if the column is not that of the states.
    """
    names, known = (
        {cell: normalize_name(cell) for cell in set(cells)},
        {*map(normalize_name, set(state_names or ()))},
    )
    stems = {
        cell: name[1:].lstrip() for cell, name in names.items() if name.startswith("#") and name not in known
    }
    if state_names is not None and not any(name.startswith("#") for name in known):
        return set(stems)
    known |= set(names.values())
    has_numbers = any(name[:1].isdigit() for name in known)
    return {cell for cell, stem in stems.items() if stem in known or (has_numbers and stem[:1].isdigit())}


def _normalize_heading(cell: str) -> str:
    """Return the column's name. A literal heading keeps its prefix, so it never equals a required one."""
    name = normalize_name(cell)
    alias = COLUMN_ALIASES.get(fold_heading(name), name)
    return name if is_literal(name) and not name.endswith("'") else alias


def _find_header(text: str, required: tuple[str, ...]) -> tuple[str, int, list[str]]:
    """Return the delimiter, the number of the header's last line and the normalised column names."""
    best_match: list[str] = []
    preamble = itertools.islice(_iterate_lines(text[:MAX_PREAMBLE_CHARACTERS]), MAX_PREAMBLE_LINES)
    lines = [line[:MAX_HEADER_CHARACTERS] for line in preamble]
    for index, delimiter in itertools.product(range(len(lines)), DELIMITERS):
        reader = csv.reader(
            lines[index : index + MAX_HEADER_LINES], delimiter=delimiter, skipinitialspace=True
        )
        with contextlib.suppress(csv.Error):
            cells = next(reader, [])
            header = [*map(_normalize_heading, cells)]
            if set(required) <= set(header):
                if any(_has_row(cell, delimiter, len(required)) for cell in cells):
                    raise BadInput(f"Line {index + 1} opens a quote that it does not close.")
                return delimiter, index + reader.line_num, header
            best_match = max(best_match, [name for name in required if name in header], key=len)
    missing = ", ".join(name for name in required if name not in best_match)
    raise BadInput(f"No header names the columns {', '.join(required)}. Missing: {missing}.")


def _iterate_lines(text: str) -> Iterator[str]:
    # A StringIO would use four bytes per character.
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")


def _transpose_rows(rows: Iterator[list[str]], column_count: int) -> list[list[str]]:
    """Collect the columns, interning equal cells within each chunk, as most cells repeat."""
    columns: list[list[str]] = [[] for _ in range(column_count)]
    for chunk in itertools.batched(rows, ROWS_PER_CHUNK, strict=False):
        interned: dict[str, str] = {}
        for column, cells in zip(columns, zip(*chunk, strict=True), strict=True):
            column.extend(map(interned.setdefault, cells, cells, strict=True))
    return columns
