"""Estimates of the return and of each (limit, scenario) column, from one rollout over several scenarios."""

import numpy as np
from jaxtyping import Float

from surefoot.algorithms.base import PerLimit
from surefoot.data.rollout_runner import Rollout, RolloutRunner
from surefoot.data.scenario_runner import ScenarioRunner
from surefoot.statistics.estimators import MeanEstimate
from surefoot.training.rollout_statistics import estimate_signals


def estimate_columns(
    rollout: Rollout, runner: RolloutRunner, mean_length: float, max_costs: PerLimit | None
) -> tuple[MeanEstimate, Float[np.ndarray, " K"]]:
    """Apply `estimate_signals` to each scenario's part of `rollout`, or to all of it if there are none.

    The return is a stratified estimate: the mean over the scenarios that have a sample.
    """
    if not isinstance(runner, ScenarioRunner):
        return estimate_signals(rollout, runner, mean_length, max_costs)
    parts = zip(
        runner.split_rollout(rollout), np.split(np.asarray(max_costs), len(runner.scenarios)), strict=True
    )
    estimates, fractions = zip(
        *(estimate_signals(part, part_runner, mean_length, maxima) for (part_runner, part), maxima in parts),
        strict=True,
    )
    stacked = MeanEstimate(*np.swapaxes(estimates, 0, 1))  # each field has shape (S, 1 + L)
    returns = MeanEstimate(*(field[:, 0] for field in stacked))
    has_sample = returns.sample_count > 0
    weights = has_sample / max(int(has_sample.sum()), 1)
    overall = MeanEstimate(
        mean=weights @ returns.mean,
        variance=returns.sample_count.sum()
        * (weights**2 @ (returns.variance / np.maximum(returns.sample_count, 1))),
        sample_count=returns.sample_count.sum(),
        steps=returns.steps.sum(),
        variance_inflation=returns.variance_inflation.mean(),
    )
    merged = MeanEstimate(
        *(np.append(first, field[:, 1:]) for first, field in zip(overall, stacked, strict=True))
    )
    return merged, np.append(np.array(fractions)[:, 0].mean(), np.array(fractions)[:, 1:])
