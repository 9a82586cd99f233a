"""CPI on known models, against independently computed exact values."""

import itertools

import numpy as np
import pytest
from scipy import sparse

import surefoot as sf
from cpi_envs import record_policies
from finite_models import DenseReference, build_chain, build_garnet, build_grid_world, build_model
from rational_cmdp import draw_problem, evaluate_exactly, solve_exactly
from surefoot.algorithms.cpi.exact import ExactCPIProblem


class CachedReference(DenseReference):
    """Keeps its results for the last policy, which the chooser and the estimator both evaluate."""

    _key = None

    def _evaluate(self, policy):
        if (key := np.asarray(policy).tobytes()) != self._key:
            self._key, self._results = key, (super().states(policy), super().advantages(policy))
        return self._results

    def states(self, policy):
        return self._evaluate(policy)[0]

    def advantages(self, policy):
        return self._evaluate(policy)[1]


def create_epsilon_greedy_chooser(exact, epsilon):
    """A chooser whose advantage is exactly OPT - ε, where that is positive."""

    def choose(policy):
        greedy = np.eye(policy.shape[1])[exact.advantages(policy).argmax(axis=1)]
        return policy + max(1 - epsilon / exact.opt(policy), 0) * (greedy - policy)

    return choose


@pytest.mark.parametrize(("has_errors", "model_count"), [(False, 50), (True, 200)])
def test_theorem_4_4_holds(has_errors, model_count):
    """With errors, the chooser and the estimator are as inaccurate as the theorem allows."""
    for seed, error_signs in zip(range(model_count), itertools.cycle([[1], [-1], [1, -1]])):
        rng = np.random.default_rng(seed)
        model = sf.FiniteCMDP(
            *build_garnet(int(rng.integers(2, 9)), seed, 3, 2), discount=rng.uniform(0, 0.6)
        )
        exact, start = CachedReference(model), rng.dirichlet(np.ones(3), model.states)
        epsilon = exact.opt(start) / rng.uniform(2.05, 3)
        signs = itertools.cycle(error_signs)

        def estimate_advantage(policy, candidate, exact=exact, epsilon=epsilon, signs=signs):
            return exact.advantage(policy, candidate) + next(signs) * epsilon / 3 * (1 - 1e-9)

        overrides = (
            {"chooser": create_epsilon_greedy_chooser(exact, epsilon), "estimator": estimate_advantage}
            if has_errors
            else {}
        )
        result = sf.cpi(model, epsilon, start_policy=start, rule="theorem", reward_range=(0, 1), **overrides)
        etas = [record["eta"] for record in result.history]
        assert 1 <= result.updates == len(etas) - 1 <= 72 / epsilon**2
        assert np.diff(etas).min() >= epsilon**2 / 72
        assert (etas[0], etas[-1]) == pytest.approx((exact.eta(start), exact.eta(result.policy)))
        assert exact.opt(result.policy) < 2 * epsilon and result.guarantees.near_greedy


def test_theorem_rule_step_sizes_and_stopping_threshold():
    model, candidate = sf.FiniteCMDP(*build_garnet(4, 0, 2), discount=0.5), np.eye(2)[[0, 1, 1, 0]]
    estimates = iter([0.5, 0.2 + 1e-12, 1000.0, 0.2 - 1e-12])
    result, policies = record_policies(
        model,
        epsilon=0.3,
        rule="theorem",
        reward_range=(0, 2),
        chooser=lambda _: candidate,
        estimator=lambda *_: next(estimates),
    )
    alphas = [0.5 * 0.4 / 8, 0.5 * 0.1 / 8, 1.0]
    assert [record["alpha"] for record in result.history] == pytest.approx([*alphas, None])
    np.testing.assert_allclose(policies[1], (1 - alphas[0]) * 0.5 + alphas[0] * candidate)
    np.testing.assert_allclose(result.policy, candidate)


def test_violated_guarantees_are_false():
    model = sf.FiniteCMDP(*build_garnet(5), discount=0.5)
    assert not sf.cpi(model, 0.001, chooser=lambda policy: policy).guarantees.near_greedy
    worst, estimates = np.eye(4)[model.rewards.argmin(axis=1)], iter([1.0, 0.0])
    result = sf.cpi(model, 0.1, rule="theorem", chooser=lambda _: worst, estimator=lambda *_: next(estimates))
    assert not result.guarantees.improves


@pytest.mark.parametrize(
    "model",
    [
        sf.FiniteCMDP.from_gymnasium("FrozenLake-v1", discount=0.99),
        sf.FiniteCMDP.from_gymnasium("CliffWalking-v1", discount=0.99),
        sf.FiniteCMDP(*build_chain(50), discount=0.99),
        sf.FiniteCMDP(*build_grid_world(900), discount=0.95, minimise=True),
        sf.FiniteCMDP(build_garnet(20)[0], 1e6 + build_garnet(20)[1], discount=0.9),
    ],
)
def test_defaults_reach_the_optimum(model):
    result = sf.cpi(model)
    assert result.value == pytest.approx(sf.solve(model).value, abs=1e-6)
    assert result.guarantees.improves and result.guarantees.near_greedy and result.ending == "converged"


def test_optimality_bound_with_a_restart_distribution():
    model = sf.FiniteCMDP(*build_chain(10), discount=0.9, start=3)
    result = sf.cpi(model, 0.01, rule="theorem", restart=np.full(10, 0.1))
    optimality_gap = 0.1 * (sf.solve(model).value - result.value)
    assert 0 < optimality_gap <= result.optimality_bound <= 0.02 / 0.1**2 * result.mismatch
    assert result.eta == pytest.approx(0.1 * model.evaluate(result.policy).state_values.mean())
    assert sf.cpi(model).mismatch is None


@pytest.mark.parametrize("states", [20, 300, 600], ids=["dense_lu", "sparse_lu", "bicgstab"])
def test_unreachable_big_m_reward_changes_no_result(states):
    """The added state 0 pays −1e15, and leads to the other states."""
    transitions, rewards, _ = build_garnet(states)
    clean, start = (
        sf.FiniteCMDP(transitions, rewards, discount=0.9),
        np.append(0, np.full(states, 1 / states)),
    )
    transitions = sparse.hstack(
        [np.zeros((4 * states + 4, 1)), sparse.vstack([transitions[:4], transitions])]
    )
    model = sf.FiniteCMDP(transitions, np.vstack([np.full(4, -1e15), rewards]), discount=0.9, start=start)
    result, expected = (sf.cpi(x, 1e-3, max_updates=1) for x in (model, clean))
    for name in ("value", "eta", "optimality_bound"):
        assert getattr(result, name) == pytest.approx(getattr(expected, name), rel=1e-6)
    assert result.history[0]["opt"] == pytest.approx(expected.history[0]["opt"], rel=1e-6)
    assert result.optimality_bound >= 0.1 * (sf.solve(clean).value - result.value) > 0


def test_optimality_bound_covers_a_big_m_reward_in_a_rare_state():
    """Action 1 leads with probability 1e-18 to a state that pays 1e20, and only with action 1."""
    model = build_model([[0, {0: 1, 1: 1e-18}], [2, 2], [2, 2]], [[1, 0], [0, 1e20], [0, 0]], discount=0.5)
    result = sf.cpi(model, start_policy=[0, 0, 0], chooser=lambda policy: policy)
    assert result.value == pytest.approx(2) and result.optimality_bound == pytest.approx(0.5 * (100 - 2))


def test_optimality_bound_against_rational_arithmetic():
    for seed in range(30):
        model = draw_problem("discounted", seed)[0]
        result = sf.cpi(model, max_updates=seed % 3 + 1)
        loss = solve_exactly(model, {})[0] - evaluate_exactly(model, result.policy)[0]
        assert result.optimality_bound is None or (1 - model.discount) * loss <= result.optimality_bound


def test_near_greedy_is_proven_independently(monkeypatch):
    model = sf.FiniteCMDP(*build_garnet(5), discount=0.9)
    opt = DenseReference(model).opt(np.full((5, 4), 0.25))
    monkeypatch.setattr(ExactCPIProblem, "compute_opt", lambda *_: 0.0)
    results = [sf.cpi(model, x * opt / 2, chooser=lambda policy: policy) for x in (1 - 1e-9, 1 + 1e-9)]
    assert [result.guarantees.near_greedy for result in results] == [False, True]


def test_fast_rule_minimum_gain_with_an_epsilon_greedy_chooser():
    for seed in range(20):
        model = sf.FiniteCMDP(*build_garnet(10, seed), discount=0.9)
        exact = DenseReference(model)
        result, policies = record_policies(
            model, epsilon=0.003, chooser=create_epsilon_greedy_chooser(exact, 0.003)
        )
        assert np.diff([*map(exact.eta, policies)]).min() >= 0.003**2 / 72
        assert exact.opt(result.policy) < 0.006 and result.updates < 30


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"rule": "quick"}, "rule"),
        ({"limits": {"a": 3}, "start_policy": [0] * 5}, "within the limits"),
        ({"limits": {"a": 9}, "restart": 0}, "restart"),
        ({"reward_range": (0, 0.1)}, "outside reward_range"),
        ({"chooser": lambda policy: 2 * policy}, "chooser"),
        ({"estimator": lambda *_: np.nan}, "estimate"),
        ({"cost_range": {"a": (0, 1)}}, "known model has no argument 'cost_range'"),
        ({"epsilom": 0.1}, "Did you mean 'epsilon'"),
        ({"discount": 0.5}, "model's own"),
    ],
)
def test_invalid_arguments(options, cause):
    with pytest.raises(sf.BadInput, match=cause):
        sf.cpi(sf.FiniteCMDP(*build_garnet(5), discount=0.9), **options)


def test_theorem_rule_rejects_an_excessive_update_count():
    with pytest.raises(sf.BadInput, match=r"about .*e\+0\d updates"):
        sf.cpi(sf.FiniteCMDP(*build_garnet(5), discount=0.9999), 1e-6, rule="theorem")
