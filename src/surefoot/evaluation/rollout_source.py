"""What the samplers share: the budget of an evaluation, and rollouts of one fixed policy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from surefoot.evaluation.evaluation_data import EvaluationData

if TYPE_CHECKING:
    from jaxtyping import Int

    from surefoot.data.rollout_runner import Rollout, RolloutRunner
    from surefoot.policies.neural import PolicyParameters


@dataclass(frozen=True, kw_only=True)
class EvaluationBudget:
    """The size of an evaluation up to its first decision.

    Attributes:
        episodes: The number of episodes, without the pilot.
        steps: The number of steps of a continuing task.
        min_horizon: The step after a reset that a continuing task must reach.
        step_range: Fixes the measured steps of a continuing task, to match another evaluation.
    """

    episodes: int = 1000
    steps: int = 200_000
    min_horizon: int = 0
    step_range: tuple[int, int] | None = None


def get_samples_per_round(runner: RolloutRunner) -> int:
    """Return the number of independent samples in a round, which is one episode of every environment."""
    return runner.collector.env_count if runner.requirements.independent_copies else 1


class RolloutSource:
    """Collects rollouts of one policy with one random generator, and counts their steps."""

    def __init__(
        self, runner: RolloutRunner, parameters: PolicyParameters | None, rng: np.random.Generator
    ) -> None:
        self.runner, self._parameters, self._rng = runner, parameters, rng
        self.env_count, self.round_size = runner.collector.env_count, get_samples_per_round(runner)
        self.steps = 0
        self.recorder = runner.create_episode_recorder()

    def restart(self) -> None:
        """Reset every environment, with seeds that do not depend on the noise that the policy has drawn."""
        self.runner.restart(self._rng.spawn(1)[0])

    def collect(self) -> Rollout:
        rollout = self.runner.collect(self._parameters, self._rng)
        self.steps += rollout.steps
        if self.recorder:
            self.recorder.add_rollout(rollout.batch, rollout.episodes)
        return rollout

    def add_traces(self, data: EvaluationData) -> EvaluationData:
        if not self.recorder:
            return data
        return data._replace(task=self.runner.env_spec.labels.task, traces=self.recorder.get_traces())

    def choose_envs(self, round_count: int) -> Int[np.ndarray, " rounds"]:
        """Return a random environment for each round, for environments that are not independent."""
        return self._rng.integers(self.env_count, size=round_count)
