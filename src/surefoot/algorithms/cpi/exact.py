"""CPI on a known model, where every quantity is exact."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot.algorithms.cpi import loop
from surefoot.algorithms.cpi.constrained_step import MIN_VISIT_PROBABILITY, ConstrainedUpdater
from surefoot.algorithms.cpi.loop import AdvantageEstimator, CPIConfig, CPIHooks, CPIOutcome, CPIUpdate
from surefoot.algorithms.cpi.result import Guarantees, Improvement, PolicyMetrics, PolicyTable
from surefoot.constraints.limit import Limits, from_upper_form
from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_value
from surefoot.tabular.advantages import PolicyEvaluation, PolicyEvaluator, create_uniform_policy
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.solvers.policy_iteration import to_probabilities
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.solvers.solve import bound_suboptimality, get_limited_signals, solve
from surefoot.tabular.solvers.verification import verify_advantage_sum

if TYPE_CHECKING:
    from jaxtyping import Float

#: The ε schedule ends at the larger of these fractions of the initial ε and of the largest absolute reward.
#: Smaller advantages are lost in rounding.
MIN_EPSILON_FRACTION, REWARD_ROUNDING_TOLERANCE = 1e-10, 1e-14
#: A jump to the optimal policy must gain this fraction of its value, to be distinct from rounding error.
MIN_DIRECT_RELATIVE_GAIN = 1e-9
#: The default `max_updates`, and that of rule="theorem" with the default ε schedule.
DEFAULT_MAX_UPDATES, SCHEDULED_THEOREM_MAX_UPDATES = 2_000_000, 20_000
#: An update evaluates the current policy and at most two others repeatedly.
EVALUATION_CACHE_SIZE = 3


class ExactCPIProblem:
    """A `CPIProblem` whose `model` starts from the restart distribution μ. A minimised reward is negated."""

    def __init__(
        self,
        model: FiniteCMDP,
        limits: Limits,
        config: CPIConfig,
        chooser: Callable[[PolicyTable], ArrayLike] | None = None,
        estimator: AdvantageEstimator[PolicyTable] | None = None,
    ) -> None:
        self._model, self._limits, self._chooser, self._estimator = model, limits, chooser, estimator
        signals, limit_values = get_limited_signals(model, limits)
        self._evaluator, self.discount = PolicyEvaluator(model, signals), model.discount
        self._evaluation_cache: list[tuple[PolicyTable, PolicyEvaluation]] = []
        config.validate_rewards(model.signals[0][model.available.ravel()])
        rewards = signals[0][model.available.ravel()]
        low, high = config.reward_range or (min(rewards.min(), 0), rewards.max())
        self.reward_width = float(high - low) or 1.0
        self.initial_epsilon = (1 - model.discount) * (float(np.ptp(rewards)) or 1.0)
        self.min_epsilon = max(
            MIN_EPSILON_FRACTION * self.initial_epsilon, REWARD_ROUNDING_TOLERANCE * np.abs(rewards).max()
        )
        self.constrained_updater = (
            ConstrainedUpdater(model, limits, signals, limit_values, self.evaluate_policy) if limits else None
        )

    def evaluate_policy(self, policy: PolicyTable) -> PolicyEvaluation:
        """Evaluate `policy`, through an LRU cache that is keyed by the array's identity."""
        cache = self._evaluation_cache
        entry = next((x for x in cache if x[0] is policy), None) or (policy, self._evaluator(policy))
        self._evaluation_cache = [entry, *(x for x in cache if x is not entry)][:EVALUATION_CACHE_SIZE]
        return entry[1]

    def choose_candidate(self, policy: PolicyTable, epsilon: float) -> PolicyTable:
        if self._chooser:
            try:
                return self._model.validate_policy(self._chooser(policy.copy()))
            except BadInput as error:
                raise BadInput(f"The return value of chooser= is not a policy. {error}") from None
        return to_probabilities(self._model, self._compute_masked_advantages(policy).argmax(axis=1))

    def estimate_advantage(self, policy: PolicyTable, candidate: PolicyTable, epsilon: float) -> float:
        if self._estimator:
            return validate_value("the estimate", self._estimator(policy.copy(), candidate.copy()), float)
        evaluation = self.evaluate_policy(policy)
        return float(
            (1 - self.discount)
            * evaluation.state_distribution
            @ evaluation.compute_expected_advantages(candidate)[0]
        )

    def mix_policies(self, policy: PolicyTable, candidate: PolicyTable, alpha: float) -> PolicyTable:
        return (1 - alpha) * policy + alpha * candidate

    def compute_fast_update(self, policy: PolicyTable, epsilon: float) -> CPIUpdate[PolicyTable] | None:
        """Exact line search: try α = 1, ½, ¼, … while the gain increases, down to the α of Theorem 4.4."""
        if self.constrained_updater:
            if not self._chooser:
                return self.constrained_updater.compute_update(policy, candidate=None, min_gain=0.0)
            return self.constrained_updater.compute_update(
                policy,
                candidate=self.choose_candidate(policy, epsilon),
                min_gain=loop.get_min_gain(self.reward_width, epsilon),
            )
        candidate, old_eta = self.choose_candidate(policy, epsilon), self.compute_eta(policy)
        advantage = self.estimate_advantage(policy, candidate, epsilon)
        if advantage < 2 * epsilon / 3:
            is_last_epsilon = epsilon <= self.min_epsilon
            return self._compute_direct_update(policy) if is_last_epsilon and not self._chooser else None
        best = fallback = loop.compute_theorem_update(
            self, policy, candidate, advantage, lower_bound=advantage - epsilon / 3
        )
        for alpha in itertools.takewhile(lambda x: x > fallback.alpha, (0.5**k for k in itertools.count())):
            mixture = self.mix_policies(policy, candidate, alpha)
            if (gain := self.compute_eta(mixture) - old_eta) > (best.gain or 0):
                best = CPIUpdate(mixture, kind="large", alpha=alpha, gain=gain, advantage=advantage)
            # A full step to the greedy policy improves every state, so no smaller α gains more.
            if best is not fallback and (best.policy is not mixture or not self._chooser):
                break
        return best

    def compute_metrics(self, policy: PolicyTable) -> PolicyMetrics:
        totals = from_upper_form(self._limits, self.evaluate_policy(policy).totals[1:])
        costs = dict(zip(self._limits, totals.tolist(), strict=True))
        return {"eta": self.compute_eta(policy), "costs": costs, "opt": self.compute_opt(policy)}

    def stop_sampling(self) -> None:
        """A known model is not sampled."""

    def compute_eta(self, policy: PolicyTable) -> float:
        return float((1 - self.discount) * self.evaluate_policy(policy).totals[0])

    def compute_opt(self, policy: PolicyTable) -> float:
        """Return OPT = E_{s∼d} max_a A(s, a)."""
        state_distribution = self.evaluate_policy(policy).state_distribution
        max_advantages = self._compute_masked_advantages(policy).max(axis=1)
        return float((1 - self.discount) * state_distribution @ max_advantages)

    def is_near_greedy(self, policy: PolicyTable, epsilon: float) -> bool:
        """Return whether OPT < 2ε is proven."""
        threshold = 2 * epsilon / (1 - self.discount) ** 2
        return self.compute_opt(policy) < 2 * epsilon and verify_advantage_sum(
            Problem.from_limits(self._model, {}), policy, threshold
        )

    def _compute_direct_update(self, policy: PolicyTable) -> CPIUpdate[PolicyTable] | None:
        """Jump to the optimal policy. OPT can be 0 far below it, if the gain requires unvisited states."""
        optimum = solve(self._model)
        optimal_policy = self._model.validate_policy(optimum.policy)
        gain = self.compute_eta(optimal_policy) - self.compute_eta(policy)
        if gain <= (1 - self.discount) * max(optimum.gap, MIN_DIRECT_RELATIVE_GAIN * abs(optimum.value)):
            return None
        return CPIUpdate(optimal_policy, kind="direct", alpha=1.0, gain=gain, advantage=None)

    def _compute_masked_advantages(self, policy: PolicyTable) -> Float[np.ndarray, "S A"]:
        return np.where(self._model.available, self.evaluate_policy(policy).advantages[0], -np.inf)


def run_exact_cpi(
    model: FiniteCMDP,
    *,
    restart_model: FiniteCMDP,
    start_policy: Any,
    limits: Limits,
    config: CPIConfig,
    chooser: object,
    estimator: AdvantageEstimator[PolicyTable] | None,
    hooks: CPIHooks[PolicyTable],
) -> tuple[Improvement, BaseException | None]:
    """Run CPI on `restart_model`, which is `model` with the restart distribution μ as its start.

    Returns:
        The result, and the exception that ended the run, if any.
    """
    if chooser is not None and not callable(chooser):
        raise BadInput("On a known model, chooser= must be a function from one (S, A) policy to another.")
    problem = ExactCPIProblem(restart_model, limits, config, chooser, estimator)
    policy = create_uniform_policy(model) if start_policy is None else model.validate_policy(start_policy)
    if updater := problem.constrained_updater:
        policy = updater.get_feasible_start(policy, is_replaceable=start_policy is None)
    if config.max_updates is None:
        if config.rule == "theorem" and config.epsilon and not (chooser or estimator):
            _validate_update_budget(problem, policy, config.epsilon)
        is_scheduled_theorem = config.rule == "theorem" and config.epsilon is None
        max_updates = SCHEDULED_THEOREM_MAX_UPDATES if is_scheduled_theorem else DEFAULT_MAX_UPDATES
        config = dataclasses.replace(config, max_updates=max_updates)
    outcome = loop.run_cpi_loop(problem, CPIOutcome(policy), config, problem.initial_epsilon, hooks)
    evaluation, guarantees = model.evaluate(outcome.policy), _verify_guarantees(problem, outcome)
    optimality_bound, mismatch = (
        (updater.compute_optimality_gap(outcome.policy), None)
        if updater
        else compute_optimality_bound(model, restart_model, outcome.policy)
    )
    restart_value = (evaluation if restart_model is model else restart_model.evaluate(outcome.policy)).value
    result = Improvement(
        policy=outcome.policy,
        updates=outcome.update_count,
        history=outcome.history,
        eta=(1 - model.discount) * (-restart_value if model.minimise else restart_value),
        value=evaluation.value,
        costs=evaluation.costs,
        epsilon=outcome.final_epsilon,
        ending=outcome.ending,
        guarantees=guarantees,
        optimality_bound=optimality_bound,
        mismatch=mismatch,
    )
    return result, outcome.error


def _verify_guarantees(problem: ExactCPIProblem, outcome: CPIOutcome[PolicyTable]) -> Guarantees:
    """Test each claim against the exact history."""
    epsilon, notes, feasible = outcome.final_epsilon, [], None
    near_greedy = not problem.constrained_updater and problem.is_near_greedy(outcome.policy, epsilon)
    if updater := problem.constrained_updater:
        feasible = updater.is_feasible(outcome.policy)  # each earlier policy passed the same verification
        notes.append("Within limits OPT need not be small; use the optimality bound instead.")
    elif not near_greedy and outcome.epsilon:
        notes.append("OPT is not below 2ε: the chooser was not ε-greedy, or an estimate was not within ε/3.")
    elif not near_greedy:
        notes.append("OPT is not below 2ε: the run ended early.")
    etas = np.array([record["eta"] for record in outcome.history])
    return Guarantees(
        improves=bool((etas[:-1] < etas[1:]).all()),
        few_updates=outcome.update_count <= loop.get_max_update_count(problem.reward_width, epsilon),
        near_greedy=near_greedy,
        feasible=feasible,
        probability=1.0,
        notes=tuple(notes),
    )


def _validate_update_budget(problem: ExactCPIProblem, policy: PolicyTable, epsilon: float) -> None:
    """Raise `BadInput` if rule="theorem" is predicted to exceed `DEFAULT_MAX_UPDATES`.

    𝔸 decays like the start policy's weight (1 − α)ⁿ, so it falls to 2ε/3 after about ln(3𝔸/(2ε))/α updates.
    """
    if (advantage := problem.compute_opt(policy)) >= epsilon:
        alpha = (1 - problem.discount) * (advantage - epsilon / 3) / (4 * problem.reward_width)
        if (update_count := math.log(1.5 * advantage / epsilon) / alpha) > DEFAULT_MAX_UPDATES:
            raise BadInput(
                f"rule='theorem' would need about {update_count:.1e} updates, each with α near "
                f"{alpha:.1e}. Use rule='fast', or set max_updates."
            )


def compute_optimality_bound(
    model: FiniteCMDP, restart_model: FiniteCMDP, policy: PolicyTable
) -> tuple[float | None, float | None]:
    """Bound the suboptimality of `policy` by η(π*) − η(π) ≤ OPT/(1 − γ)·‖d*/d‖∞.

    Rounding can make the computed right side too small, so it is raised to the proven difference.

    Args:
        model: Its start distribution defines η and d*, the state distribution of the optimal policy π*.
        restart_model: Its start distribution μ defines OPT and d.
        policy: π.

    Returns:
        The bound, and the distribution mismatch coefficient ‖d*/μ‖∞. Each is None if it is infinite.
    """
    problem = ExactCPIProblem(restart_model, limits={}, config=CPIConfig())
    optimum = solve(model)
    optimal_policy = model.validate_policy(optimum.policy)
    optimal_distribution = PolicyEvaluator(model, model.signals[:1])(optimal_policy).state_distribution
    support = optimal_distribution > MIN_VISIT_PROBABILITY

    def compute_max_ratio(distribution: Float[np.ndarray, " S"]) -> float | None:
        if not distribution[support].all():
            return None
        return float((optimal_distribution[support] / distribution[support]).max())

    ratio = compute_max_ratio(problem.evaluate_policy(policy).state_distribution)
    bound = ratio and max(
        problem.compute_opt(policy) / (1 - model.discount) * ratio,
        (1 - model.discount) * bound_suboptimality(model, optimum, policy),
    )
    return bound, compute_max_ratio(restart_model.start)
