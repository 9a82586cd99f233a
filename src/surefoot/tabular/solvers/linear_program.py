"""The linear program over occupancy measures (Altman, 1999), solved by HiGHS.

    maximise r·x  subject to  cᵢ·x ≤ limitᵢ,  x ≥ 0,  Σₐ x(s′, a) − γ·Σ P(s′|s, a)·x(s, a) = start(s′)

The total criterion adds a stopping variable for each state of the absorbing set. The average criterion uses
the multichain program (Puterman, 1994, section 9.3): stationary frequencies, then transient occupancies.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, linprog

from surefoot.tabular.base import ChoiceProbabilities, FloatArray, IndexArray, StateMask
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.progress import call_interruptibly
from surefoot.tabular.solvers.planner import Column, Planner
from surefoot.tabular.solvers.total import TotalPlanner
from surefoot.tabular.solvers.verification import DualBound, compute_lagrangian, prove_dual_bound

HIGHS_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
#: Dual simplex solves models up to this size, and the interior-point method larger ones.
MAX_SIMPLEX_STATES = 1000
#: Normalised limits are clipped to this magnitude, which HiGHS treats as finite.
MAX_NORMALIZED_LIMIT = 1e15
#: An occupancy up to this value is solver noise, and is set to 0.
MIN_OCCUPANCY = 1e-11
#: The normalised suboptimality allowed when breaking ties between optimal solutions.
TIE_BREAKING_TOLERANCE = 1e-12


def solve_linear_program(planner: Planner) -> tuple[ChoiceProbabilities, DualBound]:
    """Return HiGHS's stationary policy, and the bound that `planner` proves for HiGHS's multipliers.

    Raises:
        PrecisionError: HiGHS found no optimum. Its claims of infeasibility and unboundedness are not proofs.
    """
    problem, mdp = planner.problem, planner.mdp
    model, signals, limits = problem.model, problem.signals, problem.limits
    allowed, can_stop = np.ones(mdp.choice_count, bool), np.zeros(model.states, bool)
    if isinstance(planner, TotalPlanner):
        reachable = mdp.find_reachable_states(planner.start.mask, planner.allowed)
        allowed, can_stop = planner.allowed & (reachable & ~model.terminal)[mdp.owners], planner.can_stop
    rows = np.flatnonzero(allowed)
    A_eq, b_eq = _build_flow_constraints(planner, rows, can_stop)
    scales = np.abs(signals).max(axis=1)
    scales[scales == 0] = 1
    coefficients = np.pad(signals[:, rows] / scales[:, None], [(0, 0), (0, A_eq.shape[1] - len(rows))])
    objective, A_ub = -coefficients[0], coefficients[1:]
    b_ub = np.clip(limits / scales[1:], -MAX_NORMALIZED_LIMIT, MAX_NORMALIZED_LIMIT)
    method = "highs-ds" if model.states <= MAX_SIMPLEX_STATES else "highs-ipm"
    minimize: Callable[..., OptimizeResult] = functools.partial(
        linprog, A_eq=A_eq, b_eq=b_eq, method=method, options=HIGHS_TOLERANCES
    )
    result = call_interruptibly(lambda: minimize(objective, A_ub, b_ub))
    if not result.success:
        raise PrecisionError(f"HiGHS found no optimum: {result.message}")

    variables = result.x
    # A stationary policy cannot stop in an end component with a probability strictly between 0 and 1.
    # Among the optimal solutions, minimise the probability of stopping in a non-terminal state.
    nonterminal_stops = np.append(np.zeros(len(rows)), ~model.terminal[can_stop])
    if can_stop.any() and nonterminal_stops @ variables > 0:
        optimality = np.vstack([A_ub, objective]), np.append(b_ub, result.fun + TIE_BREAKING_TOLERANCE)
        tie_break = call_interruptibly(lambda: minimize(nonterminal_stops, *optimality))
        variables = tie_break.x if tie_break.success else variables

    multipliers = np.maximum(-result.ineqlin.marginals, 0) * scales[0] / scales[1:]
    response = planner.maximize(compute_lagrangian(planner, 1, multipliers), tolerance=None)
    if isinstance(response, Column):
        raise PrecisionError("HiGHS's multipliers do not bound the total")
    policy = mdp.encode_policy(
        planner.default_policy if isinstance(planner, TotalPlanner) else response.policy
    )
    for values in (
        variables.reshape(2, -1)[::-1] if model.criterion == "average" else [variables[: len(rows)]]
    ):
        occupancy = np.bincount(rows, np.where(values > MIN_OCCUPANCY, values, 0), mdp.choice_count)
        policy = planner.to_probabilities(occupancy, policy)
    return policy, prove_dual_bound(multipliers, response, limits, planner.precision)


def _build_flow_constraints(
    planner: Planner, rows: IndexArray, can_stop: StateMask
) -> tuple[sparse.sparray, FloatArray]:
    """Return A_eq and b_eq of flow conservation. The leading variables are the occupancies of `rows`."""
    model, mdp = planner.problem.model, planner.mdp
    outflow = sparse.csr_array(
        (np.ones(len(rows)), (mdp.owners[rows], np.arange(len(rows)))), (model.states, len(rows))
    )
    net_flow = outflow - model.discount * mdp.matrix[rows].T
    if model.criterion == "average":
        # Without limits, a positive weight on every start state makes the stationary policy optimal.
        start_weights = model.start if len(planner.problem.limits) else np.ones(model.states)
        A_eq = sparse.block_array([[net_flow, None], [outflow, net_flow]])
        return A_eq, np.append(np.zeros(model.states), start_weights)
    return sparse.hstack([net_flow, sparse.eye_array(model.states, format="csc")[:, can_stop]]), model.start
