"""The order of a log's rows that makes each episode consecutive.

Shapes: N steps, R runs of consecutive rows with one episode id.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int, Num, Shaped


def find_run_starts(ids: Shaped[np.ndarray, " N"]) -> Int[np.ndarray, " R"]:
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))


def find_row_order(
    ids: Shaped[np.ndarray, " N"], steps: Num[np.ndarray, " N"] | None = None
) -> Int[np.ndarray, " N"] | None:
    """Return the stable order by each episode's first row and then by `steps`, or None if no row moves."""
    if _is_ordered(ids, steps):
        return None
    order = ids.argsort(kind="stable") if steps is None else np.lexsort((steps, ids))
    starts = find_run_starts(ids[order])
    first_rows = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(ids)))
    permutation = first_rows.argsort(kind="stable")
    return np.take(order, permutation, out=first_rows, mode="clip")  # "clip" needs no buffer


def _is_ordered(ids: Shaped[np.ndarray, " N"], steps: Num[np.ndarray, " N"] | None) -> bool:
    if steps is not None and ((ids[1:] == ids[:-1]) & (steps[1:] < steps[:-1])).any():
        return False
    run_ids = ids[find_run_starts(ids)]
    run_ids.sort()
    return bool((run_ids[1:] != run_ids[:-1]).all())
