"""The built-in `Constraint` classes."""

import itertools

import numpy as np
import pytest

import surefoot as sf
from surefoot.constraints.base import IntervalMethod
from surefoot.constraints.limit import parse_limit
from surefoot.constraints.registry import CONSTRAINT_CLASSES


@pytest.mark.parametrize("step_range", [(0, 2), (1, 2), (-3, -1), (-1, 2)])
@pytest.mark.parametrize(
    ("kind", "compute_statistic"),
    [("episode", sum), ("step", np.mean), ("discounted", lambda costs: np.polyval(costs[::-1], 0.5))],
)
def test_range_matches_enumerated_episodes(kind, compute_statistic, step_range):
    episodes = [costs for length in range(1, 5) for costs in itertools.product(step_range, repeat=length)]
    values = list(map(compute_statistic, episodes))
    actual = sf.Limit(1, kind).constraint.compute_range(step_range, max_length=4, discount=0.5)
    assert actual == pytest.approx((min(values), max(values)))


@pytest.mark.parametrize(
    ("kind", "expected"), [("episode", None), ("step", (0, 1)), ("discounted", (0, 2)), ("probability", None)]
)
def test_range_without_maximum_length(kind, expected):
    assert sf.Limit(1, kind).constraint.compute_range((0, 1), max_length=None, discount=0.5) == expected


@pytest.mark.parametrize(
    ("limit", "max_length", "expected"),
    [
        (sf.Limit(0.1, "probability"), None, IntervalMethod.CLOPPER_PEARSON),
        (sf.Limit(1), 10, IntervalMethod.CAPPED_BETTING),
        (sf.Limit(1, bounds=(0, 2)), None, IntervalMethod.BETTING),
        (sf.Limit(1, "step", bounds=(0, 2)), None, IntervalMethod.CAPPED_BETTING),
        (sf.Limit(1, "step", bounds=(0, 2)), 10, IntervalMethod.BETTING),
    ],
)
def test_interval_method(limit, max_length, expected):
    assert limit.constraint.get_interval_method(max_length) is expected


@pytest.mark.parametrize("kind", CONSTRAINT_CLASSES)
def test_text_round_trip(kind):
    assert parse_limit(f"heat={sf.Limit(0.25, kind)}") == ("heat", sf.Limit(0.25, kind))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "stpe"}, "Did you mean 'step'"),
        ({"kind": "probability"}, "between 0 and 1"),
        ({"above": 1}, "`above` belongs"),
        ({"bounds": (3, 3)}, "first smaller"),
    ],
)
def test_invalid_limit(options, message):
    with pytest.raises(sf.BadInput, match=message):
        sf.Limit(2, **options)
