"""The callbacks that write a run's logs and checkpoints."""

import contextlib
import time
from collections.abc import Callable

from surefoot.core.errors import RunFailed
from surefoot.policies.base import Policy
from surefoot.policies.parameters import PolicyParameters
from surefoot.storage.checkpoint import Checkpoint
from surefoot.storage.run_directory import RunDirectory
from surefoot.training.callbacks import Callback, Metrics, TrainingSnapshot, TrainingUpdate

MIN_CHECKPOINT_INTERVAL_SECONDS = 5.0
MAX_CHECKPOINT_TIME_FRACTION = 0.03  # of wall-clock time; lengthens the interval if writing is slow


class LogCallback(Callback):
    """Logs each update before it is committed, so that no checkpoint is ahead of the logs."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    def before_commit(self, update: TrainingUpdate, history: list[Metrics]) -> TrainingUpdate:
        self._directory.log_update(update.metrics, update.episodes)
        return update


class CheckpointCallback(Callback):
    """Saves a checkpoint and the current policy at the start of training, periodically, and at its end."""

    def __init__(
        self,
        directory: RunDirectory,
        create_checkpoint: Callable[[TrainingSnapshot], Checkpoint],
        create_policy: Callable[[PolicyParameters], Policy],
    ) -> None:
        self._directory = directory
        self._create_checkpoint, self._create_policy = create_checkpoint, create_policy
        self._next_save_time = 0.0

    def on_training_start(self, snapshot: TrainingSnapshot) -> None:
        self._save_snapshot(snapshot)

    def after_commit(self, snapshot: TrainingSnapshot, metrics: Metrics) -> bool:
        if time.perf_counter() >= self._next_save_time:
            self._save_snapshot(snapshot)
        return False

    def on_training_end(self, snapshot: TrainingSnapshot) -> None:
        self._save_snapshot(snapshot)

    def save_after_error(self, snapshot: TrainingSnapshot, error: BaseException) -> None:
        """Save `snapshot` and note that on `error`. A failure to write does not replace `error`."""
        with contextlib.suppress(RunFailed):
            self._save_snapshot(snapshot)
            error.add_note(
                f"The last good policy is saved in {self._directory.path}, without a certificate. The run "
                "can be resumed."
            )

    def _save_snapshot(self, snapshot: TrainingSnapshot) -> None:
        start_time, state = time.perf_counter(), snapshot.state
        self._directory.save_checkpoint(state.counters.updates, self._create_checkpoint(snapshot).to_bytes())
        self._directory.save_policy(self._create_policy(state.policy))
        interval = (time.perf_counter() - start_time) / MAX_CHECKPOINT_TIME_FRACTION
        self._next_save_time = start_time + max(MIN_CHECKPOINT_INTERVAL_SECONDS, interval)
