"""Ill-scaled and ill-conditioned models: every answer is within its gap and its limits."""

import contextlib
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse

import surefoot as sf
from finite_models import build_garnet, build_grid_world, build_model, build_queue
from rational_cmdp import check_problem, draw_problem, evaluate_exactly, solve_exactly
from surefoot.constraints.limit import normalize_limits
from surefoot.tabular import linear_system, precision
from surefoot.tabular.bellman_bounds import find_supersolution
from surefoot.tabular.solvers import linear_program
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.solvers.topological import solve_topologically
from surefoot.tabular.solvers.verification import verify_feasibility, verify_values
from surefoot.tabular.sparse_mdp import SparseMDP

BIG_COST_MODEL = sf.FiniteCMDP(np.ones((1, 3, 1)), [[0, 1, 0]], {"c": [[0, 1, 1e9]]}, discount=0.9)
METHODS = ["auto", "columns"]


@pytest.mark.parametrize("criterion", ["discounted", "total", "horizon", "average"])
def test_random_models_against_rational_arithmetic(criterion):
    outcomes = Counter(
        check_problem(*draw_problem(criterion, seed), METHODS[seed % 2]) for seed in range(101)
    )
    assert outcomes["refused"] <= 1 and outcomes["solved"] > 60 and outcomes["infeasible"] > 5


@pytest.mark.parametrize("criterion", ["discounted", "total", "average"])
def test_methods_for_large_models_against_rational_arithmetic(criterion, monkeypatch):
    monkeypatch.setattr(precision, "MAX_DIRECT_SOLVE_STATES", 0)
    monkeypatch.setattr(linear_system, "MAX_DENSE_STATES", 0)
    outcomes = Counter(check_problem(*draw_problem(criterion, seed), "columns") for seed in range(200, 230))
    assert not outcomes["refused"]


@pytest.mark.parametrize("family", [build_grid_world, build_queue])
def test_topological_solver_matches_policy_iteration(family):
    """Each step also ends the episode with probability 0.01, so the total is the discounted value."""
    transitions, rewards, _ = family(225)
    stopping = sparse.hstack([0.99 * transitions, np.full((900, 1), 0.01)])
    model = sf.FiniteCMDP(
        sparse.vstack([stopping, sparse.csr_array((4, 226))]),
        np.pad(rewards, [(0, 1), (0, 0)]),
        discount=1,
        terminal=[225],
    )
    result = solve_topologically(Problem.from_limits(model, {}))
    expected = sf.solve(sf.FiniteCMDP(transitions, rewards, discount=0.99)).state_values
    np.testing.assert_allclose(result.bounds.state_values[:-1], expected, atol=1e-10)
    assert result.gap < 1e-9


def test_topological_solver_leaves_a_losing_cycle():
    """The first sweeps prefer the cycle, which loses 1 per step, to the exit, which loses 100."""
    model = build_model([[1, 2], [0, 0], [2, 2]], [[-1, -100], [-1, -1], [0, 0]], discount=1, terminal=[2])
    assert solve_topologically(Problem.from_limits(model, {})).bounds.state_values.tolist() == [-100, -101, 0]


def test_topological_solver_against_rational_arithmetic():
    solved_count = 0
    for seed in range(60):
        drawn = draw_problem("total", seed)[0]
        model = sf.FiniteCMDP(
            drawn.transitions, drawn.rewards, {}, 1, drawn.start, terminal=[drawn.states - 1]
        )
        with contextlib.suppress(precision.PrecisionError):
            result = solve_topologically(Problem.from_limits(model, {}))
            policy_value = evaluate_exactly(model, model.to_policy_array(result.mixture[0][1]))[0]
            for exact in (solve_exactly(model, {})[0], policy_value):
                assert abs(exact - Fraction(result.bounds.values[0])) <= result.gap
            solved_count += 1
    assert solved_count > 40


@pytest.mark.parametrize(
    ("reward", "policy", "value", "radius", "is_valid"),
    [
        (1, 1, 1, 1e-14, True),
        (1, 1, 0.9, 0.11, True),
        (1, 1, 0.9, 0.09, False),
        (1, 1, 1.1, 0.09, False),
        (1, 1, np.nan, 1, False),
        (1, 0, 1, 1e-14, False),  # the self-loop satisfies Bellman's equation, but earns 0
        (-1, 1, -1, 1e-14, False),  # so does the exit, but the self-loop is better
        (-1, 0, 0, 0, True),
    ],
)
def test_claimed_values_are_verified(reward, policy, value, radius, is_valid):
    problem = Problem.from_limits(
        build_model([[0, 1], [1, 1]], [[0, reward], [0, 0]], discount=1, terminal=[1]), {}
    )
    mdp = SparseMDP.from_model(problem.model, precision.DIRECT)
    claim = np.int32([policy, 2]), np.array([value, 0.0]), np.array([radius, 0.0])
    with contextlib.nullcontext() if is_valid else pytest.raises(precision.PrecisionError):
        assert verify_values(problem, mdp, problem.idle, *claim).gap == pytest.approx(radius)


@pytest.mark.parametrize("method", METHODS)
def test_big_m_cost(method):
    solution = sf.solve(BIG_COST_MODEL, {"c": 2}, method=method)
    assert (solution.value, solution.costs["c"]) == pytest.approx((2, 2), rel=1e-9)


def test_cpi_with_big_m_cost_or_reward():
    result = sf.cpi(BIG_COST_MODEL, limits={"c": 2})
    assert result.guarantees.feasible and (result.value, result.costs["c"]) == pytest.approx((2, 2), rel=1e-8)
    assert sf.cpi(sf.FiniteCMDP(np.ones((1, 3, 1)), [[0, 1, -1e12]], discount=0.9)).value == pytest.approx(10)


def test_feasibility_is_relative_to_the_limit():
    problem = Problem.from_limits(BIG_COST_MODEL, normalize_limits({"c": 2}))
    assert verify_feasibility(problem, [[0.8, 0.2, 0]])
    assert not verify_feasibility(problem, [[0.8, 0.2, 1e-16]])


@pytest.mark.parametrize("wrong_policy", [[0, 1, 0], [0.9, 0.1, 0]], ids=["infeasible", "suboptimal"])
def test_wrong_answer_of_a_solver_is_not_returned(wrong_policy, monkeypatch):
    solve_linear_program = linear_program.solve_linear_program
    monkeypatch.setattr(
        linear_program,
        "solve_linear_program",
        lambda planner: (np.array(wrong_policy, float), solve_linear_program(planner)[1]),
    )
    model = sf.FiniteCMDP(np.ones((1, 3, 1)), [[0, 1, 0]], {"c": [[0, 1, 1]]}, discount=0.9)
    assert sf.solve(model, {"c": 2}, method="highs").value == pytest.approx(2)


def test_values_that_violate_the_bellman_inequality_are_rejected():
    mdp, rewards = SparseMDP.from_model(BIG_COST_MODEL, precision.DIRECT), BIG_COST_MODEL.signals[0]
    assert find_supersolution(mdp, rewards, np.zeros(1), lambda _: [np.array([10.001])]) == [10.001]
    with pytest.raises(precision.PrecisionError):
        find_supersolution(mdp, rewards, np.zeros(1), lambda _: [np.array([9.999])])


@pytest.mark.parametrize("method", METHODS)
def test_limit_on_a_rare_failure(method):
    """Running pays 1, and with probability 1e-9 leads to state 1, which costs 1 once."""
    successors = [[0, {0: 1 - 1e-9, 1: 1e-9}], [2, 2], [2, 2]]
    costs = {"fails": [[0, 0], [1, 1], [0, 0]]}
    model = build_model(successors, [[0, 1], [0, 0], [0, 0]], costs=costs, discount=0.99)
    solution = sf.solve(model, {"fails": 9.9e-9}, method=method)
    assert (solution.value, solution.costs["fails"]) == pytest.approx((10, 9.9e-9), rel=1e-8, abs=0)


@pytest.mark.parametrize("penalty", [-1e9, -1e10])
def test_average_criterion_with_one_big_m_reward(penalty):
    for seed in range(30):
        transitions, rewards, _ = build_garnet(3, seed, actions=2, successors=2)
        rewards[0, 0] = penalty
        assert check_problem(sf.FiniteCMDP(transitions, rewards, average=True), {}) == "solved"


@pytest.mark.parametrize("penalty", [-1e8, -1e12, -np.inf])
@pytest.mark.parametrize("criterion", [{"discount": 0.95}, {"average": True}], ids=str)
@pytest.mark.parametrize("states", [20, 600])
def test_forbidden_actions(states, criterion, penalty):
    transitions, rewards, costs = build_garnet(states)
    available = np.arange(4 * states).reshape(states, 4) % 7 > 0
    reference = sf.FiniteCMDP(transitions, rewards, costs, available=available, **criterion)
    model = sf.FiniteCMDP(transitions, np.where(available, rewards, penalty), costs, **criterion)
    for limits in ({}, {"a": 0.8 * sf.solve(reference).costs["a"]}):
        solution, expected = sf.solve(model, limits), sf.solve(reference, limits)
        assert abs(solution.value - expected.value) <= solution.gap + expected.gap <= 2e-6


def test_corridor_with_an_unreachable_penalty():
    length = 600
    successors = [[length, min(state + 1, length)] for state in range(length)] + [[length] * 2] * 2
    rewards = [[1, 0.05]] * length + [[0, 0], [-1e9, -1e9]]
    solution = sf.solve(build_model(successors, rewards, discount=1, terminal=[length]))
    assert solution.value == pytest.approx(30.95, abs=1e-9) and solution.gap < 1e-6


def build_haddad_monmege(size, count_steps):
    """From the centre, a walk outwards that returns to the centre with probability 1/2 at each step."""
    successors = [[{state + (1 if state > size else -1): 0.5, size: 0.5}] for state in range(2 * size + 1)]
    successors[0], successors[size], successors[-1] = [0], [{size - 1: 0.7, size + 1: 0.3}], [2 * size]
    rewards = np.ones((2 * size + 1, 1)) if count_steps else 0.5 * (np.arange(2 * size + 1) == 1)[:, None]
    return build_model(successors, rewards, discount=1, terminal=[0, 2 * size], start=size)


@pytest.mark.parametrize("size", [40, 300])
def test_haddad_monmege_chain(size):
    solution = sf.solve(build_haddad_monmege(size, count_steps=False))
    assert abs(solution.value - 0.7) <= solution.gap <= 1e-8
    steps = build_haddad_monmege(size, count_steps=True).evaluate(np.zeros(2 * size + 1)).value
    assert steps == pytest.approx(3 * 2.0 ** (size - 1) - 2, rel=1e-9)


def test_refusal_names_the_conditioning(monkeypatch):
    monkeypatch.setattr(precision, "MAX_DECIMAL_TRANSITIONS", 0)
    with pytest.raises(sf.RunFailed, match="ill-conditioned"):
        sf.solve(build_haddad_monmege(100, count_steps=False))


@pytest.mark.parametrize("successors", [[[0, 0], [1, 1]], [[0, 1], [1, 1]]], ids=["no_exit", "costly_exit"])
def test_infinite_totals_beyond_the_limit_are_infeasible(successors):
    model = build_model(successors, [[1, 1], [0, 0]], costs={"c": [[1, 9], [0, 0]]}, discount=1, terminal=[1])
    with pytest.raises(sf.Infeasible):
        sf.solve(model, {"c": 5})


def test_supremum_through_an_unvisited_cycle():
    """State 1 has a loop that pays 2 per unit of cost. Entering it loses 1, so it is entered very rarely."""
    model = build_model(
        [[2, 1], [2, 1], [2, 2]],
        [[0, -1], [0, 2], [0, 0]],
        costs={"c": [[0, 0], [0, 1], [0, 0]]},
        discount=1,
        terminal=[2],
    )
    assert check_problem(model, {"c": 3}) == "solved"


@pytest.mark.parametrize("method", METHODS)
def test_cycles_that_have_only_a_cost_with_a_slack_limit(method):
    costs = {"steps": np.ones((16, 4))}
    model = sf.FiniteCMDP.from_gymnasium("FrozenLake-v1", costs=costs, discount=1)
    assert sf.solve(model, {"steps": 1000}, method=method).value == pytest.approx(14 / 17)


def test_cycles_with_zero_gain():
    """Potential-based shaping gives every cycle a gain of 0, up to the rounding of the rewards."""
    potentials = np.random.default_rng(0).random(12)
    next_states = (np.arange(12)[:, None] + [-1, 1, 5]) % 12
    rewards = potentials[next_states] - potentials[:, None]
    solution = sf.solve(build_model(next_states.tolist(), rewards, discount=1, terminal=[7]))
    assert solution.value == pytest.approx(potentials[7] - potentials[0], abs=1e-9)


def test_limit_of_zero_on_a_cost_with_both_signs():
    transitions, rewards, costs = build_garnet(600)
    solution = sf.solve(sf.FiniteCMDP(transitions, rewards, {"a": costs["a"] - 0.4}, 0.9), {"a": 0})
    expected = sf.solve(sf.FiniteCMDP(transitions, rewards, costs, 0.9), {"a": 4})
    assert solution.costs["a"] <= 1e-12 and solution.value == pytest.approx(expected.value, abs=1e-6)


def test_limit_from_below():
    model = sf.FiniteCMDP(sparse.csr_array(np.ones((2, 1))), [[1, 0]], {"service": [[0, 1]]}, average=True)
    solution = sf.solve(model, {"service": sf.Limit(0.75, at_least=True)})
    assert (solution.value, solution.costs["service"]) == pytest.approx((0.25, 0.75))
    assert solution.multipliers == pytest.approx({"service": 1}) and solution.limits == {"service": 0.75}
    with pytest.raises(sf.Infeasible, match=r"service 1 \(limit >=2\)") as error:
        sf.solve(model, {"service": sf.Limit(2, at_least=True)})
    assert error.value.least_costs == pytest.approx({"service": 1})
