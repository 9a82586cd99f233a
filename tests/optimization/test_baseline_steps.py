"""The steps of PCPO and C-TRPO against their closed forms."""

import numpy as np

from surefoot.optimization.trust_region import Subproblem


def test_projection_and_barrier_steps_equal_their_closed_forms():
    rng = np.random.default_rng(0)
    rows, root = rng.normal(size=(2, 5)), rng.normal(size=(5, 5))
    (g, b), fisher = rows, root @ root.T + np.eye(5)
    subproblem = Subproblem(rows, np.linalg.solve(fisher, rows.T).T, rows, 0.01)

    def compute_natural_step(metric):
        direction = np.linalg.solve(metric, g)
        return direction * np.sqrt(0.02 / (g @ direction))

    step, cost_direction = compute_natural_step(fisher), np.linalg.solve(fisher, b)
    c = -0.5 * b @ step if b @ step > 0 else -1.1 * b @ step
    expected = step - (c + b @ step) / (b @ cost_direction) * cost_direction
    np.testing.assert_allclose(
        subproblem.solve_projection(np.array([c])),
        expected / max(np.sqrt(expected @ fisher @ expected / 0.02), 1),
    )
    np.testing.assert_allclose(
        subproblem.solve_with_barrier_hessian(np.array([3.0])),
        compute_natural_step(fisher + 3 * np.outer(b, b)),
    )
