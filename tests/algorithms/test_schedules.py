"""The step-size schedule and the entropy bonus."""

import numpy as np
import pytest

import surefoot as sf
from surefoot.algorithms.schedules import EntropyHistory, get_entropy_coefficient, get_scheduled_step_size


@pytest.mark.parametrize(("progress", "expected"), [(0, 1), (0.5, 1), (0.75, 0.52), (1, 0.04)])
def test_step_size_schedule(progress, expected):
    assert get_scheduled_step_size(sf.CPO(final_step_share=0.04), progress) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("entropies", "is_continuous", "progress", "expected"),
    [
        (EntropyHistory(), True, 0, 0),
        (EntropyHistory(1, 1 + np.log(0.5)), True, 0, 0),
        (EntropyHistory(1, 1 + np.log(0.175)), True, 0, 0.3 * np.log(2)),
        (EntropyHistory(1, 1 + np.log(0.175)), True, 0.7, 0),
        (EntropyHistory(2, 0.175), False, 0.5, 0.3 * np.log(2)),
        (EntropyHistory(2, 0), False, 0.5, 0.3),
    ],
)
def test_entropy_bonus_applies_only_below_the_scheduled_bound(entropies, is_continuous, progress, expected):
    coefficient = get_entropy_coefficient(sf.CPO(), progress, entropies, is_continuous=is_continuous)
    assert coefficient == pytest.approx(expected)


def test_entropy_history_keeps_the_first_value():
    assert EntropyHistory().record(3.0, 2.0).record(2.0, 1.0) == (3.0, 1.0)
