"""Graph algorithms over the arrays of a `SparseMDP`, most of them restricted to a mask of allowed choices."""

import numpy as np

from surefoot.tabular.base import ChoiceMask, FloatArray, IndexArray, StateMask
from surefoot.tabular.kernels.compilation import Kernel


@Kernel
def label_components(
    indptr: IndexArray, indices: IndexArray, roots: IndexArray
) -> tuple[IndexArray, IndexArray]:
    """Label the strongly connected components of a CSR graph by Tarjan's algorithm, successors first.

    Returns:
        The labels, −1 where a state is unreachable from `roots`; and the reachable states by ascending label,
        in depth-first postorder within each component.
    """
    size = len(indptr) - 1
    labels, low_links = np.full(size, -1, np.int32), np.zeros(size, np.int32)
    # A frame has a state, its next entry and its visit number.
    stack, order, frames = np.empty(size, np.int32), np.empty(size, np.int32), np.empty((size, 3), np.int32)
    stack_size = visit_count = label_count = order_size = 0
    for root in roots:
        if low_links[root]:
            continue
        visit_count += 1
        state, entry, depth = root, indptr[root], 0
        number = low_link = low_links[root] = visit_count
        while True:
            last = indptr[state + 1]
            while entry < last and low_links[indices[entry]]:
                low_link = min(low_link, low_links[indices[entry]])
                entry += 1
            low_links[state] = low_link
            if entry < last:
                frames[depth, 0], frames[depth, 1], frames[depth, 2] = state, entry, number
                state, depth, visit_count = indices[entry], depth + 1, visit_count + 1
                number = low_link = low_links[state] = visit_count
                entry = indptr[state]
                continue
            stack[stack_size] = state
            stack_size += 1
            if low_link == number:
                first = stack_size - 1
                while first and low_links[stack[first - 1]] >= number:
                    first -= 1
                for index in range(first, stack_size):
                    member = order[order_size] = stack[index]
                    labels[member], low_links[member] = label_count, size + 1
                    order_size += 1
                stack_size, label_count = first, label_count + 1
            if not depth:
                break
            depth -= 1
            state, entry, number = frames[depth, 0], frames[depth, 1], frames[depth, 2]
            low_link = low_links[state]
    return labels, order[:order_size]


@Kernel
def find_internal_choices(
    offsets: IndexArray, indptr: IndexArray, indices: IndexArray, labels: IndexArray
) -> ChoiceMask:
    """Return the choices that have successors, all with the label of the choice's own state."""
    is_internal = np.empty(len(indptr) - 1, np.bool_)
    for state in range(len(offsets) - 1):
        for choice in range(offsets[state], offsets[state + 1]):
            is_internal[choice] = indptr[choice + 1] > indptr[choice]
            for entry in range(indptr[choice], indptr[choice + 1]):
                if labels[indices[entry]] != labels[state]:
                    is_internal[choice] = False
                    break
    return is_internal


@Kernel
def remove_dead_ends(
    predecessor_indptr: IndexArray, predecessors: IndexArray, owners: IndexArray, allowed: ChoiceMask
) -> None:
    """Reduce `allowed` in place to its largest subset whose successors all have an allowed choice."""
    size = len(predecessor_indptr) - 1
    counts, queue, length = np.zeros(size, np.int32), np.empty(size, np.int32), 0
    for choice in range(len(allowed)):
        counts[owners[choice]] += allowed[choice]
    for state in range(size):
        if not counts[state]:
            queue[length] = state
            length += 1
    while length:
        length -= 1
        state = queue[length]
        for entry in range(predecessor_indptr[state], predecessor_indptr[state + 1]):
            choice = predecessors[entry]
            if allowed[choice]:
                allowed[choice] = False
                counts[owners[choice]] -= 1
                if not counts[owners[choice]]:
                    queue[length] = owners[choice]
                    length += 1


@Kernel
def compute_distances(
    predecessor_indptr: IndexArray,
    predecessors: IndexArray,
    owners: IndexArray,
    allowed: ChoiceMask,
    targets: StateMask,
) -> IndexArray:
    """Return the number of transitions from each state to the nearest target, or −1 if there is no path."""
    distances, queue = np.full(len(targets), -1, np.int32), np.empty(len(targets), np.int32)
    head = length = 0
    for state in range(len(targets)):
        if targets[state]:
            distances[state], queue[length] = 0, state
            length += 1
    while head < length:
        state = queue[head]
        head += 1
        for entry in range(predecessor_indptr[state], predecessor_indptr[state + 1]):
            choice = predecessors[entry]
            if allowed[choice] and distances[owners[choice]] < 0:
                distances[owners[choice]], queue[length] = distances[state] + 1, owners[choice]
                length += 1
    return distances


@Kernel
def choose_routes(
    offsets: IndexArray,
    indptr: IndexArray,
    indices: IndexArray,
    data: FloatArray,
    allowed: ChoiceMask,
    distances: IndexArray,
    policy: IndexArray,
) -> None:
    """Where the distance is positive, set `policy` to a choice that can reduce it.

    Among such choices, the one with the least expected distance keeps hitting times moderate.
    """
    for state in range(len(distances)):
        if distances[state] <= 0:
            continue
        best_score = np.inf
        for choice in range(offsets[state], offsets[state + 1]):
            if allowed[choice]:
                score, can_progress = 0.0, False
                for entry in range(indptr[choice], indptr[choice + 1]):
                    change = distances[indices[entry]] - distances[state]
                    score += data[entry] * change
                    can_progress |= change < 0
                if can_progress and score < best_score:
                    best_score, policy[state] = score, choice
