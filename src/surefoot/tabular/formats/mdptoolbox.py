"""The array layout of pymdptoolbox: one (S, S) matrix for each action."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from surefoot.core.errors import BadInput
from surefoot.core.validation import to_float_array
from surefoot.tabular.base import MatrixLike

type ToolboxArray = MatrixLike | Sequence[MatrixLike]


def convert_toolbox_arrays(
    transitions: ToolboxArray, rewards: ToolboxArray, costs: Mapping[str, ToolboxArray]
) -> tuple[MatrixLike, MatrixLike, dict[str, MatrixLike]]:
    """Return the transitions, the rewards and the costs in the layout of `FiniteCMDP`."""
    if not (matrices := _split_by_action(transitions)):
        raise BadInput("transitions must be an (A, S, S) array, or a sequence of A (S, S) matrices.")
    matrix = _interleave_rows("transitions", matrices)

    def convert_signal(name: str, signal: ToolboxArray) -> MatrixLike:
        if per_action := _split_by_action(signal):
            return _interleave_rows(name, per_action)
        table = (
            sparse.coo_array(signal).toarray() if sparse.issparse(signal) else to_float_array(name, signal)
        )
        return np.repeat(table[:, None], len(matrices), axis=1) if table.ndim == 1 else table

    converted_costs = {name: convert_signal(f"the cost {name!r}", cost) for name, cost in costs.items()}
    return matrix, convert_signal("rewards", rewards), converted_costs


def _split_by_action(array: ToolboxArray) -> list[MatrixLike]:
    """Return the matrix of each action, or an empty list if `array` does not consist of matrices."""
    items = list(array) if isinstance(array, list | tuple | np.ndarray) and np.iterable(array) else []
    return items if all(np.ndim(item) == 2 for item in items) else []


def _interleave_rows(name: str, matrices: list[MatrixLike]) -> sparse.csr_array:
    shapes, state_count = {np.shape(matrix) for matrix in matrices}, np.shape(matrices[0])[0]
    if shapes != {(state_count, state_count)}:
        raise BadInput(f"The matrices of {name} must all have the shape (S, S), not {sorted(shapes)}.")
    blocks = [sparse.csr_array(x if sparse.issparse(x) else to_float_array(name, x)) for x in matrices]
    return sparse.vstack(blocks, "csr")[
        np.arange(len(blocks) * state_count).reshape(-1, state_count).T.ravel()
    ]
