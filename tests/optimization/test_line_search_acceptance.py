"""The conditions under which the line search accepts a step."""

import numpy as np
import pytest

import surefoot as sf
from surefoot.optimization.line_search import CandidateStep, run_line_search


@pytest.mark.parametrize(
    ("c", "kl", "gain", "cost_change", "backtracks"),
    [
        (-1.0, 0.02, 1.0, 0.5, 0),
        (-1.0, 0.04, 1.0, 0.5, 1),  # outside the trust region
        (-0.3, 0.02, 1.0, 0.5, 3),  # uses more than the slack
        (-1.0, 0.02, -1.0, -0.5, None),  # loses reward with nothing to recover from
        (1.0, 0.02, -1.0, -0.5, 0),
        (1.0, 0.02, 1.0, 0.5, None),  # makes a violation worse
        (-1.0, np.nan, 1.0, 0.5, None),
    ],
)
def test_line_search_backtrack_count(c, kl, gain, cost_change, backtracks):
    def evaluate(step_size):
        return CandidateStep(
            None,
            step_size,
            kl * step_size**2,
            gain * step_size,
            step_size * np.array([gain, cost_change]),
            0.0,
        )

    result = run_line_search(evaluate, evaluate(0.0), 1.0, np.array([c]), 0.03, sf.CPO())
    assert (result.is_accepted, result.candidate.step_size, result.backtrack_count) == (
        (False, 0, 15) if backtracks is None else (True, pytest.approx(0.8**backtracks), backtracks)
    )
