"""Fresh, independent episodes of a fixed policy, collected without length bias."""

import math
from typing import TYPE_CHECKING

import numpy as np

from surefoot.constraints.base import IntervalMethod
from surefoot.constraints.limit import get_constraints
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.rollout_source import EvaluationBudget, RolloutSource
from surefoot.evaluation.segment_sampler import SegmentSampler

if TYPE_CHECKING:
    from jaxtyping import Int

    from surefoot.data.rollout_runner import RolloutRunner
    from surefoot.policies.neural import PolicyParameters

# The size of the pilot that caps are chosen from: a fraction of the budget's episodes, within a range.
_PILOT_FRACTION, _MIN_PILOT_EPISODES, _MAX_PILOT_EPISODES = 0.05, 10, 1000


def get_pilot_size(runner: RolloutRunner, episode_count: int) -> int:
    """Return the number of pilot episodes before `episode_count` samples: 0 if no limit needs a cap."""
    methods = [
        constraint.get_interval_method(runner.max_episode_steps)
        for constraint in get_constraints(runner.limits)
    ]
    if IntervalMethod.CAPPED_BETTING not in methods:
        return 0
    return int(np.clip(_PILOT_FRACTION * episode_count, _MIN_PILOT_EPISODES, _MAX_PILOT_EPISODES))


class EpisodeSampler:
    """Collects a pilot and then the samples. Each call of `collect_samples` extends the previous samples.

    If episodes do not end, which may become known only while sampling, it delegates to `SegmentSampler`.
    """

    def __init__(
        self,
        runner: RolloutRunner,
        parameters: PolicyParameters | None,
        rng: np.random.Generator,
        budget: EvaluationBudget | None = None,
    ) -> None:
        self.runner, self.budget = runner, budget or EvaluationBudget()
        self._source = RolloutSource(runner, parameters, rng)
        self._segment_sampler = SegmentSampler(self._source, self.budget)
        self.pilot: EpisodeStatistics | None = None  # set by `collect_samples`
        self._episodes: list[EpisodeStatistics] = []
        # For each of `_episodes`, its index among the episodes of its environment.
        self._round_indices: list[Int[np.ndarray, " n"]] = []
        self._ended_counts = np.zeros(self._source.env_count, int)
        self._chosen_envs = np.zeros(0, int)  # for each round, if the environments are not independent
        if runner.requirements.first_episodes_only and runner.max_observed_length:
            # Steps after the first episode are discarded.
            runner.rollout_length = min(runner.rollout_length, runner.max_observed_length)
        self._source.restart()

    @property
    def steps(self) -> int:
        """The number of environment steps taken so far."""
        return self._source.steps

    def get_sample_count(self, budget_multiple: float = 1.0) -> int:
        """Return the number of samples in `budget_multiple` times the budget.

        A continuing task takes whole rounds, and a periodic sequence whole cycles of every environment.
        """
        if self.runner.has_episodes:
            count, multiple = budget_multiple * self.budget.episodes, 1
        else:
            count, multiple = (
                self._segment_sampler.get_affordable_count(budget_multiple),
                self._source.round_size,
            )
        if period := self.runner.requirements.period:
            multiple = period * self._source.round_size
        return max(math.ceil(count / multiple - 1e-9), 1) * multiple

    def collect_samples(self, budget_multiple: float = 1.0) -> EvaluationData:
        """Return the samples in `budget_multiple` times the budget."""
        data = (
            self._sample_episodes(self.get_sample_count(budget_multiple))
            if self.runner.has_episodes
            else None
        )
        data = data or self._segment_sampler.sample(self.get_sample_count(budget_multiple))
        self.pilot = data.pilot
        return self._source.add_traces(data)

    def _sample_episodes(self, count: int) -> EvaluationData | None:
        """Return `count` episodes, or None if episodes turn out not to end.

        They are every environment's first episode, then every environment's second, and so on. Taking the
        first episodes to end would favor short ones.
        """
        runner, env_count, round_size = self.runner, self._source.env_count, self._source.round_size
        pilot_size = get_pilot_size(runner, self.budget.episodes)
        total = pilot_size + count
        # Samples are in round-major order: environment e supplies those with index ≡ e (mod `round_size`),
        # and needs one episode for each such index below `total`. With `round_size` 1, each needs `total`.
        required_counts = (total - np.arange(env_count) % round_size - 1) // round_size + 1
        while runner.has_episodes and (self._ended_counts < required_counts).any():
            self._collect_episodes()
        if not runner.has_episodes:
            return None
        episodes, indices = EpisodeStatistics.concatenate(self._episodes), np.concatenate(self._round_indices)
        if runner.requirements.independent_copies:
            indices = indices * env_count + episodes.env_indices  # from the round to the round-major index
        else:
            # Each round supplies one sample, from a random environment, so its index is the round.
            new_round_count = self._ended_counts.max() - len(self._chosen_envs)
            self._chosen_envs = np.append(self._chosen_envs, self._source.choose_envs(new_round_count))
            is_chosen = self._chosen_envs[indices] == episodes.env_indices
            episodes, indices = episodes.select(is_chosen), indices[is_chosen]
        order = np.argsort(indices)
        return EvaluationData(
            samples=episodes.select(order[pilot_size:total]),
            pilot=episodes.select(order[:pilot_size]),
            is_continuing=runner.is_continuing,
            max_episode_steps=runner.max_episode_steps,
            requirements=runner.requirements,
        )

    def _collect_episodes(self) -> None:
        """Collect one rollout, and record each episode that ended in it with its round."""
        ended = self._source.collect().episodes
        ended = ended.select(np.argsort(ended.env_indices, kind="stable"))
        # An episode's round is its environment's count of earlier episodes: `_ended_counts`, plus its index
        # in `ended`, minus the index in `ended` of that environment's first episode.
        rounds = self._ended_counts[ended.env_indices] + np.arange(len(ended.env_indices))
        rounds -= np.searchsorted(ended.env_indices, ended.env_indices)
        first_only, current_round = self.runner.requirements.first_episodes_only, self._ended_counts.min()
        if first_only:
            ended, rounds = ended.select(rounds == current_round), rounds[rounds == current_round]
        self._episodes.append(ended)
        self._round_indices.append(rounds)
        self._ended_counts += np.bincount(ended.env_indices, minlength=self._source.env_count)
        if first_only and self._ended_counts.min() > current_round:
            self._source.restart()
