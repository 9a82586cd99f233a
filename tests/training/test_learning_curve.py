"""The warnings that a run's learning curve gives."""

import numpy as np
import pytest

from surefoot.training.learning_curve import find_training_warnings

PROGRESS = np.linspace(0, 1, 100)


def make_metrics(returns, terminated_counts=0, seed=0):
    noisy = returns + np.random.default_rng(seed).normal(0, 3, len(returns))
    counts = np.broadcast_to(terminated_counts, len(returns)).tolist()
    return [
        {"return": value, "episodes": 10}
        | ({"terminated_episodes": count, "terminated_return": value} if count else {})
        for value, count in zip(noisy.tolist(), counts, strict=True)
    ]


def test_rising_return_is_reported():
    (warning,) = find_training_warnings(make_metrics(100 * PROGRESS))
    assert "still improving" in warning


@pytest.mark.parametrize("returns", [np.minimum(200 * PROGRESS, 100), 0 * PROGRESS], ids=["plateau", "flat"])
def test_settled_return_is_rarely_reported(returns):
    assert sum(bool(find_training_warnings(make_metrics(returns, seed=seed))) for seed in range(200)) <= 5


def test_repeated_estimates_are_not_independent_samples():
    """With replay, most updates end no episode and repeat the latest estimate."""
    metrics = [
        {"return": float(value), "episodes": int(index == 0)}
        for value in (0, 0, 0, 0, 0, 0, -10, 10, -5, 15)
        for index in range(50)
    ]
    assert find_training_warnings(metrics) == []


@pytest.mark.parametrize(
    ("final_return", "is_reported"), [(100, True), (300, False)], ids=["hovers", "survives"]
)
def test_truncation_is_reported_only_if_terminating_paid_more(final_return, is_reported):
    is_early = PROGRESS < 0.4
    warnings = find_training_warnings(make_metrics(np.where(is_early, 165, final_return), 9 * is_early))
    assert ["stopped finishing" in warning for warning in warnings] == [True] * is_reported


@pytest.mark.parametrize("metrics", [[], [{"return": None, "episodes": 0}] * 20, make_metrics(np.zeros(1))])
def test_short_or_empty_curve_gives_no_warning(metrics):
    assert find_training_warnings(metrics) == []
