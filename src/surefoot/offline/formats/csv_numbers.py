"""Conversion of a CSV log's cells to numbers, block by block, with one decimal separator for the file."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from surefoot.core.errors import BadInput
from surefoot.tabular.formats.spreadsheet_numbers import parse_number

if TYPE_CHECKING:
    from jaxtyping import Float

_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
#: The separator is inferred from this many distinct cells that contain "." or ",", divided among the columns.
_MAX_INFERENCE_CELLS = 20_000


class NumberParser:
    """Parses plain numbers with PyArrow, and any other spreadsheet format once for each distinct cell.

    Args:
        decimal: The decimal separator, or None to infer it from the first cells that depend on it.
        delimiter: The file's delimiter.
    """

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self._decimal, self._delimiter = decimal, delimiter

    def infer_separator(self, columns: Mapping[int, pa.Array], locate: Callable[[int, int], str]) -> None:
        """Choose the separator that parses more cells. `locate(row, column)` describes a cell."""
        if self._decimal:
            return
        readings = []
        for index, cells in columns.items():
            distinct = pc.unique(cells.filter(pc.match_substring_regex(cells, "[.,]")))
            for cell in distinct[: 1 + _MAX_INFERENCE_CELLS // len(columns)].to_pylist():
                if (with_point := parse_number(cell, ".")) != (with_comma := parse_number(cell, ",")):
                    readings.append((index, cell, with_point, with_comma))
        if not readings:
            return
        point_failures, comma_failures = (sum(x[column] is None for x in readings) for column in (2, 3))
        if point_failures or comma_failures:
            self._decimal = "." if point_failures <= comma_failures else ","
        elif self._delimiter == "," and not any("," in cell for _, cell, _, _ in readings):
            self._decimal = "."
        else:
            index, cell, with_point, with_comma = readings[0]
            raise BadInput(
                f"{locate(pc.index(columns[index], cell).as_py(), index)}: {cell!r} could be {with_point:g} "
                f"or {with_comma:g}. Give the decimal separator: decimal='.' or decimal=','."
            )

    def parse(self, cells: pa.Array) -> Float[np.ndarray, " N"]:
        """Return the value of each cell, or NaN where it is not a number."""
        decimal = self._decimal or "."
        values = np.array(_cast_plain_numbers(cells, decimal))
        if len(rows := np.flatnonzero(np.isnan(values))):
            others = cells.take(rows).dictionary_encode()
            parsed = [
                _BOOLEANS[cell.lower()] if cell.lower() in _BOOLEANS else parse_number(cell, decimal)
                for cell in others.dictionary.to_pylist()
            ]
            values[rows] = np.array(parsed, float)[others.indices.to_numpy()]
        return values


def _cast_plain_numbers(cells: pa.Array, decimal: str) -> pa.Array:
    """Return NaN for a cell that has more than a sign, digits, the separator and an exponent."""
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64())
    is_plain = pc.match_substring_regex(cells, rf"^-?\d+([{decimal}]\d+)?([eE][-+]?\d+)?$")
    return pc.replace_substring(pc.if_else(is_plain, cells, "nan"), ",", ".").cast(pa.float64())
