"""The checkpoints that are worth evaluating, ranked by the statistics of training's own episodes.

Those episodes are independent of the evaluation's, so selecting by them spends no alpha.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.constraints.base import compute_limit_scales
from surefoot.core.stored_keys import stored_as
from surefoot.policies.neural import PolicyParameters
from surefoot.statistics.estimators import MeanEstimate
from surefoot.statistics.power_analysis import EvaluationPowerModel
from surefoot.training.learning_curve import MetricsHistory

WINDOW_COUNT = 20  # windows of updates in a run, each of which yields one candidate
MAX_CANDIDATES = 10
_MIN_WINDOW_EPISODES = 3.5  # in mean lengths: fewer give no usable standard error
CONFIDENT_Z_SCORE = 2  # standard errors by which a cost must clear its limit to count as clearly on one side
_RETURN_Z_SCORE = 4  # standard errors beyond which two returns differ; large, as many pairs are compared
# The relative gain in return for which a candidate goes before the final policy, if that candidate is
# clearly feasible and if it is only probably feasible.
_MIN_GAIN_IF_CONFIDENT, _MIN_GAIN_IF_PROBABLE = 0.05, 0.5
_JUMP_Z_SCORE, _MIN_RELATIVE_JUMP = 4, 0.01  # a jump exceeds their sum; the latter covers rounding
_MIN_LIMIT_SCALE = 1e-12


@stored_as(
    update="update",
    policy="policy",
    steps="steps",
    weighted_means="weighted_means",
    weighted_variances="weighted_variances",
)
class CheckpointCandidate(NamedTuple):
    """A policy, with sums over a window of updates around it: for the return, then for each limit.

    Attributes:
        update: The update that produced the policy.
        policy: Its parameters.
        steps: The steps on which each quantity was measured.
        weighted_means: The sum over updates of steps * mean.
        weighted_variances: The sum over updates of steps * `MeanEstimate.step_variance`.
    """

    update: int
    policy: PolicyParameters
    steps: Float[np.ndarray, " K"]
    weighted_means: Float[np.ndarray, " K"]
    weighted_variances: Float[np.ndarray, " K"]

    @staticmethod
    def create_empty(update: int, policy: PolicyParameters, column_count: int) -> CheckpointCandidate:
        return CheckpointCandidate(update, policy, *np.zeros((3, column_count)))

    def add_estimate(self, estimate: MeanEstimate) -> CheckpointCandidate:
        """Return a copy whose sums include one more update's `estimate`.

        A single sample has no variance of its own, so it adds its deviation from the window's mean, as in
        Welford's algorithm.
        """
        pooled_steps = self.steps * estimate.steps / np.maximum(self.steps + estimate.steps, 1)
        step_variance = np.where(
            estimate.sample_count == 1,
            pooled_steps * (estimate.mean - self.mean) ** 2,
            estimate.step_variance,
        )
        return self._replace(
            steps=self.steps + estimate.steps,
            weighted_means=self.weighted_means + estimate.steps * estimate.mean,
            weighted_variances=self.weighted_variances + estimate.steps * step_variance,
        )

    def has_enough_samples(self, episode_length: float) -> bool:
        """Whether the window can close. `episode_length` is the mean, or 0 if episodes never end."""
        return bool((self.steps > _MIN_WINDOW_EPISODES * episode_length).all())

    @property
    def mean(self) -> Float[np.ndarray, " K"]:
        return self.weighted_means / np.maximum(self.steps, 1)

    @property
    def step_variance(self) -> Float[np.ndarray, " K"]:
        return self.weighted_variances / np.maximum(self.steps, 1)

    @property
    def standard_error(self) -> Float[np.ndarray, " K"]:
        return np.sqrt(self.step_variance / np.maximum(self.steps, 1))


type EpisodeLengthFunction = Callable[[CheckpointCandidate], float]  # 0 if episodes never end


def compute_significant_difference(first: CheckpointCandidate, second: CheckpointCandidate) -> float:
    """Return the least significant difference between the two candidates' returns."""
    return float(_RETURN_Z_SCORE * np.hypot(first.standard_error[0], second.standard_error[0]))


def compute_relative_violation(costs: Float[np.ndarray, " L"], limits: Float[np.ndarray, " L"]) -> float:
    """Return max_i (cost_i - limit_i) / |limit_i|, which is at most 0 if every limit holds."""
    scales = np.maximum(compute_limit_scales(limits), _MIN_LIMIT_SCALE)
    return float(((costs - limits) / scales).max(initial=-np.inf))


def get_mean_episode_length(candidate: CheckpointCandidate, metrics: MetricsHistory) -> float | None:
    """Return the mean in the window around `candidate`, or None if too few episodes ended in it."""
    half_window = max(len(metrics) // (2 * WINDOW_COUNT), 1)
    rows = [
        row
        for row in metrics
        if abs(row["update"] - candidate.update - 0.5) <= half_window and row["episodes"]
    ]
    if len(rows) < 2:
        return None
    return (rows[-1]["steps"] - rows[0]["steps"]) / sum(row["episodes"] for row in rows[1:])


def advance_window(
    window: CheckpointCandidate,
    candidates: list[CheckpointCandidate],
    *,
    update: int,
    policy: PolicyParameters,
    estimate: MeanEstimate,
    positions: tuple[float, float],
    limits: Float[np.ndarray, " L"],
    episode_length: float,
    detects_jumps: bool,
) -> tuple[CheckpointCandidate, list[CheckpointCandidate]]:
    """Add one rollout to `window`. A complete window becomes a candidate, with its middle policy.

    Args:
        window: The open window.
        candidates: From the completed windows.
        update: The update that produced `policy`.
        policy: The policy that collected the rollout.
        estimate: The rollout's estimates.
        positions: The fractions of the run's steps that were done before and after the rollout.
        limits: The limits' values.
        episode_length: The mean, or 0 if episodes never end.
        detects_jumps: Also close the window where a cost jumps. The costs of an argmax policy are not
            continuous in its weights, so a mean across a jump would describe neither policy.

    Returns:
        The open window and the candidates.
    """
    empty = CheckpointCandidate.create_empty(update, policy, len(window.steps))
    if detects_jumps and _has_cost_jump(window, empty.add_estimate(estimate), episode_length):
        window, candidates = empty, prune_to_pareto_front([*candidates, window], limits)
    start, end = (WINDOW_COUNT * position for position in positions)
    if start % 1 <= 0.5 or not window.steps.any():  # the window's policy is replaced until its midpoint
        window = window._replace(update=update, policy=policy)
    window = window.add_estimate(estimate)
    if int(end) == int(start) or not window.has_enough_samples(episode_length):
        return window, candidates
    return empty, prune_to_pareto_front([*candidates, window], limits)


def _has_cost_jump(window: CheckpointCandidate, latest: CheckpointCandidate, episode_length: float) -> bool:
    if not (window.has_enough_samples(episode_length) and latest.has_enough_samples(episode_length)):
        return False
    variance = np.maximum(window.step_variance, latest.step_variance) * (1 / window.steps + 1 / latest.steps)
    threshold = _JUMP_Z_SCORE * np.sqrt(variance) + _MIN_RELATIVE_JUMP * np.abs(window.mean)
    return bool((np.abs(latest.mean - window.mean) > threshold)[1:].any())


def prune_to_pareto_front(
    candidates: list[CheckpointCandidate], limits: Float[np.ndarray, " L"]
) -> list[CheckpointCandidate]:
    """Return the feasible part of the Pareto front of return and violation, and then the latest candidate.

    If no earlier candidate is feasible, the one with the least violation is kept. A front that is too long
    keeps its highest returns and its least violation.
    """

    def compute_violation(candidate: CheckpointCandidate) -> float:
        return compute_relative_violation(candidate.mean[1:], limits)

    *earlier, latest = candidates
    front: list[CheckpointCandidate] = []
    for candidate in sorted(earlier, key=lambda candidate: -candidate.mean[0]):
        if not front or compute_violation(candidate) < compute_violation(front[-1]):
            front.append(candidate)
    kept = [candidate for candidate in front if compute_violation(candidate) <= 0] or front[-1:]
    return [*kept[:-1][: MAX_CANDIDATES - 2], *kept[-1:], latest]


def rank_candidates(
    final: CheckpointCandidate,
    candidates: list[CheckpointCandidate],
    limits: Float[np.ndarray, " L"],
    power_model: EvaluationPowerModel,
    get_episode_length: EpisodeLengthFunction,
) -> list[CheckpointCandidate]:
    """Return the order of evaluation: the best candidate that is likely to pass, then the fallbacks.

    The `final` policy has had the most training and the smallest updates, so it goes first unless it is
    clearly infeasible, or another candidate has a significantly higher return.
    """

    def predict_violation(candidate: CheckpointCandidate, z_score: float = 0) -> float:
        """Return the violation of the upper bounds, if each cost is `z_score` errors above its mean."""
        half_widths = power_model.predict_half_widths(
            candidate.step_variance[1:], get_episode_length(candidate)
        )
        upper_bounds = candidate.mean[1:] + half_widths + z_score * candidate.standard_error[1:]
        return compute_relative_violation(upper_bounds, limits)

    def outperforms_final(candidate: CheckpointCandidate, min_relative_gain: float) -> bool:
        gain = candidate.mean[0] - final.mean[0] - compute_significant_difference(candidate, final)
        return bool(gain > min_relative_gain * abs(final.mean[0]))

    others = sorted((x for x in candidates if x.update != final.update), key=lambda x: -x.mean[0])
    probable = [candidate for candidate in others if predict_violation(candidate) <= 0]
    optimistic_violation = predict_violation(final, -CONFIDENT_Z_SCORE)
    if not probable:
        safest = min(others, key=predict_violation, default=None)
        if safest and predict_violation(safest, CONFIDENT_Z_SCORE) < optimistic_violation:
            return [final, safest]
        return [final]
    if optimistic_violation > 0:
        preferred = probable
    else:
        preferred = [
            candidate
            for candidate in probable
            if outperforms_final(candidate, _MIN_GAIN_IF_CONFIDENT)
            and predict_violation(candidate, CONFIDENT_Z_SCORE) <= 0
        ] or [candidate for candidate in probable if outperforms_final(candidate, _MIN_GAIN_IF_PROBABLE)]
    fallbacks = [candidate for candidate in probable if not preferred or candidate is not preferred[0]]
    return [*preferred[:1], final, *fallbacks]
