"""Output streams and formats that all commands share."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TextIO

import numpy as np

from surefoot.core.errors import Infeasible
from surefoot.core.text import escape_control_characters


def open_results_stream(as_json: bool) -> TextIO:
    """Open standard output. With `as_json`, redirect all other output, even from C, to standard error."""
    results = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    if as_json:
        os.dup2(2, 1)
    return results


def print_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Print `lines` with control characters escaped, as they can contain the user's names."""
    print("\n".join(map(escape_control_characters, lines)), file=file)


def print_json(fields: Mapping[str, object], file: TextIO | None = None) -> None:
    """Print one JSON object. JSON has no infinity or NaN, so a non-finite number is null."""
    print(json.dumps(_to_json_value(fields)), file=file)


@contextlib.contextmanager
def print_infeasible_as_json(as_json: bool, file: TextIO | None = None) -> Iterator[None]:
    """With `as_json`, print a JSON result for an `Infeasible` that the block raises, and re-raise it."""
    try:
        yield
    except Infeasible as error:
        if as_json:
            print_json({"feasible": False, "least_costs": error.least_costs}, file)
        raise


def _to_json_value(value: object) -> object:
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, np.ndarray | np.generic):
        return np.ma.masked_invalid(value).tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value
