"""The package's evaluators and bounds against the theorems behind CPO, on small random MDPs."""

import numpy as np
import pytest

import surefoot as sf
from conic_programs import maximize_linear, require_at_most, require_equal, require_relative_entropy_at_most
from finite_models import DenseReference
from surefoot.tabular import advantages as advantages_module
from surefoot.tabular.advantages import PolicyEvaluator


def generate_model(rng):
    state_count, _ = shape = tuple(rng.integers(2, 7, 2))
    return sf.FiniteCMDP(
        rng.dirichlet(np.full(state_count, 0.3), shape),
        start=rng.dirichlet(np.ones(state_count)),
        discount=rng.choice([0.0, 0.3, 0.9, 0.99]),
        rewards=rng.normal(size=shape),
        costs={"cost": rng.random(shape)},
    )


def generate_policy(rng, model):
    return rng.dirichlet(np.ones(model.actions), model.states)


@pytest.mark.parametrize("max_dense_states", [0, 200], ids=["sparse", "dense"])
def test_policy_evaluator_matches_dense_reference(max_dense_states, monkeypatch):
    monkeypatch.setattr(advantages_module, "MAX_DENSE_STATES", max_dense_states)
    for seed in range(20):
        model = generate_model(rng := np.random.default_rng(seed))
        policy, normalization = generate_policy(rng, model), 1 - model.discount
        totals, advantages, distribution = PolicyEvaluator(model, model.signals)(policy)
        for index, reference in enumerate((DenseReference(model), DenseReference(model, "cost"))):
            assert totals[index] == pytest.approx(reference.total(policy), abs=1e-9)
            np.testing.assert_allclose(
                normalization * advantages[index], reference.advantages(policy), atol=1e-9
            )
        np.testing.assert_allclose(distribution, reference.states(policy), atol=1e-9)


@pytest.mark.parametrize(("signal_index", "cost"), [(0, None), (1, "cost")], ids=["reward", "cost"])
def test_performance_difference_lemma_and_bounds(signal_index, cost):
    max_tightness = 0
    for seed in range(150):
        model = generate_model(rng := np.random.default_rng(seed))
        old, horizon = generate_policy(rng, model), 1 / (1 - model.discount)
        new = old + 10 ** rng.uniform(-2, 0) * (generate_policy(rng, model) - old)
        evaluator, reference = PolicyEvaluator(model, model.signals), DenseReference(model, cost)
        (_, advantages, old_distribution), (*_, new_distribution) = evaluator(old), evaluator(new)
        difference = reference.total(new) - reference.total(old)
        expected_advantages = (new * advantages[signal_index]).sum(axis=1)
        assert difference == pytest.approx(horizon * new_distribution @ expected_advantages, abs=1e-9)

        tv_bound = sf.bounds.total_variation_bound(model, old, new, cost)
        kl_bound = sf.bounds.kl_bound(model, old, new, cost)
        surrogate = horizon * old_distribution @ expected_advantages
        total_variation = old_distribution @ np.abs(new - old).sum(axis=1) / 2
        kl = old_distribution @ (new * np.log(new / old)).sum(axis=1)
        coefficient = 2 * model.discount * horizon**2 * np.abs(expected_advantages).max()
        for bound, divergence in ((tv_bound, total_variation), (kl_bound, np.sqrt(kl / 2))):
            penalty = coefficient * divergence
            assert (bound.lower, bound.upper) == pytest.approx((surrogate - penalty, surrogate + penalty))
            assert bound.lower - 1e-9 <= difference <= bound.upper + 1e-9
        assert kl_bound.lower <= tv_bound.lower and tv_bound.upper <= kl_bound.upper  # Pinsker's inequality
        tightness = abs(difference - tv_bound.surrogate) / (tv_bound.upper - tv_bound.surrogate + 1e-9)
        max_tightness = max(max_tightness, tightness)
    assert max_tightness > 0.2, "the bound is vacuous"


def test_trust_region_update_satisfies_worst_case_bounds():
    """Propositions 1 and 2 of Achiam et al. (2017), for the exact update on the package's advantages."""
    for seed in range(40):
        model = generate_model(rng := np.random.default_rng(seed))
        old, horizon, delta = generate_policy(rng, model), 1 / (1 - model.discount), 10 ** rng.uniform(-3, -1)
        (old_value, old_cost), advantages, distribution = PolicyEvaluator(model, model.signals)(old)
        limit, weights = old_cost + rng.uniform(0, 0.02), np.repeat(distribution, model.actions)
        # The variables are the new policy and a bound on each term of the KL; these matrices select them.
        policy, kl_terms = np.split(np.eye(2 * old.size), 2)
        reward_surrogate, cost_surrogate = ((weights * table.ravel()) @ policy for table in advantages)
        solution = maximize_linear(
            reward_surrogate,
            require_at_most(horizon * cost_surrogate, limit - old_cost),
            require_relative_entropy_at_most(policy, old.ravel(), kl_terms),
            require_at_most(weights @ kl_terms, delta),
            require_equal(policy.reshape(*old.shape, -1).sum(axis=1), 1),
        )
        new = np.maximum(policy @ solution.x, 0).reshape(old.shape)
        max_advantages = np.abs((new * advantages).sum(axis=2)).max(axis=1)
        reward_slack, cost_slack = np.sqrt(2 * delta) * model.discount * horizon**2 * max_advantages + 1e-6
        evaluation = model.evaluate(new)
        assert evaluation.value >= old_value - reward_slack
        assert evaluation.costs["cost"] <= limit + cost_slack
        # Where both constraints are active these are equalities, up to the conic solver's error in the KL.
        reward_bound, cost_bound = (sf.bounds.kl_bound(model, old, new, x) for x in (None, "cost"))
        assert reward_bound.lower >= -1.0001 * reward_slack
        assert old_cost + cost_bound.upper <= limit + 1.0001 * cost_slack
