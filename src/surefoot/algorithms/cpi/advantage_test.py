"""The parts of Theorem 4.4 that need samples: estimates of the policy advantage, and the bound on OPT."""

import math

import numpy as np

from surefoot.algorithms.cpi import estimators, loop
from surefoot.algorithms.cpi.chooser import is_tabular
from surefoot.algorithms.cpi.loop import AdvantageEstimator, BudgetExhausted, CPIConfig
from surefoot.algorithms.cpi.restart_sampler import RestartSampler
from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.validation import validate_value
from surefoot.policies.mixture import Mixture

#: The most rollouts for the bound on OPT that follows rule="theorem".
MAX_OPT_SAMPLE_COUNT = 2**20
#: The relative growth of an observed range that invalidates the updates which assumed it.
RANGE_GROWTH_TOLERANCE = 0.05


class AdvantageTest:
    """For a discounted criterion and discrete actions.

    Args:
        sampler: Draws the rollouts.
        baseline: The chooser's estimate of V.
        config: The run's settings.
        estimator: The user's replacement for the sampled estimate of 𝔸.
    """

    def __init__(
        self,
        sampler: RestartSampler,
        baseline: estimators.Baseline,
        config: CPIConfig,
        estimator: AdvantageEstimator[Mixture] | None,
    ) -> None:
        self.sampler, self._baseline, self._config, self.estimator = sampler, baseline, config, estimator
        self._simulator = sampler.simulator
        self._opt_bound: tuple[Mixture, float] | None = None  # a policy and its upper bound on OPT
        self._assumed_range: tuple[float, float] | None = None  # of rewards, at the first theorem update

    @property
    def is_range_valid(self) -> bool:
        """Whether every observed reward is within the range that the theorem's updates assumed."""
        return self._assumed_range is None or np.allclose(
            self._assumed_range, self._reward_range, rtol=RANGE_GROWTH_TOLERANCE, atol=0
        )

    def record_assumed_range(self) -> None:
        self._assumed_range = self._assumed_range or self._reward_range

    def can_bound_opt(self, policy: Mixture) -> bool:
        return is_tabular(policy)

    def estimate_advantage(
        self, policy: Mixture, candidate: Mixture, epsilon: float, initial_epsilon: float
    ) -> float:
        """Return 𝔸 within ε/3, from the theorem's number of samples."""
        if self.estimator:
            return validate_value("the estimate", self.estimator(policy, candidate), float)
        sample_count = self._get_theorem_sample_count(policy, epsilon, initial_epsilon)
        self._simulator.require_samples(sample_count)
        return estimators.estimate_advantage(
            self.sampler, policy, candidate, epsilon=epsilon, sample_count=sample_count
        )

    def bound_advantage(
        self, policy: Mixture, candidate: Mixture, epsilon: float, sample_count: int, delta: float
    ) -> estimators.AdvantageBounds:
        if self.estimator:
            mean = self.estimate_advantage(policy, candidate, epsilon, epsilon)
            return estimators.AdvantageBounds(mean, mean - epsilon / 3, mean + epsilon / 3)
        return estimators.compute_advantage_bounds(
            self.sampler,
            policy,
            candidate,
            self._baseline,
            epsilon=epsilon,
            sample_count=sample_count,
            delta=delta,
        )

    def bound_opt(self, policy: Mixture, epsilon: float, sample_count: int, delta: float) -> float:
        """Return the least upper bound on the OPT of `policy` so far, after computing a new one."""
        bound = estimators.compute_opt_upper_bound(
            self.sampler, policy, self._baseline, epsilon=epsilon, sample_count=sample_count, delta=delta
        )
        self._opt_bound = policy, min(bound, self._get_opt_bound(policy))
        return self._opt_bound[1]

    def certify_near_greedy(self, policy: Mixture, epsilon: float, initial_epsilon: float) -> bool:
        """Return whether OPT < 2ε is certified. After rule="theorem" this spends one more iteration's δ."""
        if not self._simulator.reward_width:
            return False
        if self._config.rule == "theorem" and is_tabular(policy):
            count = min(
                self._get_theorem_sample_count(policy, epsilon, initial_epsilon), MAX_OPT_SAMPLE_COUNT
            )
            try:
                self.bound_opt(policy, epsilon, count, self._get_iteration_delta(epsilon, initial_epsilon))
            except BudgetExhausted, RunFailed:
                return False
        return self._get_opt_bound(policy) < 2 * epsilon

    def validate_sample_budget(self, policy: Mixture, initial_epsilon: float) -> None:
        """Raise `BadInput` if the budget is too small for a single stopping test."""
        config, epsilon, reward_width = (
            self._config,
            self._config.epsilon or initial_epsilon,
            self._reward_width,
        )
        available = min(self._simulator.max_samples + 1, self._simulator.max_steps)
        if self.estimator:
            return
        if config.rule == "theorem":
            required = self._get_theorem_sample_count(policy, epsilon, initial_epsilon)
            if config.max_samples is None:
                available *= 1 - self.sampler.discount  # the mean roll-in is 1/(1 − γ) steps
            if required > available:
                iteration_count = loop.get_max_update_count(reward_width, epsilon) + 1
                raise BadInput(
                    f"At ε = {epsilon:.3g}, rule='theorem' needs {required:,} samples for each of up to "
                    f"{iteration_count:,} iterations, and the budget allows about {int(available):,} in "
                    "total. Use rule='fast', a larger epsilon or a larger max_samples."
                )
        elif config.epsilon and config.max_samples is None and config.max_steps is None:
            # Fewer samples miss an outcome of probability ε/R with probability above δ.
            required = math.ceil(min(reward_width / epsilon, 1e300) * math.log(1 / config.delta))
            if required > available:
                raise BadInput(
                    f"Certifying an advantage below ε = {epsilon:.3g} needs more than {required:,} samples. "
                    "Increase or omit epsilon, or set max_samples to run until that budget is spent."
                )

    @property
    def _reward_width(self) -> float:
        return self._simulator.reward_width or 1.0

    @property
    def _reward_range(self) -> tuple[float, float]:
        return self._simulator.low[0], self._simulator.high[0]

    def _get_opt_bound(self, policy: Mixture) -> float:
        return self._opt_bound[1] if self._opt_bound and self._opt_bound[0] is policy else math.inf

    def _get_theorem_sample_count(self, policy: Mixture, epsilon: float, initial_epsilon: float) -> int:
        delta = self._get_iteration_delta(epsilon, initial_epsilon)
        return estimators.get_hoeffding_sample_count(policy.noise_size, self._reward_width, epsilon, delta)

    def _get_iteration_delta(self, epsilon: float, initial_epsilon: float) -> float:
        """Return δ/(N + 1), for N = ⌊72R²/ε²⌋ updates.

        Under the default schedule, each ε has the fraction ε/(4·ε₀) of δ. As ε halves, these sum to ½.
        """
        fraction = 1.0 if self._config.epsilon else min(epsilon / initial_epsilon, 1) / 4
        return fraction * self._config.delta / (loop.get_max_update_count(self._reward_width, epsilon) + 1)
