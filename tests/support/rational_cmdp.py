"""Random ill-scaled finite models, and their linear programs solved in exact rational arithmetic."""

from fractions import Fraction

import numpy as np

import surefoot as sf

to_fractions = np.frompyfunc(Fraction, 1, 1)


def normalize(probabilities):
    exact = to_fractions(probabilities)
    return exact / exact.sum(axis=-1, keepdims=True)


def maximize_exactly(objective, matrix, bounds):
    """Maximise objective·x subject to matrix·x = bounds and x ≥ 0. Return x, "infeasible" or "unbounded"."""
    row_count, column_count = matrix.shape
    rows = np.column_stack([matrix, bounds]) * np.where(bounds < 0, -1, 1)[:, None]
    tableau = to_fractions(np.vstack([rows, np.append(objective, 0), rows.sum(axis=0)]))
    basis = list(range(column_count, column_count + row_count))

    def pivot(row, column):
        tableau[row] /= tableau[row, column]
        for other in np.flatnonzero(tableau[:, column]):
            if other != row:
                tableau[other] -= tableau[other, column] * tableau[row]
        basis[row] = column

    def optimize(objective_row):  # by Bland's rule
        while len(columns := np.flatnonzero(tableau[objective_row, :-1] > 0)):
            column = tableau[:row_count, columns[0]]
            ratios = [(tableau[row, -1] / column[row], basis[row], row) for row in np.flatnonzero(column > 0)]
            if not ratios:
                return False
            pivot(min(ratios)[2], columns[0])
        return True

    optimize(-1)
    if tableau[-1, -1]:
        return "infeasible"
    for row in range(row_count):
        if basis[row] >= column_count and len(columns := np.flatnonzero(tableau[row, :-1])):
            pivot(row, columns[0])
    if not optimize(-2):
        return "unbounded"
    solution = np.zeros(column_count + row_count, object)
    solution[basis] = tableau[:row_count, -1]
    return solution[:column_count]


def optimize_occupancy(model, transitions, signals, limits):
    """Return the optimal totals of (K, S, A) `signals`, or a verdict of `maximize_exactly`."""
    states, actions, _ = transitions.shape
    start, discount = normalize(model.start), Fraction(model.discount)
    outflow, inflow = (
        np.kron(np.eye(states, dtype=int), np.ones(actions, int)),
        transitions.reshape(-1, states).T,
    )
    weights, bounds = signals.reshape(len(signals), -1), start
    if model.horizon:
        steps = np.eye(model.horizon, dtype=int)
        flow = np.kron(steps, outflow) - np.kron(np.eye(model.horizon, k=-1, dtype=int), discount * inflow)
        weights, bounds = np.tile(weights, model.horizon), np.kron(steps[0], start)
    elif model.criterion == "average":
        flow = np.block([[outflow - inflow, 0 * outflow], [outflow, outflow - inflow]])
        bounds = np.append(0 * start, start)
    else:
        flow = outflow - discount * inflow
    if model.criterion == "total":
        can_stop, is_reachable = np.ones(states, bool), start > 0
        for _ in range(states):
            can_stop = (~(signals != 0).any(axis=0) & ~(transitions[..., ~can_stop] > 0).any(axis=2)).any(
                axis=1
            )
            is_reachable |= (transitions[is_reachable] > 0).any(axis=(0, 1))
        flow = np.column_stack([flow, np.eye(states, dtype=int)[:, can_stop]])
        weights = weights * np.repeat(is_reachable, actions).astype(int)
    weights = np.column_stack([weights, np.zeros((len(weights), flow.shape[1] - weights.shape[1]), int)])
    slacks, count = np.eye(len(flow) + len(limits), dtype=int)[:, len(flow) :], len(limits)
    solution = maximize_exactly(
        np.append(weights[0], np.zeros(count, int)),
        np.column_stack([np.vstack([flow, weights[1 : 1 + count]]), slacks]),
        np.append(bounds, to_fractions(np.array(limits, float))),
    )
    return solution if isinstance(solution, str) else weights @ solution[: flow.shape[1]]


def get_exact_arrays(model):
    shape = (model.states, model.actions, -1)
    return normalize(model.transitions.toarray().reshape(shape)), to_fractions(
        model.signals.reshape(-1, *shape[:2])
    )


def solve_exactly(model, limits):
    return optimize_occupancy(model, *get_exact_arrays(model), list(limits.values()))


def evaluate_exactly(model, policy):
    """Return the expected reward and costs of a policy or a `PolicyMixture`."""
    if not isinstance(policy, np.ndarray):
        return normalize(np.array(policy.weights)) @ [evaluate_exactly(model, x) for x in policy.policies]
    (transitions, signals), policy = get_exact_arrays(model), normalize(policy)
    if not model.horizon:
        chain = (policy[..., None] * transitions).sum(axis=1, keepdims=True)
        return optimize_occupancy(model, chain, (policy * signals).sum(axis=2, keepdims=True), [])
    totals, distribution = 0, normalize(model.start)
    for probabilities in policy:
        occupancy = distribution[:, None] * probabilities
        totals = totals + (occupancy * signals).sum(axis=(1, 2))
        distribution = Fraction(model.discount) * (occupancy[..., None] * transitions).sum(axis=(0, 1))
    return totals


def draw_problem(criterion, seed):
    """Return a model whose probabilities, rewards and costs range from 1e-12 to 1e12, and its limits."""
    rng = np.random.default_rng(seed)
    states, actions, limit_count = rng.integers(2, 6), rng.integers(2, 4), rng.integers(3)

    def draw_magnitudes(shape, high):
        is_extreme = rng.random(shape) < rng.choice([0.2, 1])
        return np.where(is_extreme, 10 ** rng.uniform(-12, high, shape), rng.random(shape))

    shape = (states, actions, states)
    transitions = draw_magnitudes(shape, 0) * (rng.random(shape) < rng.choice([0.15, 0.4, 0.9]))
    transitions += np.eye(states)[rng.integers(states, size=shape[:2])]
    shape = (1 + limit_count, states, actions)
    signals = draw_magnitudes(shape, 12) * (rng.random(shape) < 0.8)
    signals *= np.where(rng.random(shape) < rng.choice([0, 0, 0.3], (len(signals), 1, 1)), -1, 1)
    options = {
        "discounted": {"discount": 1 - 10 ** rng.uniform(-12 if rng.random() < 0.3 else -3, 0)},
        "horizon": {"horizon": int(rng.integers(1, 4)), "discount": rng.choice([1, 0.9])},
        "average": {"average": True},
        "total": {"discount": 1, "terminal": [states - 1]},
    }[criterion]
    if criterion == "total":  # action 0 makes progress, so a proper policy exists
        transitions[np.arange(states - 1), 0, np.arange(1, states)] += draw_magnitudes(states - 1, 0)
    signals[0] *= rng.choice([-1, 1])
    costs = {f"c{index}": cost for index, cost in enumerate(signals[1:])}
    start = 0 if rng.random() < 0.7 else rng.dirichlet(np.ones(states))
    transitions /= transitions.sum(axis=2, keepdims=True)
    model = sf.FiniteCMDP(transitions, signals[0], costs, start=start, **options)
    # The limits are near the costs of a random policy, and sometimes 0.
    policy = rng.dirichlet(np.ones(actions), (*[model.horizon] * bool(model.horizon), states))
    policy = policy ** rng.choice([1, 8])
    reference = evaluate_exactly(model, policy)[1:].astype(float)
    factors = rng.choice([1, 1, 0.9, 0.3, 1e-6, 0], limit_count)
    return model, dict(zip(costs, (reference * factors).tolist(), strict=True))


def check_problem(model, limits, method="auto"):
    """Assert that `solve` agrees with exact arithmetic, and return the kind of its answer."""
    optimum = solve_exactly(model, limits)
    try:
        solution = sf.solve(model, limits, method=method)
    except (sf.Infeasible, sf.Unbounded) as error:
        assert isinstance(optimum, str) and optimum == type(error).__name__.lower()
        return optimum
    except sf.RunFailed:
        return "refused"
    value, *costs = evaluate_exactly(model, solution.policy)
    assert abs(value - Fraction(solution.value)) <= solution.gap <= 1e-6 * max(abs(value), 1)
    for (name, limit), cost in zip(limits.items(), costs, strict=True):
        assert cost - Fraction(limit) <= 1e-9 * (abs(limit) or (model.costs[name] < 0).any())
        assert abs(cost - Fraction(solution.costs[name])) <= 1e-6 * max(abs(cost), 1)
    if isinstance(optimum, str):  # the policy is within the tolerance of the limits, as asserted above
        assert optimum == "infeasible"
    else:
        assert abs(optimum[0] - Fraction(solution.value)) <= solution.gap
    return "solved" if isinstance(solution.policy, np.ndarray) else "mixture"
