"""Everything that changes during training. A checkpoint stores one `TrainingState`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.algorithms.base import AgentState, EpisodeLengthStatistics, PerLimit
from surefoot.algorithms.constraint_control.cost_shaping import ShapingState
from surefoot.core.stored_keys import stored_as
from surefoot.policies.neural import PolicyParameters
from surefoot.policies.normalization import ObservationMoments
from surefoot.training.checkpoint_candidates import CheckpointCandidate


@stored_as(updates="updates", steps="steps", schedule_origin="origin", is_normalizer_frozen="scaling_fixed")
class TrainingCounters(NamedTuple):
    updates: int = 0
    steps: int = 0
    schedule_origin: int = 0  # the step at which the schedules start: 0, or where the limits last changed
    is_normalizer_frozen: bool = False

    def get_progress(self, total_steps: int) -> float:
        return (self.steps - self.schedule_origin) / (total_steps - self.schedule_origin)


@stored_as(
    maxima="largest",
    totals="incurred",
    violation_counts="above",
    measurement_counts="measured",
    minima="smallest",
)
class CostStatistics(NamedTuple):
    """Statistics of each limited quantity over all of training."""

    maxima: PerLimit  # of one sample
    totals: PerLimit  # the undiscounted sum of the cost
    violation_counts: PerLimit  # updates whose estimate was above the limit
    measurement_counts: PerLimit  # updates that had an estimate
    minima: PerLimit  # of one sample, or 0 if that is smaller


@stored_as(
    counters="clock",
    agent="learner",
    moments="moments",
    episode_lengths="episodes",
    latest_estimates="latest",
    cost_statistics="tally",
    shaping="shaping",
    window="window",
    candidates="shortlist",
)
class TrainingState(NamedTuple):
    counters: TrainingCounters
    agent: AgentState
    moments: ObservationMoments
    episode_lengths: EpisodeLengthStatistics
    latest_estimates: Float[np.ndarray, " K"]  # of the return and of each cost; nan before the first
    cost_statistics: CostStatistics
    shaping: ShapingState | None
    window: CheckpointCandidate  # accumulates the estimates of the current window of updates
    candidates: list[CheckpointCandidate]  # from completed windows, for model selection

    @property
    def policy(self) -> PolicyParameters:
        return self.agent.policy
