"""The linear system (I − γ·P)·x = b of a Markov chain, and its transpose."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse import csgraph, linalg

from surefoot.tabular.base import FloatArray, IndexArray, RealArray
from surefoot.tabular.elimination import StateElimination
from surefoot.tabular.precision import FLOAT_EPSILON, MAX_DIRECT_SOLVE_STATES, PrecisionError
from surefoot.tabular.progress import call_interruptibly, report_progress
from surefoot.tabular.sparse_mdp import SparseMDP

if TYPE_CHECKING:
    from surefoot.tabular.kernels.bicgstab import Preconditioner

#: Up to this many states, dense LU is the fastest solver.
MAX_DENSE_STATES = 100
#: Sparse LU is refused if it could fill a dense block with more rows than this.
MAX_SEPARATOR_STATES = 4000
#: BiCGSTAB iterations per right-hand side, after which sparse LU is used instead.
MAX_KRYLOV_ITERATIONS = 400
#: BiCGSTAB restarts from the true residual at this interval. A restart counts as at least the minimum.
KRYLOV_RESTART_INTERVAL = 80
MIN_ITERATIONS_PER_RESTART = 20
#: Each restart aims this factor below the target residual, but no lower than the minimum relative tolerance.
KRYLOV_SAFETY_FACTOR = 0.1
MIN_KRYLOV_TOLERANCE = 1e-14
#: The default target residual, relative to the right-hand side.
RESIDUAL_TOLERANCE = 1e-13
#: The residual that rounding causes, and the largest acceptable one, relative to the solution.
ROUNDING_RESIDUAL = 4 * FLOAT_EPSILON
MAX_STAGNATED_RESIDUAL = 1e-13
#: Iterative refinement of an LU solution ends when its correction is this small, relative to the solution.
REFINEMENT_TOLERANCE = 1e-9
MAX_REFINEMENT_STEPS = 12
ILL_CONDITIONED = "a policy's linear system is too ill-conditioned"


class LinearSystem:
    """Solves the system of a `chain` that stops or is discounted, with the method that suits it.

    An acyclic chain needs one substitution. A large one uses BiCGSTAB, and sparse LU if that does not
    converge. The two are complementary: a chain whose LU factors have much fill-in mixes fast.

    Attributes:
        iteration_count: The BiCGSTAB iterations of the last solve.
        residual_norm: The maximum residual that the last solve left; 0 for a direct method.
    """

    def __init__(self, chain: SparseMDP) -> None:
        self.chain, self.iteration_count, self.residual_norm = chain, 0, 0.0
        self._is_direct = chain.precision.is_direct or chain.state_count <= MAX_DENSE_STATES

    def solve(
        self, rewards: RealArray, guess: RealArray | None = None, tolerance: float = RESIDUAL_TOLERANCE
    ) -> RealArray:
        """Return the values V = `rewards` + γ·P·V. `guess` and `tolerance` apply only to BiCGSTAB."""
        chain, self.iteration_count, self.residual_norm = self.chain, 0, 0.0
        values = chain.precision.create_zeros(chain.state_count)
        if not np.count_nonzero(rewards):
            return values
        if self._is_acyclic:
            chain.apply_sweep(rewards, values, chain.states.copy(), chain.postorder)
            return values
        if chain.precision.digits:
            return self._elimination.solve(rewards)

        def compute_residual(values: FloatArray) -> FloatArray:
            return chain.compute_residuals(rewards, values)[0]

        if not self._is_direct:
            values = values if guess is None else guess.copy()
            if self._refine(values, rewards, compute_residual, tolerance, is_transposed=False):
                return values
        values = self._apply_inverse(rewards, False)
        for _ in range(MAX_REFINEMENT_STEPS):
            values += (correction := self._apply_inverse(compute_residual(values), False))
            if np.abs(correction).max() <= REFINEMENT_TOLERANCE * np.abs(values).max() < np.inf:
                return values
        raise PrecisionError(ILL_CONDITIONED)

    def solve_transposed(
        self, inflow: RealArray, guess: RealArray | None = None, tolerance: float = RESIDUAL_TOLERANCE
    ) -> RealArray:
        """Return the expected discounted visits x = `inflow` + γ·Pᵀ·x."""
        chain = self.chain
        if chain.precision.digits:
            return self._elimination.solve_transposed(inflow)

        def compute_residual(visits: FloatArray) -> FloatArray:
            return inflow - chain.diagonal * visits + chain.discount * (self._inflow_matrix @ visits)

        if not self._is_direct:
            visits = np.zeros(chain.state_count) if guess is None else guess.copy()
            if self._refine(visits, inflow, compute_residual, tolerance, is_transposed=True):
                return visits
        if not np.isfinite(visits := self._apply_inverse(inflow, True)).all():
            raise PrecisionError(ILL_CONDITIONED)
        return visits

    def solve_inexactly(
        self, vector: FloatArray, tolerance: float, max_iterations: int, *, is_transposed: bool = False
    ) -> FloatArray:
        """Run BiCGSTAB once, without checking the result, which is not finite after a breakdown."""
        if self._is_direct:
            return self._apply_inverse(vector, is_transposed)
        from surefoot.tabular.kernels import bicgstab

        order = self._order
        solution, self.iteration_count = bicgstab.solve_system(
            self._transposed_preconditioner if is_transposed else self._preconditioner,
            vector if order is None else vector[order],
            tolerance,
            max_iterations,
        )
        return solution if order is None else solution[self._ranks]

    def _refine(
        self,
        solution: FloatArray,
        right_hand_side: FloatArray,
        compute_residual: Callable[[FloatArray], FloatArray],
        tolerance: float,
        *,
        is_transposed: bool,
    ) -> bool:
        """Apply iterative refinement by BiCGSTAB to `solution` in place, and return whether it converged."""
        min_target, previous_norm = tolerance * np.abs(right_hand_side).max(), np.inf
        iteration_count, remaining_iterations = 0, MAX_KRYLOV_ITERATIONS
        while True:
            residual = compute_residual(solution)
            norm, scale = np.abs(residual).max(), np.abs(self.chain.diagonal * solution).max()
            target = max(min_target, ROUNDING_RESIDUAL * scale)
            if not np.isfinite(norm):
                break
            if norm <= target or previous_norm / 2 < norm <= MAX_STAGNATED_RESIDUAL * scale:
                self.iteration_count, self.residual_norm = iteration_count, norm
                return True
            if remaining_iterations <= 0:
                break
            reduction = max(KRYLOV_SAFETY_FACTOR * target / norm, MIN_KRYLOV_TOLERANCE)
            solution += norm * self.solve_inexactly(
                residual / norm, reduction, KRYLOV_RESTART_INTERVAL, is_transposed=is_transposed
            )
            previous_norm, iteration_count = norm, iteration_count + self.iteration_count
            remaining_iterations -= max(self.iteration_count, MIN_ITERATIONS_PER_RESTART)
            report_progress()
        self._is_direct = True
        return False

    @functools.cached_property
    def _order(self) -> IndexArray | None:
        """For an undiscounted chain, the states with successors first, where incomplete LU is most exact."""
        chain = self.chain
        if chain.discount != 1:
            return None
        return np.argsort(chain.components, kind="stable").astype(np.int32)

    @functools.cached_property
    def _is_acyclic(self) -> bool:
        return self.chain.discount == 1 and self.chain.components.max() + 1 == self.chain.state_count

    @functools.cached_property
    def _ranks(self) -> IndexArray:
        ranks = np.empty_like(self.chain.states)
        ranks[self._order] = self.chain.states
        return ranks

    @functools.cached_property
    def _ordered_chain(self) -> SparseMDP:
        return self.chain if self._order is None else self.chain.select_rows(self._order, labels=self._ranks)

    @functools.cached_property
    def _preconditioner(self) -> Preconditioner:
        chain = self._ordered_chain
        return self._build_preconditioner(chain.indptr, chain.indices, chain.data)

    @functools.cached_property
    def _transposed_preconditioner(self) -> Preconditioner:
        matrix = self._inflow_matrix if self._order is None else self._ordered_chain.matrix.tocsc()
        return self._build_preconditioner(matrix.indptr, matrix.indices, matrix.data)

    def _build_preconditioner(
        self, indptr: IndexArray, indices: IndexArray, data: FloatArray
    ) -> Preconditioner:
        from surefoot.tabular.kernels import bicgstab

        chain = self._ordered_chain
        return bicgstab.build_preconditioner((indptr, indices, data), chain.diagonal, float(chain.discount))

    @functools.cached_property
    def _entry_states(self) -> IndexArray:
        return np.repeat(self.chain.states, np.diff(self.chain.indptr))

    @functools.cached_property
    def _inflow_matrix(self) -> sparse.csr_array:
        """Pᵀ, with zeros on its diagonal."""
        chain = self.chain
        data = chain.data * (chain.indices != self._entry_states)
        return sparse.csc_array((data, chain.indices, chain.indptr), (chain.state_count,) * 2).tocsr()

    @functools.cached_property
    def _elimination(self) -> StateElimination:
        return StateElimination(self.chain)

    @functools.cached_property
    def _apply_inverse(self) -> Callable[[FloatArray, bool], FloatArray]:
        """Factorise the transpose. It is diagonally dominant by columns, so it needs no row exchanges."""
        chain, size = self.chain, self.chain.state_count
        if size <= MAX_DENSE_STATES:
            keys = self._entry_states * size + chain.indices
            dense = -float(chain.discount) * np.bincount(keys, chain.data, size * size)
            dense[:: size + 1] = chain.diagonal
            factors, pivots, _ = lapack.dgetrf(dense.reshape(size, size).T)
            return lambda vector, is_transposed: lapack.dgetrs(factors, pivots, vector, 1 - is_transposed)[0]
        matrix = (sparse.diags_array(chain.diagonal) - chain.discount * self._inflow_matrix).tocsc()
        factorize = functools.partial(linalg.splu, matrix, diag_pivot_thresh=0)
        if size > MAX_SEPARATOR_STATES and _estimate_separator_size(chain) > MAX_SEPARATOR_STATES:
            raise PrecisionError(f"{ILL_CONDITIONED} to iterate on, and too dense to factorise")
        try:
            lu = factorize() if size <= MAX_DIRECT_SOLVE_STATES else call_interruptibly(factorize)
        except RuntimeError:  # a zero pivot
            raise PrecisionError(ILL_CONDITIONED) from None
        return lambda vector, is_transposed: lu.solve(vector, "N" if is_transposed else "T")


def _estimate_separator_size(chain: SparseMDP) -> int:
    """Return the widest level of a breadth-first search within the largest strongly connected component."""
    is_member = chain.components == np.bincount(chain.components).argmax()
    block = chain.matrix[is_member][:, is_member]
    levels = csgraph.dijkstra(block, indices=0, unweighted=True)
    return int(np.bincount(levels[np.isfinite(levels)].astype(int)).max())
