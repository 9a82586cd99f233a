"""The performance bounds of CPO and CPI, computed exactly on a discounted finite model.

Values are discounted sums from the model's start distribution, without the factor 1 − γ. Throughout, d is
the discounted state distribution of the old policy, and Ā(s) the expected advantage of the new policy.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import rel_entr

from surefoot.constraints.limit import Limit, normalize_limits
from surefoot.core.errors import Infeasible, RunFailed, make_unknown_name_error
from surefoot.core.validation import Fraction, NonNegativeFloat, validate_value
from surefoot.tabular.advantages import PolicyEvaluator, require_discounted
from surefoot.tabular.base import TabularPolicy
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.solvers.linear_program import HIGHS_TOLERANCES
from surefoot.tabular.solvers.solve import get_limited_signals

#: The status code of `linprog`.
STATUS_INFEASIBLE = 2

#: A violation below this fraction of its limit is rounding error, and counts as zero slack.
RELATIVE_VIOLATION_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Change:
    """The change of the value or of a cost between two policies, with lower ≤ actual ≤ upper.

    Attributes:
        actual: J(new) − J(old).
        surrogate: Its first-order approximation, E_d[Ā] / (1 − γ).
        lower: The surrogate minus the error bound.
        upper: The surrogate plus the error bound.
    """

    actual: float
    surrogate: float
    lower: float
    upper: float


def total_variation_bound(
    model: FiniteCMDP, policy: ArrayLike, new_policy: ArrayLike, cost: str | None = None
) -> Change:
    """Bound |actual − surrogate| by 2γ·max|Ā|·E_d[TV] / (1 − γ)² (Achiam et al., 2017, Theorem 1).

    Args:
        model: A discounted model.
        policy: The old policy: (S, A) probabilities or (S,) action indices.
        new_policy: The new policy, in either form.
        cost: The name of the cost to bound; the reward by default.
    """
    pair = _PolicyPair(model, policy, new_policy, cost)
    return pair.bound_change(pair.state_distribution @ np.abs(pair.new - pair.old).sum(axis=1) / 2)


def kl_bound(model: FiniteCMDP, policy: ArrayLike, new_policy: ArrayLike, cost: str | None = None) -> Change:
    """Relax `total_variation_bound` by Pinsker's inequality, E_d[TV] ≤ √(E_d[KL(new ‖ old)] / 2).

    Args:
        model: A discounted model.
        policy: The old policy: (S, A) probabilities or (S,) action indices.
        new_policy: The new policy, in either form.
        cost: The name of the cost to bound; the reward by default.
    """
    pair = _PolicyPair(model, policy, new_policy, cost)
    support = pair.state_distribution > 0
    kl = pair.state_distribution[support] @ rel_entr(pair.new, pair.old)[support].sum(axis=1)
    return pair.bound_change(np.sqrt(max(kl, 0) / 2))


def mixture_bound(
    model: FiniteCMDP, policy: ArrayLike, new_policy: ArrayLike, alpha: float, cost: str | None = None
) -> Change:
    """Bound the change to (1 − α)·policy + α·new_policy (Kakade and Langford, 2002, Theorem 4.1).

    The surrogate is α·E_d[Ā] / (1 − γ), and its error at most 2α²γ·max|Ā| / ((1 − γ)(1 − γ(1 − α))).

    Args:
        model: A discounted model.
        policy: The old policy: (S, A) probabilities or (S,) action indices.
        new_policy: The policy to mix in, in either form.
        alpha: The mixture weight α, from 0 to 1.
        cost: The name of the cost to bound; the reward by default.
    """
    alpha, pair = validate_value("alpha", alpha, Fraction), _PolicyPair(model, policy, new_policy, cost)
    discount = model.discount
    return pair.bound_change(alpha**2 * (1 - discount) / (1 - discount * (1 - alpha)), alpha=alpha)


def penalised_update(
    model: FiniteCMDP,
    policy: ArrayLike,
    limits: Mapping[str, float | Limit] | None = None,
    *,
    scale: float = 1.0,
) -> TabularPolicy:
    """Maximise the value's `total_variation_bound` from below, subject to each cost's from above.

    The penalties replace max|Ā| by its maximum over all policies, which makes the problem a linear program.
    From a feasible policy, the update is monotone in value and remains feasible.

    Args:
        model: A discounted model.
        policy: The current policy: (S, A) probabilities or (S,) action indices.
        limits: Maps cost names to upper bounds on their discounted sums.
        scale: Multiplies the penalties. Below 1, the steps are longer and the guarantee is lost.

    Returns:
        The (S, A) probabilities of the updated policy.

    Raises:
        Infeasible: `policy` violates a limit, and no update has an upper bound within it.
    """
    require_discounted(model)
    old_policy, scale = model.validate_policy(policy), validate_value("scale", scale, NonNegativeFloat)
    discount = model.discount
    signals, limit_values = get_limited_signals(model, normalize_limits(limits or {}))
    totals, advantages, state_distribution = PolicyEvaluator(model, signals)(old_policy)
    max_advantages = np.abs(advantages[:, model.available]).max(axis=1)
    signal_scales = np.where(max_advantages > 0, max_advantages, 1)
    # The variables are the positive and negative parts of d(s)·(new − old)(a|s). Each sums to E_d[TV].
    gradients = advantages.reshape(len(signals), -1) / signal_scales[:, None]
    gradients[0] *= -1
    penalties = scale * 2 * discount / (1 - discount) * (max_advantages > 0)[:, None]
    coefficients = np.hstack([gradients + penalties, -gradients])
    slack = limit_values - totals[1:]
    slack = np.where(
        slack > -RELATIVE_VIOLATION_TOLERANCE * np.abs(limit_values), np.maximum(slack, 0), slack
    )
    sum_over_actions = sparse.kron(sparse.eye_array(model.states), np.ones((1, model.actions)))
    max_changes = ((1 - old_policy) * model.available, old_policy)
    upper_bounds = np.concatenate([(state_distribution[:, None] * change).ravel() for change in max_changes])
    result = linprog(
        coefficients[0],
        A_ub=coefficients[1:],
        b_ub=(1 - discount) * slack / signal_scales[1:],
        A_eq=sparse.hstack([sum_over_actions, -sum_over_actions]),
        b_eq=np.zeros(model.states),
        bounds=np.column_stack([0 * upper_bounds, upper_bounds]),
        options=HIGHS_TOLERANCES,
    )
    if result.status == STATUS_INFEASIBLE:
        raise Infeasible("The policy violates a limit by more than the bounds allow one update to remove.")
    if not result.success:
        raise RunFailed(f"The update's linear program failed: {result.message}")
    increases, decreases = result.x.reshape(2, *old_policy.shape)
    change = (increases - decreases) / np.where(state_distribution > 0, state_distribution, np.inf)[:, None]
    new_policy = np.maximum(old_policy + change, 0) * model.available
    return new_policy / new_policy.sum(axis=1, keepdims=True)


class _PolicyPair:
    """Two validated policies, and the evaluation of the old one for the reward or for one cost."""

    def __init__(self, model: FiniteCMDP, old: ArrayLike, new: ArrayLike, cost: str | None) -> None:
        require_discounted(model)
        if cost is not None and cost not in model.cost_names:
            raise make_unknown_name_error("cost", cost, model.cost_names)
        self.old = model.validate_policy(old)
        self.new = model.validate_policy(new)
        self._discount = model.discount
        signal_index = 0 if cost is None else 1 + model.cost_names.index(cost)
        self._evaluator = PolicyEvaluator(model, model.signals[[signal_index]])
        self._old_evaluation = self._evaluator(self.old)
        self.state_distribution = self._old_evaluation.state_distribution

    def bound_change(self, divergence: float, alpha: float = 1.0) -> Change:
        """Return the change to old + alpha·(new − old), with error bound 2γ·max|Ā|·divergence/(1 − γ)²."""
        expected_advantages = self._old_evaluation.compute_expected_advantages(self.new)[0]
        effective_horizon = 1 / (1 - self._discount)
        coefficient = 2 * self._discount * np.abs(expected_advantages).max() * effective_horizon**2
        surrogate = alpha * effective_horizon * (self.state_distribution @ expected_advantages)
        error_bound = coefficient * divergence if coefficient else 0.0  # the divergence may be infinite
        mixture = self.old + alpha * (self.new - self.old)
        return Change(
            actual=float(self._evaluator(mixture).totals[0] - self._old_evaluation.totals[0]),
            surrogate=float(surrogate),
            lower=float(surrogate - error_bound),
            upper=float(surrogate + error_bound),
        )
