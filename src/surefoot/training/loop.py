"""The training loop. It accesses no files: checkpoints, logs and progress are callbacks."""

import time
from collections.abc import Sequence

import numpy as np

from surefoot.data.rollout_runner import RolloutRunner
from surefoot.training.callbacks import Callback, Metrics, TrainingSnapshot, TrainingUpdate
from surefoot.training.trainer import Trainer, TrainingState


class TrainingLoop:
    """Repeats `Trainer.run_iteration` until `total_steps`.

    Between `start` and `finish`, `lockstep.py` may compute the updates instead, and commit them.

    Attributes:
        snapshot: The state after the last complete update. It is replaced in one assignment, so it is
            consistent after an exception or a signal.
        total_steps: A callback may change it, to end the run at another step.
        failure: An exception from those updates, which `finish` raises.
    """

    snapshot: TrainingSnapshot
    failure: Exception | None = None

    def __init__(
        self,
        *,
        trainer: Trainer,
        runner: RolloutRunner,
        rng: np.random.Generator,
        initial_state: TrainingState,
        total_steps: int,
        start_time: float,
    ) -> None:
        """`start_time` is the `time.perf_counter()` from which the metric "seconds" counts."""
        self.trainer, self.runner, self.rng = trainer, runner, rng
        self.total_steps, self._start_time = total_steps, start_time
        self._commit_state(initial_state)

    @property
    def state(self) -> TrainingState:
        return self.snapshot.state

    @property
    def is_running(self) -> bool:
        return not (self._is_stopped or self.failure) and self.state.counters.steps < self.total_steps

    def run(self, callbacks: Sequence[Callback], history: list[Metrics]) -> None:
        self.start(callbacks, history)
        self.finish()

    def start(self, callbacks: Sequence[Callback], history: list[Metrics]) -> None:
        """Each update's metrics will be appended to `history`. Each hook runs in the order of `callbacks`."""
        self._callbacks, self._history, self._is_stopped = callbacks, history, False
        for callback in callbacks:
            callback.on_training_start(self.snapshot)

    def finish(self) -> None:
        """Run the updates that remain."""
        while self.is_running:
            self.run_iteration()
        if self.failure:
            raise self.failure
        for callback in self._callbacks:
            callback.on_training_end(self.snapshot)

    def run_iteration(self) -> None:
        self.commit_update(self.trainer.run_iteration(self.state, self.rng), time.perf_counter())

    def commit_update(self, update: TrainingUpdate, end_time: float) -> None:
        """Adopt `update`, which ended at the `time.perf_counter()` of `end_time`."""
        update = update._replace(metrics=update.metrics | {"seconds": end_time - self._start_time})
        for callback in self._callbacks:
            update = callback.before_commit(update, self._history)
        self._commit_state(update.state)
        self._history.append(update.metrics)
        stop_requests = [callback.after_commit(self.snapshot, update.metrics) for callback in self._callbacks]
        self._is_stopped = any(stop_requests)

    def restore_state(self, state: TrainingState, elapsed_seconds: float) -> None:
        """Continue from the `state` that an earlier process reached after `elapsed_seconds`."""
        self._start_time -= elapsed_seconds
        self._commit_state(state)

    def _commit_state(self, state: TrainingState) -> None:
        self.snapshot = TrainingSnapshot(
            state=state,
            runner_state=self.runner.checkpoint_state,
            rng_state=self.rng.bit_generator.state,
            elapsed_seconds=time.perf_counter() - self._start_time,
        )
