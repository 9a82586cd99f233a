"""`trust_region_step` against reference solutions, a conic solver and the KKT conditions."""

import json
import os

import jax
import numpy as np
import pytest

import surefoot as sf
from conic_programs import maximize_linear, require_at_most, require_equal, require_unit_ball
from surefoot.optimization.conjugate_gradient import ConjugateGradient
from surefoot.optimization.trust_region import Subproblem

PROBLEM_COUNT = int(os.environ.get("SUBPROBLEMS", 40))  # for each number of constraints
MAX_SIZE = 11


def compute_h_norm(H, x):
    return np.sqrt(max(x @ H @ x, 0))


def compute_max_changes(H, rows, delta):
    return np.sqrt(2 * delta * np.einsum("ij,ji->i", rows, np.linalg.solve(H, rows.T)))


@pytest.mark.parametrize("as_function", [False, True])
def test_reference_cases(cases, as_function):
    reference_cases = json.loads((cases / "subproblems.json").read_text())["cases"]
    assert len(reference_cases) == 61
    for case in reference_cases:
        H, g, B, c = (np.array(case[key], float) for key in "HgBc")
        delta, name = case["delta"], case["name"]
        result = sf.trust_region_step(H.dot if as_function else H, g, B, c, delta)
        assert result.feasible == case["feasible"] or case.get("knife_edge"), name
        if case["feasible"]:
            scale = compute_max_changes(H, g[None], delta)[0]
            assert abs(g @ result.step - case["objective"]) <= case["objective_tol"] * scale + 1e-15, name
        else:
            assert result.fraction == pytest.approx(case["recovery"]["fraction"], abs=1e-6), name
        if (step := case.get("recovery", case).get("step")) is not None:
            assert compute_h_norm(H, result.step - step) <= case["step_tol"] * np.sqrt(2 * delta), name


def generate_problem(rng, constraint_count):
    """Return (H, g, B, c, delta), often degenerate: zero, parallel or dependent rows, or g in their cone."""
    size = rng.integers(1, MAX_SIZE + 1)
    factor = rng.normal(size=(size, size))
    H, delta = factor @ factor.T + 0.05 * np.eye(size), 10 ** rng.uniform(-3, 0)
    g, B = rng.normal(size=size), rng.normal(size=(constraint_count, size))
    offsets = rng.uniform(-0.8, rng.choice([0.0, 0.2, 0.6, 1.3]), constraint_count) * (
        rng.random(constraint_count) > 0.15
    )
    for row in range(constraint_count):
        source_row, kind = rng.integers(max(row, 1)), rng.integers(14)
        if kind == 0:
            B[row] = 0
        elif kind == 1:
            B[row] = B[source_row] * rng.choice([-2, 1, 3])
        elif kind == 2 and row:
            B[row], offsets[row] = -B[source_row], -offsets[source_row]
        elif kind == 3 and row:
            B[row] = rng.normal(size=row) @ B[:row]
    if constraint_count and rng.random() < 0.25:
        g = (rng.random(constraint_count) * (rng.random(constraint_count) < 0.6)) @ B
    max_changes = compute_max_changes(H, B, delta)
    c = offsets * np.where(max_changes > 0, max_changes, 1)
    row_scales = 10 ** rng.uniform(-6, 6, constraint_count)
    return H, g * 10 ** rng.uniform(-6, 6), B * row_scales[:, None], c * row_scales, delta


def solve_with_clarabel(H, g, B, c, delta):
    """Return the attainable fraction of the violations, and the normalised optimum (None if infeasible)."""
    max_changes = compute_max_changes(H, np.vstack([g, B]), delta)
    has_gradient = max_changes[1:] > 0
    rows, offsets = (
        B[has_gradient] / max_changes[1:][has_gradient, None],
        c[has_gradient] / max_changes[1:][has_gradient],
    )
    # The variables are the whitened step and the fraction; these matrices select from them.
    whitened, fraction = np.eye(len(g) + 1)[:-1], np.eye(len(g) + 1)[-1]
    step = np.sqrt(2 * delta) * np.linalg.inv(np.linalg.cholesky(H).T) @ whitened
    constraints = (
        require_unit_ball(whitened),
        require_at_most(rows @ step + np.outer(np.maximum(offsets, 0), fraction), -np.minimum(offsets, 0)),
    )
    attainable = maximize_linear(fraction, *constraints, require_at_most(fraction, 1)).value
    if attainable < 1 - 1e-6 or (c[~has_gradient] > 0).any():
        return attainable, None
    objective = g / (max_changes[0] or 1) @ step
    return 1, maximize_linear(objective, *constraints, require_equal(fraction, 1)).value


@pytest.mark.parametrize("constraint_count", [*range(9), 30])
def test_matches_conic_solver(constraint_count):
    for seed in range(PROBLEM_COUNT):
        H, g, B, c, delta = problem = generate_problem(
            np.random.default_rng([constraint_count, seed]), constraint_count
        )
        result = sf.trust_region_step(H.dot if seed % 2 else H, g, B, c, delta)
        fraction, objective = solve_with_clarabel(*problem)
        max_changes = compute_max_changes(H, np.vstack([g, B]), delta)
        assert result.feasible == (objective is not None), seed
        assert result.fraction == pytest.approx(fraction, abs=1e-5), seed
        assert compute_h_norm(H, result.step) <= np.sqrt(2 * delta) * (1 + 1e-7), seed
        relaxed_offsets = np.where(c > 0, result.fraction * c, c) * (max_changes[1:] > 0)
        assert (relaxed_offsets + B @ result.step <= 1e-7 * max_changes[1:]).all(), seed
        if result.feasible:
            assert g @ result.step / (max_changes[0] or 1) == pytest.approx(objective, abs=1e-6), seed


@pytest.mark.parametrize("constraint_count", range(9))
def test_kkt_conditions_and_zero_duality_gap(constraint_count):
    feasible_count = 0
    for seed in range(5 * PROBLEM_COUNT):
        H, g, B, c, delta = generate_problem(
            np.random.default_rng([constraint_count, seed]), constraint_count
        )
        result = sf.trust_region_step(H, g, B, c, delta)
        if not result.feasible:
            continue
        feasible_count += 1
        x, lam, nu = result.step, result.kl_multiplier, result.multipliers
        tolerance = 1e-6 * compute_max_changes(H, g[None], delta)[0]
        assert lam >= 0 and (nu >= 0).all()
        assert compute_max_changes(H, (g - nu @ B - lam * H @ x)[None], delta)[0] <= tolerance, seed
        assert np.abs(nu * (c + B @ x)).sum() + abs(lam * (x @ H @ x / 2 - delta)) <= tolerance, seed
        # The dual, (q - 2r·ν + νᵀSν)/2λ - ν·c + λδ, whose first term vanishes with λ.
        lagrangian_gradient = g - nu @ B
        quadratic_term = (
            lagrangian_gradient @ np.linalg.solve(H, lagrangian_gradient) / (2 * lam)
            if lam * delta > tolerance
            else 0
        )
        assert abs(quadratic_term - nu @ c + lam * delta - g @ x) <= 3 * tolerance, seed
    assert feasible_count >= PROBLEM_COUNT


@pytest.mark.parametrize("constraint_count", [1, 4])
def test_traced_solution_matches_numpy(constraint_count):
    def solve(gradients, directions, c):
        result = Subproblem(gradients, directions, gradients, delta=0.5).solve(c)
        return result.step, result.feasible, result.fraction

    problems = []
    for seed in range(10 * PROBLEM_COUNT):
        H, g, B, c, delta = generate_problem(np.random.default_rng(seed), constraint_count)
        gradients = np.vstack([g, B])
        padding = [(0, 0), (0, MAX_SIZE - len(g))]
        directions = np.linalg.solve(H, gradients.T).T
        problems.append((np.pad(gradients, padding), np.pad(directions, padding), c / np.sqrt(2 * delta)))
    with jax.enable_x64(True):
        traced = jax.device_get(jax.jit(jax.vmap(solve))(*map(np.array, zip(*problems, strict=True))))
    expected = zip(*(solve(*problem) for problem in problems), strict=True)
    for actual_values, expected_values in zip(traced, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-5)
    assert 0.2 < traced[1].mean() < 0.98


def test_single_constraint_closed_form():
    result = sf.trust_region_step(np.eye(2), [1, 1], [[1, 0]], [0.6], delta=0.5)
    np.testing.assert_allclose(result.step, [-0.6, 0.8])
    assert (result.kl_multiplier, *result.multipliers) == pytest.approx((1.25, 1.75))


def test_constraints_are_exact_with_truncated_cg():
    rng = np.random.default_rng(0)
    H, gradients = np.diag(np.geomspace(1e-3, 1, 200)), rng.normal(size=(3, 200))
    gradients[1:] += gradients[0]
    state = ConjugateGradient.initialize(gradients)
    for _ in range(3):
        state = state.step(lambda rows: rows @ H, 0.0)
    c = np.array([0.5, 0.2])
    step = Subproblem(gradients, state.solution, gradients - state.residual, 0.01).solve(c).step
    assert (c + gradients[1:] @ step).max() == pytest.approx(0, abs=1e-10)
    assert step @ H @ step / 2 == pytest.approx(0.01)


def test_clip_violations_reserves_radius_for_objective():
    gradients = np.eye(3) * [1, 1, 1e-6]
    subproblem = Subproblem(gradients, gradients, gradients, delta=0.5)
    relaxed_offsets = subproblem.clip_violations(np.array([50.0, 50.0]), radius_fraction=0.6)
    # The constraint with the small gradient gets the same fraction of the radius as the other.
    np.testing.assert_allclose(
        subproblem.solve(relaxed_offsets).step, [0.8, -0.6 / 2**0.5, -0.6 / 2**0.5], atol=1e-7
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"H": [[1, 0], [0, -1]]}, "positive definite"),
        ({"H": lambda v: -v}, "positive definite"),
        ({"H": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"H": np.eye(3)}, "shape"),
        ({"g": [np.nan, 1]}, "g contains nan"),
        ({"c": [0, 0]}, "shape"),
        ({"delta": 0}, "delta"),
    ],
)
def test_invalid_arguments(overrides, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.trust_region_step(
            **{"H": np.eye(2), "g": [1, 1], "B": [[1, 0]], "c": [0], "delta": 0.1, **overrides}
        )
