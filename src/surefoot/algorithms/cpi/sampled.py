"""CPI from a simulator. A chooser proposes candidates, and paired episodes test them."""

import math

import numpy as np
from jaxtyping import Float

from surefoot.algorithms.cpi import loop
from surefoot.algorithms.cpi.acceptance import MIN_PILOT_COUNT, Round, UpdateSearch
from surefoot.algorithms.cpi.advantage_test import AdvantageTest
from surefoot.algorithms.cpi.chooser import Chooser, CostTargets
from surefoot.algorithms.cpi.loop import BudgetExhausted, CPIConfig, CPIUpdate
from surefoot.algorithms.cpi.power import PairedEstimate
from surefoot.algorithms.cpi.result import PolicyMetrics
from surefoot.constraints.limit import from_upper_form, get_limit_values
from surefoot.policies.mixture import Component, Mixture

#: The first round has this many steps, or the run's steps divided by the second number if that is fewer.
INITIAL_ROUND_STEPS, INITIAL_ROUND_BUDGET_DIVISOR = 100_000, 20
#: A round takes all the remaining steps if they do not cover it and one of twice its size.
MIN_REMAINING_ROUND_RATIO = 3
#: The fraction of the run's steps that is reserved for the comparison with the start policy.
FINAL_BUDGET_FRACTION = 0.04
#: A test's fraction of the remaining δ is this times its fraction of the remaining evaluation steps.
MAX_DELTA_FRACTION = 0.7
#: The fraction of a round's evaluation steps that the test of the policy advantage takes, if there is one.
ADVANTAGE_TEST_FRACTION = 0.5
#: A capped bound cannot see a loss that is rarer than its pairs, so it accepts only on this fraction of the
#: run's steps, or on the second number of steps if that is fewer.
MIN_CAPPED_TEST_FRACTION, SUFFICIENT_CAPPED_TEST_STEPS = 0.1, 100_000
#: A gradually improving chooser gets this fraction of its steps before a recovery may lower the return.
MIN_RECOVERY_PROGRESS = 0.3
#: The chooser's cost targets are below the limits by this many predicted half-widths.
COST_MARGIN_HALF_WIDTHS = 1.5
#: A remaining gain is negligible below this fraction of both |η| and the gain so far.
NEGLIGIBLE_GAIN_FRACTION = 0.02


class SampledCPIProblem:
    """A `CPIProblem` for a simulator.

    The fast rule works in rounds, and doubles the round's steps after one without an update. In each:

    1. The chooser collects data and proposes candidates.
    2. `search` tests the most promising mixture against the current policy.
    3. If that gives no update, `advantage_test` bounds 𝔸, for the theorem's step or its stopping test.

    Args:
        search: Finds and certifies updates.
        chooser: Proposes the candidates.
        advantage_test: None unless the run needs it. It takes a discounted return and discrete actions.
        config: The run's settings.
        planned_steps: The steps over which the rounds are scheduled.
    """

    def __init__(
        self,
        search: UpdateSearch,
        chooser: Chooser,
        advantage_test: AdvantageTest | None,
        config: CPIConfig,
        planned_steps: int,
    ) -> None:
        self.search, self._chooser, self.advantage_test, self.config = search, chooser, advantage_test, config
        self.simulator, self.criterion = search.sampler.simulator, search.sampler.criterion
        self.limits, self.state, self.planned_steps = search.sampler.limits, search.state, planned_steps
        self.discount, self.min_epsilon = self.criterion.planning_discount, 0.0
        self._stopping_threshold = math.inf  # the current policy passes the stopping test at any larger ε
        self._is_finished = False  # whether the last round ended without an update
        self._initial_eta: float | None = None
        self.latest_estimates: tuple[float | None, dict[str, float]] = None, {}  # the value and the costs

    @property
    def reward_width(self) -> float:
        return self.simulator.reward_width or 1.0

    @property
    def initial_epsilon(self) -> float:
        return self.reward_width / self.criterion.horizon

    def choose_candidate(self, policy: Mixture, epsilon: float) -> Mixture:
        assert self.advantage_test
        simulator, counters = self.simulator, self.state.counters
        self._fit_chooser(policy, counters.round_steps)
        while not simulator.reward_width:  # the estimator needs a range
            counters.round_steps *= 2
            self._fit_chooser(policy, counters.round_steps)
            uniform = policy.with_component(Component("uniform"))
            self.advantage_test.sampler.collect_transitions(uniform, counters.round_steps)
        self.advantage_test.record_assumed_range()
        no_targets = CostTargets(np.zeros(0), np.zeros(0), np.zeros(0, bool))
        return next(iter(self._chooser.propose_candidates(policy, no_targets).values()))

    def estimate_advantage(self, policy: Mixture, candidate: Mixture, epsilon: float) -> float:
        assert self.advantage_test
        return self.advantage_test.estimate_advantage(policy, candidate, epsilon, self.initial_epsilon)

    def mix_policies(self, policy: Mixture, candidate: Mixture, alpha: float) -> Mixture:
        return policy.mix_with(candidate, alpha, self.simulator.env_spec.uses_masks)

    def compute_fast_update(self, policy: Mixture, epsilon: float) -> CPIUpdate[Mixture] | None:
        counters = self.state.counters
        while epsilon <= self._stopping_threshold:
            if self.config.epsilon is None and self._is_remaining_gain_negligible(policy):
                raise loop.RemainingGainNegligible
            if self._is_finished:
                raise BudgetExhausted
            unscheduled_steps = max(self.planned_steps - counters.scheduled_steps, 0)
            is_last = unscheduled_steps < MIN_REMAINING_ROUND_RATIO * counters.round_steps
            round_steps = unscheduled_steps if is_last else counters.round_steps
            if round_steps:
                self._fit_chooser(policy, round_steps)
            counters.scheduled_steps += round_steps
            if update := self._run_round(policy, epsilon, round_steps):
                self._stopping_threshold = math.inf
                return update
            self._is_finished = is_last
            counters.round_steps *= 1 if is_last else 2
            self.state.save()
        return None

    def compute_metrics(self, policy: Mixture) -> PolicyMetrics:
        simulator, horizon = self.simulator, self.criterion.horizon
        metrics: PolicyMetrics = {"eta": None, "costs": {}}
        try:
            episodes = self.search.get_samples(policy)
        except BudgetExhausted:
            return metrics | {"samples": simulator.sample_count, "steps": simulator.step_count}
        means, interval = self.search.evaluator.estimate_means(episodes)
        costs = dict(zip(self.limits, from_upper_form(self.limits, means[1:]).tolist(), strict=True))
        self.latest_estimates = float(means[0]), costs
        return {
            "eta": float(means[0] / horizon),
            "eta_lower": interval.lower / horizon if math.isfinite(interval.lower) else None,
            "eta_upper": interval.upper / horizon if math.isfinite(interval.upper) else None,
            "costs": costs,
            "samples": simulator.sample_count,
            "steps": simulator.step_count,
        }

    def stop_sampling(self) -> None:
        self.simulator.stop()

    def _fit_chooser(self, policy: Mixture, round_steps: int) -> None:
        simulator, initial_step_count = self.simulator, self.simulator.step_count
        if simulator.has_reward_range and not (simulator.reward_width or self.limits):
            raise loop.RemainingGainNegligible
        simulator.require_samples(MIN_PILOT_COUNT)
        self._chooser.collect_and_fit(policy, math.ceil(self._chooser.budget_fraction * round_steps))
        self.state.counters.chooser_steps += simulator.step_count - initial_step_count

    def _run_round(self, policy: Mixture, epsilon: float, round_steps: int) -> CPIUpdate[Mixture] | None:
        if not self._chooser.has_candidates:
            return None
        round_ = self._plan_evaluation(epsilon, round_steps)
        episodes = self.search.get_samples(policy)
        mean_length = float(episodes.lengths.mean())
        estimate = PairedEstimate.create(self.search.evaluator, episodes, episodes)
        margins = np.zeros(0)
        if self.limits:
            pair_count = max(round_.get_affordable_count(2 * mean_length, 2), 1)
            alpha = self.search.plan_alphas(round_).feasibility
            margins = COST_MARGIN_HALF_WIDTHS * estimate.predict_cost_half_widths(pair_count, alpha)
        targets = CostTargets.create(
            self.limits,
            get_limit_values(self.limits) - margins,
            estimate.new.mean,
            mean_length=mean_length,
            is_reward_discounted=self.criterion.discount is not None,
        )
        candidates = self._chooser.propose_candidates(policy, targets)
        if accepted := self.search.find_update(policy, candidates, round_):
            gain = accepted.comparison.return_.lower
            return CPIUpdate(
                accepted.policy,
                accepted.kind,
                alpha=accepted.mixture_weight,
                gain=gain and gain / self.criterion.horizon,
                advantage=None,
                comparison=accepted.comparison,
            )
        if not (self.advantage_test and self.simulator.reward_width and candidates):
            return None
        return self._test_advantage(policy, next(iter(candidates.values())), epsilon, round_, margins)

    def _plan_evaluation(self, epsilon: float, round_steps: int) -> Round:
        """Give this round its proportional part of the steps that the chooser will not need."""
        simulator, scheduled_steps = self.simulator, self.state.counters.scheduled_steps
        later_steps = max(self.planned_steps - scheduled_steps, 0)
        fraction = round_steps / (round_steps + later_steps) if later_steps else 1.0
        fraction *= ADVANTAGE_TEST_FRACTION if self.advantage_test else 1
        reserve = FINAL_BUDGET_FRACTION * self.planned_steps + self._chooser.budget_fraction * later_steps
        steps = fraction * max(simulator.remaining_steps - reserve, 0)
        min_test_steps = min(MIN_CAPPED_TEST_FRACTION * self.planned_steps, SUFFICIENT_CAPPED_TEST_STEPS)
        is_early = scheduled_steps < MIN_RECOVERY_PROGRESS * self.planned_steps
        return Round(
            steps=steps,
            samples=fraction * (1 - FINAL_BUDGET_FRACTION) * simulator.remaining_samples,
            delta_fraction=MAX_DELTA_FRACTION * fraction,
            min_test_steps=min_test_steps if None in self.search.evaluator.known_widths else 0,
            min_gain=loop.get_min_gain(self.reward_width, epsilon) * self.criterion.horizon,
            may_lose_return=not (self._chooser.improves_gradually and is_early),
            is_last=not later_steps,
        )

    def _test_advantage(
        self,
        policy: Mixture,
        candidate: Mixture,
        epsilon: float,
        round_: Round,
        cost_margins: Float[np.ndarray, " C"],
    ) -> CPIUpdate[Mixture] | None:
        """Return the update of Theorem 4.4 if 𝔸 ≥ ε/3 is certified. Otherwise set the stopping threshold."""
        test, simulator = self.advantage_test, self.simulator
        assert test
        # The state is sampled by a roll-in, so a sample is up to two rollouts long.
        count = round_.get_affordable_count(2 * self.search.get_samples(policy).lengths.mean())
        if count < MIN_PILOT_COUNT:
            return None
        if has_opt_bound := test.can_bound_opt(policy) and not self.limits:
            delta = self.state.spend_delta(round_.delta_fraction)
            self._stopping_threshold = test.bound_opt(policy, epsilon, count, delta) / 2
            if epsilon > self._stopping_threshold:
                return None
            count //= 2
        delta = self.state.spend_delta(round_.delta_fraction / 2)
        mean, lower, upper = test.bound_advantage(policy, candidate, epsilon, count, delta)
        if self.limits:
            # Wide margins restrict the candidate, so its small 𝔸 does not show that the limits bind.
            cost_widths = np.maximum(simulator.high - simulator.low, 1e-300)[1:] * self.criterion.horizon
            self._stopping_threshold = max(upper, self.reward_width * (cost_margins / cost_widths).max())
            if not self.search.is_estimated_feasible(policy):
                self._stopping_threshold = math.inf
        elif lower >= epsilon / 3:
            test.record_assumed_range()
            self.state.counters.round_steps *= 2  # so that a large update is certified eventually
            return loop.compute_theorem_update(self, policy, candidate, mean, lower_bound=lower)
        elif not (has_opt_bound and self._chooser.converges_to_greedy):
            # A candidate with a negative 𝔸 must not pass the test at an ε below the interval's half-width.
            self._stopping_threshold = min(self._stopping_threshold, max(upper, upper - mean))
        return None

    def _is_remaining_gain_negligible(self, policy: Mixture) -> bool:
        """Return whether η is within a tolerance of the top reward. No guarantee relies on this test."""
        metrics = self.compute_metrics(policy)
        if (eta := metrics["eta"]) is None:
            raise BudgetExhausted
        self._initial_eta = eta if self._initial_eta is None else self._initial_eta
        if (lower := metrics["eta_lower"]) is None or (self.limits and not self.state.is_feasible):
            return False
        max_eta = self.simulator.high[0] * self.criterion.max_total_weight / self.criterion.horizon
        return max_eta - lower < NEGLIGIBLE_GAIN_FRACTION * min(abs(eta), eta - self._initial_eta)


def get_initial_round_steps(planned_steps: int) -> int:
    return max(min(INITIAL_ROUND_STEPS, planned_steps // INITIAL_ROUND_BUDGET_DIVISOR), 1)
