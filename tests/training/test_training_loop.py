"""The order of the loop's hooks, and its snapshot after an exception, with a trainer that only counts."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from surefoot.training.callbacks import Callback, MetricsCallback, TrainingUpdate
from surefoot.training.loop import TrainingLoop


def make_state(steps):
    return SimpleNamespace(counters=SimpleNamespace(steps=steps))


def make_loop(total_steps):
    def run_iteration(state, rng):
        steps = state.counters.steps + 10
        return TrainingUpdate(make_state(steps), {"steps": steps, "sample": rng.random()}, None)

    return TrainingLoop(
        trainer=SimpleNamespace(run_iteration=run_iteration),
        runner=SimpleNamespace(checkpoint_state=None),
        rng=np.random.default_rng(0),
        initial_state=make_state(0),
        total_steps=total_steps,
        start_time=time.perf_counter(),
    )


class RecordingCallback(Callback):
    def __init__(self):
        self.events = []

    def on_training_start(self, snapshot):
        self.events.append(f"start {snapshot.state.counters.steps}")

    def before_commit(self, update, history):
        self.events.append(f"before {len(history)}")
        return update._replace(metrics=update.metrics | {"recorded": True})

    def after_commit(self, snapshot, metrics):
        self.events.append(f"after {snapshot.state.counters.steps}")
        return False

    def on_training_end(self, snapshot):
        self.events.append(f"end {snapshot.state.counters.steps}")


def test_hook_order():
    callback, history = RecordingCallback(), []
    make_loop(total_steps=15).run([callback], history)
    assert callback.events == ["start 0", "before 0", "after 10", "before 1", "after 20", "end 20"]
    assert [(metrics["steps"], metrics["recorded"]) for metrics in history] == [(10, True), (20, True)]


@pytest.mark.parametrize(("result", "final_steps"), [(True, 10), (np.True_, 10), (None, 30), (1, 30)])
def test_only_boolean_true_stops_training(result, final_steps):
    callback = RecordingCallback()
    make_loop(total_steps=30).run([MetricsCallback(lambda metrics: result), callback], [])
    assert callback.events[-2:] == [f"after {final_steps}", f"end {final_steps}"]


def test_exception_before_commit_keeps_the_previous_snapshot():
    class FailingCallback(Callback):
        def before_commit(self, update, history):
            if history:
                raise OSError
            return update

    loop, history, reference_rng = make_loop(total_steps=30), [], np.random.default_rng(0)
    with pytest.raises(OSError):
        loop.run([FailingCallback()], history)
    assert [metrics["sample"] for metrics in history] == [reference_rng.random()]
    assert (loop.state.counters.steps, loop.snapshot.rng_state) == (10, reference_rng.bit_generator.state)
