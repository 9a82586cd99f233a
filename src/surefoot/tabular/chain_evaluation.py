"""Expected sums and gains of a Markov chain, with proven error bounds.

Both rest on reward shaping. For any V, the expected sums are V plus the expected sums of the residual
r + γ·P·V − V, and the gains are those of the residual.
"""

import functools

import numpy as np

from surefoot.tabular.base import FloatArray, Real, RealArray, StateMask
from surefoot.tabular.bellman_bounds import bound_expected_sums
from surefoot.tabular.linear_system import ILL_CONDITIONED, RESIDUAL_TOLERANCE, LinearSystem
from surefoot.tabular.markov_chain import RecurrentClasses, evaluate_by_backups
from surefoot.tabular.precision import PrecisionError
from surefoot.tabular.sparse_mdp import SparseMDP, StartDistribution

#: The target error of an expected value, relative to itself.
TARGET_RELATIVE_ERROR = 2e-11
#: Each round solves for the residual of the previous ones.
MAX_REFINEMENT_ROUNDS = 3
#: A gain below this fraction of the long-run mean magnitude of the rewards counts as 0. It is at the level of
#: the rounding in the model's own numbers.
ZERO_GAIN_TOLERANCE = 1e-13


class ChainEvaluator:
    """Evaluates rewards on one chain. Each reward is known to within its entry of `errors`."""

    def __init__(self, chain: SparseMDP, start: StartDistribution) -> None:
        self._chain, self._start, self._mixes_fast = chain, start, not chain.precision.is_direct
        self._tolerance = chain.precision.to_number(TARGET_RELATIVE_ERROR / 2)

    @functools.cached_property
    def classes(self) -> RecurrentClasses:
        return RecurrentClasses(self._chain)

    @functools.cached_property
    def _system(self) -> LinearSystem:
        return LinearSystem(self._chain) if self._chain.discount < 1 else self.classes.absorption_system

    @functools.cached_property
    def _reachable(self) -> StateMask:
        return self._chain.find_reachable_states(self._start.mask)

    def bound_sums(
        self, rewards: RealArray, errors: RealArray, guess: FloatArray | None = None
    ) -> tuple[RealArray, Real]:
        """Return the expected sum from each state, and a bound on its error from the start.

        An undiscounted sum ends before the first recurrent state.
        """
        if self._chain.discount == 1:
            rewards, errors = (np.where(self.classes.mask, 0 * x, x) for x in (rewards, errors))
        return self._bound_absorbed_sums(rewards, errors, guess)

    def bound_gains(
        self, rewards: RealArray, errors: RealArray, guess: FloatArray | None = None
    ) -> tuple[RealArray, Real]:
        """Return the gain from each state, and a bound on its error from the start."""
        chain = self._chain
        if (biases := self._iterate(rewards, guess)) is not None:
            residuals, rounding = chain.compute_residuals(rewards, biases)
            low, high = (residuals - rounding - errors).min(), (residuals + rounding + errors).max()
            if high - low <= 2 * self._tolerance * abs(high):
                return np.full(chain.state_count, (low + high) / 2), (high - low) / 2
        classes, (gains, radii) = self.classes, self.bound_class_gains(rewards, errors)
        if classes.count == 1:
            return np.full(chain.state_count, gains[0]), radii[0]
        rewards, errors = (np.append(x, 0 * x[0])[classes.labels] for x in (gains, radii))
        return self._bound_absorbed_sums(rewards, errors, guess=None)

    def bound_class_gains(self, rewards: RealArray, errors: RealArray) -> tuple[RealArray, RealArray]:
        """Return the gain of each recurrent class, and a bound on its error."""
        classes, precision = self.classes, self._chain.precision
        totals = precision.create_zeros(classes.count)
        for _ in range(MAX_REFINEMENT_ROUNDS):
            gains, biases = classes.compute_gains(rewards)
            rewards, rounding = self._chain.compute_residuals(rewards, biases)
            rewards, totals = rewards - gains[classes.labels], totals + gains
            errors = errors + rounding + precision.epsilon * abs(rewards)
            radii = self._find_class_maxima(deviations := abs(rewards) + errors)
            if is_accurate := (radii <= self._tolerance * abs(totals)).all():
                break
        if not is_accurate:  # the largest deviations may be in states that are almost never visited
            biases = classes.compute_gains(deviations)[1]
            radii = np.minimum(
                radii, self._find_class_maxima(np.add(*self._chain.compute_residuals(deviations, biases)))
            )
        return totals, radii + MAX_REFINEMENT_ROUNDS * precision.epsilon * abs(totals)

    def compute_gain_signs(self, rewards: RealArray, errors: RealArray) -> FloatArray:
        """Return −1, 0 or 1 for each recurrent class."""
        classes = self.classes
        has_gains, has_losses = (
            np.bincount(classes.labels[classes.mask & mask], minlength=classes.count) > 0
            for mask in (rewards > 0, rewards < 0)
        )
        signs = has_gains.astype(float) - has_losses
        if (is_mixed := has_gains & has_losses).any():
            gains, radii = self.bound_class_gains(rewards, errors)
            tolerance = self._chain.precision.to_number(ZERO_GAIN_TOLERANCE)
            is_zero = abs(gains) + radii <= tolerance * classes.compute_gains(abs(rewards))[0]
            if (is_mixed & ~is_zero & ~(abs(gains) > radii)).any():
                raise PrecisionError(ILL_CONDITIONED)
            signs = np.where(is_mixed & ~is_zero, np.where(gains > 0, 1.0, -1.0), signs)
        return signs

    def find_divergence(self, rewards: RealArray, errors: RealArray) -> FloatArray:
        """Return, for each state, 0 if its undiscounted sum converges, and otherwise ±inf or NaN."""
        classes, limits = self.classes, np.zeros(len(rewards))
        if (is_nonzero := classes.mask & (rewards != 0)).any():
            signs = self.compute_gain_signs(rewards, errors)[classes.labels]
            for sign, limit in ((1, np.inf), (-1, -np.inf), (0, np.nan)):
                limits[self._chain.compute_distances(is_nonzero & (signs == sign)) >= 0] += limit
        return limits

    def _bound_absorbed_sums(
        self, rewards: RealArray, errors: RealArray, guess: FloatArray | None
    ) -> tuple[RealArray, Real]:
        chain, start = self._system.chain, self._start
        is_nonzero = (rewards != 0) | (errors != 0)
        is_zero = not (is_nonzero[start.mask].any() or is_nonzero[self._reachable].any())
        values, rounding = chain.precision.create_zeros(chain.state_count), 0 * chain.discount
        for round_index in range(MAX_REFINEMENT_ROUNDS):
            correction = self._solve(rewards, None if round_index else guess)
            if is_zero:
                return np.where(self._reachable, values, correction), rounding
            rewards, new_errors = chain.compute_residuals(rewards, correction)
            values, errors = values + correction, errors + new_errors
            rounding += start.compute_rounding_error(correction)
            deviations, target = abs(rewards) + errors, self._tolerance * abs(start.compute_mean(values))
            if chain.discount < 1 and (error := deviations.max() / (1 - chain.discount)) <= target:
                break
            error = start.compute_upper_mean(bound_expected_sums(self._system, deviations))
            if error <= target or (abs(rewards) <= errors).all():
                break
        return values, error + rounding

    def _find_class_maxima(self, values: RealArray) -> RealArray:
        """Return the maximum in each recurrent class, but at least 0."""
        classes, maxima = self.classes, self._chain.precision.create_zeros(self.classes.count)
        np.maximum.at(maxima, classes.labels[classes.mask], values[classes.mask])
        return maxima

    def _solve(self, rewards: RealArray, guess: FloatArray | None) -> RealArray:
        discount, tolerance = self._chain.discount, RESIDUAL_TOLERANCE
        if discount < 1 and (values := self._iterate(rewards, guess)) is not None:
            return values
        if discount < 1 and guess is not None and (scale := abs(rewards).max()):
            max_residual = self._tolerance * abs(self._start.compute_mean(guess)) * (1 - discount) / 2
            tolerance = max(tolerance, max_residual / scale)
        return self._system.solve(rewards, guess, tolerance)

    def _iterate(self, rewards: FloatArray, guess: FloatArray | None) -> FloatArray | None:
        """Return the result of Bellman backups, or None if the chain mixes slowly."""
        if not self._mixes_fast:
            return None
        span_tolerance = TARGET_RELATIVE_ERROR / 4 * abs(rewards.mean())
        guess = np.zeros(len(rewards)) if guess is None else guess
        values, self._mixes_fast = evaluate_by_backups(self._chain, rewards, guess, span_tolerance)
        return values if self._mixes_fast else None
