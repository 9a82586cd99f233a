"""The backtracking line search of TRPO and CPO, in NumPy or under a JAX trace."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.core.config import TrustRegionConfig
from surefoot.optimization.control_flow import run_while_loop, select_tree
from surefoot.optimization.qcqp import ConstraintVector, Flag, Scalar

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from surefoot.core.trajectory import Array

#: A search that starts at step size s may use min(SLACK_PER_STEP_SIZE·s, 1) of each constraint's slack.
#: Step sizes are small near convergence, where the estimated slack is mostly sampling noise.
SLACK_PER_STEP_SIZE = 2


class CandidateStep(NamedTuple):
    """Candidate policy parameters, with their sample estimates relative to the current policy."""

    weights: Float[Array, " P"]
    step_size: Scalar  # fraction of the full step
    kl: Scalar  # mean KL divergence from the current policy
    objective_improvement: Scalar  # of the surrogate objective
    surrogate_changes: Float[Array, " K"]  # of the reward, then of each cost in its limit's units
    entropy: Scalar


class LineSearchResult(NamedTuple):
    candidate: CandidateStep
    is_accepted: Flag
    backtrack_count: Int[Array, ""]  # the number of rejected candidates


def run_line_search(
    evaluate: Callable[[Scalar], CandidateStep],
    null_step: CandidateStep,
    initial_step_size: Scalar,
    c: ConstraintVector,
    max_kl: float,
    config: TrustRegionConfig,
    xp: ModuleType = np,
) -> LineSearchResult:
    """Shrink the step size geometrically until a candidate is accepted (Achiam et al., 2017, Algorithm 1).

    A candidate is accepted if its surrogates are finite, its KL divergence is at most `max_kl`, no cost
    surrogate rises by more than its slack max(−cᵢ, 0) (see `SLACK_PER_STEP_SIZE`), and either the
    objective does not decrease or some constraint is violated.

    Args:
        evaluate: Maps a step size to its candidate.
        null_step: The result if no candidate is accepted.
        initial_step_size: The first step size, as a fraction of the full step.
        c: The subproblem's constraint offsets before any relaxation; positive where violated.
        max_kl: The trust-region bound δ.
        config: Supplies `backtracks` and `backtrack_ratio`.
        xp: `jax.numpy` under a trace.
    """
    slack = xp.minimum(SLACK_PER_STEP_SIZE * initial_step_size, 1) * xp.maximum(-c, 0)

    def try_step(previous: LineSearchResult) -> LineSearchResult:
        candidate = evaluate(initial_step_size * config.backtrack_ratio**previous.backtrack_count)
        is_accepted = (
            (candidate.kl <= max_kl)
            & xp.isfinite(candidate.surrogate_changes).all()
            & (candidate.surrogate_changes[1 : 1 + len(c)] <= slack).all()
            & ((candidate.objective_improvement >= 0) | (c > 0).any())
        )
        return LineSearchResult(
            select_tree(xp, is_accepted, candidate, null_step),
            is_accepted,
            previous.backtrack_count + ~is_accepted,
        )

    return run_while_loop(
        xp,
        lambda result: ~result.is_accepted & (result.backtrack_count < config.backtracks),
        try_step,
        LineSearchResult(null_step, is_accepted=np.False_, backtrack_count=0),
    )
