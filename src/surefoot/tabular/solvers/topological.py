"""The total criterion without limits, for models in which every cycle is left, loses, or has the value 0."""

import numpy as np

from surefoot.tabular.precision import DIRECT, PrecisionError
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.solvers.verification import Verification, verify_values
from surefoot.tabular.sparse_mdp import SparseMDP


def solve_topologically(problem: Problem) -> Verification:
    """Solve one strongly connected component at a time, without an analysis of the end components.

    Raises:
        PrecisionError: The model needs that analysis, or a component is too dense to eliminate.
    """
    from surefoot.tabular.kernels import topological

    mdp, model = SparseMDP.from_model(problem.model, DIRECT), problem.model
    stops = problem.idle & model.terminal.take(model.choice_states) if model.must_terminate else problem.idle
    # Models are usually numbered breadth first, so the last states need no descent and are read in sequence.
    labels, order = mdp.search_components(roots=np.arange(mdp.state_count - 1, -1, -1, dtype=np.int32))
    values, radii, policy = np.empty(len(order)), np.empty(len(order)), np.empty(len(order), np.uint32)
    arguments = order.view(np.uint32), stops, problem.signals[0], values, radii, policy
    if (max_component_size := len(order) - int(labels[order[-1]])) == 1:
        topological.solve_acyclic_states(mdp.arrays, *arguments)
    else:
        buffers = topological.allocate_buffers(max_component_size, mdp.choice_count, len(mdp.data))
        if not topological.solve_components(mdp.arrays, labels, *arguments, *buffers):
            raise PrecisionError("the model has end components, or a dense strongly connected component")
    return verify_values(problem, mdp, stops, policy.view(np.int32), values, radii)
