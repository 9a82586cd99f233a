"""Episode statistics of `EpisodeTracker` against sums over each episode."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.constraints.limit import normalize_limits
from surefoot.core.trajectory import RolloutBatch
from surefoot.data.episode_tracker import EpisodeTracker

deterministic = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.mark.parametrize("max_numpy_elements", [0, 100], ids=["compiled", "numpy"])
@deterministic
@given(st.integers(0, 2**32))
def test_episode_totals_accumulate_across_batches(max_numpy_elements, seed):
    rng = np.random.default_rng(seed)
    limits = normalize_limits(
        {"total": 1, "later": sf.Limit(1, "discounted"), "over": sf.Limit(0.1, "probability", above=0.5)}
    )
    signals, ended = np.repeat(rng.normal(size=(40, 1, 1)), 4, axis=2), rng.random((40, 1)) < 0.15
    tracker, values, increments = EpisodeTracker(limits, 0.9, 1), [], []
    for rows in np.split(np.arange(40), 10):
        batch = RolloutBatch(
            None, None, None, signals[rows], ended[rows], 0 * ended[rows] > 0, np.ones((4, 1), bool), None
        )
        with mock.patch("surefoot.jax_utils.compiled_function.MAX_NUMPY_ELEMENTS", max_numpy_elements):
            annotations, samples, _ = tracker.update(batch)
        values += samples.values.tolist()
        increments += np.asarray(annotations.increments)[:, 0, 3].tolist()
    episodes = np.split(np.arange(40), np.flatnonzero(ended) + 1)[:-1]
    assert len(values) == len(episodes)
    for rows, value in zip(episodes, values, strict=True):
        episode_signals = signals[rows, 0, 0]
        np.testing.assert_allclose(
            value,
            [
                episode_signals.sum(),
                episode_signals.sum(),
                episode_signals @ 0.9 ** np.arange(len(episode_signals)),
                episode_signals.sum() > 0.5,
            ],
        )
        assert np.take(increments, rows).sum() == value[3]
