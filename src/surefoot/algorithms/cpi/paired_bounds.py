"""Confidence bounds on the differences between two policies, from paired episodes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from surefoot.algorithms.cpi.criterion import Criterion
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.constraints.limit import Limits, get_constraints, get_signs
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certificate import Bounds, Certificate, Comparison, format_probability_bound
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import ControllerPolicy
from surefoot.policies.mixture import Mixture
from surefoot.statistics import capping, confidence_sequences
from surefoot.statistics.confidence_intervals import (
    Interval,
    compute_clopper_pearson_interval,
    compute_skew_corrected_t_interval,
)
from surefoot.statistics.estimators import compute_influence_values

#: A loss of this multiple of the largest one in a sample is not ruled out.
UNSEEN_LOSS_RATIO = 2.0


class PolicySamples(NamedTuple):
    policy: Mixture
    episodes: EpisodeStatistics
    pilot: EpisodeStatistics  # independent of `episodes`; the caps are chosen from it
    interim_alpha_fraction: float = 1.0  # of this sample size, among those that the test may stop at


class AlphaAllocation(NamedTuple):
    """The error probabilities of the bounds that an update can rely on. They sum to the test's alpha."""

    gain: float  # the lower bound on the difference in return
    feasibility: float  # the candidate's upper bounds on all costs
    recovery: float  # half for the current policy's lower bounds on all costs, half for their differences

    @staticmethod
    def divide(alpha: float, *, has_limits: bool, is_feasible: bool) -> AlphaAllocation:
        """`is_feasible` is whether the current policy is certified to meet the limits."""
        if not has_limits:
            return AlphaAllocation(gain=alpha, feasibility=0.0, recovery=0.0)
        if is_feasible:
            return AlphaAllocation(gain=alpha / 2, feasibility=alpha / 2, recovery=0.0)
        return AlphaAllocation(gain=alpha / 4, feasibility=alpha / 2, recovery=alpha / 4)


class DifferenceRange(NamedTuple):
    """A pair's difference is at least −`max_decrease`: always if `is_known`, and else as the pilot shows."""

    max_decrease: float
    is_known: bool

    @staticmethod
    def choose(
        known_width: float | None, first: Float[np.ndarray, " n"], second: Float[np.ndarray, " n"]
    ) -> DifferenceRange:
        """`first` and `second` are a pilot's values. Without any spread there is no range, so it is inf."""
        if known_width is not None:
            return DifferenceRange(known_width, is_known=True)
        differences = first - second
        min_cap = np.abs(differences).max() or np.ptp(first)
        cap = capping.choose_cap(-differences, 0.0, float(min_cap), capping.EPISODE_CAP_MARGIN)
        return DifferenceRange(cap or math.inf, is_known=False)

    def compute_lower_bound(
        self,
        differences: Float[np.ndarray, " n"],
        failed: Bool[np.ndarray, " n"],
        alpha: float,
        interim_alpha_fraction: float,
    ) -> float:
        """Bound the mean by betting. A pair in which the simulator failed counts as the worst case."""
        if math.isinf(cap := self.max_decrease):
            return -math.inf
        differences = np.where(failed, np.minimum(differences, -cap), differences)
        if self.is_known:
            return confidence_sequences.compute_lower_bound(differences, -cap, alpha)
        alpha *= 1 - capping.EXCEEDANCE_ALPHA_FRACTION
        ones = np.ones(len(differences), int)
        bound = -capping.compute_capped_upper_bound(
            -differences, ones, cap, 1, alpha, interim_alpha_fraction * alpha
        )
        # A heavy tail's mean lies beyond what a small pilot shows, so the bound must also hold for a cap that
        # follows the largest loss of the sample. Taking the smaller bound keeps the guarantee of the first.
        sample_cap = -UNSEEN_LOSS_RATIO * differences[~failed].min(initial=0)
        if sample_cap <= cap:
            return bound
        return min(bound, confidence_sequences.compute_lower_bound(differences, -sample_cap, alpha))


@dataclass(frozen=True)
class PairedEvaluator:
    """Turns the episodes of `PairedSampler` into certificates and comparisons.

    Attributes:
        simulator: Gives the ranges of the signals.
        criterion: Defines the return.
        limits: With their known ranges.
        delta: The run's error probability, of which each alpha is a part.
    """

    simulator: MeteredSimulator
    criterion: Criterion
    limits: Limits
    delta: float

    @property
    def known_widths(self) -> list[float | None]:
        """The width of the range of the return and of each limited quantity, or None if it is unknown."""
        reward_width = self.simulator.reward_width * self.criterion.max_total_weight
        return [
            reward_width if self.simulator.has_reward_range else None,
            *(
                1.0 if x.is_indicator else x.bounds and x.bounds[1] - x.bounds[0]
                for x in get_constraints(self.limits)
            ),
        ]

    def estimate_means(self, episodes: EpisodeStatistics) -> tuple[Float[np.ndarray, " K"], Interval]:
        """Return the mean of each column, and an interval for the return on which no guarantee relies."""
        completed = episodes if episodes.failed.all() else episodes.select(~episodes.failed)
        per_step = np.array([False, *(x.is_per_step for x in get_constraints(self.limits))])
        means = compute_influence_values(completed, per_step).mean(axis=0)
        if not self.simulator.has_reward_range:
            return means, compute_skew_corrected_t_interval(completed.values[:, 0], self.delta / 2)
        step_range = np.array([self.simulator.low[0], self.simulator.high[0]])
        ends = step_range * self.criterion.max_total_weight
        tails = step_range * self.criterion.get_tail_weight(self.criterion.step_discount)
        pessimistic, optimistic = (
            np.where(episodes.failed, end, episodes.values[:, 0] + tail * episodes.truncated)
            for end, tail in zip(ends, tails, strict=True)
        )
        lower = confidence_sequences.compute_lower_bound(pessimistic, ends[0], self.delta / 2)
        upper = confidence_sequences.compute_upper_bound(optimistic, ends[1], self.delta / 2)
        return means, Interval(lower, upper, "betting")

    def create_certifier(self, pilot: EpisodeStatistics, alpha: float) -> Certifier:
        """Call it before sampling: the caps cover the largest cost of one step so far."""
        simulator, constraints = self.simulator, get_constraints(self.limits)
        max_costs = (get_signs(self.limits) * [simulator.low[1:], simulator.high[1:]]).max(axis=0)
        steps_per_unit = [pilot.lengths.mean() if x.is_per_step else 1 for x in constraints]
        return Certifier(self.limits, 1 - self.delta, max_costs / steps_per_unit, alpha / self.delta)

    def certify(self, certifier: Certifier, samples: PolicySamples) -> Certificate:
        criterion = self.criterion
        data = EvaluationData(
            samples=samples.episodes,
            pilot=samples.pilot,
            is_continuing=False,
            max_episode_steps=criterion.max_rollout_steps,
            requirements=SamplingRequirements(),
        )
        certificate = certifier.certify(data, samples.interim_alpha_fraction)
        is_partial = samples.episodes.truncated.any() and not all(
            constraint.is_discounted for constraint in get_constraints(self.limits)
        )
        return dataclasses.replace(
            certificate,
            method=f"{certificate.method}; the return is the {criterion.description}",
            policy_sha256=unwrap_policy(samples.policy).sha256,
            task=self.simulator.env_spec.labels.task,
            deterministic=_is_deterministic(samples.policy),
            scope=f"the first {criterion.max_rollout_steps:,} steps after a reset" if is_partial else None,
        )

    def compare(
        self,
        first: PolicySamples,
        second: PolicySamples,
        certificates: tuple[Certificate, Certificate],
        alphas: AlphaAllocation,
    ) -> Comparison:
        """Bound the first policy's means less the second's, from as many pairs as `second` has episodes."""
        return_bounds, method = self._bound_difference(first, second, 0, alphas.gain)
        costs = {}
        for column, (name, limit) in enumerate(self.limits.items(), start=1):
            new, old = (certificate.costs[name] for certificate in certificates)
            costs[name] = add_bounds(new, negate_bounds(old))
            if not limit.constraint.is_per_step:  # a difference of two ratios is not a mean over pairs
                alpha = (alphas.recovery or alphas.gain) / (2 * len(self.limits))
                paired, _ = self._bound_difference(first, second, column, alpha)
                costs[name] = intersect_bounds(
                    negate_bounds(paired) if limit.at_least else paired, costs[name]
                )
        return Comparison.from_differences(*certificates, return_=return_bounds, costs=costs, method=method)

    def _bound_difference(
        self, first: PolicySamples, second: PolicySamples, column: int, alpha: float
    ) -> tuple[Bounds, str]:
        """Return two one-sided bounds on the difference in `column`, and a description of the lower one."""
        fraction, old = second.interim_alpha_fraction, second.episodes
        new = first.episodes.select(slice(len(old.lengths)))
        failed, differences = new.failed | old.failed, new.values[:, column] - old.values[:, column]
        pilots = first.pilot.values[:, column], second.pilot.values[:, column]
        # The rewards after a truncation are somewhere in their range.
        tail_weight = 0.0 if column else self.criterion.get_tail_weight(self.criterion.step_discount)
        low, high = tail_weight * self.simulator.low[0], tail_weight * self.simulator.high[0]
        pessimistic = differences + low * new.truncated - high * old.truncated
        optimistic = differences + high * new.truncated - low * old.truncated
        decrease = DifferenceRange.choose(self.known_widths[column], *pilots)
        increase = DifferenceRange.choose(self.known_widths[column], *pilots[::-1])
        interval = Interval(
            decrease.compute_lower_bound(pessimistic, failed, alpha, fraction),
            0.0 - increase.compute_lower_bound(-optimistic, failed, alpha, fraction),
            method=f"betting on {len(differences):,} paired episodes",
        )
        method = interval.method
        if not decrease.is_known and math.isfinite(decrease.max_decrease):
            exceedance = compute_clopper_pearson_interval(
                failed | (pessimistic < -decrease.max_decrease),
                fraction * alpha * capping.EXCEEDANCE_ALPHA_FRACTION,
            )
            method += (
                f", with the loss in one pair capped at {decrease.max_decrease:g} (exceeded with probability "
                f"at most {format_probability_bound(exceedance.upper)})"
            )
        return Bounds.from_interval(differences if failed.all() else differences[~failed], interval), method


def unwrap_policy(policy: Mixture) -> Policy:
    """Return the policy that a user gets: for Box actions, a lone network or controller is not a mixture."""
    if not policy.actions.is_continuous or len(policy.components) > 1 or policy.deterministic:
        return policy
    kind, content = policy.components[0]
    if kind == "function":
        return ControllerPolicy(policy.observations, policy.actions, content.function)
    return content if kind == "network" else policy


def _is_deterministic(policy: Mixture) -> bool:
    kind, content = policy.components[0]
    return policy.deterministic or (
        len(policy.components) == 1 and kind == "network" and content.deterministic
    )


def negate_bounds(bounds: Bounds) -> Bounds:
    lower, upper = (None if end is None else -end for end in (bounds.upper, bounds.lower))
    return Bounds(-bounds.mean, lower, upper)


def add_bounds(first: Bounds, second: Bounds) -> Bounds:
    pairs = (first.lower, second.lower), (first.upper, second.upper)
    lower, upper = (None if x is None or y is None else x + y for x, y in pairs)
    return Bounds(first.mean + second.mean, lower, upper)


def intersect_bounds(first: Bounds, second: Bounds) -> Bounds:
    """Return the tighter bound on each side, and the mean of `first`, clipped to them."""
    lower = max((x.lower for x in (first, second) if x.lower is not None), default=-math.inf)
    upper = min((x.upper for x in (first, second) if x.upper is not None), default=math.inf)
    return Bounds.from_interval(np.clip([first.mean], lower, upper), Interval(lower, upper, ""))


def chain_comparisons(comparisons: list[Comparison]) -> Comparison:
    """Compare the last update's policy with the first one's predecessor, by adding the differences."""
    total = comparisons[0]
    for later in comparisons[1:]:
        total = Comparison.from_differences(
            later.first,
            total.second,
            return_=add_bounds(total.return_, later.return_),
            costs={name: add_bounds(bounds, later.costs[name]) for name, bounds in total.costs.items()},
            method=f"the sum of the bounds of {len(comparisons)} updates",
        )
    return total
