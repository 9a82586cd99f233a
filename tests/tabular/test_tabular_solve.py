"""`solve` and `evaluate` against known values and a reference linear program."""

import functools

import numpy as np
import pytest
from scipy import sparse

import surefoot as sf
from conic_programs import maximize_linear, require_at_most, require_equal
from finite_models import build_garnet, build_grid_world, build_model, build_queue
from surefoot.tabular.precision import MAX_DIRECT_SOLVE_STATES
from surefoot.tabular.solvers.solve import MAX_LINEAR_PROGRAM_CHOICES


@pytest.mark.parametrize("method", ["auto", "highs"])
@pytest.mark.parametrize(
    ("env", "discount", "value"),
    [
        ("Taxi-v4", 0.99, 6.3274643),
        ("Taxi-v4", 1, 7.93),
        ("CliffWalking-v1", 0.99, -12.2478977),
        ("CliffWalking-v1", 1, -13),
        ("FrozenLake-v1", 1, 14 / 17),
    ],
)
def test_gymnasium_tables(env, discount, value, method):
    solution = sf.solve(sf.FiniteCMDP.from_gymnasium(env, discount=discount), method=method)
    assert solution.value == pytest.approx(value, abs=1e-7) and solution.gap < 1e-6


@pytest.mark.parametrize("states", [3, 2000])
@pytest.mark.parametrize("reward", [0, 1])
def test_constant_rewards_and_identical_actions(states, reward):
    transitions = sparse.kron(build_garnet(states, actions=1)[0], np.ones((2, 1)))
    model = sf.FiniteCMDP(transitions, np.full((states, 2), reward), discount=0.9)
    assert sf.solve(model).value == pytest.approx(10 * reward, abs=1e-9)


@pytest.mark.parametrize("method", ["auto", "highs"])
def test_zero_reward_end_component_is_exited(method):
    bernoulli = {3: 0.5, 4: 0.5}
    model = build_model(
        [[1, 1], [1, 2], [bernoulli, bernoulli], [3, 3], [4, 4]],
        [[0, 0], [0, 0], [0.5, 0.5], [0, 0], [0, 0]],
        discount=1,
        terminal=[3, 4],
    )
    solution = sf.solve(model, method=method)
    assert solution.value == pytest.approx(0.5) == model.evaluate(solution.policy).value


def test_undiscounted_totals():
    assert sf.solve(
        build_model([[{0: 0.9, 1: 0.1}], [1]], [[-10], [0]], discount=1, terminal=[1])
    ).value == pytest.approx(-100)
    self_loop = {"successors": [[0, 1], [1, 1]], "rewards": [[0, -1], [0, 0]], "discount": 1, "terminal": [1]}
    assert (
        sf.solve(build_model(**self_loop)).value,
        sf.solve(build_model(**self_loop, must_terminate=True)).value,
    ) == (
        0,
        -1,
    )
    assert (
        build_model([[0, 1], [1, 1]], [[-1, -1], [0, 0]], discount=1, terminal=[1]).evaluate([0, 0]).value
        == -np.inf
    )


@pytest.mark.parametrize("limits", [{}, {"c": 5}])
@pytest.mark.parametrize(
    "successors", [[[0, 2], [1, 1], [2, 2]], [[1, 2], [1, 1], [2, 2]]], ids=["with_exit", "without_exit"]
)
def test_positive_reward_cycle_is_unbounded(successors, limits):
    model = build_model(
        successors, [[1, 0], [1, 1], [0, 0]], costs={"c": np.zeros((3, 2))}, discount=1, terminal=[2]
    )
    with pytest.raises(sf.Unbounded, match="unbounded"):
        sf.solve(model, limits)


@pytest.mark.parametrize("method", ["columns", "highs"])
def test_limit_bounds_positive_reward_cycle(method):
    model = build_model(
        [[0, 1], [1, 1]], [[2, 0], [0, 0]], costs={"c": [[1, 0], [0, 0]]}, discount=1, terminal=[1]
    )
    assert sf.solve(model, {"c": 3}, method=method).value == pytest.approx(6)


@pytest.mark.parametrize("method", ["columns", "highs"])
def test_conflicting_limits(method):
    costs = {"a": [[1, 0], [0, 0]], "b": [[0, 1], [0, 0]]}
    model = build_model([[1, 1], [1, 1]], np.zeros((2, 2)), costs=costs, discount=1, terminal=[1])
    np.testing.assert_allclose(sf.solve(model, {"a": 0.5, "b": 0.5}, method=method).policy[0], 0.5)
    with pytest.raises(sf.Infeasible, match=r"conflict.*a 0 \(limit 0.4\)") as error:
        sf.solve(model, {"a": 0.4, "b": 0.4}, method=method)
    assert error.value.least_costs == {"a": 0, "b": 0}


@pytest.mark.parametrize("method", ["columns", "highs"])
def test_mixture_where_no_stationary_policy_is_optimal(method):
    # The optimum has occupancy 1/2 in each state, but state 1 is absorbing.
    options = {"successors": [[0, 1], [1, 1]], "costs": {"c": [[0, 1], [1, 1]]}}
    for model in (
        build_model(**options, rewards=[[0, 0], [1, 1]], average=True),
        build_model(**options, rewards=[[0, 1], [0, 0]], discount=1, terminal=[1]),
    ):
        solution = sf.solve(model, {"c": 0.25}, method=method)
        weights = {x[0].argmax(): w for w, x in zip(*vars(solution.policy).values(), strict=True)}
        assert weights == pytest.approx({0: 0.75, 1: 0.25})
        evaluation = model.evaluate(solution.policy)
        assert [solution.value, evaluation.value, evaluation.costs["c"]] == pytest.approx([0.25] * 3)


def test_multichain_average_reward():
    model = build_model(
        [[{1: 0.5, 2: 0.5}, 3], [1, 1], [2, 2], [4, 4], [3, 3]],
        [[0, 9], [1, 1], [3, 4], [5, 5], [-1, -1]],
        average=True,
    )
    np.testing.assert_allclose(sf.solve(model).state_values, [2.5, 1, 4, 2, 2])


def solve_reference_lp(transitions, signals, available, start, limits, criterion):
    states, actions = available.shape
    outflow, steps = np.kron(np.eye(states), np.ones(actions)), criterion.get("horizon", 1)
    discount, identity = criterion.get("discount", 1), np.eye(steps * states * actions)
    occupancy = identity.reshape(steps, states * actions, -1)  # selects each step's variables
    if "horizon" in criterion:
        flow_constraints = [require_equal(outflow @ occupancy[0], start)] + [
            require_equal(outflow @ occupancy[t] - discount * transitions.T @ occupancy[t - 1], 0)
            for t in range(1, steps)
        ]
    elif "average" in criterion:
        flow_constraints = [require_equal(outflow - transitions.T, 0), require_equal(identity.sum(axis=0), 1)]
    else:
        is_terminal = np.isin(np.arange(states), criterion.get("terminal", []))
        flow_constraints = [
            require_equal((outflow - discount * transitions.T)[~is_terminal], start[~is_terminal]),
            require_equal(identity[np.repeat(is_terminal, actions)], 0),
        ]
    totals = signals @ occupancy.sum(axis=0)
    solution = maximize_linear(
        totals[0],
        require_at_most(totals[1:], list(limits)),
        *flow_constraints,
        require_equal(identity[np.tile(~available.ravel(), steps)], 0),
        require_at_most(-identity, 0),
    )
    return solution.value, solution.duals[0]


@pytest.mark.parametrize(
    ("criterion", "method"),
    [
        *(
            (criterion, method)
            for criterion in ({"discount": 0.95}, {"discount": 1, "terminal": [0]})
            for method in ("columns", "highs")
        ),
        ({"horizon": 4}, "auto"),
        ({"horizon": 3, "discount": 0.8}, "auto"),
        ({"average": True}, "auto"),
    ],
    ids=str,
)
def test_matches_reference_lp(criterion, method):
    infeasible_outcomes = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        shape, cost_count = (rng.integers(3, 9), rng.integers(2, 4)), rng.integers(4)
        transitions = 0.97 * rng.dirichlet(np.full(shape[0], 0.3), shape) + 0.03 / shape[0]
        signals, start = rng.normal(size=(1 + cost_count, *shape)), rng.dirichlet(np.ones(shape[0]))
        available = (rng.random(shape) < 0.8) | (np.arange(shape[1]) == 0)
        costs = {f"c{index}": cost for index, cost in enumerate(signals[1:])}
        model = sf.FiniteCMDP(transitions, signals[0], costs, start=start, available=available, **criterion)
        limits = {
            name: cost - rng.uniform(0, 0.6)
            for name, cost in model.evaluate(np.zeros(shape[0])).costs.items()
        }
        flat = transitions.reshape(-1, shape[0]), signals.reshape(1 + cost_count, -1)
        value, multipliers = solve_reference_lp(*flat, available, start, limits.values(), criterion)
        infeasible_outcomes.add(value == -np.inf)
        if value == -np.inf:
            with pytest.raises(sf.Infeasible):
                sf.solve(model, limits, method=method)
            continue
        solution = sf.solve(model, limits, method=method)
        assert solution.value == pytest.approx(value, abs=1e-5) and solution.gap <= 1e-6, seed
        assert all(solution.costs[name] <= limit + 1e-8 for name, limit in limits.items()), seed
        np.testing.assert_allclose(list(solution.multipliers.values()), multipliers, atol=1e-3, rtol=1e-3)
    assert infeasible_outcomes == {True, False}


@pytest.mark.parametrize(
    "family",
    [functools.partial(build_garnet, actions=2, successors=4), build_grid_world, build_queue],
    ids=["random", "grid", "queue"],
)
@pytest.mark.parametrize("discount", [0.9, 0.999])
def test_iterative_solvers_match_highs(family, discount):
    model = sf.FiniteCMDP(*family(529, seed=1), discount=discount, start=7)
    assert model.states > MAX_DIRECT_SOLVE_STATES and model.available.size > MAX_LINEAR_PROGRAM_CHOICES
    min_cost_policy = np.eye(model.actions)[sum(model.costs.values()).argmin(axis=1)]
    unconstrained, limits = sf.solve(model), model.evaluate(0.7 * min_cost_policy + 0.3 / model.actions).costs
    for solution, active_limits in ((unconstrained, {}), (sf.solve(model, limits), limits)):
        assert (
            solution.value == pytest.approx(sf.solve(model, active_limits, method="highs").value, abs=3e-6)
            and solution.gap <= 1e-6
        )
        assert all(solution.costs[name] <= limit + 1e-7 for name, limit in active_limits.items())


@pytest.mark.parametrize("criterion", [{"discount": 0.9999}, {"discount": 1, "terminal": [99_999]}], ids=str)
def test_long_chain(criterion):
    states, discount = 100_000, criterion["discount"]
    next_states = np.clip(np.arange(states)[:, None] + [-1, 1], 0, states - 1).ravel()
    transitions = sparse.csr_array((np.ones(2 * states), (np.arange(2 * states), next_states)))
    rewards = np.where(np.arange(states)[:, None] == states - 1, 0, [-1, -1])
    solution = sf.solve(sf.FiniteCMDP(transitions, rewards, start=0, **criterion))
    exact = -np.sum(discount ** np.arange(states - 1.0))
    assert solution.value == pytest.approx(exact, abs=solution.gap + 1e-7) and solution.gap < 1e-5
