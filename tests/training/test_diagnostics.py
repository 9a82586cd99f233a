"""The cause that is reported for a run that does not meet its limits of 1."""

import numpy as np
import pytest

from checkpoint_fixtures import make_certificate
from surefoot.training.diagnostics import diagnose_failure

CONSTANT, DECREASING, REBOUNDING = np.full(100, 2.0), np.linspace(9, 2, 100), np.repeat([0.5, 2], [20, 80])


@pytest.mark.parametrize(
    ("curve", "limit_count", "agreement", "expected"),
    [
        (CONSTANT, 1, 0.1, "seems unreachable"),
        (np.where(np.arange(100) == 9, 0, 2), 1, 1, "seems unreachable"),
        (DECREASING, 1, 1, "had not settled"),
        (CONSTANT[:10], 1, 1, "had not settled"),
        (REBOUNDING, 1, 1, r"met for a while, but not held (cost0: least seen in training 0.5)"),
        (REBOUNDING, 2, 1, "may conflict"),
        (DECREASING, 2, 0.1, "seem to conflict"),
    ],
)
def test_cause_of_violation(curve, limit_count, agreement, expected):
    metrics = [{"costs": {"cost0": cost, "cost1": cost}, "agreement": agreement} for cost in curve]
    assert expected in diagnose_failure(make_certificate(*[2.0] * limit_count), metrics)


def test_sample_size_hint_depends_on_bounds_and_not_on_reason_text():
    assert diagnose_failure(make_certificate(0.5), []) is None
    assert "Raise evaluation_steps" in diagnose_failure(make_certificate(0.95, reason="Any text."), [])
    unprovable = make_certificate(0.0, limit=0.0, reason="Too few words.")
    assert diagnose_failure(unprovable, []) == "Too few words."
