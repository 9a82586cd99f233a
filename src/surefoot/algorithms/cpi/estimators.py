"""Estimators of the policy advantage 𝔸, and an upper confidence bound on OPT.

Each sample is a state s ∼ d, an action a from a proposal distribution q(·|s), and a rollout Q̂ of π from
there. For any baseline b, the importance-weighted sample

    x = (π′ − π)(a|s)/q(a|s)·(Q̂ − b(s))

has the mean 𝔸, up to a bias of γᵀR from truncating the rollout at T steps. A rollout in which the simulator
failed counts as the worst case of each bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from surefoot.algorithms.cpi.loop import MAX_RANGE_TO_EPSILON_RATIO
from surefoot.algorithms.cpi.restart_sampler import RestartSampler, Rollouts
from surefoot.policies.mixture import Mixture, MixtureInputs
from surefoot.statistics import confidence_sequences

#: From packed observations to estimates of V, or to None for the middle of the reward range.
type Baseline = Callable[[Shaped[np.ndarray, "N D"]], Float[np.ndarray, " N"] | None]

#: The number of rollouts that `estimate_advantage` holds in memory at once.
MAX_CHUNK_SIZE = 2**18
#: The bound on OPT is found by geometric bisection, between this fraction of R and R.
MIN_OPT_FRACTION, BISECTION_STEP_COUNT = 1e-9, 9
#: Replaces a log growth of −∞, so that differences of log growths are defined.
MIN_LOG_GROWTH = -1e9


class AdvantageBounds(NamedTuple):
    mean: float
    lower: float
    upper: float


class _WeightedRollouts(NamedTuple):
    weights: Float[np.ndarray, " N"]  # (π′ − π)/q, or 0 if the episode ended before the state was reached
    rollouts: Rollouts
    obs: Shaped[np.ndarray, "N D"]


def get_hoeffding_sample_count(action_count: int, reward_width: float, epsilon: float, delta: float) -> int:
    """Return k = ⌈72·A²R²/ε²·ln(2/δ)⌉.

    By Hoeffding's inequality, the mean of k samples in ±A·R is within ε/6 with probability 1 − δ.
    """
    ratio = min(action_count * reward_width / epsilon, MAX_RANGE_TO_EPSILON_RATIO)
    return math.ceil(72 * ratio**2 * math.log(2 / delta))


def estimate_advantage(
    sampler: RestartSampler, policy: Mixture, candidate: Mixture, *, epsilon: float, sample_count: int
) -> float:
    """Return Kakade and Langford's estimate of 𝔸: the mean of x, with q uniform and b the lowest reward.

    A failed rollout counts as −A·R, the lowest possible sample.
    """
    horizon, min_reward, total = _get_horizon(sampler, epsilon), sampler.simulator.low[0], 0.0
    for start in range(0, sample_count, MAX_CHUNK_SIZE):
        chunk_size = min(sample_count - start, MAX_CHUNK_SIZE)
        weights, rollouts, _ = _sample_weighted_rollouts(
            sampler, policy, candidate, chunk_size, horizon, is_uniform=True
        )
        min_sample = -policy.noise_size * sampler.simulator.reward_width
        total += np.where(rollouts.failed, min_sample, weights * (rollouts.returns[:, 0] - min_reward)).sum()
    return float(total / sample_count)


def compute_advantage_bounds(
    sampler: RestartSampler,
    policy: Mixture,
    candidate: Mixture,
    baseline: Baseline,
    *,
    epsilon: float,
    sample_count: int,
    delta: float,
) -> AdvantageBounds:
    """Bound 𝔸 by betting, with q ∝ |π′ − π|, so that x is within ±2R for any number of actions.

    Args:
        sampler: Draws the rollouts.
        policy: π.
        candidate: π′.
        baseline: b, which must be fitted on other data.
        epsilon: Rollouts are truncated where the bias is at most ε/6. The bounds include that bias.
        sample_count: The number of rollouts.
        delta: The probability that either bound is wrong.
    """
    horizon = _get_horizon(sampler, epsilon)
    weights, rollouts, obs = _sample_weighted_rollouts(
        sampler, policy, candidate, sample_count, horizon, is_uniform=False
    )
    low, high = sampler.simulator.low[0], sampler.simulator.high[0]
    samples = weights * (rollouts.returns[:, 0] - _clip_baseline(baseline(obs), low, high))
    max_sample = 2 * (high - low)
    lower = confidence_sequences.compute_lower_bound(
        np.where(rollouts.failed, -max_sample, samples), -max_sample, delta / 2
    )
    upper = confidence_sequences.compute_upper_bound(
        np.where(rollouts.failed, max_sample, samples), max_sample, delta / 2
    )
    bias = sampler.discount**horizon * (high - low)
    return AdvantageBounds(mean=float(samples.mean()), lower=float(lower - bias), upper=float(upper + bias))


def compute_opt_upper_bound(
    sampler: RestartSampler,
    policy: Mixture,
    baseline: Baseline,
    *,
    epsilon: float,
    sample_count: int,
    delta: float,
) -> float:
    """Return an upper confidence bound on OPT for discrete observations, independent of the chooser.

    The maximising π′ is one fixed deterministic policy, so one betting test of 𝔸(π′) ≥ m suffices, with no
    union bound. π′ is unknown, so the test uses the minimum wealth over all policies. Wealth is a product
    over states, so that minimum is taken per state. q is uniform over the valid actions.

    The arguments are those of `compute_advantage_bounds`.
    """
    horizon, action_count, spec = _get_horizon(sampler, epsilon), policy.noise_size, policy.observations
    obs, policy_probabilities = spec.zeros(sample_count), np.zeros((sample_count, action_count))
    masks = np.ones((sample_count, action_count), bool)

    def propose_uniformly(
        inputs: MixtureInputs, probabilities: Float[np.ndarray, "N A"], indices: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, "N A"]:
        obs[indices], masks[indices] = inputs.obs, policy.get_joint_action_mask(inputs)
        policy_probabilities[indices] = probabilities
        return masks[indices] / masks[indices].sum(axis=1, keepdims=True)

    rollouts = sampler.sample_rollouts(policy, sample_count, horizon, action_proposal=propose_uniformly)
    low, high = sampler.simulator.low[0], sampler.simulator.high[0]
    is_usable = (rollouts.actions >= 0) & ~rollouts.failed
    obs, masks, actions = obs[is_usable], masks[is_usable], rollouts.actions[is_usable]
    failure_count = int(rollouts.failed.sum())
    ended_count = sample_count - len(actions) - failure_count
    scaled_returns = masks.sum(axis=1) * (
        rollouts.returns[is_usable, 0] - _clip_baseline(baseline(obs), low, high)
    )
    # x for a π′ that does not select the sampled action, and for one that does.
    unselected_samples = -scaled_returns * policy_probabilities[is_usable, actions]
    selected_samples, max_sample = scaled_returns + unselected_samples, action_count * (high - low)
    visited_states, states = np.unique(spec.get_state_indices(obs), return_inverse=True)
    state_masks = np.zeros((len(visited_states), action_count), bool)
    np.logical_or.at(state_masks, states, masks)

    def is_rejected(mean: float) -> bool:
        """Test the hypothesis that some π′ has 𝔸 ≥ `mean`."""

        def compute_log_growth(samples: Float[np.ndarray, " N"], bet: float) -> Float[np.ndarray, " N"]:
            ratios = np.maximum(max_sample - samples, 0) / (max_sample - mean)
            return np.maximum(confidence_sequences.compute_log_growth(ratios, bet), MIN_LOG_GROWTH)

        log_wealths = []
        for bet in confidence_sequences.BETS:
            unselected = compute_log_growth(unselected_samples, bet)
            differences = compute_log_growth(selected_samples, bet) - unselected
            changes = np.bincount(states * action_count + actions, differences, state_masks.size)
            min_change = np.where(state_masks, changes.reshape(state_masks.shape), np.inf).min(axis=1).sum()
            ended, failed = compute_log_growth(np.array([0, max_sample]), bet)
            log_wealths.append(unselected.sum() + min_change + (ended_count * ended + failure_count * failed))
        return confidence_sequences.compute_log_wealth(np.array(log_wealths)) >= -math.log(delta)

    lower, upper = MIN_OPT_FRACTION * (high - low), (high - low) * (1 - MIN_OPT_FRACTION)
    for _ in range(BISECTION_STEP_COUNT):
        middle = math.sqrt(lower * upper)
        lower, upper = (lower, middle) if middle and is_rejected(middle) else (middle, upper)
    return float(upper + sampler.discount**horizon * (high - low))


def _clip_baseline(
    values: Float[np.ndarray, " N"] | None, low: float, high: float
) -> Float[np.ndarray, " N"] | float:
    return (low + high) / 2 if values is None else np.clip(values, low, high)


def _get_horizon(sampler: RestartSampler, epsilon: float) -> int:
    """Return T = ⌈ln(6R/ε)/ln(1/γ)⌉, for a truncation bias of at most ε/6, and at most R/2."""
    return sampler.get_horizon(epsilon / max(6 * sampler.simulator.reward_width, 2 * epsilon))


def _sample_weighted_rollouts(
    sampler: RestartSampler,
    policy: Mixture,
    candidate: Mixture,
    count: int,
    horizon: int,
    *,
    is_uniform: bool,
) -> _WeightedRollouts:
    """q is uniform over the valid actions if `is_uniform`, and otherwise proportional to |π′ − π|."""
    weights, obs = np.zeros((count, policy.noise_size)), policy.observations.zeros(count)

    def propose_actions(
        inputs: MixtureInputs, probabilities: Float[np.ndarray, "N A"], indices: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, "N A"]:
        difference = candidate.compute_probabilities(inputs) - probabilities
        proposal = policy.get_joint_action_mask(inputs) if is_uniform else np.abs(difference)
        proposal = np.where(proposal.any(axis=1, keepdims=True), proposal, probabilities)
        proposal = proposal / proposal.sum(axis=1, keepdims=True)
        weights[indices], obs[indices] = difference / np.where(proposal > 0, proposal, np.inf), inputs.obs
        return proposal

    rollouts = sampler.sample_rollouts(
        policy, count, horizon, action_proposal=propose_actions, candidate=candidate
    )
    return _WeightedRollouts(weights[np.arange(count), rollouts.actions], rollouts, obs)
