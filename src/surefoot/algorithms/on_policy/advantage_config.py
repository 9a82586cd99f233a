"""The discounts and boundary conditions under which each signal's advantages are estimated.

With the score function ψ = ∇log π(a|s), the mean episode length ℓ, and Ê the mean over a batch's steps, the
policy gradient of each kind of limit is, in the limit's own units:

    episode, probability   ℓ·Ê[ψ·A]        A ends with the episode
    discounted             ℓ·Ê[γᵗ·ψ·A]     A is discounted by the run's γ
    step                   Ê[ψ·A]          A is the differential advantage, of the cost minus its mean
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from surefoot.algorithms.base import EpisodeLengthStatistics, PerLimit
from surefoot.algorithms.defaults import LONG_EPISODE_STEPS
from surefoot.constraints.limit import Limits, get_constraints, get_exceedance_thresholds
from surefoot.core.config import DEFAULT_DISCOUNT, AlgorithmConfig
from surefoot.core.trajectory import Array
from surefoot.jax_utils.arrays import get_array_module


class AdvantageConfig(NamedTuple):
    """Each array has one entry for the reward and then one for each limit."""

    discounts: Float[Array, " K"]  # γ of the critic and of the advantages
    lambdas: Float[Array, " K"]  # λ of GAE
    bootstraps: Bool[Array, " K"]  # whether the value is bootstrapped at a truncation
    may_bootstrap: Bool[Array, " K"]  # whether it is bootstrapped too if the truncating step is a typical one
    is_differential: Bool[Array, " K"]  # whether the batch's mean is subtracted from each signal
    step_discounts: Float[Array, " K"]  # step t of an episode has this weight to the power t
    thresholds: Float[Array, " K"]  # the episode total above which an indicator is 1
    horizon: Float[Array, ""]  # the maximum episode length, or 0 for a continuing task
    time_feature_weight: Float[Array, ""]  # from 0 to 1, the scale of the critic's time features


def build_advantage_config(
    config: AlgorithmConfig,
    limits: Limits,
    episode_lengths: EpisodeLengthStatistics,
    *,
    is_continuing: bool,
    relative_violations: PerLimit | float = 0.0,
) -> AdvantageConfig:
    """Choose each signal's discount from the episode lengths, unless `config.discount` fixes it.

    Discounting an undiscounted total trades bias for variance, which only long episodes need:

        1 − γ = 0.01·min(mean length / LONG_EPISODE_STEPS, 1)²

    A plant whose episodes are truncated runs on without a goal to reach, so the reward's 1 − γ is at least
    0.01·(truncated fraction). A certificate scores an episode up to its truncation, so only the reward of a
    continuing task is always bootstrapped there. See `advantages.select_bootstraps` for long episodes.

    A cost that occurs once in nearly every episode, such as a crash, has no undiscounted gradient, as
    postponing it leaves the total unchanged. So a cost's 1 − γ is at least u·s/(1 + mean length). u is its
    entry of `relative_violations`, from 0 to 1. s is 1 for a probability, and otherwise the fraction of
    episodes that end before the time limit.
    """
    xp, constraints = get_array_module(episode_lengths), get_constraints(limits)
    mean_length, has_episodes = episode_lengths.mean_length, episode_lengths.max_length > 0
    is_reward = np.arange(1 + len(limits)) == 0
    length_factor = xp.where(has_episodes, xp.minimum(mean_length / LONG_EPISODE_STEPS, 1) ** 2, 1)
    discount_rate = 1 - max(config.limit_discount, DEFAULT_DISCOUNT)
    step_discounts = np.array([1.0, *(x.get_step_discount(config.limit_discount) for x in constraints)])
    is_indicator = np.array([x.is_indicator for x in constraints], bool)
    is_discounted = np.array([x.is_discounted for x in constraints], bool)
    can_saturate = has_episodes * xp.maximum(is_indicator, 1 - episode_lengths.time_limit_fraction)
    rates = xp.maximum(discount_rate * length_factor, relative_violations * can_saturate / (1 + mean_length))
    discounts = xp.append(
        config.discount or 1 - discount_rate * xp.maximum(length_factor, episode_lengths.truncated_fraction),
        xp.where(is_discounted, step_discounts[1:], 1 - rates),
    )
    return AdvantageConfig(
        discounts=discounts.astype(np.float32),
        lambdas=np.where(is_reward, config.gae_lambda, config.cost_lambda).astype(np.float32),
        bootstraps=is_reward & is_continuing,
        may_bootstrap=is_reward & (mean_length > LONG_EPISODE_STEPS),
        is_differential=np.array([False, *(x.is_per_step for x in constraints)]),
        step_discounts=step_discounts.astype(np.float32),
        thresholds=get_exceedance_thresholds(limits).astype(np.float32),
        horizon=xp.asarray(episode_lengths.max_length, np.float32),
        time_feature_weight=xp.asarray(episode_lengths.time_limit_fraction, np.float32),
    )


def get_steps_per_unit(limits: Limits, episode_lengths: EpisodeLengthStatistics) -> Float[Array, " K"]:
    """Return the factors that convert a mean over steps to each limit's units, and 1 for the reward."""
    return get_array_module(episode_lengths).array(
        [1.0, *(x.get_steps_per_unit(episode_lengths.mean_length) for x in get_constraints(limits))]
    )
