"""The hooks of the training loop, and the callbacks that need no files."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from surefoot.core.trajectory import EpisodeStatistics
from surefoot.training.state import TrainingState

type Metrics = dict[str, Any]
"""One update's line of `metrics.jsonl`."""


class TrainingSnapshot(NamedTuple):
    """Everything that is needed to continue between two updates."""

    state: TrainingState
    runner_state: PyTree  # `RolloutRunner.checkpoint_state`
    rng_state: Mapping[str, object]  # of the loop's NumPy bit generator
    elapsed_seconds: float


class TrainingUpdate(NamedTuple):
    state: TrainingState
    metrics: Metrics
    episodes: EpisodeStatistics  # those that ended during the update's rollout


class Callback:
    """Hooks that do nothing by default. An update is committed when it replaces the loop's snapshot."""

    def on_training_start(self, snapshot: TrainingSnapshot) -> None:
        pass

    def before_commit(self, update: TrainingUpdate, history: list[Metrics]) -> TrainingUpdate:
        """Return the update to commit. `history` has the metrics of the earlier updates."""
        return update

    def after_commit(self, snapshot: TrainingSnapshot, metrics: Metrics) -> bool:
        """Return True to stop training."""
        return False

    def on_training_end(self, snapshot: TrainingSnapshot) -> None:
        pass


class MetricsCallback(Callback):
    """Calls `function` with each update's metrics: the progress display, or the user's `callback=`.

    Only a Boolean True stops training, so that a logging function may return anything else.
    """

    def __init__(self, function: Callable[[Metrics], object]) -> None:
        self._function = function

    def after_commit(self, snapshot: TrainingSnapshot, metrics: Metrics) -> bool:
        result = self._function(metrics)
        return isinstance(result, bool | np.bool_) and bool(result)
