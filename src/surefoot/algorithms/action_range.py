"""A search for the useful part of an oversized action range, which sets the initial policy of any learner.

A one-sided range, such as orders from 0 to 3,200 where demand is 20, puts the initial policy's mean and noise
far from every useful action. The search scales both towards the action nearest to 0, by `SCALE_RATIO` at a
time, and measures the return at each scale. It narrows the initial policy only to an interior maximum: a
scale that is significantly better than both the whole range and a smaller scale. That smaller actions are
better than random ones shows only that noise has a cost.

The action space is unchanged, so training can still reach any action.
"""

import numpy as np
from jaxtyping import Float

from surefoot.core.action_spec import ActionSpec
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.policies.distributions import LOG_STD_OUTPUT_SCALE, MIN_LOG_STD
from surefoot.policies.neural import Actor
from surefoot.policies.parameters import PolicyParameters
from surefoot.statistics.estimators import MeanEstimate, estimate_means

SCALE_RATIO = 4.0
MIN_EPISODE_COUNT = 8  # at each scale
SIGNIFICANT_Z_SCORE = 3.0
MAX_BUDGET_FRACTION = 0.1  # of the run's steps; the search takes its steps in addition to those


def find_initial_parameters(
    actor: Actor, runner: RolloutRunner, total_steps: int, rng: np.random.Generator
) -> PolicyParameters:
    """Return the initial parameters of `actor`, narrowed if its action range is oversized.

    It takes no steps unless `actor` is the built-in network and some coordinate's range is one-sided.
    The caller must restart `runner` afterwards.
    """
    if actor.user_network or not get_action_anchors(actor.actions).any():
        return actor.initial_parameters
    remaining_steps = MAX_BUDGET_FRACTION * total_steps
    returns: list[MeanEstimate] = []
    while True:
        parameters = scale_initial_policy(actor, SCALE_RATIO ** -len(returns))
        estimate, steps = _measure_return(runner, parameters, remaining_steps, rng)
        if estimate is None:
            return actor.initial_parameters
        remaining_steps -= steps
        returns.append(estimate)
        best_index = int(np.argmax([x.mean[0] for x in returns]))
        if _is_significantly_better(returns[best_index], estimate):
            # Training itself shrinks the initial policy by one `SCALE_RATIO` in a few updates.
            is_oversized = best_index > 1 and _is_significantly_better(returns[best_index], returns[0])
            return scale_initial_policy(actor, SCALE_RATIO**-best_index if is_oversized else 1.0)
        if SCALE_RATIO ** -len(returns) < np.exp(MIN_LOG_STD):
            return actor.initial_parameters


def get_action_anchors(actions: ActionSpec) -> Float[np.ndarray, " A"]:
    """Return −1 or 1 for each continuous coordinate whose lower or upper bound is 0, and otherwise 0."""
    low, high = (np.array(bounds[: actions.continuous_size]) for bounds in (actions.low, actions.high))
    return (high == 0).astype(float) - (low == 0)


def scale_initial_policy(actor: Actor, scale: float) -> PolicyParameters:
    """Return the initial parameters, with the one-sided coordinates' actions multiplied by `scale`."""
    anchors, parameters = get_action_anchors(actor.actions), actor.initial_parameters
    scales, size = np.where(anchors, scale, 1), len(anchors)
    weights = np.array(parameters.weights)
    views = actor.flat_weights.split_by_key(weights, np)  # writing to these updates `weights`
    views["head.weight"][:, :size] *= scales
    views["head.bias"][:size] = anchors + scales * (views["head.bias"][:size] - anchors)
    views["head.bias"][size : 2 * size] += np.log(scales) / LOG_STD_OUTPUT_SCALE
    return parameters._replace(weights=weights)


def _measure_return(
    runner: RolloutRunner, parameters: PolicyParameters, max_steps: float, rng: np.random.Generator
) -> tuple[MeanEstimate | None, int]:
    """Return the estimates from fresh episodes, or None if they need over `max_steps`; and their steps."""
    batch_size = runner.collector.env_count * runner.rollout_length
    batches: list[EpisodeStatistics] = []
    runner.restart(rng)
    while sum(len(batch.lengths) for batch in batches) < MIN_EPISODE_COUNT:
        if (len(batches) + 1) * batch_size > max_steps:
            return None, len(batches) * batch_size
        rollout = runner.collect(parameters, rng)
        samples = rollout.get_segments() if runner.is_continuing else rollout.episodes
        batches.append(samples.select(~samples.failed))
    return estimate_means(EpisodeStatistics.concatenate(batches), runner.per_step), len(batches) * batch_size


def _is_significantly_better(first: MeanEstimate, second: MeanEstimate) -> bool:
    standard_error = np.sqrt(sum(x.variance[0] / x.sample_count[0] for x in (first, second)))
    return bool(first.mean[0] - second.mean[0] > SIGNIFICANT_Z_SCORE * standard_error)
