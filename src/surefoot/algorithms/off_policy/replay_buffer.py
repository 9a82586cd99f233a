"""The replay buffer: the latest rows of the rollouts, in host memory, and samples of transitions.

Shapes: R stored rows of N environments, S sampled steps, K signals, D packed observation entries,
C mask entries and A action elements.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from surefoot.algorithms.base import UpdateInputs
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import Array

type Indices = Int[np.ndarray, "..."]  # of steps, as row·N + environment

STRATUM_COUNT = 4  # of a sample for the critics; the first stratum is the recent steps


class States(NamedTuple):
    """The observation, and what else the rest of an episode's statistics depends on."""

    obs: Shaped[Array, "S D"]
    masks: Bool[Array, "S C"] | None
    elapsed: Int[Array, " S"]
    totals: Float[Array, "S K"]  # of the episode's earlier steps
    env_indices: Int[Array, " S"]


class Transitions(NamedTuple):
    states: States
    actions: Shaped[Array, "S A"]
    increments: Float[Array, "S K"]
    is_terminal: Bool[Array, " S"]
    next_states: States


@stored_as(
    obs="obs",
    masks="masks",
    elapsed="elapsed",
    totals="totals",
    actions="actions",
    increments="increments",
    ended="ended",
    valid="valid",
)
class ReplayBuffer(NamedTuple):
    """Consecutive rows of rollouts. A step's next state is in the next row, so none is stored twice."""

    obs: Shaped[np.ndarray, "R N D"]
    masks: Bool[np.ndarray, "R N C"]  # C is 0 without masks
    elapsed: Int[np.ndarray, "R N"]
    totals: Float[np.ndarray, "R N K"]
    actions: Shaped[np.ndarray, "R N A"]
    increments: Float[np.ndarray, "R N K"]
    ended: Bool[np.ndarray, "R N"]
    valid: Bool[np.ndarray, "R N"]

    @staticmethod
    def create_empty() -> ReplayBuffer:
        """Return a buffer with no rows. The first rollout determines its shapes and dtypes."""
        return ReplayBuffer(*np.zeros((len(ReplayBuffer._fields), 0, 0)))

    @staticmethod
    def from_inputs(inputs: UpdateInputs) -> ReplayBuffer:
        """Return the rows of one rollout.

        A truncation ends the return, as it does in a certificate. In a continuing task it is only a
        restart, so it ends nothing, and the step is not usable.
        """
        batch, annotations = inputs.batch, inputs.annotations
        terminated, truncated = np.asarray(batch.terminated), np.asarray(batch.truncated)
        masks = np.zeros((*terminated.shape, 0), bool) if batch.masks is None else batch.masks
        return ReplayBuffer(
            obs=np.asarray(batch.obs),
            masks=np.asarray(masks),
            elapsed=np.asarray(annotations.elapsed),
            totals=np.asarray(annotations.totals_before),
            actions=np.asarray(batch.actions),
            increments=np.asarray(annotations.increments),
            ended=terminated if inputs.is_continuing else terminated | truncated,
            valid=np.asarray(batch.valid),
        )

    @property
    def row_count(self) -> int:
        return len(self.valid)

    @property
    def row_bytes(self) -> int:
        return sum(array[0].nbytes for array in self)

    @property
    def env_count(self) -> int:
        return self.valid.shape[1]

    def get_states(self, indices: Indices) -> States:
        return States(
            obs=_take_steps(self.obs, indices),
            masks=_take_steps(self.masks, indices) if self.masks.shape[-1] else None,
            elapsed=self.elapsed.take(indices),
            totals=_take_steps(self.totals, indices),
            env_indices=(indices % self.env_count).astype(np.int32),
        )

    def is_usable(self, indices: Indices) -> Bool[np.ndarray, "..."]:
        """Return whether each step is stored, valid, and either ends its episode or has its next state.

        The next state is missing in the last row, and where the environments were restarted.
        """
        following = indices + self.env_count
        continues = self.elapsed.take(following, mode="clip") == self.elapsed.take(indices, mode="clip") + 1
        continues &= self.valid.take(following, mode="clip") & (following < self.valid.size)
        is_valid = self.valid.take(indices, mode="clip") & (indices < self.valid.size)
        return is_valid & (continues | self.ended.take(indices, mode="clip"))

    def sample_indices(
        self, count: int, windows: Sequence[float], rng: np.random.Generator
    ) -> Indices | None:
        """Return `count` usable steps, drawn with replacement, or None if no draw was usable.

        The strata alternate: draw i is uniform over the latest fraction `windows[i % len(windows)]` of the
        rows. A stratum without a usable draw repeats those of the others.
        """
        ages = rng.random((count // len(windows), len(windows))) * windows
        rows = self.row_count - 1 - (self.row_count * ages).astype(np.int64)
        indices = rows * self.env_count + rng.integers(self.env_count, size=rows.shape)
        is_usable = self.is_usable(indices)
        if not is_usable.any():
            return None
        strata = [
            np.resize(column[mask] if mask.any() else indices[is_usable], len(column))
            for column, mask in zip(indices.T, is_usable.T, strict=True)
        ]
        return np.stack(strata, axis=1).ravel()

    def get_transitions(self, indices: Indices) -> Transitions:
        """`indices` must be usable."""
        is_terminal = self.ended.take(indices)
        return Transitions(
            states=self.get_states(indices),
            actions=_take_steps(self.actions, indices),
            increments=_take_steps(self.increments, indices),
            is_terminal=is_terminal,
            # After a terminal step the value is 0, and the step's own state is a valid placeholder.
            next_states=self.get_states(indices + self.env_count * ~is_terminal),
        )


def _take_steps(array: Shaped[np.ndarray, "R N X"], indices: Indices) -> Shaped[np.ndarray, "... X"]:
    return array.reshape(-1, array.shape[-1]).take(indices, axis=0, mode="clip")


class BufferAllocator:
    """Appends to buffers in amortized constant time. A buffer that it has returned is never modified.

    Each buffer is a view of a larger allocation, and new rows are written after the end of the latest view.
    """

    def __init__(self) -> None:
        self._allocation = self._latest = ReplayBuffer.create_empty()
        self._end = 0

    def append_rows(self, buffer: ReplayBuffer, rows: ReplayBuffer, max_row_count: int) -> ReplayBuffer:
        """Return the last `max_row_count` rows of `buffer` followed by `rows`."""
        row_count = buffer.row_count + rows.row_count
        if buffer.valid is not self._latest.valid or self._end + rows.row_count > self._allocation.row_count:
            self._allocation = ReplayBuffer(*(np.empty((2 * row_count, *x.shape[1:]), x.dtype) for x in rows))
            self._end = 0
            if buffer.row_count:
                self._write_rows(buffer)
        self._write_rows(rows)
        start = self._end - min(row_count, max_row_count)
        self._latest = ReplayBuffer(*(array[start : self._end] for array in self._allocation))
        return self._latest

    def _write_rows(self, rows: ReplayBuffer) -> None:
        for destination, source in zip(self._allocation, rows, strict=True):
            destination[self._end : self._end + rows.row_count] = source
        self._end += rows.row_count
