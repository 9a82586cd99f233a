"""Markov chains: iteration for those that mix fast, recurrent classes, gains and occupancies."""

import functools
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from surefoot.tabular.base import FloatArray, IndexArray, RealArray, StateMask, StateSignals, TabularPolicy
from surefoot.tabular.linear_system import LinearSystem
from surefoot.tabular.precision import FLOAT_EPSILON, ITERATIVE, MAX_DIRECT_SOLVE_STATES
from surefoot.tabular.progress import report_progress
from surefoot.tabular.sparse_mdp import SparseMDP, StartDistribution

#: Iteration stops unless each interval of this many backups multiplies the residual's span by less than the
#: ratio.
CONVERGENCE_CHECK_INTERVAL = 6
MAX_CONTRACTION_RATIO = 0.5
#: A residual whose span is below this fraction of the largest value is rounding error.
ROUNDING_SPAN = 16 * FLOAT_EPSILON
#: Power iteration ends when a step changes the distribution by this much in the 1-norm.
POWER_ITERATION_TOLERANCE = 1e-12
MAX_POWER_ITERATIONS = 240
#: The most visited states are found by an inexact solve with this discount, tolerance and iteration limit.
MODE_SEARCH_DISCOUNT = 1 - 1e-7
MODE_SEARCH_TOLERANCE = 1e-4
MAX_MODE_SEARCH_ITERATIONS = 100
MAX_MODE_SEARCHES = 4
#: A longer expected time to a reference state shows a metastable set. The discount keeps that time finite.
MAX_HITTING_TIME = 1e11
HITTING_TIME_DISCOUNT = 1 - 1e-14
#: The relative tolerance and the iteration limit of BiCGSTAB for hitting times.
HITTING_TIME_KRYLOV_SETTINGS = 1e-7, 200


def evaluate_by_backups(
    chain: SparseMDP, rewards: FloatArray, values: FloatArray, span_tolerance: float
) -> tuple[FloatArray, bool]:
    """Iterate V ← r + γ·P·V until the span (max − min) of the change is at most `span_tolerance`.

    With γ < 1 the result is extrapolated to the midpoint of MacQueen's bounds, so the convergence rate
    depends on the mixing time of the chain and not on γ. With γ = 1 the result is a bias.

    Returns:
        The values, and whether they converged. The iteration stops early if the span contracts slowly.
    """
    discount, previous_span = float(chain.discount), np.inf
    values, spare = values.copy(), np.empty(len(values))
    while True:
        for _ in range(CONVERGENCE_CHECK_INTERVAL if previous_span < np.inf else 1):
            low, high = chain.apply_chain_backup(rewards, values, out=spare)
            values, spare = spare, values
            if high - low <= max(span_tolerance, ROUNDING_SPAN * abs(values[0])):
                shift = discount / (1 - discount) * (low + high) / 2 if discount < 1 else -values[0]
                return values + shift, True
        if not high - low < MAX_CONTRACTION_RATIO * previous_span:
            return values, False
        previous_span = high - low


def iterate_distribution(chain: SparseMDP, start: StartDistribution) -> FloatArray | None:
    """Return the limiting distribution by power iteration, or None if that does not converge."""
    matrix = chain.matrix.tocsc()
    transposed = replace(chain, indptr=matrix.indptr, indices=matrix.indices, data=matrix.data)
    distribution, (previous, zeros) = start.probabilities.copy(), np.zeros((2, chain.state_count))
    for iteration in range(1, MAX_POWER_ITERATIONS + 1):
        distribution, previous = previous, distribution
        transposed.apply_chain_backup(zeros, previous, out=distribution)
        if iteration % CONVERGENCE_CHECK_INTERVAL == 0:
            if np.abs(distribution - previous).sum() <= POWER_ITERATION_TOLERANCE:
                return distribution
            report_progress()
    return None


def find_recurrent_classes(chain: SparseMDP) -> IndexArray:
    """Return the index of each state's recurrent class (closed strongly connected component), or −1."""
    is_closed = np.ones(chain.components.max() + 1, bool)
    is_closed[chain.components[~chain.find_internal_choices(chain.components)]] = False
    return np.where(is_closed, np.cumsum(is_closed, dtype=np.int32) - 1, -1)[chain.components]


def find_group_maxima(scores: RealArray, groups: IndexArray) -> IndexArray:
    """Return the index of the highest score in each of the groups 0, 1, ... The group −1 is ignored."""
    members = np.flatnonzero(groups >= 0)
    groups, scores = groups[members], scores[members]
    maxima = np.empty(groups.max() + 1, scores.dtype)
    maxima[groups] = scores
    np.maximum.at(maxima, groups, scores)
    indices, is_best = np.empty(len(maxima), np.int32), ~(scores < maxima[groups])
    indices[groups[is_best][::-1]] = members[is_best][::-1]
    return indices


def estimate_visits(chain: SparseMDP, inflow: FloatArray) -> FloatArray:
    """Return a rough multiple of the long-run distribution from `inflow`, in float64."""
    system = LinearSystem(chain.with_discount(MODE_SEARCH_DISCOUNT))
    visits = system.solve_inexactly(
        inflow, MODE_SEARCH_TOLERANCE, MAX_MODE_SEARCH_ITERATIONS, is_transposed=True
    )
    return np.abs(np.nan_to_num(visits))


def estimate_hitting_times(chain: SparseMDP, targets: StateMask) -> tuple[LinearSystem, FloatArray]:
    """Return the system of the chain that stops at `targets`, and the expected steps until then, in float64.

    A time above `MAX_HITTING_TIME` is meaningless, except that it shows a metastable set.
    """
    system = LinearSystem(chain.stop_at(targets).with_discount(HITTING_TIME_DISCOUNT))
    times = system.solve_inexactly((~targets).astype(float), *HITTING_TIME_KRYLOV_SETTINGS)
    return system, np.nan_to_num(np.abs(times), nan=np.inf)


class RecurrentClasses:
    """The recurrent classes of an undiscounted chain, analysed by their cycles through a reference state.

    Args:
        chain: The Markov chain.
        visits: Scores the states as references. The most visited one gives the best-conditioned system.

    Attributes:
        labels: The index of each state's class, or −1 for a transient state.
        mask: The recurrent states.
        count: The number of classes.
    """

    def __init__(self, chain: SparseMDP, visits: FloatArray | None = None) -> None:
        self.chain, self.labels, self._visits = chain, find_recurrent_classes(chain), visits
        self.mask, self.count = self.labels >= 0, int(self.labels.max()) + 1

    @functools.cached_property
    def references(self) -> IndexArray:
        """The reference state of each class."""
        if self._visits is not None:
            return find_group_maxima(self._visits, self.labels)
        chain, inflow = self.chain, self.mask.astype(float)
        if self.count == inflow.sum():
            return find_group_maxima(inflow, self.labels)
        if chain.precision.digits:
            chain = replace(chain, data=chain.data.astype(float), discount=1.0, precision=ITERATIVE)
        for _ in range(MAX_MODE_SEARCHES):
            references = find_group_maxima(estimate_visits(chain, inflow), self.labels)
            times = estimate_hitting_times(chain, ~self.mask | np.isin(chain.states, references))[1]
            if times.max() < MAX_HITTING_TIME:
                break
            # The search ended in a metastable set that drains into another, so it continues from that one.
            slowest = find_group_maxima(times, self.labels)
            sources = np.where(times[slowest] < MAX_HITTING_TIME, references, slowest)
            inflow = np.bincount(sources, minlength=chain.state_count).astype(float)
        return references

    @functools.cached_property
    def absorption_system(self) -> LinearSystem:
        """The system of the chain that stops in the first recurrent state."""
        return LinearSystem(self.chain.stop_at(self.mask))

    @functools.cached_property
    def _cycle_system(self) -> LinearSystem:
        is_stopped = ~self.mask
        is_stopped[self.references] = True
        return LinearSystem(self.chain.stop_at(is_stopped))

    @functools.cached_property
    def _cycle_lengths(self) -> tuple[RealArray, RealArray]:
        return self._compute_cycle_sums(self.chain.precision.create_zeros(len(self.mask)) + 1)

    def compute_gains(self, rewards: RealArray) -> tuple[RealArray, RealArray]:
        """Return the gain of each class and the bias of each state, which is 0 at references and transients.

        By the renewal-reward theorem, the gain is the expected sum over a cycle divided by its length.
        """
        passage_sums, cycle_sums = self._compute_cycle_sums(rewards)
        passage_lengths, cycle_lengths = self._cycle_lengths
        gains = cycle_sums / cycle_lengths
        return gains, passage_sums - gains[self.labels] * passage_lengths

    def compute_limiting_distribution(self, start: StartDistribution) -> RealArray:
        """Return the long-run fraction of steps in each state."""
        chain, labels = self.chain, self.labels[self.mask]
        departures = chain.precision.create_zeros(chain.state_count)
        departures[self.references] += 1
        visits = self._cycle_system.solve_transposed(chain.multiply_transposed(departures))
        visits = np.maximum(visits, 0 * departures)
        weights = 1 / chain.sum_by_label(visits[self.mask], labels, self.count)
        if self.count > 1:
            weights *= chain.sum_by_label(self.count_transient_visits(start)[self.mask], labels, self.count)
        return visits * weights[self.labels]

    def count_transient_visits(self, start: StartDistribution) -> RealArray:
        """Return the expected visits to each state, up to and including the first recurrent one."""
        return count_visits(self.absorption_system, start)

    def _compute_cycle_sums(self, rewards: RealArray) -> tuple[RealArray, RealArray]:
        """Return the expected sums from each state until a reference, and over each class's cycle."""
        interior_rewards = np.where(self.mask, rewards, 0 * rewards)
        interior_rewards[self.references] *= 0
        passage_sums = self._cycle_system.solve(interior_rewards)
        return passage_sums, self.chain.compute_residuals(rewards, passage_sums)[0][self.references]


def count_visits(system: LinearSystem, start: StartDistribution, guess: RealArray | None = None) -> RealArray:
    """Return the expected discounted visits to each state. They are exactly 0 where it is unreachable."""
    visits = system.solve_transposed(start.probabilities, guess)
    return np.where(system.chain.find_reachable_states(start.mask) & (visits > 0), visits, 0 * abs(visits))


def build_induced_chain(transitions: sparse.csr_array, policy: TabularPolicy) -> sparse.csr_array:
    """Return the induced chain P_π(s′|s) = Σₐ π(a|s)·P(s′|s, a), from (S·A, S) `transitions`."""
    rows = np.flatnonzero(policy)
    if len(rows) == len(policy):  # deterministic
        return transitions[rows]
    policy_matrix = sparse.csr_array(
        (policy.ravel()[rows], (rows // policy.shape[1], rows)), (len(policy), policy.size)
    )
    return policy_matrix @ transitions


def solve_discounted_system(
    matrix: sparse.sparray, discount: float, right_hand_sides: StateSignals
) -> StateSignals:
    """Solve (I − discount·matrix)·x = b for each row b of `right_hand_sides`.

    `matrix` is the result of `build_induced_chain` (CSR) or its transpose (CSC).
    """
    size, vectors = matrix.shape[0], np.ascontiguousarray(right_hand_sides, float)
    if size <= MAX_DIRECT_SOLVE_STATES:
        return linalg.splu(sparse.csc_array(sparse.eye_array(size) - discount * matrix)).solve(vectors.T).T
    offsets, indptr, indices = (
        np.asarray(x, np.int32) for x in (range(size + 1), matrix.indptr, matrix.indices)
    )
    system = LinearSystem(SparseMDP(offsets, indptr, indices, matrix.data, float(discount), ITERATIVE))
    return np.array([*map(system.solve_transposed if matrix.format == "csc" else system.solve, vectors)])
