"""The restricted master problem of column generation, solved by the simplex method in exact arithmetic.

It has one row per limit, but its entries can span 50 orders of magnitude and differ only in their last
digits, which defeats the tolerances of a floating-point solver.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from surefoot.tabular.base import Real, RealArray

#: After this many consecutive degenerate pivots, Bland's rule prevents cycling.
MAX_DEGENERATE_PIVOTS = 20


class MasterSolution(NamedTuple):
    """If `violation` is positive, `multipliers` are those of minimising it, and the value is meaningless."""

    violation: Fraction  # the largest, relative to the scale of its limit
    value: Fraction
    weights: dict[int, Fraction]  # the positive ones, by column index
    multipliers: list[Fraction]


class MasterUnboundedError(ArithmeticError):
    """A combination of the rays with `weights` has a positive objective and no positive cost."""

    def __init__(self, weights: dict[int, Fraction]) -> None:
        super().__init__()
        self.weights = weights


class MasterProblem:
    """Maximises the objective over convex combinations of vertices plus non-negative multiples of rays.

    The variables are a slack for each limit, the violation, and the columns. Each is scaled to have integer
    coefficients, and the basis inverse is kept as an integer matrix over its determinant (Bareiss pivoting).
    """

    def __init__(self, limits: Sequence[Real], scales: Sequence[Real]) -> None:
        self._limit_count = count = len(limits)
        self._scales = [Fraction(scale) for scale in scales]
        #: For each variable: the objective, the limit rows and the convexity row; and the factor applied.
        self._coefficients: list[list[int]] = []
        self._factors: list[int] = []
        for row in range(count):
            self._add_variable([0, *(int(index == row) for index in range(count)), 0])
        self._add_variable([0, *(-scale for scale in self._scales), 0])
        self.set_limits(limits)

    def set_limits(self, limits: Sequence[Real | Fraction]) -> None:
        self._bounds, self._bound_factor = _to_integers([*limits, 1])
        self._basis: list[int] = []

    def add_column(self, totals: RealArray, *, is_ray: bool) -> None:
        self._add_variable([*totals, int(not is_ray)])

    def solve(self) -> MasterSolution:
        """Continue from the last basis. There must be a vertex."""
        matrix, artificial = np.array(self._coefficients, object), self._limit_count
        if not self._basis:
            self._start_basis(matrix)
        degenerate_count = 0
        while True:
            is_feasible = artificial not in self._basis
            if is_feasible:
                duals = matrix[self._basis, 0] @ self._inverse
                reduced = self._determinant * matrix[:, 0] - matrix[:, 1:] @ duals
            else:
                duals = -self._factors[artificial] * self._inverse[self._basis.index(artificial)]
                reduced = -(matrix[:, 1:] @ duals)
            candidates = [index for index in np.flatnonzero(reduced > 0).tolist() if index != artificial]
            levels = self._inverse @ self._bounds
            if not candidates:
                break
            entering = candidates[0]
            if degenerate_count < MAX_DEGENERATE_PIVOTS:
                entering = max(candidates, key=lambda x: math.log(reduced[x]) - math.log(self._factors[x]))
            direction = self._inverse @ matrix[entering, 1:]
            if not len(rows := np.flatnonzero(direction > 0)):
                steps = [(entering, self._determinant), *zip(self._basis, -direction, strict=True)]
                raise MasterUnboundedError(self._to_weights(steps, self._determinant))
            step, *_, row = min(
                (Fraction(levels[row], direction[row]), self._basis[row] != artificial, self._basis[row], row)
                for row in rows
            )
            degenerate_count = 0 if step else degenerate_count + 1
            self._pivot(int(row), entering, direction)
        denominator = self._determinant * self._bound_factor
        objective = Fraction(duals @ self._bounds, denominator)
        return MasterSolution(
            violation=Fraction(0) if is_feasible else -objective,
            value=objective,
            weights=self._to_weights(zip(self._basis, levels, strict=True), denominator),
            multipliers=[Fraction(dual, self._determinant) for dual in duals[:-1]],
        )

    def _add_variable(self, values: Sequence[Real | Fraction]) -> None:
        coefficients, factor = _to_integers(values)
        self._coefficients.append(coefficients.tolist())
        self._factors.append(factor)

    def _start_basis(self, matrix: np.ndarray) -> None:
        """Start from the last vertex, with the violation in the basis if it is positive."""
        count, vertex = self._limit_count, int(np.flatnonzero(matrix[:, -1])[-1])
        self._basis, self._determinant = list(range(count + 1)), 1
        self._inverse = np.eye(count + 1, dtype=int).astype(object)
        self._pivot(count, vertex, matrix[vertex, 1:])
        slacks = (self._inverse @ self._bounds)[:count]
        row = min(range(count), key=lambda row: slacks[row] / self._scales[row])
        if slacks[row] < 0:
            self._pivot(row, count, self._inverse @ matrix[count, 1:])

    def _pivot(self, row: int, variable: int, direction: np.ndarray) -> None:
        pivot, pivot_row = direction[row], self._inverse[row]
        inverse = (self._inverse * pivot - np.outer(direction, pivot_row)) // self._determinant
        inverse[row] = pivot_row
        self._inverse, self._determinant = inverse if pivot > 0 else -inverse, abs(pivot)
        self._basis[row] = variable

    def _to_weights(self, levels: Iterable[tuple[int, int]], denominator: int) -> dict[int, Fraction]:
        first_column = self._limit_count + 1
        return {
            variable - first_column: Fraction(level * self._factors[variable], denominator)
            for variable, level in levels
            if variable >= first_column and level > 0
        }


def _to_integers(values: Sequence[Real | Fraction]) -> tuple[np.ndarray, int]:
    """Return `values` times their least common denominator, and that denominator."""
    ratios = [value.as_integer_ratio() for value in values]
    factor = math.lcm(*(denominator for _, denominator in ratios))
    return np.array(
        [numerator * (factor // denominator) for numerator, denominator in ratios], object
    ), factor
