"""The metrics of one update."""

import numpy as np

from surefoot.algorithms.base import Metrics, PerLimit, label_by_limit
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.training.state import TrainingState
from surefoot.training.train_step import UpdateSummary


def build_update_metrics(
    state: TrainingState, summary: UpdateSummary, episodes: EpisodeStatistics, runner: RolloutRunner
) -> Metrics:
    """Return the metrics of the update that produced `state`. A missing value is None.

    `episodes` are those that ended in its rollout, with a column for each logged value.
    """
    estimates, logged = summary.estimates, episodes.values[:, 1 + len(runner.limits) :]

    def label_values(values: PerLimit) -> dict[str, float | None]:
        return dict(zip(runner.limits, map(_to_optional_float, values), strict=True))

    sample_counts = np.where(estimates.sample_count > 1, estimates.sample_count, np.nan)
    standard_errors = np.sqrt(estimates.variance_inflation * estimates.variance / sample_counts)
    statistics = state.cost_statistics
    violation_fractions = statistics.violation_counts / np.maximum(statistics.measurement_counts, 1)
    metrics: Metrics = {
        "update": state.counters.updates,
        "steps": state.counters.steps,
        "seconds": None,  # set by the training loop
        "return": _to_optional_float(state.latest_estimates[0]),
        "costs": label_values(state.latest_estimates[1:]),
        "return_error": _to_optional_float(standard_errors[0]),
        "cost_errors": label_values(standard_errors[1:]),
        "episodes": len(logged),
        "total_costs": label_values(statistics.totals),
        "share_above": label_values(violation_fractions),
    }
    if failed_count := int(episodes.failed.sum()):
        metrics["failed_episodes"] = failed_count
    terminated = episodes.select(~(episodes.truncated | episodes.failed))
    if len(terminated.lengths):
        metrics["terminated_episodes"] = len(terminated.lengths)
        metrics["terminated_return"] = float(terminated.values[:, 0].mean())
    if runner.logged:  # per step in a continuing task, otherwise per episode
        episode_means = logged.mean(axis=0) if len(logged) else np.full(len(runner.logged), np.nan)
        means = summary.logged_rates if runner.is_continuing else episode_means
        metrics["info"] = dict(zip(runner.logged, map(_to_optional_float, means), strict=True))
    return metrics | {"status": "step"} | label_by_limit(runner.limits, summary.agent_metrics)


def _to_optional_float(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
