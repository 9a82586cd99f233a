"""Separate samples of each scenario of a `ScenarioRunner`."""

import statistics
from typing import TYPE_CHECKING

import numpy as np

from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.rollout_source import EvaluationBudget

if TYPE_CHECKING:
    from surefoot.data.rollout_runner import RolloutRunner
    from surefoot.policies.neural import PolicyParameters


class ScenarioSampler:
    """Holds one `EpisodeSampler` per scenario, each with the whole budget."""

    def __init__(self, scenarios: dict[str, EpisodeSampler]) -> None:
        self.scenarios = scenarios

    @property
    def steps(self) -> int:
        """The mean number of environment steps of a scenario, which is the unit of the budget."""
        return round(statistics.fmean(sampler.steps for sampler in self.scenarios.values()))

    def collect_samples(self, budget_multiple: float = 1.0) -> EvaluationData:
        return EvaluationData.from_scenarios(
            {name: sampler.collect_samples(budget_multiple) for name, sampler in self.scenarios.items()}
        )


def create_sampler(
    runner: RolloutRunner,
    parameters: PolicyParameters | None,
    rng: np.random.Generator,
    budget: EvaluationBudget | None = None,
) -> EpisodeSampler | ScenarioSampler:
    """Return the sampler of `runner`, or of each of its scenarios."""
    if not runner.scenarios:
        return EpisodeSampler(runner, parameters, rng, budget)
    parts = zip(runner.scenarios.items(), rng.spawn(len(runner.scenarios)), strict=True)
    return ScenarioSampler(
        {name: EpisodeSampler(part, parameters, part_rng, budget) for (name, part), part_rng in parts}
    )
