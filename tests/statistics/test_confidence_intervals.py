"""Confidence intervals and alpha spending, against independent results."""

import numpy as np
import pytest
from scipy import stats

from surefoot.statistics.alpha_spending import get_attempt_alpha_fraction
from surefoot.statistics.confidence_intervals import compute_clopper_pearson_interval


@pytest.mark.parametrize("hits", [0, 3, 50])
def test_clopper_pearson_matches_scipy(hits):
    expected = stats.binomtest(hits, 50).proportion_ci(0.9)
    assert compute_clopper_pearson_interval(np.arange(50) < hits, 0.05)[:2] == pytest.approx(tuple(expected))


def test_attempt_alpha_fractions_sum_to_one():
    assert sum(map(get_attempt_alpha_fraction, range(1, 10_001))) == pytest.approx(1 - 2e-5)
