"""Independent samples of a continuing task: the same segment of steps after each of many resets.

This is the replication-deletion method of steady-state simulation (Law, "Simulation Modeling and Analysis").
The steps of one replication are correlated, so each replication gives one sample, after a warm-up.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.limit import Limits, get_constraints, get_limit_values
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.rollout_source import EvaluationBudget, RolloutSource
from surefoot.evaluation.stationarity import SIGNIFICANT_Z_SCORE
from surefoot.statistics.power_analysis import MIN_SAMPLES

if TYPE_CHECKING:
    from jaxtyping import Float

# `Rollout.sums` of consecutive rollouts. The last axis holds the step count, the reward and each cost.
type RolloutSums = Float[np.ndarray, "rollouts N 1+K"]

_WARM_UP_DIVISOR = 8  # the first 1/8 of the steps after a reset are not measured
_PILOT_BUDGET_DIVISOR = 8  # the pilot runs for at most 1/8 of the step budget after its reset
_PILOT_HORIZON_DIVISOR = 4  # but for at least 1/4 of the minimum horizon
_MIN_ROLLOUTS = 2  # after a reset, so that a trend can be measured
_RANGE_SAMPLE_FACTOR = 8.0  # resets per unit of (range top - limit) / (limit - mean)
_MIN_RELATIVE_CHANGE = 0.1  # of |limit - mean|: a smaller late change in the pilot is ignored


class _SegmentPlan(NamedTuple):
    pilot: EpisodeStatistics
    warm_up_rollouts: int  # after a reset, not measured
    total_rollouts: int  # after a reset, with the warm-up


class SegmentSampler:
    """Runs a pilot to choose the segment, and then samples it. Later calls extend the earlier samples."""

    def __init__(self, source: RolloutSource, budget: EvaluationBudget) -> None:
        self._source, self._budget, self._runner = source, budget, source.runner
        self._plan: _SegmentPlan | None = None
        self._rounds: list[EpisodeStatistics] = []
        self._drifts: list[Float[np.ndarray, "samples K"]] = []

    def get_affordable_count(self, budget_multiple: float) -> float:
        """Return the number of samples that `budget_multiple` times the step budget pays for."""
        steps_per_reset = self._get_plan().total_rollouts * self._runner.rollout_length
        reset_count = budget_multiple * self._budget.steps / steps_per_reset
        count = reset_count * self._source.round_size / self._source.env_count
        return max(count, min(budget_multiple, 1) * MIN_SAMPLES)

    def sample(self, count: int) -> EvaluationData:
        """Return at least `count` samples, in whole rounds."""
        source, plan, rollout_length = self._source, self._get_plan(), self._runner.rollout_length
        while len(self._rounds) * source.round_size < count:
            sums, episodes = self._run_from_reset(plan.total_rollouts)
            if source.recorder:
                source.recorder.add_segments(_summarize_segments(sums, episodes))
            measured = sums[plan.warm_up_rollouts :]
            first_half, second_half = (_compute_rates(half) for half in np.array_split(measured, 2))
            env_indices = source.choose_envs(1) if source.round_size == 1 else np.arange(source.env_count)
            self._rounds.append(_summarize_segments(measured, episodes).select(env_indices))
            self._drifts.append((second_half - first_half)[env_indices])
        return EvaluationData(
            samples=EpisodeStatistics.concatenate(self._rounds),
            pilot=plan.pilot,
            is_continuing=True,
            max_episode_steps=None,
            requirements=self._runner.requirements,
            step_range=(plan.warm_up_rollouts * rollout_length + 1, plan.total_rollouts * rollout_length),
            drifts=np.concatenate(self._drifts),
        )

    def _get_plan(self) -> _SegmentPlan:
        self._plan = self._plan or self._run_pilot()
        return self._plan

    def _run_pilot(self) -> _SegmentPlan:
        """Choose the segment from one round, which runs past the segment's end if the budget allows."""
        budget, runner, env_count = self._budget, self._runner, self._source.env_count
        rollout_length = runner.rollout_length
        min_horizon = max(budget.min_horizon, runner.requirements.min_horizon)
        min_rollouts = max(math.ceil(min_horizon / rollout_length), _MIN_ROLLOUTS)
        pilot_rollouts = budget.steps // (max(env_count, _PILOT_BUDGET_DIVISOR) * rollout_length)
        sums, episodes = self._run_from_reset(
            max(pilot_rollouts, min_rollouts // _PILOT_HORIZON_DIVISOR, _MIN_ROLLOUTS)
        )

        pilot_costs = _compute_rates(sums[len(sums) // 2 :]).mean(axis=0)[1:]
        round_count = math.ceil(_estimate_reset_count(runner.limits, pilot_costs) / self._source.round_size)
        total_rollouts = max(budget.steps // (round_count * env_count * rollout_length), min_rollouts)
        if _has_late_change(sums, total_rollouts, get_limit_values(runner.limits)):
            total_rollouts = len(sums)
        warm_up_rollouts = total_rollouts // _WARM_UP_DIVISOR
        if budget.step_range:
            warm_up_rollouts, total_rollouts = (step // rollout_length for step in budget.step_range)
            total_rollouts = max(total_rollouts, warm_up_rollouts + _MIN_ROLLOUTS)
        pilot = _summarize_segments(sums[min(warm_up_rollouts, len(sums) // 2) : total_rollouts], episodes)
        return _SegmentPlan(pilot, warm_up_rollouts, total_rollouts)

    def _run_from_reset(self, rollout_count: int) -> tuple[RolloutSums, EpisodeStatistics]:
        """Return the sums of each rollout, and the episodes that ended."""
        self._source.restart()
        sums, episodes = [], []
        for _ in range(rollout_count):
            rollout = self._source.collect()
            sums.append(rollout.sums)
            episodes.append(rollout.episodes)
        return np.array(sums), EpisodeStatistics.concatenate(episodes)


def _compute_rates(sums: RolloutSums) -> Float[np.ndarray, "N K"]:
    """Return each environment's mean reward and costs per step."""
    totals = sums.sum(axis=0)
    return totals[:, 1:] / np.maximum(totals[:, :1], 1)


def _summarize_segments(sums: RolloutSums, episodes: EpisodeStatistics) -> EpisodeStatistics:
    """Return one sample for each environment, marked as failed if any of its `episodes` failed."""
    totals, env_indices = sums.sum(axis=0), np.arange(sums.shape[1])
    return EpisodeStatistics(
        values=totals[:, 1:],
        lengths=np.maximum(totals[:, 0], 1).astype(int),
        env_indices=env_indices,
        truncated=np.ones(len(env_indices), bool),
        failed=np.isin(env_indices, episodes.env_indices[episodes.failed]),
    )


def _estimate_reset_count(limits: Limits, means: Float[np.ndarray, " L"]) -> float:
    """Return the number of resets that the known ranges need, if the costs have these `means`."""
    required_counts = [
        _RANGE_SAMPLE_FACTOR * (bounds[1] - constraint.upper_value) / (constraint.upper_value - mean)
        for constraint, mean in zip(get_constraints(limits), means, strict=True)
        if (bounds := constraint.upper_bounds) and mean < constraint.upper_value
    ]
    return max([MIN_SAMPLES, *required_counts])


def _has_late_change(sums: RolloutSums, rollout_count: int, limit_values: Float[np.ndarray, " L"]) -> bool:
    """Return True if a cost after `rollout_count` rollouts differs from its mean over the measured ones."""
    rates = sums[..., 2:] / np.maximum(sums[..., :1], 1)
    measured, later = rates[rollout_count // _WARM_UP_DIVISOR : rollout_count], rates[rollout_count:]
    if not len(later):
        return False
    mean = measured.mean(axis=(0, 1))
    # The mean square successive difference estimates the variance without the trend.
    variance = (np.diff(rates, axis=0) ** 2).mean(axis=(0, 1)) / 2
    standard_error = np.sqrt(variance * (1 / len(measured) + 1 / len(later)) / rates.shape[1])
    threshold = np.maximum(
        SIGNIFICANT_Z_SCORE * standard_error, _MIN_RELATIVE_CHANGE * np.abs(limit_values - mean)
    )
    return bool((np.abs(later.mean(axis=(0, 1)) - mean) > threshold).any())
