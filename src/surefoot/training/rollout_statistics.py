"""Estimates of the return, the costs and the episode lengths from one rollout, which may be traced."""

import numpy as np
from jaxtyping import Bool, Float

from surefoot.algorithms.base import EpisodeLengthStatistics, PerLimit, UpdateInputs
from surefoot.constraints.limit import get_constraints, to_upper_form
from surefoot.core.arrays import divide_or_zero
from surefoot.core.config import DEFAULT_DISCOUNT
from surefoot.core.trajectory import Array, EpisodeStatistics
from surefoot.data.rollout_runner import Rollout, RolloutRunner
from surefoot.jax_utils.arrays import get_array_module
from surefoot.statistics.estimators import MeanEstimate, estimate_means, to_limit_units
from surefoot.training.state import CostStatistics


def estimate_signals(
    rollout: Rollout, runner: RolloutRunner, mean_length: float, max_costs: PerLimit | None
) -> tuple[MeanEstimate, Float[Array, " K"]]:
    """Estimate the return and each limited quantity.

    Args:
        rollout: The latest rollout.
        runner: Its runner.
        mean_length: Of recent episodes.
        max_costs: The top of each cost's range, or its predicted cap. A failed episode counts as the worst
            case, as it does in a certificate, and is excluded from the return.

    Returns:
        The estimates, and the fraction of each one's data that the current policy generated.
    """
    xp, per_step, episodes = rollout.xp, runner.per_step, rollout.episodes
    estimates = estimate_means(episodes.drop_failed(), per_step)
    failure_costs_per_step = np.zeros(len(per_step))
    if episodes.failed.any() and runner.has_episodes:
        imputed = _impute_failed_episodes(episodes, runner, max_costs)
        is_cost = np.arange(len(per_step)) > 0
        failure_costs_per_step = is_cost * (imputed.values - episodes.values).sum(axis=0) / rollout.steps
        estimates = _select_estimates(is_cost, estimate_means(imputed, per_step), estimates)
    on_policy_fraction = xp.minimum(estimates.sample_count / runner.collector.env_count, 1.0)
    is_from_batch = np.zeros_like(per_step)
    # A mean per step needs no complete episodes, unless all steps are from one phase of the episodes.
    if per_step.any():
        rates = estimate_means(rollout.get_segments(), per_step)
        rates = rates._replace(mean=rates.mean + failure_costs_per_step)
        is_from_batch = per_step & ((xp.ptp(rollout.elapsed) > 0) | (not runner.has_episodes))
        estimates = _select_estimates(is_from_batch, rates, estimates)
    if runner.group_count == 1:
        return estimates, xp.where(is_from_batch, 1.0, on_policy_fraction)

    # A staggered episode that ends now was mostly played by earlier policies, so a cost is estimated from the
    # batch. Complete episodes give its variance if any ended, as short segments understate it.
    is_episodic_cost = ~per_step & (np.arange(len(per_step)) > 0)
    extrapolated = _extrapolate_to_episodes(rollout, runner, mean_length)
    estimates = _select_estimates(is_episodic_cost & (estimates.sample_count == 0), extrapolated, estimates)
    estimates = estimates._replace(mean=xp.where(is_episodic_cost, extrapolated.mean, estimates.mean))
    # The batch's first states are still those of earlier policies, whose effect decays with the discount.
    batch_fraction = 1 - DEFAULT_DISCOUNT**runner.rollout_length
    return estimates, xp.where(is_from_batch | is_episodic_cost, batch_fraction, on_policy_fraction)


def update_episode_lengths(
    previous: EpisodeLengthStatistics, episodes: EpisodeStatistics, runner: RolloutRunner
) -> EpisodeLengthStatistics:
    """Update the moving averages, at a rate that reaches 1 with one episode per environment."""
    if not runner.has_episodes:
        return EpisodeLengthStatistics(
            mean_length=0.0, max_length=0, truncated_fraction=1.0, time_limit_fraction=0.0
        )
    episodes = episodes.drop_failed()
    xp, lengths = get_array_module(episodes), episodes.lengths.astype(np.int64)
    count, max_length = (lengths > 0).sum(), xp.maximum(previous.max_length, lengths.max(initial=0))

    def update_average(average: float, samples: Array) -> float:
        deviation = (samples * (lengths > 0)).sum() - count * average
        return average + deviation / xp.maximum(count, runner.collector.env_count)

    return EpisodeLengthStatistics(
        mean_length=update_average(previous.mean_length, lengths),
        max_length=max_length,
        truncated_fraction=update_average(previous.truncated_fraction, episodes.truncated),
        time_limit_fraction=update_average(previous.time_limit_fraction, lengths == max_length),
    )


def update_cost_statistics(
    previous: CostStatistics, rollout: Rollout, inputs: UpdateInputs, runner: RolloutRunner
) -> CostStatistics:
    xp, episodes, costs = rollout.xp, rollout.episodes, inputs.costs
    is_episode, has_estimate = episodes.lengths > 0, costs.sample_count > 0
    # A cap applies to an episode's total, so a total is divided by the mean length and not by its own.
    mean_length = divide_or_zero(episodes.lengths.sum(), is_episode.sum(), xp)
    samples = episodes.values[:, 1:] / xp.where(runner.per_step[1:], mean_length, 1)
    rates = to_limit_units(episodes, runner.limits)[:, 1:]
    # An estimate that includes imputed episodes, or is extrapolated, is not an observed cost.
    observed_means = previous.maxima if episodes.failed.any() or runner.group_count > 1 else costs.mean

    def stack_rows(first: PerLimit, per_episode: Float[Array, "E L"]) -> Float[Array, "rows L"]:
        return xp.vstack([first, xp.where(is_episode[:, None], per_episode, np.nan), observed_means])

    return CostStatistics(  # an episode's sample is NaN in the columns of other scenarios
        maxima=xp.nanmax(stack_rows(previous.maxima, samples), axis=0),
        minima=xp.nanmin(stack_rows(previous.minima, rates), axis=0),
        totals=previous.totals + rollout.cost_sums.sum(axis=0),
        violation_counts=previous.violation_counts
        + (has_estimate & (costs.mean > inputs.power_model.limits)),
        measurement_counts=previous.measurement_counts + has_estimate,
    )


def _extrapolate_to_episodes(rollout: Rollout, runner: RolloutRunner, mean_length: float) -> MeanEstimate:
    """Estimate the mean of each episode statistic as its mean increment per step times `mean_length`."""
    xp, annotations = rollout.xp, rollout.annotations
    discounts = np.array(
        [1.0, *(x.get_step_discount(runner.discount) for x in get_constraints(runner.limits))]
    )
    weights = (
        xp.asarray(rollout.batch.valid)[..., None] * discounts ** xp.asarray(annotations.elapsed)[..., None]
    )
    segments = rollout.get_segments(weights * xp.asarray(annotations.increments))
    rates = estimate_means(segments, per_step=np.ones(len(discounts), bool))
    return rates._replace(
        mean=to_upper_form(runner.limits, 0 * discounts, first_column=1) + rates.mean * mean_length,
        variance=rates.step_variance * mean_length,
        sample_count=rates.steps / mean_length,
    )


def _impute_failed_episodes(
    episodes: EpisodeStatistics, runner: RolloutRunner, max_costs: PerLimit
) -> EpisodeStatistics:
    """Give each failed episode the full length and the worst-case costs."""
    worst_costs = [
        constraint.get_worst_case(max_cost)
        for constraint, max_cost in zip(get_constraints(runner.limits), max_costs, strict=True)
    ]
    length = runner.max_episode_steps or episodes.lengths.mean()
    worst_values = np.append(0, worst_costs) * np.where(runner.per_step, length, 1)
    return episodes._replace(
        values=np.where(episodes.failed[:, None], np.maximum(episodes.values, worst_values), episodes.values),
        lengths=np.where(episodes.failed, round(length), episodes.lengths),
    )


def _select_estimates(mask: Bool[Array, " K"], if_true: MeanEstimate, if_false: MeanEstimate) -> MeanEstimate:
    xp = get_array_module(if_true)
    return MeanEstimate(*(xp.where(mask, *pair) for pair in zip(if_true, if_false, strict=True)))
