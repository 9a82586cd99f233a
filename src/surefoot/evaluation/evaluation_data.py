"""The input of the certifier: statistics of independent samples of one fixed policy."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.base import IntervalMethod
from surefoot.constraints.limit import Limit
from surefoot.core.episode_trace import Traces
from surefoot.core.errors import RunFailed
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.core.trajectory import EpisodeStatistics

if TYPE_CHECKING:
    from jaxtyping import Float


class EvaluationData(NamedTuple):
    """A sample is an episode or, if `step_range` is set, a segment of a continuing task after one reset.

    Attributes:
        samples: The samples from which the bounds are computed.
        pilot: Earlier samples, used only to choose caps. Empty if no limit needs a cap.
        is_continuing: Whether the return is per step, even if Surefoot truncated the episodes itself.
        max_episode_steps: The declared maximum length of an episode.
        requirements: How the environment's episodes depend on each other.
        step_range: For segments, the first and last step after the reset, counted from 1.
        drifts: For segments, the mean per step of the second half less that of the first half.
        scenarios: Each scenario's data, if there are scenarios. The other fields then repeat the first's.
        task: The user's name for the environment.
        traces: Two of the episodes that were run, for reports.
    """

    samples: EpisodeStatistics
    pilot: EpisodeStatistics
    is_continuing: bool
    max_episode_steps: int | None
    requirements: SamplingRequirements
    step_range: tuple[int, int] | None = None
    drifts: Float[np.ndarray, "n K"] | None = None
    scenarios: dict[str, EvaluationData] | None = None
    task: str | None = None
    traces: Traces | None = None

    @staticmethod
    def from_scenarios(scenarios: dict[str, EvaluationData]) -> EvaluationData:
        return next(iter(scenarios.values()))._replace(scenarios=scenarios)

    @property
    def sample_count(self) -> int:
        return len(self.samples.lengths)

    @property
    def sample_unit(self) -> str:
        return "resets" if self.step_range else "episodes"

    def get_interval_method(self, limit: Limit) -> IntervalMethod:
        max_length = self.step_range[1] if self.step_range else self.max_episode_steps
        return limit.constraint.get_interval_method(max_length)

    def select_completed(self) -> EpisodeStatistics:
        """Return the samples in which the environment did not fail, on which the means are estimated."""
        if not self.samples.failed.all():
            return self.samples.select(~self.samples.failed)
        if self.step_range:  # a rebuilt environment continues, so its steps still give an estimate
            return self.samples
        raise RunFailed(f"The environment failed in all {self.sample_count:,} episodes of the evaluation.")
