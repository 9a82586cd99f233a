"""Parsing of locale-formatted numbers: decimal commas, digit grouping, percentages and fractions."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.tabular.base import FloatArray

#: Normalises typographic minus signs, spaces and apostrophes, and deletes currency symbols.
CHARACTER_REPLACEMENTS = str.maketrans(
    {"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "’": "'", "$": "", "€": "", "£": ""}
)
#: A decimal separator that yields a probability of at least this is ruled out, if the other does not.
IMPLAUSIBLE_PROBABILITY = 2


def parse_numbers(
    cells: Sequence[str],
    *,
    prefer_decimal_point: bool,
    format_location: Callable[[int], str],
    probability_cells: Sequence[str],
) -> FloatArray:
    """Parse all numeric cells of a file with one decimal separator, which is inferred.

    Args:
        cells: The text of the cells.
        prefer_decimal_point: Whether to accept the cells without an ambiguity check if `float` parses them.
        format_location: Maps an index of `cells` to its location in an error message.
        probability_cells: The cells that are probabilities, whose range can determine the separator.

    Raises:
        BadInput: Neither separator parses every cell, or both do with different results.
    """
    try:
        values = np.array(cells, float)
    except ValueError:
        values = None
    if values is not None and (
        prefer_decimal_point or any(parse_number(cell, ",") is None for cell in cells)
    ):
        return values
    unique_cells = dict.fromkeys(cells)
    with_point, with_comma = (
        {cell: parse_number(cell, separator) for cell in unique_cells} for separator in ".,"
    )
    candidates = [parsed for parsed in (with_point, with_comma) if None not in parsed.values()]
    if not candidates:
        best_match = min(with_point, with_comma, key=lambda parsed: list(parsed.values()).count(None))
        cell = next(cell for cell, value in best_match.items() if value is None)
        raise BadInput(
            f"{format_location(cells.index(cell))}: cannot read {cell!r} as a number in the file's format."
        )
    candidates = [
        parsed
        for parsed in candidates
        if all((parsed[cell] or 0) < IMPLAUSIBLE_PROBABILITY for cell in set(probability_cells))
    ] or candidates
    if len(candidates) == 2 and with_point != with_comma:
        cell = next(cell for cell in unique_cells if with_point[cell] != with_comma[cell])
        raise BadInput(
            f"{format_location(cells.index(cell))}: {cell!r} is ambiguous; it could be {with_point[cell]:g} "
            f"or {with_comma[cell]:g}. Write it without a thousands separator, or with a fourth decimal."
        )
    return np.array([candidates[0][cell] for cell in cells], float)


def parse_number(cell: str, decimal_separator: str) -> float | None:
    """Return the value of `cell`, or None if it is not a number with this `decimal_separator`."""
    text = cell.translate(CHARACTER_REPLACEMENTS).strip().removeprefix("'")
    if text.startswith("(") and text.endswith(")"):  # accounting notation
        text = "-" + text[1:-1]
    if re.fullmatch(r"[-+]?inf(inity)?", text, re.IGNORECASE):
        return float(text)
    if fraction := re.fullmatch(r"([-+]?\d+) ?/ ?([1-9]\d*)", text):
        return int(fraction[1]) / int(fraction[2])
    group_separators = re.escape("., '".replace(decimal_separator, ""))
    integer_pattern = rf"[1-9]\d{{0,2}}(?:[{group_separators}]\d{{3}})+|\d*"
    match = re.fullmatch(
        rf"([-+]?)({integer_pattern})(?:[{decimal_separator}](\d*))?([eE][-+]?\d+)? ?(%?)", text
    )
    if not match:
        return None
    sign, integer_part, decimals, exponent, percent = match.groups()
    if not (integer_part or decimals):
        return None
    value = float(f"{sign}{re.sub(r'[^0-9]', '', integer_part)}.{decimals or 0}{exponent or ''}")
    return value / 100 if percent else value
