"""`sf.solve` compared with HiGHS (two limits) and QuantEcon and mdpsolver (none)."""

import functools
import importlib.util
import itertools
import multiprocessing

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import surefoot as sf
from benchmarks.harness import Unavailable, format_table, time_call
from tests.support import finite_models

FAMILIES, DISCOUNT = (
    {"build_garnet": "Random", "build_grid_world": "Slippery grid", "build_queue": "Queue"},
    0.99,
)


CRITERIA = {"discounted": {"discount": DISCOUNT}, "average": {"average": True}}
#: mdpsolver has no limit on its iterations, so it is stopped after this many seconds.
PEER_TIMEOUT = 5
HIGHS_TIMEOUT = 30
#: A model of this size loads the compiled kernels before a timed solve.
WARM_UP_STATES = 2500


def time_fastest(functions):
    return min(map(time_call, functions), key=lambda pair: pair[0])


def build_model(family, states, criterion="discounted", *, has_costs=True):
    return sf.FiniteCMDP(*getattr(finite_models, family)(states)[: 2 + has_costs], **CRITERIA[criterion])


def compute_binding_limits(family, states, criterion):
    """Return the discounted costs of a cheap policy; for the average criterion, per step."""
    model = build_model(family, states)
    min_cost_policy = np.eye(model.actions)[sum(model.costs.values()).argmin(axis=1)]
    costs = model.evaluate(0.7 * min_cost_policy + 0.3 / model.actions).costs
    return {name: cost * (1 - DISCOUNT if criterion == "average" else 1) for name, cost in costs.items()}


def time_constrained_solve(family, states, criterion="discounted"):
    """Return the model, its limits, the solve time after JIT warm-up, and the solution."""
    sf.solve(
        build_model(family, WARM_UP_STATES, criterion),
        compute_binding_limits(family, WARM_UP_STATES, criterion),
    )
    limits, model = compute_binding_limits(family, states, criterion), build_model(family, states, criterion)
    return model, limits, *time_call(sf.solve, model, limits)


def compare_with_highs(family):
    model, limits, seconds, solution = time_constrained_solve(family, 3000)
    flow = (
        sparse.kron(sparse.eye_array(model.states), np.ones((1, model.actions)))
        - DISCOUNT * model.transitions.T
    )
    program = (-model.signals[0], model.signals[1:], list(limits.values()), flow, model.start)
    peer_seconds, value = HIGHS_TIMEOUT, np.nan
    for method in ("highs-ipm", "highs-ds"):
        method_seconds, result = time_call(
            linprog, *program, method=method, options={"time_limit": peer_seconds}
        )
        if result.success and method_seconds < peer_seconds:
            peer_seconds, value = method_seconds, -result.fun
    return seconds, peer_seconds, solution.value - value


def time_with_quantecon(family, states):
    from quantecon.markov import DiscreteDP

    model = build_model(family, states, has_costs=False)
    pairs = np.divmod(np.arange(model.states * model.actions), model.actions)
    problem = DiscreteDP(model.signals[0], sparse.csr_matrix(model.transitions), DISCOUNT, *pairs)
    # On the other two families, LU fill-in makes policy iteration at least ten times slower.
    methods = ["mpi", "pi"] if family == "build_queue" else ["mpi"]
    repetitions = 3 if states < 10**6 else 1
    seconds, solution = time_fastest([functools.partial(sf.solve, model)] * repetitions)
    solvers = [functools.partial(problem.solve, method, epsilon=1e-6, max_iter=10**6) for method in methods]
    peer_seconds, result = time_fastest(solvers * repetitions)
    return seconds, peer_seconds, solution.value - model.start @ result.v


def compare_with_quantecon(family, states):
    time_with_quantecon(family, WARM_UP_STATES)
    return time_with_quantecon(family, states)


def run_mdpsolver(family, states, criterion, tolerance, connection):
    """Send None once the model is loaded, and then the seconds of the solve and the policy."""
    import mdpsolver

    model, peer = build_model(family, states, criterion, has_costs=False), mdpsolver.model()
    rows = np.split(model.transitions.data, model.transitions.indptr[1:-1])
    columns = np.split(model.transitions.indices, model.transitions.indptr[1:-1])
    probabilities, successors = (
        [[x.tolist() for x in group] for group in itertools.batched(parts, model.actions, strict=True)]
        for parts in (rows, columns)
    )
    peer.mdp(DISCOUNT, model.rewards.tolist(), tranMatProbs=probabilities, tranMatColumns=successors)
    connection.send(None)
    seconds, _ = time_call(peer.solve, tolerance=tolerance, criterion=criterion)
    connection.send((seconds, peer.getPolicy()))


def compare_with_mdpsolver(family, states, criterion):
    """The peer's seconds and the difference of the values are None if it times out."""
    model = build_model(family, states, criterion, has_costs=False)
    seconds, solution = time_fastest([functools.partial(sf.solve, model)] * 2)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    tolerance = min(1e-6, 1e-8 * abs(solution.value))
    process = multiprocessing.Process(
        target=run_mdpsolver, args=(family, states, criterion, tolerance, sender)
    )
    process.start()
    sender.close()  # so that `recv` raises EOFError if the child fails
    receiver.recv()
    peer_seconds, policy = receiver.recv() if receiver.poll(PEER_TIMEOUT) else (None, None)
    process.kill()
    return seconds, peer_seconds, policy and solution.value - model.evaluate(policy).value


def compare_criteria(family):
    return [time_constrained_solve(family, 30_000, criterion)[2] for criterion in CRITERIA]


def format_comparison(seconds, peer, peer_seconds, difference):
    if peer_seconds is None:
        return [f"{seconds:.2g}", f"{peer}, over {PEER_TIMEOUT}", f"over {PEER_TIMEOUT / seconds:.0f}", ""]
    return [
        f"{seconds:.2g}",
        f"{peer}, {peer_seconds:.2g}",
        f"{peer_seconds / seconds:.1f}",
        f"{abs(difference):.0e}",
    ]


def figures(bench):
    if not all(map(importlib.util.find_spec, ("quantecon", "mdpsolver"))):
        raise Unavailable("pip install quantecon mdpsolver")
    cases = [
        *((x, 3000, "discounted", 2, "HiGHS", bench.alone(compare_with_highs, x)) for x in FAMILIES),
        *(
            (x, states, "discounted", 0, "QuantEcon", bench.alone(compare_with_quantecon, x, states))
            for states, x in itertools.product((10**5, 10**6), FAMILIES)
        ),
        *(
            (x, 10**5, criterion, 0, "mdpsolver", bench.alone(compare_with_mdpsolver, x, 10**5, criterion))
            for criterion, x in itertools.product(CRITERIA, FAMILIES)
        ),
    ]
    peer_rows = [
        [FAMILIES[family], f"{states:,}", criterion, limits, *format_comparison(result[0], peer, *result[1:])]
        for family, states, criterion, limits, peer, result in cases
    ]
    criterion_rows = []
    for family, name in FAMILIES.items():
        discounted, average = bench.alone(compare_criteria, family)
        criterion_rows.append([name, f"{discounted:.2g}", f"{average:.2g}", f"{average / discounted:.1f}"])
    header = ["Model", "States", "Criterion", "Limits", "Seconds", "The peer's", "Ratio", "Values differ by"]
    return f"{format_table(header, peer_rows)}\n\nWith 30,000 states and two limits:\n\n" + format_table(
        ["Model", "Discounted, seconds", "Average, seconds", "Ratio"], criterion_rows
    )
