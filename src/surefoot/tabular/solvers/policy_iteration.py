"""Policy iteration for discounted and stopping problems (Puterman, Markov Decision Processes, 1994)."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.tabular import markov_chain
from surefoot.tabular.base import (
    ChoicePolicy,
    DeterministicPolicy,
    FloatArray,
    Real,
    RealArray,
    TabularPolicy,
)
from surefoot.tabular.bellman_bounds import PROOF_RESIDUAL_TOLERANCE, find_supersolution
from surefoot.tabular.linear_system import RESIDUAL_TOLERANCE, LinearSystem
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.progress import report_progress
from surefoot.tabular.sparse_mdp import ChainCache, SparseMDP, StartDistribution

if TYPE_CHECKING:
    from surefoot.tabular.model import FiniteCMDP

#: A choice must be better by this many epsilons of its terms to replace the current one.
SWITCH_THRESHOLD = 16
#: The most Gauss-Seidel sweeps between two evaluations.
MAX_SWEEPS = 8
#: Modified policy iteration evaluates inexactly for at most this many iterations.
MAX_INEXACT_ITERATIONS = 60
#: From this iteration on, each evaluation is followed by a symmetric Gauss-Seidel sweep.
GAUSS_SEIDEL_START_ITERATION = 12
#: An evaluation reduces the residual by this factor or, if that is smaller, by a power of the previous
#: reduction (Eisenstat and Walker's forcing term). It does not aim below a fraction of the target span.
MAX_SPAN_REDUCTION = 0.03
FORCING_EXPONENT = 1.5
EVALUATION_TARGET_FRACTION = 0.3
#: The iteration limit of an inexact evaluation by BiCGSTAB.
MAX_KRYLOV_ITERATIONS = 30


class ImproperPolicyError(PrecisionError):
    """An improved policy never stops from `state`. Barring rounding, the gain of its cycle is positive."""

    def __init__(self, policy: ChoicePolicy, state: int) -> None:
        super().__init__("a cycle's total reward cannot be told from 0")
        self.policy, self.state = policy, state


def iterate_policies(
    mdp: SparseMDP, rewards: RealArray, policy: ChoicePolicy, tolerance: float = RESIDUAL_TOLERANCE
) -> Iterator[tuple[ChoicePolicy, RealArray]]:
    """Yield each policy of Howard's policy iteration and its values, with Gauss-Seidel improvement steps.

    Args:
        mdp: The transitions. Undiscounted sweeps converge fastest if successors have lower indices.
        rewards: The reward of each choice.
        policy: The first policy. Without a discount it must stop with probability 1.
        tolerance: The relative residual of an evaluation by BiCGSTAB.

    Raises:
        ImproperPolicyError: An improvement step closed a cycle.
    """
    noise, policy = SWITCH_THRESHOLD * mdp.precision.epsilon, policy.copy()
    guess = mdp.precision.create_zeros(mdp.state_count)
    if mdp.is_ordered:
        mdp.apply_sweep(rewards, guess, policy, mdp.states)
        yield policy, guess
        return
    seen, previous = set(), None
    while (key := hash(policy.tobytes())) not in seen:
        seen.add(key)
        system = LinearSystem(chain := mdp.select_rows(policy))
        if mdp.discount == 1 and (classes := markov_chain.find_recurrent_classes(chain)).max() >= 0:
            raise ImproperPolicyError(policy, int(classes.argmax()))
        values = system.solve(rewards[policy], guess, tolerance)
        yield policy, values
        report_progress(policy_iterations=len(seen))
        floor = mdp.precision.to_number(2 * system.residual_norm)
        if previous is not None and not (values - previous > noise * abs(values) + floor).any():
            return
        previous, guess, policy = values, values.copy(), policy.copy()
        orders = itertools.cycle([mdp.states, mdp.states[::-1]])
        for order in itertools.islice(orders, min(max(system.iteration_count, 2), MAX_SWEEPS)):
            if not mdp.apply_sweep(rewards, guess, policy, order, relative_noise=noise, absolute_noise=floor):
                break


def run_policy_iteration(
    mdp: SparseMDP, rewards: RealArray, policy: ChoicePolicy
) -> tuple[ChoicePolicy, RealArray]:
    """Return the last result of `iterate_policies`."""
    return deque(iterate_policies(mdp, rewards, policy), maxlen=1)[0]


def prove_upper_bound(
    mdp: SparseMDP, start: StartDistribution, rewards: RealArray, policy: ChoicePolicy, values: RealArray
) -> Real:
    """Return a proven bound on the value of every policy that stops or is discounted.

    That value is the mean of `values` plus the expected sum of their Bellman residuals. The sum is bounded by
    solving the model again with the residuals as rewards, starting from `policy`.
    """
    residuals, errors = mdp.compute_residuals(rewards, values)
    deviations = (abs(residuals[policy]) + errors[policy]) / mdp.diagonal[policy]
    corrections = find_supersolution(
        mdp,
        residuals + errors,
        margins=2 * (deviations + mdp.precision.epsilon * abs(values)),
        approximate_values=lambda shaped: (
            result for _, result in iterate_policies(mdp, shaped, policy, PROOF_RESIDUAL_TOLERANCE)
        ),
    )
    return start.compute_upper_mean(values) + start.compute_upper_mean(corrections)


class InexactSolution(NamedTuple):
    policy: ChoicePolicy
    values: FloatArray  # V; without a discount, a bias
    backup: FloatArray  # TV
    low: float  # the minimum of TV − V
    high: float  # its maximum
    is_converged: bool


class ModifiedPolicyIteration:
    """Alternates Bellman backups with inexact evaluations, until the span of TV − V is small.

    Attributes:
        chains: Holds the chain of the last policy that was evaluated.
        mixes_slowly: Whether evaluation by backups has converged too slowly on this model. A discounted
            model then uses BiCGSTAB, and an undiscounted one is not solved.
    """

    def __init__(self, mdp: SparseMDP) -> None:
        self._mdp, self.chains, self.mixes_slowly = mdp, ChainCache(mdp), False

    def run(
        self, rewards: FloatArray, values: FloatArray, get_target_span: Callable[[FloatArray, float], float]
    ) -> InexactSolution:
        """Iterate from `values`. `get_target_span` takes TV and the midrange of TV − V."""
        mdp, previous_span = self._mdp, 0.0
        for iteration in itertools.count():
            backup, policy, low, high = mdp.apply_backup(rewards, values)
            target = get_target_span(backup, (low + high) / 2)
            rounding = markov_chain.ROUNDING_SPAN * max(backup.max(), -backup.min())
            is_converged = high - low <= max(target, rounding)
            report_progress(bellman_residual=high - low)
            if (
                is_converged
                or iteration == MAX_INEXACT_ITERATIONS
                or (self.mixes_slowly and mdp.discount == 1)
            ):
                break
            chain, krylov_iterations = self.chains.select_chain(policy), 0
            span = high - low
            reduction = min(MAX_SPAN_REDUCTION, (span / max(previous_span, span)) ** FORCING_EXPONENT)
            reduction, previous_span = max(reduction, EVALUATION_TARGET_FRACTION * target / span), span
            if not self.mixes_slowly:
                values, converged = markov_chain.evaluate_by_backups(
                    chain, rewards.take(policy), backup, reduction * span
                )
                self.mixes_slowly = not converged
            else:
                system = LinearSystem(chain)
                correction = system.solve_inexactly(backup - values, reduction, MAX_KRYLOV_ITERATIONS)
                values = values + correction if np.isfinite(correction).all() else backup
                krylov_iterations = system.iteration_count
            # Policy iteration alone can need one iteration per state of a long chain.
            if mdp.discount < 1 and (krylov_iterations > 1 or iteration >= GAUSS_SEIDEL_START_ITERATION):
                mdp.apply_symmetric_sweep(rewards, values)
        return InexactSolution(policy, values, backup, low, high, is_converged)


def to_probabilities(model: FiniteCMDP, actions: DeterministicPolicy) -> TabularPolicy:
    """Return the one-hot encoding of `actions`."""
    return (actions[..., None] == np.arange(model.actions)).astype(float)
