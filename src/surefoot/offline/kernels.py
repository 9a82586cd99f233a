"""Recursions along the steps of logged episodes, compiled with Numba.

Shapes: N steps in n episodes, M support points of the policy at each step, G reserves.
"""

from typing import TYPE_CHECKING

import numba
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

type Offsets = Int[np.ndarray, " n+1"]
type StepValues = Float[np.ndarray, " N"]
type StepMask = Bool[np.ndarray, " N"]
type PointValues = Float[np.ndarray, "N M"]
type Reserves = Float[np.ndarray, " G"]
type Variates = Float[np.ndarray, "n G"]

#: Keeps a product of ratios finite. A smaller weight can only lower a lower bound.
MAX_WEIGHT = 1e100


@numba.njit(cache=True)
def compute_cumulative_sums(offsets: Offsets, values: StepValues) -> StepValues:
    sums = values.copy()
    for episode in range(len(offsets) - 1):
        for step in range(offsets[episode] + 1, offsets[episode + 1]):
            sums[step] += sums[step - 1]
    return sums


@numba.njit(cache=True)
def compute_weights(offsets: Offsets, ratios: StepValues) -> StepValues:
    """Return the importance weight w_t = ρ_0 ··· ρ_t of each step."""
    weights = np.empty(len(ratios))
    for episode in range(len(offsets) - 1):
        weight = 1.0
        for step in range(offsets[episode], offsets[episode + 1]):
            weights[step] = weight = min(weight * ratios[step], MAX_WEIGHT)
    return weights


@numba.njit(cache=True)
def compute_reverse_sums(offsets: Offsets, values: StepValues, factors: StepValues) -> StepValues:
    """Return y_t = values_t + factors_{t+1} · y_{t+1} within each episode."""
    sums = values.copy()
    for episode in range(len(offsets) - 1):
        for step in range(offsets[episode + 1] - 2, offsets[episode] - 1, -1):
            sums[step] += factors[step + 1] * sums[step + 1]
    return sums


@numba.njit(cache=True, error_model="numpy")
def compute_control_variates(
    offsets: Offsets,
    weights: StepValues,
    point_masses: PointValues,
    point_ratios: PointValues,
    is_supported: StepMask,
    intercepts: StepValues,
    slopes: StepValues,
    point_values: PointValues,
    logged_values: StepValues,
    width: float,
    reserves: Reserves,
) -> Variates:
    """Return the doubly robust control variate B of each episode, truncated so that B >= -reserve.

    With the predicted outcome U(a) = clip(intercept + slope · value(a), 0, width) and c = reserve + B,
    each step adds

        E_{a~π}[min(w_{t-1} U(a), c / ρ(a))] - min(w_t U(a_t), c).

    The first term is the mean of the second under the logging policy, and c depends only on earlier
    steps, so B has mean 0. The second term is at most c, so B never falls below -reserve. While nothing is
    truncated, the step adds w_{t-1} V(s_t) - w_t Q(s_t, a_t), as in Jiang and Li (2016).

    Args:
        offsets: The first step of each episode, and then N.
        weights: w_t.
        point_masses: π at each support point: every discrete action, or random draws from π.
        point_ratios: ρ = π / μ at each point; infinite where μ is not known to be above 0.
        is_supported: Whether the logged action is at a finite ratio in `point_ratios`.
        intercepts: See U.
        slopes: See U.
        point_values: The value of each point.
        logged_values: The value of the logged action.
        width: The width of the outcome's range.
        reserves: One column of the result is computed for each.
    """
    variates = np.zeros((len(offsets) - 1, len(reserves)))
    predictions = np.empty(point_masses.shape[1])
    for episode in range(len(offsets) - 1):
        previous_weight = 1.0
        for step in range(offsets[episode], offsets[episode + 1]):
            if previous_weight == 0:
                break
            intercept, slope, untruncated_mean, max_term = intercepts[step], slopes[step], 0.0, 0.0
            for point in range(len(predictions)):
                prediction = min(max(intercept + slope * point_values[step, point], 0.0), width)
                predictions[point] = previous_weight * prediction
                if point_ratios[step, point] < np.inf:
                    untruncated_mean += point_masses[step, point] * predictions[point]
                    max_term = max(max_term, point_ratios[step, point] * predictions[point])
            prediction = min(max(intercept + slope * logged_values[step], 0.0), width)
            logged_term = weights[step] * prediction if is_supported[step] else 0.0
            for index in range(len(reserves)):
                ceiling, mean = reserves[index] + variates[episode, index], untruncated_mean
                if max_term > ceiling:
                    mean = 0.0
                    for point in range(len(predictions)):
                        if point_ratios[step, point] > 0:
                            term = min(predictions[point], ceiling / point_ratios[step, point])
                            mean += point_masses[step, point] * term
                variates[episode, index] += mean - min(logged_term, ceiling)
            previous_weight = weights[step]
    return variates
