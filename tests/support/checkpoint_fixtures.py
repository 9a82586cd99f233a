"""Checkpoint candidates and certificates with given statistics."""

import numpy as np

from surefoot.evaluation.certificate import Bounds, Certificate, CostBounds, combine_verdicts
from surefoot.training.checkpoint_candidates import CheckpointCandidate

_STEPS = 10_000


def make_candidate(update, return_, *costs, return_error=0.0, cost_error=0.0):
    """The errors are standard errors. The policy's parameters are replaced by `update`."""
    means, errors = np.array([return_, *costs], float), np.array([return_error, *[cost_error] * len(costs)])
    return CheckpointCandidate(
        update=update,
        policy=update,
        steps=np.full(len(means), _STEPS),
        weighted_means=_STEPS * means,
        weighted_variances=(_STEPS * errors) ** 2,
    )


def make_certificate(*means, limit=1.0, half_width=0.1, **fields):
    """The limits are named cost0, cost1 and so on."""
    costs = {}
    for index, mean in enumerate(means):
        lower, upper = mean - half_width, mean + half_width
        verdict = "met" if upper <= limit else "violated" if lower > limit else "undecided"
        costs[f"cost{index}"] = CostBounds(mean, lower, upper, limit=limit, kind="episode", verdict=verdict)
    return Certificate(
        verdict=combine_verdicts(costs),
        confidence=0.95,
        episodes=100,
        steps=1000,
        method="betting",
        policy_sha256=None,
        return_=Bounds(0.0, None, None),
        return_unit="episode",
        costs=costs,
        **fields,
    )
