"""The algorithms for large models, their memory, and the processes and threads that run them."""

import itertools
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numba.core import caching
from scipy import sparse
from scipy.optimize import linprog
from scipy.sparse import csgraph

import surefoot as sf
from finite_models import build_garnet, build_grid_world, build_queue
from surefoot.tabular import precision, progress
from surefoot.tabular.formats.csv_writer import write_policy
from surefoot.tabular.kernels import compilation
from surefoot.tabular.solvers.total import TotalPlanner
from surefoot.tabular.sparse_mdp import ChainCache, SparseMDP


def build_multichain(states):
    """Three models side by side. In some states of the first two, action 0 leads to the next model."""
    parts = [
        build_garnet(states // 3, actions=4, successors=2),
        build_grid_world(states // 3),
        build_garnet(50, 1),
    ]
    transitions = sparse.block_diag([part[0] for part in parts], "lil")
    for offset in np.cumsum([len(part[1]) for part in parts[:2]]):
        transitions[4 * (offset - 1)] = 0
        transitions[4 * (offset - 1), offset] = 1
    rewards = np.vstack([weight * part[1] for weight, part in zip([0.5, 1, 0.4], parts, strict=True)])
    return transitions.tocsr(), rewards, {name: np.vstack([part[2][name] for part in parts]) for name in "ab"}


def solve_average_program(model, limits, is_multichain):
    """The linear program over long-run frequencies and, for a multichain model, transient visits."""
    outflow = sparse.kron(sparse.eye_array(model.states), np.ones((1, model.actions)))
    net_flow = outflow - model.transitions.T
    blocks = (
        [[net_flow, None], [outflow, net_flow]]
        if is_multichain
        else [[net_flow], [outflow.sum(axis=0)[None]]]
    )
    matrix = sparse.block_array(blocks)
    bounds = np.append(np.zeros(model.states), model.start if is_multichain else 1)
    signals = np.pad(model.signals, [(0, 0), (0, matrix.shape[1] - model.signals.shape[1])])
    options = {"primal_feasibility_tolerance": 1e-9}
    return -linprog(-signals[0], signals[1:], list(limits.values()), matrix, bounds, options=options).fun


@pytest.mark.parametrize(
    "family", [partial(build_garnet, successors=3), build_grid_world, build_queue, build_multichain]
)
def test_average_criterion_matches_highs(family):
    model, limits = sf.FiniteCMDP(*family(729), average=True), {"a": 0.34, "b": 0.4}
    assert model.states > precision.MAX_DIRECT_SOLVE_STATES
    solution = sf.solve(model, limits)
    assert solution.value == pytest.approx(
        solve_average_program(model, limits, family is build_multichain), abs=1e-6
    )
    evaluation = model.evaluate(solution.policy)
    assert evaluation.value == pytest.approx(solution.value, abs=1e-9) and solution.gap < 1e-7
    assert all(evaluation.costs[name] <= limit + 1e-9 for name, limit in limits.items())


def test_average_criterion_on_a_grid_bounds_the_discounted_values():
    arguments = build_grid_world(3000)
    solution, discounted = (
        sf.solve(sf.FiniteCMDP(*arguments, **x)) for x in ({"average": True}, {"discount": 0.9999})
    )
    assert solution.gap < 1e-8 and solution.value == pytest.approx(
        discounted.state_values.max() / 1e4, abs=1e-3
    )


@pytest.mark.parametrize("states", [647, 2500])
def test_average_policy_iteration_does_not_cycle(states, monkeypatch):
    """At the optimal multipliers, distant regions of the queue have equal gains."""
    monkeypatch.setattr(precision, "MAX_DECIMAL_TRANSITIONS", 0)
    discounted = sf.FiniteCMDP(*build_queue(states), discount=0.99)
    policy = 0.7 * np.eye(4)[sum(discounted.costs.values()).argmin(axis=1)] + 0.3 / 4
    limits = {name: cost * (1 - 0.99) for name, cost in discounted.evaluate(policy).costs.items()}
    model = sf.FiniteCMDP(*build_queue(states), average=True)
    expected = solve_average_program(model, limits, is_multichain=False)
    assert sf.solve(model, limits).value == pytest.approx(expected, abs=1e-6)


def test_average_policy_iteration_when_a_step_lowers_the_gain(monkeypatch):
    monkeypatch.setattr(precision, "MAX_DECIMAL_TRANSITIONS", 0)
    model = sf.FiniteCMDP(*build_queue(556, seed=27), average=True)
    limits = {"a": 0.2627628544444863, "b": 0.27423941977232547}
    expected = solve_average_program(model, limits, is_multichain=False)
    assert sf.solve(model, limits).value == pytest.approx(expected, abs=1e-6)


def test_components_match_scipy():
    for seed in range(20):
        model = sf.FiniteCMDP(*build_garnet(60, seed, actions=2, successors=1), average=True)
        mdp = SparseMDP.from_model(model, precision.DIRECT)
        allowed = np.random.default_rng(seed).random(120) < 0.7
        sources, targets = mdp.owners[allowed], mdp.indices[allowed]
        graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (60, 60))
        expected = csgraph.connected_components(graph, connection="strong")[1]
        labels, order = mdp.search_components(mdp.states, allowed)
        np.testing.assert_array_equal(labels == labels[:, None], expected == expected[:, None])
        assert (labels[sources] >= labels[targets]).all() and (np.diff(labels[order]) >= 0).all()


def test_chain_cache_follows_the_policy():
    """Repeated successors are merged, so the rows have several lengths."""
    model, rng = sf.FiniteCMDP(*build_garnet(20), discount=0.9), np.random.default_rng(0)
    cache, policy = ChainCache(SparseMDP.from_model(model, precision.DIRECT)), 4 * np.arange(20)
    for state in rng.integers(20, size=50):
        policy[state] = 4 * state + rng.integers(4)
        assert (cache.select_chain(policy).matrix != model.transitions[policy]).nnz == 0


def test_memory_where_each_action_has_its_own_name(tmp_path):
    states = 7000
    rows = (f"s{s},a{s}.{a},s{(s + 1 + a) % states},1,{a},{a}" for s in range(states) for a in range(2))
    (tmp_path / "model.csv").write_text("\n".join(["state,action,next_state,probability,reward,c", *rows]))
    sf.solve(sf.FiniteCMDP(*build_queue(states), discount=0.5), {"a": 0.6})  # loads the kernels
    sf.FiniteCMDP.read(tmp_path / "model.csv", discount=0.5)  # loads the encoding detector
    tracemalloc.start()
    model = sf.FiniteCMDP.read(tmp_path / "model.csv", discount=0.5)
    solution = sf.solve(model, {"c": 1})
    evaluation = model.evaluate(solution.policy)
    write_policy(model, solution.policy, tmp_path / "policy.csv")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6 and solution.policy.shape == (states, 2 * states)
    assert (solution.value, evaluation.value) == pytest.approx((1, 1))
    assert model.evaluate(2 * np.arange(states) + 1).value == pytest.approx(2)
    with pytest.raises(sf.BadInput, match=r"state s1, action a0\.0\) is chosen but not available"):
        model.evaluate(
            sparse.coo_array((np.ones(states), (range(states), [0] * states)), solution.policy.shape)
        )


def test_progress_and_interruption(monkeypatch, capsys):
    """The first progress line triggers Ctrl-C."""
    monkeypatch.setattr(progress, "PROGRESS_INTERVAL", 0)
    model = sf.FiniteCMDP(*build_grid_world(900), average=True)
    sf.solve(model, progress=False)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "flush", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sf.solve(model, progress=True)
    monkeypatch.undo()
    assert capsys.readouterr().err.startswith("solving for")


def test_native_call_is_interruptible():
    release = threading.Event()

    def block():
        signal.raise_signal(signal.SIGINT)
        release.wait()

    with pytest.raises(KeyboardInterrupt):
        progress.call_interruptibly(block)
    release.set()


def test_solve_from_two_threads(monkeypatch):
    monkeypatch.setattr(compilation, "MIN_NONZEROS_PER_THREAD", 1000)
    models = [sf.FiniteCMDP(*build_garnet(1000, seed), discount=0.9) for seed in range(2)]
    with ThreadPoolExecutor(2) as executor:
        values = [solution.value for solution in executor.map(sf.solve, models * 3)]
    monkeypatch.undo()
    assert values == [sf.solve(model).value for model in models] * 3


def test_kernels_compile_without_a_writable_cache(monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    def add(first, second):
        return first + second

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert compilation.compile_function(add)(1, 2) == 3


def test_interpreted_and_compiled_kernels_agree(monkeypatch):
    solutions = []
    for max_elements, criterion in itertools.product([np.inf, 0], [{"average": True}, {"horizon": 3}]):
        monkeypatch.setattr(compilation, "MAX_INTERPRETED_ELEMENTS", max_elements)
        solution = sf.solve(sf.FiniteCMDP(*build_garnet(12), **criterion), {"a": 1.3}, method="columns")
        solutions.append((solution.value, solution.gap, solution.policy.tolist()))
    assert solutions[:2] == solutions[2:]


def test_small_model_does_not_import_numba():
    script = "import surefoot as sf; sf.solve(sf.FiniteCMDP([[[1]]], [[1]], average=True))"
    script += "; import sys; print(*sys.modules)"
    assert "numba" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_positive_cycle_is_unbounded_even_if_it_is_too_large_to_evaluate(monkeypatch):
    monkeypatch.delattr(TotalPlanner, "_evaluate_cycle")
    transitions, rewards, _ = build_grid_world(400)
    model = sf.FiniteCMDP(transitions, rewards, discount=1, start=0, terminal=[1], minimise=True)
    with pytest.raises(sf.Unbounded, match="a cycle through state"):
        sf.solve(model)
