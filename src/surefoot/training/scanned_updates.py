"""Many updates of a compiled environment in one program, for one run or for several under `jax.vmap`.

`train_step` is a rollout followed by `update_state`, traced in 64-bit mode. The program repeats it and
returns every update's state, so the host then logs, checkpoints or stops at any update as it does without it.
The number of updates in a call is an argument, and has no effect on their results.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from surefoot.core.trajectory import EpisodeStatistics
from surefoot.data.compiled_rollout import RolloutRandomness
from surefoot.data.episode_tracker import EpisodeEnds
from surefoot.data.staggering import RunnerState
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.jax_utils.runtime import resolve_futures
from surefoot.training.state import TrainingState
from surefoot.training.train_step import Learner, TrainingBudget, UpdateSummary, update_state

# Bounds on the results of one call, over all its runs.
MAX_UPDATE_COUNT = 32
MAX_CPU_RESULT_BYTES, MAX_ACCELERATOR_RESULT_BYTES = 2**26, 2**30


class RunInputs(NamedTuple):
    """What differs between the runs that share a program."""

    state: TrainingState
    runner_state: RunnerState
    limit_values: Float[np.ndarray, " L"]
    rng: np.random.Generator


class StepOutputs(NamedTuple):
    state: TrainingState  # without its checkpoint candidates
    runner_state: RunnerState
    summary: UpdateSummary
    episode_ends: EpisodeEnds
    is_valid: Bool[Array, ""]  # whether every value of the batch is


class ScannedUpdate(NamedTuple):
    """One run's `StepOutputs`, on the host apart from the environments' states."""

    state: TrainingState
    runner_state: RunnerState
    summary: UpdateSummary
    episodes: EpisodeStatistics
    is_valid: bool
    rng_state: Mapping[str, object]  # of the run's generator, after this update's draws


def train_step(
    learner: Learner,
    budget: TrainingBudget,
    state: TrainingState,
    runner_state: RunnerState,
    limit_values: Float[Array, " L"],
    randomness: RolloutRandomness,
) -> StepOutputs:
    """Collect a rollout and learn from it. It is pure, and must be traced in 64-bit mode."""
    runner_state, rollout, episode_ends, is_valid = learner.runner.trace_rollout(
        state.policy, runner_state, randomness
    )
    budget = budget._replace(power_model=budget.power_model._replace(limits=limit_values))
    state, summary = update_state(learner, state, rollout, budget)
    return StepOutputs(state, runner_state, summary, episode_ends, is_valid)


def get_program_signature(learner: Learner, budget: TrainingBudget) -> Hashable:
    """Runs of one task and algorithm can share a program if they have the same signature."""
    runner = learner.runner
    shape = runner.collector.env_count, runner.rollout_length, runner.max_episode_steps, runner.is_continuing
    return shape, budget.total_steps, repr(budget.power_model._replace(limits=None))


class ScannedUpdates:
    """The program for runs that differ from `learner` only in their `RunInputs`, such as `example`'s."""

    def __init__(self, learner: Learner, budget: TrainingBudget, example: Sequence[RunInputs]) -> None:
        self._collector, self._length = learner.runner.compiled_collector, learner.runner.rollout_length
        step = functools.partial(train_step, learner, budget)
        # Under `vmap` a loop or a branch with a batched condition does extra work, which one run can skip.
        self._step = jax.jit(jax.vmap(step) if len(example) > 1 else _add_run_axis(step))
        self._compiled_scan, self._select_row, self._stack_rows = (
            CompiledFunction(function, is_64_bit=True) for function in (self._scan, _select_row, _stack_rows)
        )

        first, signal_count = example[0], len(learner.runner.env_spec.signals.labels)
        leaves = jax.tree.leaves((_get_learning_state(first.state), first.runner_state))
        step_bytes = 8 * (1 + signal_count) + 4 * learner.actor.actions.noise_size
        update_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
        update_bytes += self._collector.env_count * self._length * step_bytes
        max_bytes = MAX_ACCELERATOR_RESULT_BYTES if is_on_accelerator() else MAX_CPU_RESULT_BYTES
        self.max_update_count = min(math.ceil(max_bytes / (len(example) * update_bytes)), MAX_UPDATE_COUNT)

    def run_updates(self, runs: Sequence[RunInputs], count: int) -> list[Iterator[ScannedUpdate]]:
        """Return the next `count` updates of each run. Its generator is left in its present state."""
        randomness, rng_states = zip(*(self._draw_randomness(run.rng, count) for run in runs), strict=True)
        states, limit_values, randomness = jax.tree.map(
            lambda *leaves: np.stack(leaves),
            *(
                (_get_learning_state(run.state), run.limit_values, run_randomness)
                for run, run_randomness in zip(runs, randomness, strict=True)
            ),
        )
        runner_states = self._stack_rows([run.runner_state for run in runs])
        outputs: StepOutputs = self._compiled_scan(states, runner_states, limit_values, randomness, count)
        episodes = outputs.episode_ends.fetch_by_rollout()
        carries, *runner_rest = outputs.runner_state
        leaves, structure = jax.tree.flatten((outputs.state, runner_rest, outputs.summary, outputs.is_valid))
        leaves = jax.device_get(leaves)

        def iterate_updates(run_index: int) -> Iterator[ScannedUpdate]:
            for index in range(count):
                # Copies, so that a checkpoint candidate does not keep the whole result alive.
                rows = [leaf[index, run_index].copy() for leaf in leaves]
                state, (active_episodes, group), summary, is_valid = jax.tree.unflatten(structure, rows)
                carry = self._select_row(carries, index, run_index)
                yield ScannedUpdate(
                    state,
                    (carry, active_episodes, int(group)),
                    summary,
                    episodes[index * len(runs) + run_index],
                    bool(is_valid),
                    rng_states[run_index][index],
                )

        return [iterate_updates(run_index) for run_index in range(len(runs))]

    def _draw_randomness(
        self, rng: np.random.Generator, count: int
    ) -> tuple[RolloutRandomness, list[Mapping[str, object]]]:
        """Return `count` rollouts' draws, padded to `max_update_count`, and `rng`'s state after each."""
        initial_state, draws, states = rng.bit_generator.state, [], []
        for _ in range(count):
            draws.append(self._collector.draw_randomness(self._length, rng))
            states.append(rng.bit_generator.state)
        rng.bit_generator.state = initial_state
        draws += draws[-1:] * (self.max_update_count - count)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *draws), states

    def _scan(
        self,
        states: TrainingState,
        runner_states: RunnerState,
        limit_values: Float[Array, "runs L"],
        randomness: RolloutRandomness,
        count: Int[Array, ""],
    ) -> StepOutputs:
        """Like `jax.lax.scan` of a variable length. Outputs have the axes (`max_update_count`, runs, ...)."""

        def run_step(index: Array | int, carry: tuple[TrainingState, RunnerState]) -> StepOutputs:
            return self._step(*carry, limit_values, jax.tree.map(lambda x: x[:, index], randomness))

        def store_row(buffers: StepOutputs, index: Array, outputs: StepOutputs) -> StepOutputs:
            return jax.tree.map(lambda buffer, x: buffer.at[index].set(x), buffers, outputs)

        # A row is stored from the loop's carry, one iteration late. Otherwise XLA may compute the stored and
        # the carried state in two fusions that round differently, and a resume would not be bit-identical.
        def advance(
            index: Array, loop_state: tuple[StepOutputs, StepOutputs]
        ) -> tuple[StepOutputs, StepOutputs]:
            previous, buffers = loop_state
            return run_step(index, previous[:2]), store_row(buffers, index - 1, previous)

        types = jax.eval_shape(functools.partial(run_step, 0), (states, runner_states))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)
        buffers = jax.tree.map(lambda x: jnp.zeros((self.max_update_count, *x.shape), x.dtype), types)
        initial = zeros._replace(state=states, runner_state=runner_states)
        last, buffers = jax.lax.fori_loop(0, count, advance, (initial, buffers))
        return store_row(buffers, count - 1, last)


def _get_learning_state(state: TrainingState) -> TrainingState:
    return resolve_futures(state._replace(window=None, candidates=None))  # type: ignore[arg-type]


def _add_run_axis(step: functools.partial[StepOutputs]) -> PyTree:
    def run_single(*arguments: PyTree) -> StepOutputs:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], step(*jax.tree.map(lambda x: x[0], arguments)))

    return run_single


def _select_row(tree: PyTree, index: Int[Array, ""], run_index: Int[Array, ""]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index, run_index], tree)


def _stack_rows(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
