"""The verification that every solution passes, whichever method produced it.

It trusts nothing that a solver reports. The policy is evaluated with proven error bounds, which gives a lower
bound on the optimum and the limits' violations. The upper bound is the Lagrangian dual's, proven by a Bellman
inequality.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from surefoot.tabular.base import (
    ChoiceMask,
    ChoiceMixture,
    ChoicePolicy,
    ChoiceProbabilities,
    FloatArray,
    LimitVector,
    Real,
    RealArray,
    TabularPolicy,
)
from surefoot.tabular.bellman_bounds import bound_expected_sums
from surefoot.tabular.chain_evaluation import ChainEvaluator
from surefoot.tabular.kernels import bellman
from surefoot.tabular.kernels.compilation import map_ranges
from surefoot.tabular.linear_system import LinearSystem
from surefoot.tabular.policy_evaluation import SignalBounds, bound_signals
from surefoot.tabular.precision import FLOAT_EPSILON, Precision, PrecisionError, get_precisions
from surefoot.tabular.solvers.planner import Planner, Response
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.sparse_mdp import SparseMDP, StartDistribution


class DualBound(NamedTuple):
    """No policy within `limits`, history-dependent or not, has an objective above `value`."""

    value: float
    multipliers: LimitVector
    limits: LimitVector


class Verification(NamedTuple):
    """What is proven of a policy.

    Attributes:
        mixture: The policy.
        bounds: Its expected objective and limited costs.
        multipliers: The dual variables of the upper bound.
        excesses: Upper bounds on the amounts by which the costs exceed their limits.
        is_feasible: Whether each excess is within its tolerance.
        gap: Bounds the distance of the optimum, and of the policy's exact objective, from `bounds.values[0]`.
    """

    mixture: ChoiceMixture
    bounds: SignalBounds
    multipliers: LimitVector
    excesses: LimitVector
    is_feasible: bool
    gap: float


def verify_policy(
    problem: Problem,
    mixture: ChoiceMixture,
    dual_bound: DualBound,
    precision: Precision | None = None,
    guess: FloatArray | None = None,
) -> Verification:
    """Evaluate `mixture`, in at least `precision`, and compare it with the limits and with `dual_bound`.

    Raises:
        PrecisionError: The policy could not be evaluated.
    """
    precisions = get_precisions(problem.model)
    precisions = precisions[precisions.index(precision) :] if precision in precisions else precisions
    bounds = bound_signals(problem.model, mixture, problem.signals, precisions, guess)
    excesses = bounds.values[1:] - problem.limits + bounds.errors[1:]
    gap = abs(dual_bound.value - bounds.values[0]) + bounds.errors[0]
    # A policy that exceeds a limit, within its tolerance, can be better than the optimum.
    gap += dual_bound.multipliers @ np.maximum(bounds.values[1:] - dual_bound.limits + bounds.errors[1:], 0)
    is_feasible = bool((excesses <= problem.tolerances).all())
    return Verification(mixture, bounds, dual_bound.multipliers, excesses, is_feasible, float(gap))


def verify_values(
    problem: Problem,
    mdp: SparseMDP,
    stops: ChoiceMask,
    policy: ChoicePolicy,
    values: FloatArray,
    radii: FloatArray,
) -> Verification:
    """Verify a deterministic policy and its claimed undiscounted `values` V together, without limits.

    One W bounds both the optimum by V + W and the policy's values by V ± W. Where its inequality is strict,
    it also proves that the policy leaves each cycle, and that the other choices' cycles lose.

    Args:
        problem: Has the total criterion.
        mdp: Its transitions in float64.
        stops: The choices that a policy may repeat for ever.
        policy: The choice of each state.
        values: The claimed optimal values.
        radii: The claimed W.

    Raises:
        PrecisionError: The claim is not proven.
    """
    arguments = *mdp.arrays, FLOAT_EPSILON, stops, problem.signals[0], values, radii, policy
    if not all(map_ranges(bellman.check_radii, mdp.state_count, len(mdp.data), *arguments)):
        raise PrecisionError("the values do not satisfy Bellman's inequality")
    start = StartDistribution(problem.model.start, mdp.precision)
    error = float(start.compute_upper_mean(radii) + start.compute_rounding_error(values))
    bounds = SignalBounds(np.array([start.compute_mean(values)]), np.array([error]), values)
    return Verification([(1.0, mdp.encode_policy(policy))], bounds, np.zeros(0), np.zeros(0), True, gap=error)


def verify_feasibility(problem: Problem, policy: TabularPolicy) -> bool:
    """Return whether `policy` is proven to be within the limits."""
    trivial_bound = DualBound(np.inf, np.zeros_like(problem.limits), problem.limits)
    try:
        return verify_policy(
            problem, [(1.0, problem.model.to_choice_probabilities(policy))], trivial_bound
        ).is_feasible
    except PrecisionError:
        return False


def verify_advantage_sum(problem: Problem, policy: TabularPolicy, threshold: float) -> bool:
    """Return whether the discounted sum of maxₐ A(s, a) under `policy` is proven to be below `threshold`."""
    probabilities = problem.model.to_choice_probabilities(policy)
    for precision in get_precisions(problem.model):
        with contextlib.suppress(PrecisionError), precision.activate():
            if float(_bound_advantage_sum(problem, probabilities, precision)) < threshold:
                return True
    return False


def _bound_advantage_sum(problem: Problem, probabilities: ChoiceProbabilities, precision: Precision) -> Real:
    """If V is within W of the policy's values, then A ≤ r + γ·P·(V + W) − (V − W)."""
    mdp, signals = SparseMDP.from_model(problem.model, precision), precision.to_array(problem.signals[:1])
    start = StartDistribution(precision.to_array(problem.model.start), precision)
    chain, (rewards,), (reward_errors,) = mdp.induce_chain(probabilities, signals)
    system = LinearSystem(chain)
    residuals, errors = chain.compute_residuals(rewards, values := system.solve(rewards))
    radii = bound_expected_sums(system, abs(residuals) + errors + reward_errors)
    advantages = np.add(*mdp.compute_residuals(np.add(*mdp.compute_residuals(signals[0], values)), radii))
    max_advantages = np.maximum.reduceat(advantages, mdp.offsets[:-1]) + 2 * radii
    sums, error = ChainEvaluator(chain, start).bound_sums(
        max_advantages, precision.epsilon * abs(max_advantages)
    )
    return start.compute_upper_mean(sums) + error


def compute_lagrangian(planner: Planner, reward_weight: int, multipliers: RealArray) -> RealArray:
    """Return `reward_weight`·r − `multipliers`·c for each choice, rounded upwards."""
    rewards = reward_weight * planner.signals[0]
    for multiplier, costs in zip(multipliers, planner.signals[1:], strict=True):
        if multiplier:
            penalties = multiplier * costs
            rewards -= penalties
            rewards += 2 * planner.precision.epsilon * (abs(rewards) + abs(penalties))
    return rewards


def prove_dual_bound(
    multipliers: RealArray, response: Response, limits: RealArray, precision: Precision
) -> DualBound:
    """Return the bound of weak duality, given the `response` to the Lagrangian with `multipliers` ≥ 0."""
    terms = [response.prove_bound(), *(multipliers * limits)]
    value = float(sum(terms) + len(terms) * precision.epsilon * sum(abs(term) for term in terms))
    return DualBound(value + FLOAT_EPSILON * abs(value), multipliers.astype(float), limits.astype(float))
