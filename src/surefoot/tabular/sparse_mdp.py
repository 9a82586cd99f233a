"""The solvers' form of a transition model, in any precision."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from surefoot.tabular.base import (
    ChoiceMask,
    ChoicePolicy,
    ChoiceProbabilities,
    IndexArray,
    Real,
    RealArray,
    StateMask,
    TabularModel,
)
from surefoot.tabular.kernels import bellman, graph
from surefoot.tabular.kernels.compilation import map_ranges
from surefoot.tabular.precision import Precision

#: In place of a row index: an empty row, which stops the process.
STOP = -1
#: Bounds the error of NumPy's pairwise summation, in multiples of epsilon times the sum of the magnitudes.
SUMMATION_ERROR = 32
#: If a larger fraction of a policy changes, copying its whole chain is faster than overwriting those rows.
MAX_OVERWRITTEN_FRACTION = 0.3


@dataclass(frozen=True)
class SparseMDP:
    """Transitions as a CSR matrix with one row per choice. A Markov chain has one choice per state.

    Attributes:
        offsets: State s has the choices from `offsets[s]` up to `offsets[s + 1]`.
        indptr: The CSR row pointers. A row sums to 1 or is empty; an empty row stops the process.
        indices: The CSR successors, which may repeat within a row. All index arrays are int32.
        data: The CSR probabilities.
        discount: The discount factor.
        precision: The arithmetic of `data`, `discount` and all values.
        is_ordered: Whether each choice can leave its state, and only for states with a lower index.
    """

    offsets: IndexArray
    indptr: IndexArray
    indices: IndexArray
    data: RealArray
    discount: Real
    precision: Precision
    is_ordered: bool = False

    @classmethod
    def from_model(cls, model: TabularModel, precision: Precision) -> SparseMDP:
        matrix = model.choice_transitions
        data = precision.to_array(matrix.data)
        if precision.digits:
            data /= np.repeat(np.add.reduceat(data, matrix.indptr[:-1]), np.diff(matrix.indptr))
        discount = precision.to_number(model.discount)
        return cls(model.choice_offsets, matrix.indptr, matrix.indices, data, discount, precision)

    @property
    def state_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def choice_count(self) -> int:
        return len(self.indptr) - 1

    @functools.cached_property
    def states(self) -> IndexArray:
        return np.arange(self.state_count, dtype=np.int32)

    @functools.cached_property
    def owners(self) -> IndexArray:
        """The state of each choice."""
        return np.repeat(self.states, np.diff(self.offsets))

    @functools.cached_property
    def matrix(self) -> sparse.csr_array:
        """The transitions in float64."""
        arrays = self.data.astype(float, copy=False), self.indices, self.indptr
        return sparse.csr_array(arrays, (self.choice_count, self.state_count))

    @functools.cached_property
    def diagonal(self) -> RealArray:
        """1 − γ·P(s|s, a) for each choice."""
        diagonal = np.empty(self.choice_count, self.data.dtype)
        bellman.compute_diagonal(*self.arrays, self.discount, diagonal)
        return diagonal

    @property
    def components(self) -> IndexArray:
        """The label of each state's strongly connected component. No transition increases the label."""
        return self._search_result[0]

    @property
    def postorder(self) -> IndexArray:
        """The states by ascending component, and within one after most of their successors."""
        return self._search_result[1]

    @functools.cached_property
    def _search_result(self) -> tuple[IndexArray, IndexArray]:
        return self.search_components(self.states)

    @functools.cached_property
    def _row_lengths(self) -> IndexArray:
        """The number of entries of each row, followed by 0 for `STOP`."""
        return np.diff(self.indptr, append=self.indptr[-1:])

    @functools.cached_property
    def arrays(self) -> tuple[IndexArray, IndexArray, IndexArray, RealArray]:
        """The arguments of a kernel. Unsigned indices avoid Numba's wraparound checks."""
        offsets, indptr, indices = (x.view(np.uint32) for x in (self.offsets, self.indptr, self.indices))
        return offsets, indptr, indices, self.data

    @functools.cached_property
    def _predecessors(self) -> tuple[IndexArray, IndexArray, IndexArray]:
        arrays = np.ones(len(self.indices), bool), self.indices, self.indptr
        transposed = sparse.csr_array(arrays, (self.choice_count, self.state_count)).tocsc()
        return transposed.indptr, transposed.indices, self.owners

    def select_rows(
        self, rows: IndexArray, offsets: IndexArray | None = None, labels: IndexArray | None = None
    ) -> SparseMDP:
        """Return the model with the choices `rows`, which may include `STOP`.

        Args:
            rows: The choices. By default, one for each new state.
            offsets: Groups `rows` into the new states.
            labels: Maps each successor to its new state.
        """
        rows, indptr = rows.astype(np.int32, copy=False), np.zeros(len(rows) + 1, np.int32)
        np.cumsum(self._row_lengths.take(rows), out=indptr[1:])
        indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], self.data.dtype)
        arrays = self.indptr, self.indices, self.data, rows, indptr[:-1], indptr[1:], indices, data
        map_ranges(bellman.copy_rows, len(rows), self._count_parallel_work(len(data)), *arrays)
        offsets = np.arange(len(rows) + 1, dtype=np.int32) if offsets is None else offsets.astype(np.int32)
        indices = indices if labels is None else labels.astype(np.int32, copy=False).take(indices)
        return SparseMDP(offsets, indptr, indices, data, self.discount, self.precision)

    def overwrite_rows(self, chain: SparseMDP, states: IndexArray, rows: IndexArray) -> SparseMDP | None:
        """Give the `states` of `chain` the choices `rows`, in place, which invalidates `chain`.

        Returns:
            The new chain, or None if a row has another length than the one that it would replace.
        """
        starts, stops = chain.indptr.take(states), chain.indptr.take(states + 1)
        if (stops - starts != self._row_lengths.take(rows)).any():
            return None
        arrays = self.indptr, self.indices, self.data, rows, starts, stops, chain.indices, chain.data
        bellman.copy_rows(0, len(rows), *arrays)
        return replace(chain)

    def stop_at(self, states: StateMask) -> SparseMDP:
        """Return this Markov chain with the rows of `states` emptied."""
        chain = self.select_rows(np.where(states, STOP, self.states))
        if (
            "_search_result" in vars(self)
            and (np.bincount(self.components)[self.components[states]] == 1).all()
        ):
            vars(chain)["_search_result"] = self._search_result  # no component is split
        return chain

    def with_discount(self, discount: float) -> SparseMDP:
        return replace(self, discount=self.precision.to_number(discount))

    def normalize_policy(self, probabilities: ChoiceProbabilities) -> RealArray:
        """Convert (C,) `probabilities`, which are normalised in float64, to the working precision."""
        if not self.precision.digits:
            return probabilities
        weights = self.precision.to_array(probabilities)
        return weights / np.add.reduceat(weights, self.offsets[:-1])[self.owners]

    def induce_chain(
        self, probabilities: ChoiceProbabilities, signals: RealArray
    ) -> tuple[SparseMDP, RealArray, RealArray]:
        """Return the Markov chain of a policy, its (K, S) expected signals, and their rounding errors."""
        rows = np.flatnonzero(probabilities != 0)
        selected, signals = self.select_rows(rows), signals.take(rows, axis=1)
        if len(rows) == self.state_count:
            return selected, signals, self.precision.create_zeros(signals.shape)
        weights, offsets = self.normalize_policy(probabilities)[rows], np.searchsorted(rows, self.offsets)
        data = selected.data * np.repeat(weights, np.diff(selected.indptr))
        chain = replace(
            selected, offsets=selected.offsets[: len(offsets)], indptr=selected.indptr[offsets], data=data
        )
        terms, counts = signals * weights, np.diff(offsets)
        errors = self.precision.to_array(counts + 1) * np.add.reduceat(abs(terms), offsets[:-1], axis=1)
        return chain, np.add.reduceat(terms, offsets[:-1], axis=1), errors * self.precision.epsilon

    def encode_policy(self, policy: ChoicePolicy) -> ChoiceProbabilities:
        """Return the one-hot encoding of a deterministic policy."""
        probabilities = np.zeros((*policy.shape[:-1], self.choice_count))
        if policy.ndim == 1:
            probabilities[policy] = 1
        else:
            np.put_along_axis(probabilities, policy, 1, axis=-1)
        return probabilities

    def find_best_choices(self, scores: RealArray) -> ChoicePolicy:
        """Return the first choice of each state that has its highest score."""
        best = np.flatnonzero(scores == np.maximum.reduceat(scores, self.offsets[:-1])[self.owners])
        return best[np.diff(self.owners[best], prepend=-1) > 0].astype(np.int32)

    def multiply(self, values: RealArray) -> RealArray:
        """Return P·`values`. No row may be empty."""
        if self.precision.digits:
            return np.add.reduceat(self.data * values[self.indices], self.indptr[:-1])
        return self.matrix @ values

    def multiply_transposed(self, weights: RealArray) -> RealArray:
        """Return Pᵀ·`weights`."""
        if self.precision.digits:
            flows = self.data * np.repeat(weights, np.diff(self.indptr))
            return self.sum_by_label(flows, self.indices, self.state_count)
        return weights @ self.matrix

    def sum_by_label(self, values: RealArray, labels: IndexArray, count: int) -> RealArray:
        sums = self.precision.create_zeros(count)
        np.add.at(sums, labels, values)
        return sums

    def compute_residuals(self, rewards: RealArray, values: RealArray) -> tuple[RealArray, RealArray]:
        """Return the Bellman residual r + γ·P·V − V of each choice, and a bound on its rounding error."""
        residuals, errors = (np.empty(self.choice_count, self.data.dtype) for _ in range(2))
        arguments = *self.arrays, self.discount, self.precision.epsilon, rewards, values, residuals, errors
        work = self._count_parallel_work(len(self.data))
        map_ranges(bellman.compute_residuals, self.state_count, work, *arguments)
        return residuals, errors

    def apply_backup(
        self, rewards: RealArray, values: RealArray
    ) -> tuple[RealArray, ChoicePolicy, float, float]:
        """Return TV, the greedy policy, and the minimum and the maximum of TV − V. Only for float64."""
        next_values, policy = np.empty(self.state_count), np.empty(self.state_count, np.int32)
        arguments = *self.arrays, float(self.discount), rewards, values, next_values, policy, False
        lows, highs = zip(
            *map_ranges(bellman.apply_backup, self.state_count, len(self.data), *arguments), strict=True
        )
        return next_values, policy, min(lows), max(highs)

    def bound_backup_error(self, values: RealArray, backup: RealArray) -> float:
        """Bound the rounding error of `backup` = TV, and of TV − V, as `apply_backup` computed them.

        A reward of a larger magnitude than these terms is not the maximum's, whatever its rounding.
        """
        magnitude = max(values.max(), -values.min(), backup.max(), -backup.min())
        return float(6 * (int(self._row_lengths.max()) + 2) * self.precision.epsilon * magnitude)

    def apply_symmetric_sweep(self, rewards: RealArray, values: RealArray) -> None:
        """Apply a Gauss-Seidel sweep to discounted `values` in each direction. Only for float64."""
        arguments = *self.arrays, float(self.discount), rewards, values, values, np.empty_like(self.states)
        for is_descending in (False, True):
            bellman.apply_backup(0, self.state_count, *arguments, is_descending)

    def apply_chain_backup(
        self, rewards: RealArray, values: RealArray, out: RealArray
    ) -> tuple[float, float]:
        """Write r + γ·P·V of a Markov chain to `out`, and return the extremes of its difference from V."""
        arguments = *self.arrays[1:], float(self.discount), rewards, values, out
        lows, highs = zip(
            *map_ranges(bellman.apply_chain_backup, len(out), len(self.data), *arguments), strict=True
        )
        return min(lows), max(highs)

    def apply_sweep(
        self,
        rewards: RealArray,
        values: RealArray,
        policy: ChoicePolicy,
        order: IndexArray,
        *,
        relative_noise: Real = 0,
        absolute_noise: Real = 0,
        min_value: float = -np.inf,
    ) -> int:
        """Improve `values` and `policy` in place by a Gauss-Seidel sweep. Return the number of switches."""
        relative_noise, absolute_noise, floor = map(
            self.precision.to_number, (relative_noise, absolute_noise, min_value)
        )
        return bellman.apply_sweep(
            *self.arrays,
            self.discount,
            relative_noise,
            absolute_noise,
            floor,
            rewards,
            values,
            policy,
            np.ascontiguousarray(order, np.int32).view(np.uint32),
        )

    def search_components(
        self, roots: IndexArray, allowed: ChoiceMask | None = None
    ) -> tuple[IndexArray, IndexArray]:
        """Return `components` and `postorder` for the states that `allowed` choices reach from `roots`."""
        indptr, indices = self.indptr, self.indices
        if allowed is not None:
            lengths, indptr = self._row_lengths[:-1], np.zeros_like(indptr)
            np.cumsum(lengths * allowed, out=indptr[1:])
            indices = indices[np.repeat(allowed, lengths)]
        return graph.label_components(indptr.take(self.offsets), indices, roots.astype(np.int32, copy=False))

    def find_reachable_states(self, sources: StateMask, allowed: ChoiceMask | None = None) -> StateMask:
        if sources.all():
            return sources
        return self.search_components(np.flatnonzero(sources), allowed)[0] >= 0

    def find_internal_choices(self, labels: IndexArray) -> ChoiceMask:
        return graph.find_internal_choices(self.offsets, self.indptr, self.indices, labels)

    def find_owner_states(self, choices: ChoiceMask) -> StateMask:
        """Return the states that have one of `choices`."""
        mask = np.zeros(self.state_count, bool)
        mask[self.owners[choices]] = True
        return mask

    def remove_dead_ends(self, allowed: ChoiceMask) -> ChoiceMask:
        allowed = allowed.copy()
        graph.remove_dead_ends(*self._predecessors, allowed)
        return allowed

    def compute_distances(self, targets: StateMask, allowed: ChoiceMask | None = None) -> IndexArray:
        allowed = np.ones(self.choice_count, bool) if allowed is None else allowed
        return graph.compute_distances(*self._predecessors, allowed, targets)

    def route_to(
        self, targets: StateMask, policy: ChoicePolicy, allowed: ChoiceMask | None = None
    ) -> ChoicePolicy:
        """Return `policy`, changed outside `targets` to reach them with probability 1.

        Every successor of an `allowed` choice must have a path to `targets` if the choice's state has one.
        """
        allowed = np.ones(self.choice_count, bool) if allowed is None else allowed
        policy, distances = policy.astype(np.int32), self.compute_distances(targets, allowed)
        data = self.data.astype(float, copy=False)
        graph.choose_routes(self.offsets, self.indptr, self.indices, data, allowed, distances, policy)
        return policy

    def _count_parallel_work(self, nonzero_count: int) -> int:
        return 0 if self.precision.digits else nonzero_count  # the decimal context is thread-local


class ChainCache:
    """Holds the Markov chain of the latest policy, and copies only the rows in which the next one differs."""

    def __init__(self, mdp: SparseMDP) -> None:
        self._mdp = mdp
        self._entry: tuple[ChoicePolicy, SparseMDP] | None = None

    def select_chain(self, policy: ChoicePolicy) -> SparseMDP:
        """Return the chain of `policy`. It is valid until the next call."""
        policy, chain = policy.astype(np.int32), None
        if self._entry:
            states = np.flatnonzero(policy != self._entry[0])
            if len(states) < MAX_OVERWRITTEN_FRACTION * len(policy):
                chain = self._mdp.overwrite_rows(self._entry[1], states, policy.take(states))
        self._entry = policy, chain or self._mdp.select_rows(policy)
        return self._entry[1]


class StartDistribution:
    """An initial distribution, normalised in the working precision."""

    def __init__(self, probabilities: RealArray, precision: Precision) -> None:
        self.mask: StateMask = probabilities > 0
        self._support = slice(None) if self.mask.all() else self.mask.nonzero()[0]
        weights = probabilities[self._support]
        self._weights, self._precision = weights / weights.sum(), precision

    @functools.cached_property
    def probabilities(self) -> RealArray:
        probabilities = self._precision.create_zeros(len(self.mask))
        probabilities[self._support] = self._weights
        return probabilities

    def compute_mean(self, values: RealArray) -> Real:
        """Return the expectation of `values`, which may be infinite outside the support."""
        return (self._weights * values[self._support]).sum()

    def compute_rounding_error(self, values: RealArray) -> Real:
        """Return a bound on the rounding error of `compute_mean`."""
        return SUMMATION_ERROR * self._precision.epsilon * (self._weights * abs(values[self._support])).sum()

    def compute_upper_mean(self, values: RealArray) -> Real:
        return self.compute_mean(values) + self.compute_rounding_error(values)
