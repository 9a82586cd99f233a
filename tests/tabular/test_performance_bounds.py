"""The bounds of CPO and of Theorem 4.1, and the update that is penalised by total variation."""

import numpy as np
import pytest

import surefoot as sf
from conic_programs import maximize_linear, require_at_most, require_equal
from finite_models import DenseReference, build_garnet


def generate_case(seed):
    rng = np.random.default_rng(seed)
    model = sf.FiniteCMDP(*build_garnet(6, seed, 3, 2), discount=rng.choice([0, 0.3, 0.7, 0.95]))
    return model, *rng.dirichlet(np.full(3, rng.choice([0.5, 5])), (2, 6)), rng.random()


def test_bounds_contain_actual_change():
    for seed in range(150):
        model, old, new, alpha = generate_case(seed)
        for cost in (None, "b"):
            compute_total = DenseReference(model, cost).total
            tv_bound = sf.bounds.total_variation_bound(model, old, new, cost)
            kl_bound = sf.bounds.kl_bound(model, old, new, cost)
            mixture_bound = sf.bounds.mixture_bound(model, old, new, alpha, cost)
            assert tv_bound.actual == pytest.approx(compute_total(new) - compute_total(old), abs=1e-9)
            assert mixture_bound.actual == pytest.approx(
                compute_total(old + alpha * (new - old)) - compute_total(old), abs=1e-9
            )
            assert kl_bound.lower <= tv_bound.lower <= tv_bound.upper <= kl_bound.upper
            assert all(
                change.lower - 1e-9 <= change.actual <= change.upper + 1e-9
                for change in (tv_bound, mixture_bound)
            )


def test_bound_coefficients():
    model, old, new, _ = generate_case(4)
    reference, gamma, alpha = DenseReference(model), model.discount, 0.3
    distribution, expected_advantages = reference.states(old), (reference.advantages(old) * new).sum(axis=1)
    max_advantage, advantage = np.abs(expected_advantages).max(), distribution @ expected_advantages
    assert gamma > 0
    expected_mixture_bound = (
        alpha / (1 - gamma) * (advantage - 2 * alpha * gamma * max_advantage / (1 - gamma * (1 - alpha)))
    )
    assert (1 - gamma) * sf.bounds.mixture_bound(model, old, new, alpha).lower == pytest.approx(
        expected_mixture_bound
    )
    variation = distribution @ np.abs(new - old).sum(axis=1) / 2
    expected_tv_bound = (advantage - 2 * gamma / (1 - gamma) * max_advantage * variation) / (1 - gamma)
    assert (1 - gamma) * sf.bounds.total_variation_bound(model, old, new).lower == pytest.approx(
        expected_tv_bound
    )


@pytest.mark.parametrize("discount", [0.0, 0.1, 0.3, 0.9])
def test_penalised_update_is_monotone_and_feasible(discount):
    total_improvement = 0
    for seed in range(8):
        model, policy = sf.FiniteCMDP(*build_garnet(6, seed, 3), discount=discount), np.full((6, 3), 1 / 3)
        limits = {name: 1.02 * cost for name, cost in model.evaluate(policy).costs.items()}
        for _ in range(5):
            before, policy = model.evaluate(policy), sf.bounds.penalised_update(model, policy, limits)
            after = model.evaluate(policy)
            assert after.value >= before.value - 1e-12
            assert all(after.costs[name] <= limit + 1e-8 for name, limit in limits.items())
            total_improvement += after.value - before.value
    assert (total_improvement > 1e-3) == (discount < 0.5)  # from 1/2, the penalty exceeds any advantage


def test_penalised_update_matches_conic_solver():
    model, old = sf.FiniteCMDP(*build_garnet(6, 1, 3), discount=0.1), np.full((6, 3), 1 / 3)
    weights = np.repeat(DenseReference(model).states(old), 3)
    # The variables are the new policy and a bound on its distance from `old`; these matrices select them.
    policy, distance = np.split(np.eye(2 * old.size), 2)

    def build_bound(cost, sign):
        advantages = DenseReference(model, cost).advantages(old).ravel() / 0.9
        penalty = 0.1 / 0.9 * np.abs(advantages).max() * weights @ distance
        return ((weights * advantages) @ policy + sign * penalty) / 0.9

    optimum = maximize_linear(
        build_bound(None, -1),
        require_at_most(build_bound("a", 1), 0.005),
        require_equal(policy.reshape(6, 3, -1).sum(axis=1), 1),
        require_at_most(-policy, 0),
        *(require_at_most(sign * policy - distance, sign * old.ravel()) for sign in (1, -1)),
    ).value
    new = np.asarray(sf.bounds.penalised_update(model, old, {"a": model.evaluate(old).costs["a"] + 0.005}))
    attained = build_bound(None, -1) @ np.append(new, np.abs(new - old))
    assert optimum > 0.01 and attained == pytest.approx(optimum, abs=1e-6)
    with pytest.raises(sf.Infeasible):
        sf.bounds.penalised_update(model, old, {"a": 0})
