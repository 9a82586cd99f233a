"""Advances training loops with `ScannedUpdates`: one run, or the runs of a sweep together."""

import collections
import math
import time
from collections.abc import Hashable, Iterator, Sequence

import jax

from surefoot.training.loop import TrainingLoop
from surefoot.training.scanned_updates import RunInputs, ScannedUpdate, ScannedUpdates, get_program_signature

SECONDS_PER_CALL = 0.5  # which bounds the delay of the progress display and of an interrupt


def finish_with_scans(loop: TrainingLoop) -> None:
    """Like `loop.finish`, but run step by step only the updates that `advance_loops` leaves."""
    while loop.is_running:
        advance_loops([loop])
        if loop.is_running:
            loop.run_iteration()
    loop.finish()


def advance_loops(loops: Sequence[TrainingLoop]) -> None:
    """Run the updates of started `loops`, which differ only in their seeds and the values of their limits.

    Each must still be finished, which raises its failure, or runs any updates that could not be compiled.
    """
    groups: dict[Hashable, list[TrainingLoop]] = collections.defaultdict(list)
    for loop in loops:
        if loop.trainer.is_traceable and loop.is_running:
            groups[get_program_signature(loop.trainer.learner, loop.trainer.budget)].append(loop)
    for group in groups.values():
        try:
            _advance_group(group)
        except Exception as error:  # of the shared program, such as a lack of memory
            for loop in group:
                loop.failure = error if loop.is_running else loop.failure


def _advance_group(loops: list[TrainingLoop]) -> None:
    trainer, active, count = loops[0].trainer, loops, 1
    program = ScannedUpdates(trainer.learner, trainer.budget, list(map(_get_inputs, loops)))
    for loop in loops:  # for the final evaluations
        loop.runner.compiled_collector.reuse_programs(trainer.learner.runner.compiled_collector)
    while active:
        count = min(count, program.max_update_count, *map(_count_remaining_updates, active))
        # The number of runs is fixed, so those that have left are replaced by copies of another.
        inputs = list(map(_get_inputs, active + active[:1] * (len(loops) - len(active))))
        start_time = time.perf_counter()
        results = program.run_updates(inputs, count)
        seconds, remaining = (time.perf_counter() - start_time) / count, []
        for loop, updates in zip(active, results, strict=False):
            try:
                if _commit_updates(loop, updates, start_time, seconds):
                    remaining.append(loop)
            except Exception as error:
                loop.failure = error
        active = remaining
        # Joined hosts must make the same calls, whatever their clocks show.
        count = math.ceil(SECONDS_PER_CALL / seconds) if jax.process_count() == 1 else 2 * count


def _commit_updates(
    loop: TrainingLoop, updates: Iterator[ScannedUpdate], start_time: float, seconds_per_update: float
) -> bool:
    """Return whether `loop` continues in this program."""
    for index, update in enumerate(updates):
        # The host repeats such an update, to name the invalid value or to treat the task as continuing.
        if not update.is_valid or loop.runner.has_overdue_episodes(update.runner_state[1]):
            return False
        loop.rng.bit_generator.state = update.rng_state
        loop.commit_update(
            loop.trainer.adopt_update(loop.state, update, seconds_per_update),
            end_time=start_time + (index + 1) * seconds_per_update,
        )
        if not loop.is_running:
            return False
    return True


def _get_inputs(loop: TrainingLoop) -> RunInputs:
    return RunInputs(loop.state, loop.runner.compiled_state, loop.trainer.budget.power_model.limits, loop.rng)


def _count_remaining_updates(loop: TrainingLoop) -> int:
    batch_size = loop.runner.collector.env_count * loop.runner.rollout_length
    return math.ceil((loop.total_steps - loop.state.counters.steps) / batch_size)
