"""Average-reward policy iteration in float64 for large communicating models that mix slowly.

An improvement step can create a metastable set: one that the chain leaves after 1e50 steps, say. Its linear
system is then singular to working precision. Both algorithms here avoid solving such a system. Each evaluates
the Bellman residual of the current bias, so an inexact solve only slows the convergence.
"""

import contextlib
from collections.abc import Callable

import numpy as np

from surefoot.tabular import markov_chain
from surefoot.tabular.base import ChoicePolicy, FloatArray, IndexArray, Real, StateMask
from surefoot.tabular.linear_system import LinearSystem
from surefoot.tabular.markov_chain import HITTING_TIME_KRYLOV_SETTINGS, RecurrentClasses, find_group_maxima
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.progress import report_progress
from surefoot.tabular.sparse_mdp import STOP, SparseMDP, StartDistribution

MAX_ITERATIONS = 300
#: The tolerance grows by this factor each time that a reference moves between sets with equal gains.
TOLERANCE_GROWTH = 4
#: The relative tolerance and the iteration limit of BiCGSTAB in an evaluation with restarts.
RESTART_KRYLOV_SETTINGS = 1e-4, 60
#: If BiCGSTAB needs no more iterations, the preconditioner is about exact and a full evaluation is cheap.
MAX_CHEAP_KRYLOV_ITERATIONS = 2
#: The first restart penalty is this multiple of the range from the median to the maximum one-step reward.
INITIAL_PENALTY_RATIO = 16
#: The penalty grows by this factor while restarts affect the gain, at most this many times in one solve.
PENALTY_GROWTH = 4
MAX_PENALTY_INCREASES = 4
#: The bounds of the horizon 1/(1 − γ) of an evaluation with restarts.
MIN_HORIZON = 10
MAX_HORIZON = 1e9
#: A state keeps its choice if that reaches the reference state within `MAX_HORIZON` with this probability.
MIN_HITTING_PROBABILITY = 0.5

type ToleranceFunction = Callable[[Real], float]


class SlowMixingSolver:
    """Maximises the gain of each component of `mdp`, warm-starting each solve from the last.

    Args:
        mdp: A disjoint union of communicating models.
        labels: The component of each state, ascending.
    """

    def __init__(self, mdp: SparseMDP, labels: IndexArray) -> None:
        self._mdp, self._labels, self._firsts = mdp, labels, np.flatnonzero(np.diff(labels, prepend=-1))
        self._biases, self._penalty = np.zeros(mdp.state_count), 0.0
        self._uses_restarts: bool | None = None
        self._solution: tuple[ChoicePolicy, IndexArray] | None = None

    def solve(
        self, rewards: FloatArray, get_tolerance: ToleranceFunction
    ) -> tuple[ChoicePolicy, IndexArray, FloatArray]:
        """Return a policy with one recurrent class per component, a frequent state of each, and a bias."""
        if self._uses_restarts is None:
            policy = self._mdp.find_best_choices(rewards)
            system = LinearSystem(self._mdp.select_rows(policy).with_discount(1 - 1 / MIN_HORIZON))
            system.solve_inexactly(rewards[policy], *HITTING_TIME_KRYLOV_SETTINGS)
            self._uses_restarts = system.iteration_count > MAX_CHEAP_KRYLOV_ITERATIONS
        if self._uses_restarts:
            with contextlib.suppress(PrecisionError):
                return *self._solve_with_restarts(rewards, get_tolerance), self._biases
            self._uses_restarts = False
        return *self._solve_with_references(rewards, get_tolerance), self._biases

    def _solve_with_references(
        self, rewards: FloatArray, get_tolerance: ToleranceFunction
    ) -> tuple[ChoicePolicy, IndexArray]:
        """Run Howard's algorithm on the cycles through a reference state, which moves to any metastable set.

        The bias is that of a gain higher by half the tolerance, so such a set only forms where it is better.
        That offset can make the iteration cycle in two ways. An improvement step can lower the gain, so after
        a cycle the bias is that of the best gain so far. And a set with an equal gain has a hitting time of
        about the offset's reciprocal, so the tolerance grows if moving a reference does not raise the gain.
        """
        mdp, labels, biases = self._mdp, self._labels, self._biases
        policy, references = self._solution or self._move_references(
            mdp.find_best_choices(rewards), rewards, biases
        )
        gains, is_moved = np.zeros(len(references)), False
        keys, has_cycled, tolerance_scale = list[int](), False, 1.0
        best_policy, best_references, best_gains = policy, references, gains
        moved_gains = np.full(len(references), -np.inf)
        for _ in range(MAX_ITERATIONS):
            chain, is_interior = mdp.select_rows(policy), ~self._to_mask(references)
            system, times = markov_chain.estimate_hitting_times(chain, ~is_interior)
            if times.max() >= markov_chain.MAX_HITTING_TIME:
                if is_moved:
                    break
                (policy, references), is_moved = self._move_references(policy, rewards, biases), True
                continue
            residuals = chain.compute_residuals(rewards[policy] - gains[labels], biases)[0]
            sums = system.solve_inexactly(residuals * is_interior, *HITTING_TIME_KRYLOV_SETTINGS)
            first_steps = chain.matrix[references]
            changes = (residuals[references] + first_steps @ sums) / (1 + first_steps @ times)
            gains = gains + changes
            key, tolerance = hash(policy.tobytes()), get_tolerance(gains.max())
            if is_moved:
                if (gains <= moved_gains + tolerance_scale * tolerance).all():
                    tolerance_scale *= TOLERANCE_GROWTH
                moved_gains, is_moved = np.maximum(moved_gains, gains), False
            has_cycled = has_cycled or (key in keys and key != keys[-1])
            keys.append(key)
            tolerance *= tolerance_scale
            is_best = (gains >= best_gains) | (not has_cycled)
            best_policy = np.where(is_best[labels], policy, best_policy)
            best_references = np.where(is_best, references, best_references)
            best_gains = np.where(is_best, gains, best_gains)
            biases = biases + sums - (best_gains - gains + changes + tolerance / 2)[labels] * times
            biases -= biases[references][labels]
            backup, greedy_policy, *_ = mdp.apply_backup(rewards, biases)
            excesses = backup - biases - best_gains[labels]
            rounding = markov_chain.ROUNDING_SPAN * (np.abs(biases) + np.abs(gains)[labels])
            report_progress(bellman_residual=excesses.max())
            if not (is_improvable := excesses > np.maximum(tolerance, tolerance / 2 + rounding)).any():
                self._solution, self._biases = (best_policy, best_references), biases
                return self._solution
            policy = np.where(is_improvable, greedy_policy, policy)
            if system.iteration_count > MAX_CHEAP_KRYLOV_ITERATIONS:
                relative_rewards = rewards - (best_gains[labels] + tolerance / 2)[mdp.owners]
                for order in (mdp.states, mdp.states[::-1]):
                    mdp.apply_sweep(relative_rewards, biases, policy, order, absolute_noise=tolerance / 2)
        raise PrecisionError("a policy's chain mixes too slowly")

    def _move_references(
        self, policy: ChoicePolicy, rewards: FloatArray, biases: FloatArray
    ) -> tuple[ChoicePolicy, IndexArray]:
        """Direct each component to the set where `policy` has the highest gain over a long horizon."""
        chain = self._mdp.select_rows(policy)
        system = LinearSystem(chain.with_discount(markov_chain.MODE_SEARCH_DISCOUNT))
        scores = system.solve_inexactly(
            chain.compute_residuals(rewards[policy], biases)[0], *HITTING_TIME_KRYLOV_SETTINGS
        )
        return self._direct_to_modes(policy, self._mdp.states, np.nan_to_num(scores))

    def _solve_with_restarts(
        self, rewards: FloatArray, get_tolerance: ToleranceFunction
    ) -> tuple[ChoicePolicy, IndexArray]:
        """Solve a relaxation in which a policy may pay a penalty to restart in any state of its component.

        Its bias lies between −penalty and 0, and only the states above the minimum enter a linear system, so
        the work is local to the best regions. The penalty grows until a policy without restarts attains the
        relaxation's gain.
        """
        mdp = self._mdp
        if not self._penalty:
            best_rewards = np.maximum.reduceat(rewards, mdp.offsets[:-1])
            spread = best_rewards.max() - np.median(best_rewards) or np.ptp(best_rewards)
            self._penalty = INITIAL_PENALTY_RATIO * float(spread or abs(best_rewards.max()) or 1)
        for _ in range(MAX_PENALTY_INCREASES):
            policy, upper_gains, states = self._solve_relaxation(rewards, get_tolerance)
            policy, references = self._direct_to_modes(policy, states, self._biases[states])
            weights = self._to_mask(references).astype(float)
            classes = RecurrentClasses(mdp.select_rows(policy), weights)
            frequencies = classes.compute_limiting_distribution(StartDistribution(weights, mdp.precision))
            losses = upper_gains - len(references) * np.add.reduceat(
                frequencies * rewards[policy], self._firsts
            )
            if losses.max() <= max(get_tolerance(upper_gains.max()), self._get_rounding(upper_gains)):
                return policy, references
            self._biases[self._biases <= -self._penalty] *= PENALTY_GROWTH
            self._penalty *= PENALTY_GROWTH
        raise PrecisionError("the relaxation with restarts is not tight")

    def _solve_relaxation(
        self, rewards: FloatArray, get_tolerance: ToleranceFunction
    ) -> tuple[ChoicePolicy, FloatArray, IndexArray]:
        """Return the relaxation's greedy policy, bounds on its gains, and the states that do not restart.

        This is policy iteration with pseudo-transient continuation: each evaluation is discounted, with a
        horizon that grows as the residual shrinks.
        """
        mdp, labels, biases, floor = self._mdp, self._labels, self._biases, -self._penalty
        gains = None
        for _ in range(MAX_ITERATIONS):
            backup, policy, *_ = mdp.apply_backup(rewards, biases)
            residuals = backup - biases
            upper_gains = np.maximum.reduceat(residuals, self._firsts)
            if gains is None:
                gains = np.minimum.reduceat(np.where(biases > floor, residuals, np.inf), self._firsts)
            residuals -= gains[labels]
            states, excess = np.flatnonzero((biases > floor) | (residuals > 0)), (upper_gains - gains).max()
            report_progress(bellman_residual=excess)
            if excess <= max(get_tolerance(upper_gains.max()) / 2, self._get_rounding(upper_gains)):
                self._biases = biases
                return policy, upper_gains, states
            horizon = np.clip(self._penalty / excess, MIN_HORIZON, MAX_HORIZON)
            system = LinearSystem(self._restrict_chain(policy, states).with_discount(1 - 1 / horizon))
            vectors = residuals[states], np.ones(len(states))
            sums, times = (
                system.solve_inexactly(np.append(x, 0), *RESTART_KRYLOV_SETTINGS)[:-1] for x in vectors
            )
            if not np.isfinite(sums + times).all():
                sums, times = vectors
            sums, times = biases[states] + sums, np.maximum(times, 1)
            changes = np.maximum.reduceat(sums / times, np.searchsorted(states, self._firsts))
            biases, gains = np.full(len(biases), floor), gains + changes
            biases[states] = np.maximum(sums - changes[labels[states]] * times, floor)
        raise PrecisionError("the relaxation with restarts did not converge")

    def _direct_to_modes(
        self, policy: ChoicePolicy, states: IndexArray, scores: FloatArray
    ) -> tuple[ChoicePolicy, IndexArray]:
        """Keep `policy` where it leads to each component's mode, and direct the other states there.

        The mode is the most visited of `states`, starting from the one with the highest of `scores`.
        """
        chain, labels = self._restrict_chain(policy, states), np.append(self._labels[states], -1)
        inflow = np.bincount(find_group_maxima(np.append(scores, 0), labels), minlength=len(labels))
        modes = find_group_maxima(markov_chain.estimate_visits(chain, inflow.astype(float)), labels)
        is_mode = np.bincount(modes, minlength=len(labels)) > 0
        system = LinearSystem(chain.stop_at(is_mode).with_discount(1 - 1 / MAX_HORIZON))
        probabilities = system.solve(is_mode.astype(float), tolerance=1e-3 / MAX_HORIZON)[:-1]
        is_kept = self._to_mask(states[probabilities >= MIN_HITTING_PROBABILITY])
        return self._mdp.route_to(is_kept, policy), states[modes]

    def _restrict_chain(self, policy: ChoicePolicy, states: IndexArray) -> SparseMDP:
        """Return the chain on `states`, followed by one stopping state in place of all the others."""
        indices = np.full(len(policy), len(states), np.int32)
        indices[states] = np.arange(len(states))
        return self._mdp.select_rows(np.append(policy[states], STOP), labels=indices)

    def _get_rounding(self, gains: FloatArray) -> float:
        return markov_chain.ROUNDING_SPAN * (self._penalty + np.abs(gains).max())

    def _to_mask(self, states: IndexArray) -> StateMask:
        mask = np.zeros(self._mdp.state_count, bool)
        mask[states] = True
        return mask
