"""Conversion of a log's columns to finite numbers, with errors that name the row and the column."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import BadInput

if TYPE_CHECKING:
    from jaxtyping import Float, Num, Shaped

#: Networks and observations use float32, so a larger magnitude would become infinite.
MAX_MAGNITUDE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class ErrorLocator:
    """Maps an entry of an argument of `Dataset` to the file's row and column, or else to its array index.

    Attributes:
        format_row: Describes a file's row, given its index in the arrays.
        column_names: The file's columns for each argument.
    """

    format_row: Callable[[int], str] | None = None
    column_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def format_location(self, row: int, argument: str, column: int = 0) -> str:
        row_text = self.format_row(row) if self.format_row else f"Row {row}"
        if column < len(names := self.column_names.get(argument, ())):
            return f"{row_text}, column {names[column]!r}"
        has_columns = argument.startswith(("observation", "action"))
        return f"{row_text}, column {column} of {argument}" if has_columns else f"{row_text} of {argument}"


def to_number_array(
    name: str, value: object, row_count: int | None, locator: ErrorLocator
) -> Num[np.ndarray, "N ..."]:
    """Return `value` as a finite array of `row_count` rows, or of any nonzero number if that is None."""
    try:
        array = np.ma.filled(value.astype(float), np.nan) if isinstance(value, np.ma.MaskedArray) else value
        array = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} must be an array of numbers with one row per step: {error}") from None
    if not array.ndim or not array.size:
        raise BadInput(f"{name} must be an array with one row per step, but its shape is {array.shape}.")
    if row_count is not None and len(array) != row_count:
        raise BadInput(f"{name} has {len(array):,} rows and rewards has {row_count:,}. Give one per step.")
    if array.dtype.kind not in "fiub":
        array = _convert_objects(name, array, locator)
    if array.dtype.kind == "b":
        return array.astype(np.int8)
    if not -MAX_MAGNITUDE <= float(array.min()) <= float(array.max()) <= MAX_MAGNITUDE:
        flat = array.reshape(len(array), -1)
        row, column = np.argwhere(~(np.abs(flat.astype(float)) <= MAX_MAGNITUDE))[0]
        raise BadInput(
            f"{locator.format_location(row, name, column)} is {flat[row, column]:g}. Expected a finite "
            f"number of magnitude at most {MAX_MAGNITUDE:.2g}."
        )
    return array


def to_number_column(
    name: str, value: object, row_count: int | None, locator: ErrorLocator
) -> Float[np.ndarray, " N"]:
    array = to_number_array(name, value, row_count, locator)
    if array.size != len(array):
        raise BadInput(f"{name} must have one number per step, but its shape is {array.shape}.")
    return array.ravel() if array.dtype.kind == "f" else array.ravel().astype(float)


def to_episode_ids(episodes: object, row_count: int, locator: ErrorLocator) -> Shaped[np.ndarray, " N"]:
    ids = np.asarray(episodes)
    if ids.shape not in ((row_count,), (row_count, 1)):
        raise BadInput(
            f"episodes must have one id for each of the {row_count:,} rows, not shape {ids.shape}."
        )
    ids = ids.ravel()
    if ids.dtype.kind in "OUST":
        ids = ids.astype(np.dtypes.StringDType())
        is_missing = np.logical_or.reduce([ids == text for text in ("", "None", "nan", "<NA>", "NaT")])
    else:
        is_missing = ids != ids  # NaN and NaT
    if is_missing.any():
        raise BadInput(f"{locator.format_location(int(is_missing.argmax()), 'episodes')} has no episode id.")
    return ids


def _convert_objects(name: str, array: np.ndarray, locator: ErrorLocator) -> Float[np.ndarray, "N ..."]:
    flat = array.reshape(len(array), -1).astype(object)
    for (row, column), entry in np.ndenumerate(flat):
        try:
            float(entry)
        except TypeError, ValueError:
            location = locator.format_location(row, name, column)
            raise BadInput(f"{location} is {entry!r}, which is not a number.") from None
    return flat.astype(float).reshape(array.shape)
