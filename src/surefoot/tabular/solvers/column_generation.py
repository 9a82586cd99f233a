"""Column generation (Dantzig-Wolfe decomposition).

Each column is a deterministic policy. The restricted master problem mixes the columns, and its dual variables
ν define the pricing problem: the unconstrained MDP with reward r − ν·c. For every ν ≥ 0, that problem's
optimum plus ν·limits bounds the constrained optimum.
"""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from surefoot.tabular.base import ChoiceMixture, LimitVector, OccupancyMeasure, Real, RealArray, TabularPolicy
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.progress import report_progress
from surefoot.tabular.solvers.master_problem import MasterProblem, MasterSolution, MasterUnboundedError
from surefoot.tabular.solvers.planner import Column, Planner, Response
from surefoot.tabular.solvers.problem import get_unit
from surefoot.tabular.solvers.total import make_unbounded_error
from surefoot.tabular.solvers.verification import DualBound, compute_lagrangian, prove_dual_bound

MAX_COLUMNS = 20_000
#: Pricing is inexact: its tolerance is the violation (phase 1) or the duality gap (phase 2) over this ratio.
VIOLATION_TO_TOLERANCE_RATIO = 100
GAP_TO_TOLERANCE_RATIO = 30
#: Rays prove unboundedness if their combined reward exceeds this fraction of the magnitude of its terms.
MIN_UNBOUNDED_GAIN = 1e-9


class LimitsInfeasibleError(Exception):
    """A Farkas certificate proves that no policy is within the limits."""


class ColumnGeneration:
    """Solves the problem of `planner`, which has at least one limit.

    Attributes:
        limits: The problem's limits. If they are infeasible by less than their tolerances, they are relaxed.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner, self._precision, problem = planner, planner.precision, planner.problem
        self.limits = self._targets = self._precision.to_array(problem.limits)
        self._columns: list[Column] = []
        self._keys: set[int] = set()
        self._best: tuple[Real, RealArray, Response] | None = None
        self._scales = np.array(
            [abs(x) or get_unit(c) for x, c in zip(problem.limits, problem.signals[1:], strict=True)]
        )
        self._master = MasterProblem(problem.limits.tolist(), self._scales.tolist())
        zeros = self._precision.create_zeros(len(self.limits))
        if self._price(1, zeros, tolerance=None) is None:
            self._price(0, zeros, tolerance=None)

    def optimize(self) -> tuple[Iterator[ChoiceMixture], DualBound]:
        """Return candidates for the optimal policy, and a proven bound on the optimum.

        Raises:
            LimitsInfeasibleError: No policy is within the limits.
            Unbounded: The objective is unbounded within the limits.
        """
        while (solution := self._solve_master()).violation:
            self._reduce_violation(solution)
        while self._improve_value(solution):
            solution = self._solve_master()
        if self._best is None:
            raise PrecisionError("no multipliers bound the total")
        ranked = sorted(solution.weights.items(), key=lambda item: -item[1])
        columns = [(self._precision.to_number(weight), self._columns[index]) for index, weight in ranked]
        return self._planner.combine(columns), prove_dual_bound(*self._best[1:], self.limits, self._precision)

    def tighten(self, margins: LimitVector) -> bool:
        """Lower the limits of the master problem by `margins`, and return whether it is still feasible."""
        self._targets = self._targets - self._precision.to_array(margins)
        self._master.set_limits(self._targets.tolist())
        while (solution := self._solve_master()).violation:
            if not self._price_violation(solution)[1]:
                return False
        return True

    def _solve_master(self) -> MasterSolution:
        try:
            return self._master.solve()
        except MasterUnboundedError as error:
            terms = [
                weight * Fraction(self._columns[index].totals[0]) for index, weight in error.weights.items()
            ]
            if sum(terms) <= Fraction(MIN_UNBOUNDED_GAIN) * sum(map(abs, terms)):
                raise PrecisionError("a cycle's total reward cannot be told from 0") from None
            state = self._columns[next(iter(error.weights))].cycle_state
            raise make_unbounded_error(self._planner.problem.model, state or 0) from None

    def _price_violation(self, solution: MasterSolution) -> tuple[Response | None, bool]:
        """Return the response to phase 1's multipliers, and whether a new column can reduce the violation."""
        multipliers, count = self._get_multipliers(solution), len(self._columns)
        report_progress(policies=count, violation=float(solution.violation))
        response = self._price(0, multipliers, float(solution.violation) / VIOLATION_TO_TOLERANCE_RATIO)
        if response is None or len(self._columns) == count:
            return response, response is None
        costs = self._columns[-1].totals[1:]
        excess = sum(
            x * (Fraction(a) - Fraction(b))
            for x, a, b in zip(solution.multipliers, costs, self._targets, strict=True)
        )
        return response, excess < solution.violation

    def _reduce_violation(self, solution: MasterSolution) -> None:
        """Add a column, relax the limits within their tolerances, or prove that they are infeasible."""
        response, is_improved = self._price_violation(solution)
        if response is None:
            return
        problem, multipliers = self._planner.problem, self._get_multipliers(solution)
        allowances = self._precision.to_array(problem.tolerances / 2)
        exceeds_tolerance = response.estimate + multipliers @ (self.limits + allowances) < 0
        if is_improved and not exceeds_tolerance:
            return
        if not exceeds_tolerance and (self.limits == problem.limits).all() and problem.tolerances.any():
            needed = np.maximum(2 * float(solution.violation) * self._scales, 4 * np.spacing(self._scales))
            self.limits = self._targets = self.limits + np.minimum(
                self._precision.to_array(needed), allowances
            )
            self._master.set_limits(self._targets.tolist())
        elif prove_dual_bound(multipliers, response, self.limits, self._precision).value < 0:
            raise LimitsInfeasibleError
        elif not is_improved:
            raise PrecisionError("the limits are too close to the least attainable costs")

    def _improve_value(self, solution: MasterSolution) -> bool:
        """Price the multipliers of phase 2, and return whether that gave a column that improves the value."""
        value, multipliers = self._precision.to_number(solution.value), self._get_multipliers(solution)
        target = self._planner.problem.get_target_gap(float(value)) / 2
        for is_exact in (False, True):
            gap = float(self._best[0] + self._best[1] @ self._targets - value) if self._best else np.inf
            report_progress(policies=len(self._columns), value=float(value), gap=gap)
            if gap <= target:
                break
            tolerance = max(
                0 if is_exact else min(gap, abs(float(value))) / GAP_TO_TOLERANCE_RATIO, target / 2
            )
            count = len(self._columns)
            if self._price(1, multipliers, tolerance) is None:
                return True
            if len(self._columns) > count:
                totals = self._columns[-1].totals
                if totals[0] + multipliers @ (self._targets - totals[1:]) - value > target / 8:
                    return True
        return False

    def _price(self, reward_weight: int, multipliers: RealArray, tolerance: float | None) -> Response | None:
        """Add the best column for the Lagrangian if it is new. Return the response, or None for a ray."""
        if len(self._columns) >= MAX_COLUMNS:
            raise PrecisionError(f"column generation did not converge within {MAX_COLUMNS:,} policies")
        planner = self._planner
        result = planner.maximize(compute_lagrangian(planner, reward_weight, multipliers), tolerance)
        if isinstance(result, Column):
            self._add_column(result)
            return None
        if (key := hash(result.policy.tobytes())) not in self._keys:
            self._keys.add(key)
            self._add_column(planner.create_column(result.policy))
        if reward_weight and not (
            self._best and self._best[0] + (self._best[1] - multipliers) @ self._targets <= result.estimate
        ):
            self._best = result.estimate, multipliers, result
        return result

    def _add_column(self, column: Column) -> None:
        if not np.isfinite(column.totals.astype(float)).all():
            raise PrecisionError("a value overflows")
        self._columns.append(column)
        self._master.add_column(column.totals, is_ray=column.cycle_state is not None)

    def _get_multipliers(self, solution: MasterSolution) -> RealArray:
        return np.array([*map(self._precision.to_number, solution.multipliers)])


def occupancy_to_policy(occupancy: OccupancyMeasure, default_policy: TabularPolicy) -> TabularPolicy:
    """Return π(a|s) = x(s, a) / Σₐ x(s, a), and `default_policy` in states with zero occupancy."""
    state_occupancy = occupancy.sum(axis=-1, keepdims=True)
    return np.divide(occupancy, state_occupancy, out=default_policy.copy(), where=state_occupancy > 0)
