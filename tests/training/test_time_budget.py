"""Durations as text, and the division of a time limit."""

import numpy as np
import pytest

import surefoot as sf
from surefoot.core.durations import format_duration, parse_duration
from surefoot.training.time_budget import EvaluationDemand, RateTracker, plan_total_steps


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), ("10m", 600), ("1h30m", 5400), (" 1.5 Hours ", 5400), ("2d 5s", 172_805)],
)
def test_parse_duration(text, expected):
    assert parse_duration("time_limit", text) == expected


@pytest.mark.parametrize("text", ["", "m", "10ms", "-5m", "1h30", "1:30", "nan"])
def test_invalid_duration_is_refused(text):
    with pytest.raises(sf.BadInput, match="time_limit"):
        parse_duration("time_limit", text)


def test_format_duration():
    assert [*map(format_duration, (0.2, 119, 150, 7000, 9000, 10**6))] == [
        "1 s", "119 s", "2.5 min", "117 min", "2.5 h", "12 days",
    ]  # fmt: skip


def test_rates_ignore_compilation():
    rates = RateTracker()
    for seconds in (50, 1, 30, 1):
        rates.record_update(100, seconds, collection_seconds=20 if seconds == 50 else 0.5)
    assert (rates.training_seconds_per_step, rates.collection_seconds_per_step) == (0.01, 0.005)


def test_planned_total_is_the_largest_that_fits():
    rng = np.random.default_rng(0)
    for _ in range(200):
        completed, remaining, rate = rng.integers(1000), rng.uniform(1, 100), rng.uniform(0.001, 0.01)
        demand = EvaluationDemand(
            step_fraction=rng.uniform(0, 4),
            min_steps=rng.integers(20_000),
            seconds_per_step=rng.uniform(0, 0.01),
        )
        total = plan_total_steps(completed, remaining, rate, demand)
        min_seconds = min(demand.min_steps * demand.seconds_per_step, (remaining + completed * rate) / 2)
        steps = np.array([total, total + 1])
        evaluation_seconds = np.maximum(demand.step_fraction * steps * demand.seconds_per_step, min_seconds)
        fitting, excessive = (steps - completed) * rate + evaluation_seconds
        assert fitting <= remaining + 1e-9 < excessive
