"""Undiscounted policy iteration on one strongly connected component at a time, successors first.

It suits models with many small or nearly acyclic components, as those of protocols are. It proposes values V,
a policy, and radii W that bound the errors of V, which the caller verifies. Importing it imports Numba.
"""

import numpy as np

from surefoot.tabular.base import ChoiceMask, FloatArray, IndexArray
from surefoot.tabular.kernels.compilation import compile_function
from surefoot.tabular.precision import FLOAT_EPSILON

#: The offsets, indptr, indices and data of a `SparseMDP`, with unsigned indices.
type ModelArrays = tuple[IndexArray, IndexArray, IndexArray, FloatArray]
#: Per state: five integers and two reals. Per entry of a row: a state and a weight. Per link: two integers.
#: Last, the elimination order.
type Workspace = tuple[IndexArray, FloatArray, IndexArray, FloatArray, IndexArray, IndexArray]

#: A smaller relative change of a value is rounding error.
RELATIVE_NOISE = 2.0**-48
#: Makes the inequality of W strict where every term is 0.
MIN_MARGIN = 1e-200
#: In a sweep of W, a value from the previous sweep is raised by this multiple of that from the first one.
SLACK_RATIO = 2
#: The Gauss-Seidel sweeps between two exact evaluations, and the most evaluations of one component.
SWEEP_COUNT = 4
MAX_EVALUATIONS = 100
#: A cycle that loses is valued as this many repetitions, so that the next sweep leaves it if it can.
RECURRENT_CYCLE_COUNT = 2.0**60
#: An elimination is abandoned after this many operations per state, or when its workspace is full.
MAX_OPERATIONS_PER_STATE = 500
WORKSPACE_ENTRIES_PER_NONZERO = 8
#: The integers of a state: its row's start, length and capacity, its first link, and its predecessor count.
START, LENGTH, CAPACITY, FIRST_LINK, IN_DEGREE = range(5)
#: The reals of a state or a choice: its probability of leaving the component, and its expected reward until
#: then. A choice also has the part of its radius that is due to leaving.
EXIT, REWARD, EXIT_RADIUS = range(3)
ONE = np.uint32(1)


@compile_function
def _get_relative_margin(row_length: int) -> float:
    """Exceeds the rounding errors of computing and of verifying a choice's value, relative to its terms."""
    return (3 * row_length + 20) * FLOAT_EPSILON


@compile_function
def solve_acyclic_states(
    model: ModelArrays,
    states: IndexArray,
    stops: ChoiceMask,
    rewards: FloatArray,
    values: FloatArray,
    radii: FloatArray,
    policy: IndexArray,
) -> None:
    """Solve `states`, each of which leads only to itself and to states that are already solved."""
    offsets, indptr, indices, data = model
    for state in states:
        best_value, best_choice, upper_value = -np.inf, offsets[state], -np.inf
        for choice in range(offsets[state], offsets[state + ONE]):
            first, last = indptr[choice], indptr[choice + ONE]
            value, magnitude, radius, outflow = rewards[choice], abs(rewards[choice]), 0.0, 0.0
            for entry in range(first, last):
                successor = indices[entry]
                if successor != state:
                    term = data[entry] * values[successor]
                    value, magnitude, outflow = value + term, magnitude + abs(term), outflow + data[entry]
                    radius += data[entry] * radii[successor]
            radius += _get_relative_margin(last - first) * (magnitude + radius)
            if magnitude > 0 or not stops[choice]:
                radius += MIN_MARGIN
            if outflow == 0:
                value = 0.0 if stops[choice] else np.inf if value > 0 else -np.inf
            elif outflow != 1:
                value, radius = value / outflow, radius / outflow
            upper_value = max(upper_value, value + radius)
            if value > best_value:
                best_value, best_choice = value, choice
        values[state], radii[state], policy[state] = best_value, upper_value - best_value, best_choice


@compile_function
def solve_components(
    model: ModelArrays,
    labels: IndexArray,
    order: IndexArray,
    stops: ChoiceMask,
    rewards: FloatArray,
    values: FloatArray,
    radii: FloatArray,
    policy: IndexArray,
    component: ModelArrays,
    terms: FloatArray,
    origins: IndexArray,
    vectors: FloatArray,
    local_policy: IndexArray,
    workspace: Workspace,
) -> bool:
    """Write `values`, `radii` and `policy`, and return False if a component could not be solved.

    Args:
        model: The transitions.
        labels: The strongly connected component of each state.
        order: The states by ascending label, in depth-first postorder within a component.
        stops: The choices that a policy may repeat for ever, with the value 0.
        rewards: The reward of each choice.
        values: Receives V.
        radii: Receives W.
        policy: Receives the choices.
        component: This and the remaining arguments are from `allocate_buffers`.
        terms: The reals of each choice of a component.
        origins: The original index of each such choice.
        vectors: V, W and the slack of each state of a component.
        local_policy: The choice of each such state.
        workspace: For the elimination.
    """
    size, begin, local_values, local_radii, slack = len(order), 0, vectors[0], vectors[1], vectors[2]
    while begin < size:
        end = begin
        while end < size and (end + 1 == size or labels[order[end + 1]] != labels[order[end]]):
            end += 1
        solve_acyclic_states(model, order[begin:end], stops, rewards, values, radii, policy)
        begin = end
        while end < size and labels[order[end]] == labels[order[begin]]:
            end += 1
        states, count, begin = order[begin:end], end - begin, end
        for index in range(count):
            policy[states[index]] = index  # until the component is solved, the local index of the state
            local_values[index], local_radii[index], slack[index] = 0, 0, 0
        margin = _extract_component(
            model, labels, states, stops, rewards, values, radii, policy, component, terms, origins
        )
        for index in range(count):
            local_policy[index] = component[0][index]
        if not _iterate_policies(component, count, terms, slack, local_values, local_policy, workspace):
            return False
        for index in range(count):
            values[states[index]], policy[states[index]] = local_values[index], origins[local_policy[index]]
        _replace_rewards_by_residuals(component, count, terms, margin, local_values, local_policy)
        _sweep(component, count, terms, slack, local_radii, local_policy)
        _add_slack(component, count, terms, local_radii, slack)
        if not _iterate_policies(component, count, terms, slack, local_radii, local_policy, workspace):
            return False
        for index in range(count):
            radii[states[index]] = local_radii[index]
    return True


def allocate_buffers(
    size: int, choice_count: int, nonzero_count: int
) -> tuple[ModelArrays, FloatArray, IndexArray, FloatArray, IndexArray, Workspace]:
    """Return the buffers of `solve_components` for components of up to `size` states."""
    capacity = min(WORKSPACE_ENTRIES_PER_NONZERO * nonzero_count, 2**31 - 1)
    offsets, indptr, indices, origins, policy, columns, sequence = (
        np.empty(length, np.uint32)
        for length in (size + 1, choice_count + 1, nonzero_count, choice_count, size, capacity, size)
    )
    nodes, links = np.empty((size, 5), np.int32), np.empty((capacity, 2), np.int32)
    workspace = nodes, np.empty((size, 2)), columns, np.empty(capacity), links, sequence
    component = offsets, indptr, indices, np.empty(nonzero_count)
    return component, np.empty((choice_count, 3)), origins, np.empty((3, size)), policy, workspace


@compile_function
def _extract_component(
    model: ModelArrays,
    labels: IndexArray,
    states: IndexArray,
    stops: ChoiceMask,
    rewards: FloatArray,
    values: FloatArray,
    radii: FloatArray,
    local_indices: IndexArray,
    component: ModelArrays,
    terms: FloatArray,
    origins: IndexArray,
) -> float:
    """Copy the transitions among `states` to `component`, contiguously and conditioned on leaving each state.

    Returns:
        The largest relative margin of a choice.
    """
    offsets, indptr, indices, data = model
    new_offsets, new_indptr, new_indices, new_data = component
    choice_count, entry_count, max_margin = np.uint64(0), np.uint64(0), 0.0
    new_offsets[0], new_indptr[0] = 0, 0
    for index, state in enumerate(states):
        for choice in range(offsets[state], offsets[state + ONE]):
            first, last, start = indptr[choice], indptr[choice + ONE], entry_count
            reward, magnitude, radius = rewards[choice], abs(rewards[choice]), 0.0
            exit_probability = outflow = 0.0
            for entry in range(first, last):
                successor, probability = indices[entry], data[entry]
                if labels[successor] != labels[state]:
                    term = probability * values[successor]
                    reward, magnitude = reward + term, magnitude + abs(term)
                    radius += probability * radii[successor]
                    exit_probability += probability
                elif successor != state:
                    new_indices[entry_count], new_data[entry_count] = local_indices[successor], probability
                    entry_count, outflow = entry_count + ONE, outflow + probability
            margin, outflow = _get_relative_margin(last - first), outflow + exit_probability
            radius += margin * (magnitude + radius)
            if not stops[choice]:
                radius += MIN_MARGIN
            if outflow == 0:
                if not stops[choice]:  # if its reward is positive, the verification fails
                    continue
                exit_probability = 1.0
            elif outflow != 1:
                reward, radius, exit_probability = (
                    reward / outflow,
                    radius / outflow,
                    exit_probability / outflow,
                )
                for entry in range(start, entry_count):
                    new_data[entry] /= outflow
            terms[choice_count, EXIT], terms[choice_count, REWARD] = exit_probability, reward
            terms[choice_count, EXIT_RADIUS], origins[choice_count] = radius, choice
            choice_count, max_margin = choice_count + ONE, max(max_margin, margin)
            new_indptr[choice_count] = entry_count
        new_offsets[index + 1] = choice_count
    return max_margin


@compile_function
def _replace_rewards_by_residuals(
    component: ModelArrays,
    size: int,
    terms: FloatArray,
    margin: float,
    values: FloatArray,
    policy: IndexArray,
) -> None:
    """Set the rewards whose optimal values are W: the Bellman residuals of `values`, plus margins."""
    offsets, indptr, indices, data = component
    for state in range(np.uint64(size)):
        for choice in range(offsets[state], offsets[state + ONE]):
            value, magnitude = terms[choice, REWARD], abs(terms[choice, REWARD])
            for entry in range(indptr[choice], indptr[choice + ONE]):
                term = data[entry] * values[indices[entry]]
                value, magnitude = value + term, magnitude + abs(term)
            residual = abs(value - values[state]) if choice == policy[state] else value - values[state]
            terms[choice, REWARD] = residual + margin * magnitude


@compile_function
def _add_slack(
    component: ModelArrays, size: int, terms: FloatArray, radii: FloatArray, slack: FloatArray
) -> None:
    """Set `slack`, and pay it on each transition to a later state, whose value lags by one sweep.

    A sweep that raises no value by more than its slack then gives a supersolution. That takes about one sweep
    for each such transition that a path is expected to make, however long the path is. The exit radii are
    added only now, as a slack in proportion to them would make W grow exponentially over the components.
    """
    offsets, indptr, indices, data = component
    for state in range(np.uint64(size)):
        slack[state] = SLACK_RATIO * radii[state]
        for choice in range(offsets[state], offsets[state + ONE]):
            terms[choice, REWARD] += terms[choice, EXIT_RADIUS]
            for entry in range(indptr[choice], indptr[choice + ONE]):
                if indices[entry] > state:
                    terms[choice, REWARD] += data[entry] * SLACK_RATIO * radii[indices[entry]]


@compile_function
def _iterate_policies(
    component: ModelArrays,
    size: int,
    terms: FloatArray,
    slack: FloatArray,
    values: FloatArray,
    policy: IndexArray,
    workspace: Workspace,
) -> bool:
    """Improve `values` and `policy` until a sweep changes no value by more than its `slack`."""
    is_evaluated, sweep_count = False, 0
    for _ in range(SWEEP_COUNT * MAX_EVALUATIONS):
        has_changed, has_switched = _sweep(component, size, terms, slack, values, policy)
        if not has_changed or (is_evaluated and not has_switched):
            return True
        sweep_count = 1 if is_evaluated else sweep_count + 1
        is_evaluated = sweep_count == SWEEP_COUNT or not has_switched
        if is_evaluated and not _evaluate(component, size, terms, values, policy, workspace):
            return False
    return False


@compile_function
def _sweep(
    component: ModelArrays,
    size: int,
    terms: FloatArray,
    slack: FloatArray,
    values: FloatArray,
    policy: IndexArray,
) -> tuple[bool, bool]:
    """Return whether a value changed by more than its slack, and whether a choice changed."""
    offsets, indptr, indices, data = component
    has_changed = has_switched = False
    for state in range(np.uint64(size)):
        best_value, best_choice, current_value, best_magnitude = -np.inf, policy[state], -np.inf, 0.0
        for choice in range(offsets[state], offsets[state + ONE]):
            value = terms[choice, REWARD]
            magnitude = abs(value)
            for entry in range(indptr[choice], indptr[choice + ONE]):
                term = data[entry] * values[indices[entry]]
                value, magnitude = value + term, magnitude + abs(term)
            if choice == policy[state]:
                current_value = value
            if value > best_value:
                best_value, best_choice, best_magnitude = value, choice, magnitude
        noise = RELATIVE_NOISE * best_magnitude
        if best_value > current_value + noise:
            policy[state], current_value, has_switched = best_choice, best_value, True
        has_changed |= abs(current_value - values[state]) > noise + slack[state]
        values[state] = current_value
    return has_changed, has_switched


@compile_function
def _evaluate(
    component: ModelArrays,
    size: int,
    terms: FloatArray,
    values: FloatArray,
    policy: IndexArray,
    workspace: Workspace,
) -> bool:
    """Write the values of `policy`, by subtraction-free elimination, and return whether that succeeded."""
    done_count, entry_count = _build_rows(component, size, terms, policy, workspace)
    if not _eliminate_states(size, done_count, entry_count, workspace):
        return False
    nodes, reals, columns, weights, _, sequence = workspace
    for position in range(size - 1, -1, -1):
        state = sequence[position]
        value = reals[state, REWARD]
        for entry in range(nodes[state, START], nodes[state, START] + nodes[state, LENGTH]):
            value += weights[entry] * values[columns[entry]]
        values[state] = value
    return True


@compile_function
def _build_rows(
    component: ModelArrays, size: int, terms: FloatArray, policy: IndexArray, workspace: Workspace
) -> tuple[int, int]:
    """Write the rows of `policy`, and eliminate each state that has one successor and no earlier predecessor.

    An eliminated state has the in-degree −1, and is at the front of the elimination order.

    Returns:
        The number of those states, and the number of entries, which is also that of the links.
    """
    (_, indptr, indices, data), (nodes, reals, columns, weights, links, sequence) = component, workspace
    entry_count = done_count = 0
    for state in range(size):
        nodes[state, FIRST_LINK], nodes[state, IN_DEGREE] = -1, 0
    for state in range(np.uint64(size)):
        choice, start = policy[state], entry_count
        exit_probability, reward = terms[choice, EXIT], terms[choice, REWARD]
        for entry in range(indptr[choice], indptr[choice + ONE]):
            successor, weight = indices[entry], data[entry]
            if nodes[successor, IN_DEGREE] < 0:
                exit_probability += weight * reals[successor, EXIT]
                reward += weight * reals[successor, REWARD]
                if nodes[successor, LENGTH] == 0:
                    continue
                successor, weight = (
                    columns[nodes[successor, START]],
                    weight * weights[nodes[successor, START]],
                )
            if successor != state:
                index = start
                while index < entry_count and columns[index] != successor:
                    index += 1
                if index == entry_count:
                    columns[index], weights[index], entry_count = successor, 0.0, entry_count + 1
                weights[index] += weight
        length = entry_count - start
        nodes[state, START], nodes[state, LENGTH], nodes[state, CAPACITY] = start, length, length
        reals[state, EXIT], reals[state, REWARD] = exit_probability, reward
        if length <= 1 and nodes[state, IN_DEGREE] == 0:  # so it has no self-loop, and its row sums to 1
            nodes[state, IN_DEGREE], sequence[done_count], done_count = -1, state, done_count + 1
            if length and nodes[columns[start], IN_DEGREE] == 0:
                nodes[columns[start], IN_DEGREE] = 1  # overcounted, so that it is not eliminated here
            continue
        sequence[size - 1 - (np.int64(state) - done_count)] = state
        for index in range(start, entry_count):
            links[index, 0], links[index, 1] = state, nodes[columns[index], FIRST_LINK]
            nodes[columns[index], FIRST_LINK] = index
            nodes[columns[index], IN_DEGREE] += 1
    return done_count, entry_count


@compile_function
def _eliminate_states(size: int, done_count: int, entry_count: int, workspace: Workspace) -> bool:
    """Eliminate the remaining states in Markowitz order, and return whether that succeeded."""
    nodes, reals, columns, weights, links, sequence = workspace
    link_count, max_cost, budget = entry_count, 1, MAX_OPERATIONS_PER_STATE * size
    while done_count < size:
        for position in range(done_count, size):
            state = sequence[position]
            start, length = nodes[state, START], nodes[state, LENGTH]
            if (length - 1) * (nodes[state, IN_DEGREE] - 1) > max_cost:
                continue
            sequence[position], sequence[done_count] = sequence[done_count], state
            done_count, nodes[state, IN_DEGREE], pivot = done_count + 1, -1, reals[state, EXIT]
            for entry in range(start, start + length):
                pivot += weights[entry]
                nodes[columns[entry], IN_DEGREE] -= 1
            if pivot == 0 and reals[state, REWARD] <= 0:  # a recurrent class that does not gain
                pivot = reals[state, EXIT] = 1.0
                reals[state, REWARD] *= RECURRENT_CYCLE_COUNT
            if pivot == 0 or budget < 0:
                return False
            reals[state, EXIT] /= pivot
            reals[state, REWARD] /= pivot
            for entry in range(start, start + length):
                weights[entry] /= pivot
            link = nodes[state, FIRST_LINK]
            while link >= 0:
                source, link = links[link, 0], links[link, 1]
                if nodes[source, IN_DEGREE] < 0:
                    continue
                first = index = nodes[source, START]
                last = first + nodes[source, LENGTH] - 1
                while columns[index] != state:
                    index += 1
                factor, columns[index], weights[index] = weights[index], columns[last], weights[last]
                reals[source, EXIT] += factor * reals[state, EXIT]
                reals[source, REWARD] += factor * reals[state, REWARD]
                needed = last - first + length
                if max(entry_count, link_count) + 2 * needed > len(columns):
                    return False
                if needed > nodes[source, CAPACITY]:  # move the row to the end
                    for index in range(last - first):
                        columns[entry_count + index] = columns[first + index]
                        weights[entry_count + index] = weights[first + index]
                    first, last = entry_count, entry_count + last - first
                    entry_count += 2 * needed
                    nodes[source, START], nodes[source, CAPACITY] = first, 2 * needed
                for entry in range(start, start + length):
                    successor, index = columns[entry], first
                    if successor == source:
                        continue
                    while index < last and columns[index] != successor:
                        index += 1
                    if index == last:
                        columns[index], weights[index] = successor, 0.0
                        links[link_count, 0], links[link_count, 1] = source, nodes[successor, FIRST_LINK]
                        nodes[successor, FIRST_LINK] = link_count
                        nodes[successor, IN_DEGREE] += 1
                        last, link_count = last + 1, link_count + 1
                    weights[index] += factor * weights[entry]
                nodes[source, LENGTH], budget = last - first, budget - needed * (length + 1) // 2
        max_cost *= 2
    return True
