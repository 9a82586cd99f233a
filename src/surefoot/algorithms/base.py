"""The interface between the trainer and a learning algorithm.

An agent is a pair of functions, `init` and `update`, over an explicit state, as in Optax. The interface has
no notion of advantages or of a critic: an on-policy agent fits each batch once, an off-policy agent keeps a
replay buffer in its state, and an offline agent receives batches that are read from a dataset.

Axes in shapes: T steps, N environments, L limits, K = 1 + L signals (the reward, then each cost).
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float

from surefoot.constraints.limit import Limits
from surefoot.core.config import AlgorithmConfig
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import Array, RolloutBatch, StepAnnotations
from surefoot.jax_utils.arrays import get_array_module
from surefoot.policies.neural import Actor, PolicyParameters
from surefoot.statistics.estimators import MeanEstimate
from surefoot.statistics.power_analysis import EvaluationPowerModel

type PerLimit = Float[Array, " L"]
type MetricValue = str | int | float | dict[str, float | None] | None
type Metrics = dict[str, MetricValue]
#: The values may also be arrays, which `label_by_limit` converts.
type AgentMetrics = Mapping[str, MetricValue | Array]


class StepStatus(enum.IntEnum):
    """The metric `status` as a number, which a trace can return."""

    STEP, RECOVERY, REJECTED, FAILED = range(4)


class AgentSpec(NamedTuple):
    """The problem for which an agent is built."""

    actor: Actor
    limits: Limits
    batch_size: int  # T·N, the steps in each batch
    max_episode_steps: int | None = None
    is_compiled: bool = True  # whether the environment steps inside a compiled JAX program
    scenario_env_counts: tuple[int, ...] = ()  # the consecutive environments of each scenario, if any


@stored_as(
    mean_length="mean_length",
    max_length="longest",
    truncated_fraction="truncated_share",
    time_limit_fraction="timed_share",
)
class EpisodeLengthStatistics(NamedTuple):
    """Moving averages over recent episodes."""

    mean_length: float
    max_length: int  # 0 for a continuing task
    truncated_fraction: float
    time_limit_fraction: float  # of episodes whose length was `max_length`


class UpdateInputs(NamedTuple):
    """One batch of transitions, and the constraint estimates that accompany it."""

    batch: RolloutBatch  # without `signals`
    annotations: StepAnnotations  # `increments` holds the reward and the cost of each step
    episode_lengths: EpisodeLengthStatistics
    costs: MeanEstimate  # of each limited quantity
    on_policy_fraction: PerLimit  # the fraction of each estimate's data that the current policy generated
    power_model: EvaluationPowerModel  # of the final evaluation
    is_continuing: bool = False  # whether the return is per step

    @property
    def xp(self) -> ModuleType:
        """`jax.numpy` inside a compiled `train_step`, and otherwise NumPy."""
        return get_array_module(self.annotations)


class AgentState(Protocol):
    """A NamedTuple of arrays, numbers and other such trees. Checkpoints store every leaf."""

    @property
    def policy(self) -> PolicyParameters: ...

    @property
    def limit_independent_fields(self) -> tuple[str, ...]:
        """The fields that are restored when a run resumes with limits on other quantities."""

    def _replace(self, *, policy: PolicyParameters) -> Self: ...


class Agent[State: AgentState](Protocol):
    """A learning algorithm. Everything that changes during training is in `State`."""

    @property
    def config(self) -> AlgorithmConfig:
        """The algorithm's config, with its task-dependent defaults resolved."""

    def init(self, policy: PolicyParameters) -> State:
        """Return the state before the first update."""

    def update(self, state: State, inputs: UpdateInputs, progress: float) -> tuple[State, AgentMetrics]:
        """Learn from one batch, and return any metrics to log. `progress` runs from 0 to 1 over the run."""

    def restore_from_metrics(self, state: State, metrics: Sequence[Mapping[str, float]]) -> State:
        """Restore what the logged `metrics` determine, for a run that resumes without a checkpoint."""

    def close(self) -> None:
        """Release threads and other resources."""


type AgentFactory = Callable[[AlgorithmConfig, AgentSpec, np.random.Generator], Agent]


def label_by_limit(limits: Limits, metrics: AgentMetrics) -> Metrics:
    """Convert NumPy scalars to numbers, a `StepStatus` to its name, and vectors to dicts by limit.

    A dict is empty if its vector is empty or NaN, as for a rule that ignores the limits.
    """

    def convert_value(key: str, value: MetricValue | Array) -> MetricValue:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if key == "status":
            return StepStatus(value.item()).name.lower()
        if not value.ndim:
            return value.item()
        return {} if np.isnan(value).all() else dict(zip(limits, value.tolist(), strict=False))

    return {key: convert_value(key, value) for key, value in metrics.items()}
