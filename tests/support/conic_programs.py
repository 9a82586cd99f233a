"""Conic programs in a vector x, solved by Clarabel as an independent reference."""

from typing import NamedTuple

import clarabel
import numpy as np
from scipy import sparse


class ConicConstraint(NamedTuple):
    """`offset - matrix @ x` is in the product of `cones`."""

    matrix: np.ndarray
    offset: np.ndarray
    cones: list


class ConicSolution(NamedTuple):
    value: float  # -inf if the program is infeasible
    x: np.ndarray
    duals: list  # an array for each constraint


def require_equal(matrix, offset):
    """`matrix @ x == offset`"""
    matrix = np.atleast_2d(matrix)
    return ConicConstraint(matrix, np.broadcast_to(offset, len(matrix)), [clarabel.ZeroConeT(len(matrix))])


def require_at_most(matrix, offset):
    """`matrix @ x <= offset`"""
    constraint = require_equal(matrix, offset)
    return constraint._replace(cones=[clarabel.NonnegativeConeT(len(constraint.matrix))])


def require_unit_ball(matrix):
    """`norm(matrix @ x) <= 1`"""
    rows = np.vstack([np.zeros(matrix.shape[1]), matrix])
    return ConicConstraint(rows, np.eye(len(rows))[0], [clarabel.SecondOrderConeT(len(rows))])


def require_relative_entropy_at_most(matrix, reference, bound_matrix):
    """`p * log(p / reference) <= bound_matrix @ x` in each element, where `p = matrix @ x`."""
    rows = np.stack([bound_matrix, -matrix, np.zeros_like(matrix)], axis=1).reshape(-1, matrix.shape[1])
    return ConicConstraint(rows, np.kron(reference, [0, 0, 1]), [clarabel.ExponentialConeT()] * len(matrix))


def maximize_linear(objective, *constraints):
    """Maximise `objective @ x` subject to `constraints`."""
    matrices, offsets, cones = zip(*constraints, strict=True)
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    result = clarabel.DefaultSolver(
        sparse.csc_matrix((len(objective),) * 2),
        -np.asarray(objective, float),
        sparse.csc_matrix(np.vstack(matrices), dtype=float),
        np.concatenate(offsets).astype(float),
        [cone for group in cones for cone in group],
        settings,
    ).solve()
    status = str(result.status).removeprefix("Almost")
    assert status in ("Solved", "PrimalInfeasible"), status
    duals = np.split(np.array(result.z), np.cumsum([len(offset) for offset in offsets])[:-1])
    return ConicSolution(-result.obj_val if status == "Solved" else -np.inf, np.array(result.x), duals)
