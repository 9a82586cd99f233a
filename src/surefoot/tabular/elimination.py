"""Sparse Gaussian elimination of a Markov chain in decimal arithmetic."""

import heapq
from decimal import Decimal

import numpy as np

from surefoot.tabular.base import RealArray
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.progress import report_progress
from surefoot.tabular.sparse_mdp import SparseMDP

#: The multiplications of one factorisation; some seconds.
MAX_OPERATIONS = 10_000_000

type SparseRow = dict[int, Decimal]


class StateElimination:
    """The LU factors of I − γ·P, in Markowitz order.

    As in the algorithm of Grassmann, Taksar and Heyman, each pivot is the sum of its state's outflows, so
    nothing is subtracted and every factor has a small relative error.
    """

    def __init__(self, chain: SparseMDP) -> None:
        size, discount = chain.state_count, Decimal(chain.discount)
        rows: list[SparseRow] = [{} for _ in range(size)]
        predecessors: list[set[int]] = [set() for _ in range(size)]
        lengths = np.diff(chain.indptr)
        stop_rates = [1 - discount if length else Decimal(1) for length in lengths]
        entries = zip(
            np.repeat(chain.states, lengths).tolist(), chain.indices.tolist(), chain.data, strict=True
        )
        for state, successor, probability in entries:
            if successor != state:
                rows[state][successor] = rows[state].get(successor, 0) + discount * probability
                predecessors[successor].add(state)
        queue = sorted((len(rows[state]) * len(predecessors[state]), state) for state in range(size))
        #: The state, the pivot, the row of U and the column of L, for each elimination step.
        self._steps: list[tuple[int, Decimal, SparseRow, SparseRow]] = []
        operation_count = 0
        while queue:
            queued_cost, state = heapq.heappop(queue)
            row, column = rows[state], {}
            if (cost := len(row) * len(predecessors[state])) > queued_cost:
                heapq.heappush(queue, (cost, state))
                continue
            if (operation_count := operation_count + cost) > MAX_OPERATIONS:
                raise PrecisionError("a policy's linear system is too ill-conditioned for its size")
            pivot = sum(row.values(), stop_rates[state])
            for successor in row:
                predecessors[successor].remove(state)
            for predecessor in predecessors[state]:
                updated = rows[predecessor]
                column[predecessor] = factor = updated.pop(state) / pivot
                stop_rates[predecessor] += factor * stop_rates[state]
                for successor, weight in row.items():
                    if successor != predecessor:
                        updated[successor] = updated.get(successor, 0) + factor * weight
                        predecessors[successor].add(predecessor)
            self._steps.append((state, pivot, row, column))
        report_progress()

    def solve(self, rewards: RealArray) -> RealArray:
        values = rewards.tolist()
        for state, _, _, column in self._steps:
            for predecessor, factor in column.items():
                values[predecessor] += factor * values[state]
        for state, pivot, row, _ in reversed(self._steps):
            values[state] = sum((x * values[index] for index, x in row.items()), values[state]) / pivot
        return np.array(values, object)

    def solve_transposed(self, inflow: RealArray) -> RealArray:
        visits = inflow.tolist()
        for state, pivot, row, _ in self._steps:
            visits[state] /= pivot
            for successor, weight in row.items():
                visits[successor] += weight * visits[state]
        for state, _, _, column in reversed(self._steps):
            visits[state] = sum((x * visits[index] for index, x in column.items()), visits[state])
        return np.array(visits, object)
