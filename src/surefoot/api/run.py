"""The result of `train` and `resume`, and the user's functions that a run takes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.constraints.limit import Limits, get_cost_names
from surefoot.core.errors import BadInput
from surefoot.envs.reward_cost import SignalReader, Step
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.comparison_file import RunComparisons
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.run_arguments import RunArguments
from surefoot.storage.stored_run import TrainingStatistics
from surefoot.training.callbacks import Metrics

type CostFunction = Callable[[Step], Mapping[str, Any]]
type RewardFunction = Callable[[Step], Any]
type MetricsFunction = Callable[[Metrics], bool | None]
type StartPolicy = Policy | Run | str | os.PathLike[str] | Any  # or the user's controller or table


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        policy: The selected checkpoint or, if `kept_start_policy`, the start policy.
        certificate: The evaluation of `policy` on fresh episodes.
        metrics: One dict per update.
        folder: The run directory, or None if `out` was not given.
        trained_policy: The selected checkpoint.
        warnings: A sentence for each sign that the result is not the best that training can give.
    """

    policy: Policy
    certificate: Certificate
    metrics: list[Metrics] = field(repr=False)
    folder: Path | None
    trained_policy: Policy = field(repr=False, compare=False)
    comparisons: RunComparisons = field(repr=False)
    warnings: list[str] = field(repr=False, compare=False)
    limits: Limits = field(repr=False)
    uses_masks: bool = field(repr=False)
    arguments: RunArguments = field(repr=False, compare=False)  # the defaults of `certify` and `compare`
    training_statistics: TrainingStatistics = field(repr=False, compare=False)

    @property
    def comparison(self) -> Comparison | None:
        """`policy` (first) and the baseline (second), on the same episodes. None without a baseline."""
        return self.comparisons.baseline

    @property
    def start_comparison(self) -> Comparison | None:
        """`trained_policy` (first) and the start policy (second). None without a start policy."""
        return self.comparisons.start_policy

    @property
    def kept_start_policy(self) -> bool:
        """Whether `policy` is the start policy, because `trained_policy` was not shown to be as good."""
        return self.comparisons.kept_start_policy


class UserCallables(NamedTuple):
    """The arguments that are or may be functions, which `config.toml` cannot store."""

    cost: CostFunction | None = None
    reward: RewardFunction | None = None
    network: NetworkFactory | None = None
    callback: MetricsFunction | None = None
    baseline: StartPolicy | None = None

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in self)

    def validate(self) -> UserCallables:
        """Return `self`, or raise BadInput if an argument is not callable."""
        for name, function in self._asdict().items():
            if name != "baseline" and function is not None and not callable(function):
                raise BadInput(f"{name}= must be a function, not {function!r}.")
        return self

    def get_signal_reader(self, definition: RunDefinition) -> SignalReader:
        log_info = definition.run_config.log_info
        names = get_cost_names(definition.limits) + log_info
        return SignalReader(names, self.cost, self.reward, len(log_info))
