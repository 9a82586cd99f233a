"""Proofs of upper bounds on expected sums, with every rounding error accounted for.

If W ≥ r + γ·P·W holds for every choice, then W bounds the value of every policy that stops or is discounted.
So a solver only has to propose W, and the proof is one pass over the transitions.
"""

from collections.abc import Callable, Iterable

import numpy as np

from surefoot.tabular.base import RealArray
from surefoot.tabular.linear_system import ILL_CONDITIONED, LinearSystem
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.sparse_mdp import SparseMDP

MAX_MARGIN_INCREASES = 6
#: With a Krylov solver, each margin is at least this fraction of the largest, which its tolerance resolves.
MIN_RELATIVE_MARGIN = 1e-5
PROOF_RESIDUAL_TOLERANCE = 1e-7
#: A margin that was too small is raised by this multiple of the rounding error of W.
MARGIN_ROUNDING_MULTIPLE = 256


def find_supersolution(
    mdp: SparseMDP,
    rewards: RealArray,
    margins: RealArray,
    approximate_values: Callable[[RealArray], Iterable[RealArray]],
) -> RealArray:
    """Return W such that W ≥ `rewards` + γ·P·W holds for every choice in exact arithmetic.

    Args:
        mdp: The transitions.
        rewards: The reward of each choice.
        margins: Each state's allowance for the solver's error. It is paid once per departure from the state.
        approximate_values: Yields approximations of the optimal values for the rewards passed to it.

    Raises:
        PrecisionError: No approximation satisfied the inequality.
    """
    if not mdp.precision.is_direct:
        margins = margins + MIN_RELATIVE_MARGIN * margins.max()
    for _ in range(MAX_MARGIN_INCREASES):
        for values in approximate_values(rewards + margins[mdp.owners] * mdp.diagonal):
            residuals, errors = mdp.compute_residuals(rewards, values)
            if (is_satisfied := residuals + errors <= 0).all():
                return values
        violated = np.flatnonzero(~is_satisfied & (mdp.diagonal > 0))
        violations = mdp.precision.create_zeros(mdp.state_count)
        np.maximum.at(
            violations, mdp.owners[violated], (residuals + errors)[violated] / mdp.diagonal[violated]
        )
        margins = (
            2 * margins + 4 * violations + MARGIN_ROUNDING_MULTIPLE * mdp.precision.epsilon * abs(values)
        )
    raise PrecisionError(ILL_CONDITIONED)


def bound_expected_sums(system: LinearSystem, errors: RealArray) -> RealArray:
    """Return a proven upper bound on the expected sum of the non-negative `errors` from each state."""
    return find_supersolution(
        system.chain,
        errors,
        margins=errors / system.chain.diagonal,
        approximate_values=lambda rewards: [system.solve(rewards, tolerance=PROOF_RESIDUAL_TOLERANCE)],
    )
