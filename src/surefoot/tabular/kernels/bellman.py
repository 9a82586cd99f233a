"""Bellman operators over the arrays of a `SparseMDP`. The index arrays are unsigned, which avoids Numba's
wraparound checks. Literals are integers, so that the arithmetic can be in `float` or in `Decimal`."""

import numpy as np

from surefoot.tabular.base import ChoiceMask, IndexArray, Real, RealArray
from surefoot.tabular.kernels.compilation import Kernel


@Kernel
def compute_residuals(
    begin: int,
    end: int,
    offsets: IndexArray,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    discount: Real,
    epsilon: Real,
    rewards: RealArray,
    values: RealArray,
    residuals: RealArray,
    errors: RealArray,
) -> None:
    """Write r + γ·Σ p·(V(s′) − V(s)) − (1 − γ)·V(s) for each choice, and a bound on its rounding error.

    In this form the error is proportional to the differences of V, and not to V. The bound also covers a
    relative error of `epsilon` per entry in the row's sum.
    """
    zero = 0 * discount
    for state in range(begin, end):
        value = values[state]
        for choice in range(offsets[state], offsets[state + 1]):
            first, last = indptr[choice], indptr[choice + 1]
            drift = magnitude = zero
            for entry in range(first, last):
                term = data[entry] * (values[indices[entry]] - value)
                drift += term
                magnitude += abs(term)
            decay = (1 - discount) * value if last > first else value
            residuals[choice] = rewards[choice] + discount * drift - decay
            errors[choice] = epsilon * (
                2 * (abs(rewards[choice]) + abs(decay)) + (int(last - first) + 4) * discount * magnitude
            )


@Kernel
def check_radii(
    begin: int,
    end: int,
    offsets: IndexArray,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    epsilon: float,
    stops: ChoiceMask,
    rewards: RealArray,
    values: RealArray,
    radii: RealArray,
    policy: IndexArray,
) -> bool:
    """Return whether W ≥ δ + P·W holds in exact arithmetic for every choice, with W = `radii` ≥ 0.

    δ is the undiscounted residual r + P·V − V, and its magnitude for the choices of `policy`. A choice that
    holds with equality may be in a cycle that is never left, which has the value 0. So if it is in `policy`
    it must be one of `stops` with V = 0, and otherwise it must not be one of `stops` with V < 0.
    """
    one = np.uint64(1)
    for state in range(np.uint64(begin), np.uint64(end)):
        value, radius, chosen = values[state], radii[state], np.uint64(policy[state])
        if not (radius >= 0 and offsets[state] <= chosen < offsets[state + one]):
            return False
        for choice in range(np.uint64(offsets[state]), np.uint64(offsets[state + one])):
            first, last = np.uint64(indptr[choice]), np.uint64(indptr[choice + one])
            drift = radius_drift = magnitude = 0.0
            for entry in range(first, last):
                term = data[entry] * (values[indices[entry]] - value)
                radius_term = data[entry] * (radii[indices[entry]] - radius)
                drift, radius_drift = drift + term, radius_drift + radius_term
                magnitude += abs(term) + abs(radius_term)
            residual = abs(rewards[choice] + drift) if choice == chosen else rewards[choice] + drift
            error = epsilon * (3 * abs(rewards[choice]) + (float(last - first) + 5) * magnitude)
            excess = residual + radius_drift + error
            if not excess < 0:
                is_valid = (
                    stops[choice] and value == 0 if choice == chosen else not stops[choice] or value >= 0
                )
                if not (excess == 0 and is_valid):
                    return False
    return True


@Kernel
def apply_backup(
    begin: int,
    end: int,
    offsets: IndexArray,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    discount: float,
    rewards: RealArray,
    values: RealArray,
    next_values: RealArray,
    policy: IndexArray,
    is_descending: bool,
) -> tuple[float, float]:
    """Write TV = maxₐ r + γ·P·V and the greedy choices. Return the minimum and the maximum of TV − V.

    If `next_values` is `values`, this is a Gauss-Seidel sweep.
    """
    low, high = np.inf, -np.inf
    for index in range(begin, end):
        state = np.uint64(begin + end - 1 - index if is_descending else index)
        best_value, best_choice = -np.inf, np.uint64(offsets[state])
        for choice in range(np.uint64(offsets[state]), np.uint64(offsets[state + np.uint64(1)])):
            total = 0.0
            for entry in range(np.uint64(indptr[choice]), np.uint64(indptr[choice + np.uint64(1)])):
                total += data[entry] * values[indices[entry]]
            value = rewards[choice] + discount * total
            if value > best_value:
                best_value, best_choice = value, np.uint64(choice)
        change = best_value - values[state]
        next_values[state], policy[state] = best_value, best_choice
        low, high = change if change < low else low, change if change > high else high
    return low, high


@Kernel
def apply_chain_backup(
    begin: int,
    end: int,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    discount: float,
    rewards: RealArray,
    values: RealArray,
    next_values: RealArray,
) -> tuple[float, float]:
    """`apply_backup` for one choice per state, the innermost loop of most solves."""
    low, high, first = np.inf, -np.inf, np.uint64(indptr[begin])
    for state in range(np.uint64(begin), np.uint64(end)):
        total, last = 0.0, np.uint64(indptr[state + np.uint64(1)])
        while first < last:
            total += data[first] * values[indices[first]]
            first += np.uint64(1)
        next_values[state] = value = rewards[state] + discount * total
        change = value - values[state]
        low, high = change if change < low else low, change if change > high else high
    return low, high


@Kernel
def apply_sweep(
    offsets: IndexArray,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    discount: Real,
    relative_noise: Real,
    absolute_noise: Real,
    min_value: Real,
    rewards: RealArray,
    values: RealArray,
    policy: IndexArray,
    order: IndexArray,
) -> int:
    """Update `values` and `policy` in place by a Gauss-Seidel sweep, and return the number of switches.

    Self-loops are solved for exactly. A choice replaces the current one only if it is better by more than
    the noise, so that ties can neither alternate nor close a cycle of zero gain.
    """
    zero, switch_count = 0 * discount, 0
    for state in order:
        current = best_choice = int(policy[state])
        best_value = best_score = values[state]
        is_first = True
        for choice in range(offsets[state], offsets[state + 1]):
            first, last = indptr[choice], indptr[choice + 1]
            total = magnitude = outflow = zero
            for entry in range(first, last):
                if indices[entry] != state:
                    term = data[entry] * values[indices[entry]]
                    total += term
                    magnitude += abs(term)
                    outflow += data[entry]
            diagonal = 1 - discount + discount * outflow if last > first else zero + 1
            if diagonal == 0:  # an undiscounted self-loop with probability 1
                if rewards[choice] > 0:
                    best_choice, best_value = int(choice), values[state]
                    break
                if choice != current:
                    continue
                value = score = values[state]
            else:
                value = (rewards[choice] + discount * total) / diagonal
                noise = relative_noise * (abs(rewards[choice]) + magnitude) / diagonal + absolute_noise
                score = value + noise if choice == current else value - noise
            if is_first or score > best_score or (score == best_score and choice == current):
                best_choice, best_value, best_score, is_first = int(choice), value, score, False
        values[state], policy[state] = max(best_value, min_value), best_choice
        switch_count += best_choice != current
    return switch_count


@Kernel
def compute_diagonal(
    offsets: IndexArray,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    discount: Real,
    diagonal: RealArray,
) -> None:
    """Write 1 − γ·P(s|s, a) for each choice, as a sum over the other successors to avoid cancellation."""
    zero = 0 * discount
    for state in range(len(offsets) - 1):
        for choice in range(offsets[state], offsets[state + 1]):
            first, last, outflow = indptr[choice], indptr[choice + 1], zero
            for entry in range(first, last):
                if indices[entry] != state:
                    outflow += data[entry]
            diagonal[choice] = 1 - discount + discount * outflow if last > first else zero + 1


@Kernel
def copy_rows(
    begin: int,
    end: int,
    indptr: IndexArray,
    indices: IndexArray,
    data: RealArray,
    rows: IndexArray,
    starts: IndexArray,
    stops: IndexArray,
    new_indices: IndexArray,
    new_data: RealArray,
) -> None:
    """Copy each of `rows` to the entries from `starts[i]` up to `stops[i]` of other CSR arrays."""
    for index in range(np.uint64(begin), np.uint64(end)):
        source, target, last = (
            np.uint64(indptr[rows[index]]),
            np.uint64(starts[index]),
            np.uint64(stops[index]),
        )
        while target < last:
            new_indices[target], new_data[target] = indices[source], data[source]
            source, target = source + np.uint64(1), target + np.uint64(1)
