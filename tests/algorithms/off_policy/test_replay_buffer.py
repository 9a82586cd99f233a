"""The replay buffer and the TD targets, against plain loops."""

import numpy as np
import pytest

from surefoot.algorithms.off_policy.critic import Objectives, compute_td_targets
from surefoot.algorithms.off_policy.replay_buffer import BufferAllocator, ReplayBuffer

ROW_COUNT, ENV_COUNT = 40, 3


def make_random_buffer(seed):
    """Episodes end, are restarted without an end, and may be followed by an autoreset step."""
    rng = np.random.default_rng(seed)
    shape = (ROW_COUNT, ENV_COUNT)
    ended, is_restarted = rng.random(shape) < 0.2, rng.random(shape) < 0.1
    valid, elapsed = np.ones(shape, bool), np.zeros(shape, np.int32)
    for row in range(1, ROW_COUNT):
        valid[row] = ~(ended[row - 1] & (rng.random(ENV_COUNT) < 0.5))
        ended[row] &= valid[row]
        is_new = ended[row - 1] | is_restarted[row - 1] | ~valid[row - 1]
        elapsed[row] = np.where(is_new, 0, elapsed[row - 1] + 1)
    indices = np.arange(ROW_COUNT * ENV_COUNT, dtype=np.float32).reshape(*shape, 1)
    increments = rng.normal(size=(*shape, 2)).astype(np.float32)
    masks = np.zeros((*shape, 0), bool)
    return ReplayBuffer(indices, masks, elapsed, increments, -indices, increments, ended, valid), is_restarted


@pytest.mark.parametrize("seed", range(3))
def test_td_targets_match_a_loop_over_the_stored_episodes(seed):
    buffer, is_restarted = make_random_buffer(seed)
    discounts, offsets = np.float32([[0.5, 0.6], [0.9, 1]]), np.float32([0, 0.25])

    def is_usable(row, env):
        has_next = row + 1 < ROW_COUNT and not is_restarted[row, env]
        return buffer.valid[row, env] and (buffer.ended[row, env] or has_next)

    def compute_target(row, env):
        next_value = 0 if buffer.ended[row, env] else buffer.obs[row + 1, env, 0]  # the state's index
        return buffer.increments[row, env] - offsets + np.float32(discounts * next_value)

    indices = buffer.sample_indices(5000, (0.5, 1), np.random.default_rng(seed))
    assert set(indices) == {x for x in range(buffer.valid.size) if is_usable(*divmod(x, ENV_COUNT))}
    transitions = buffer.get_transitions(indices)
    targets = compute_td_targets(
        transitions, transitions.next_states.obs[:, :, None], Objectives(discounts, offsets, np.float32(0))
    )
    expected = [compute_target(*divmod(index, ENV_COUNT)) for index in indices]
    np.testing.assert_allclose(targets, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(transitions.actions[:, 0], -indices)


def test_each_stratum_covers_its_window_of_the_latest_rows():
    buffer, _ = make_random_buffer(0)
    usable = np.flatnonzero(buffer.is_usable(np.arange(buffer.valid.size)))
    indices = buffer.sample_indices(6000, (0.25, 1), np.random.default_rng(0))
    assert set(indices[::2]) == set(usable[usable >= 0.75 * buffer.valid.size])
    assert set(indices[1::2]) == set(usable)


def test_a_buffer_without_a_next_state_has_no_sample():
    buffer, _ = make_random_buffer(0)
    first_row = ReplayBuffer(*(array[:1] for array in buffer))._replace(ended=np.zeros((1, ENV_COUNT), bool))
    assert first_row.sample_indices(10, (0.5, 1), np.random.default_rng(0)) is None


def test_appending_keeps_the_latest_rows_and_never_changes_an_earlier_buffer():
    source, allocator, buffers = make_random_buffer(0)[0], BufferAllocator(), [ReplayBuffer.create_empty()]

    def get_rows(start, stop):
        return ReplayBuffer(*(array[start:stop] for array in source))

    for start in range(0, ROW_COUNT, 2):
        buffers.append(allocator.append_rows(buffers[-1], get_rows(start, start + 2), max_row_count=7))
    branch = allocator.append_rows(buffers[-3], get_rows(0, 1), max_row_count=3)
    np.testing.assert_array_equal(branch.obs, source.obs[[34, 35, 0]])
    for count, buffer in enumerate(buffers[1:], 1):
        np.testing.assert_equal(tuple(buffer), tuple(get_rows(max(2 * count - 7, 0), 2 * count)))
