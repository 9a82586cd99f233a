"""One-step simulators with exact values, in which accepting action 1 or calling it feasible is an error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import surefoot as sf
from cpi_envs import run_array_cpi


class ErrorCase(NamedTuple):
    """`gain` is the return of action 1 less that of action 0, and `costs` the limited quantity of each."""

    sample_signals: Callable
    gain: float
    limit: sf.Limit | None = None
    costs: tuple[float, float] = (0.0, 0.0)

    def count_errors(self, seeds, **options):
        """Return the counts of runs with an update, with a false `improves`, and with a false limit claim."""
        counts = np.zeros(3, int)
        for seed in seeds:
            limits = {"cost": self.limit} if self.limit else {}
            result, weight = run_array_cpi(self.sample_signals, limits, seed=seed, **options)
            guarantees, is_false_limit_claim = result.guarantees, False
            if self.limit:
                before, after = map(
                    self.limit.constraint.compute_violation, np.interp([0, weight], [0, 1], self.costs)
                )
                is_false_limit_claim = (guarantees.feasible and after > 0) or (
                    guarantees.lowers_violation and max(after, 0) > max(before, 0)
                )
            counts += [result.updates > 0, guarantees.improves and self.gain <= 0, bool(is_false_limit_claim)]
        return counts


def _draw_by_action(actions, draws):
    """`draws` has one row per action, so the two actions' noise is independent."""
    return draws[actions, np.arange(len(actions))]


def _sample_gaussian(actions, rng):
    return [_draw_by_action(actions, rng.normal(size=(2, len(actions))))]


def _sample_lognormal_loss(actions, rng):
    return [actions * (np.exp(2) - rng.lognormal(0, 2, len(actions)))]


def _sample_pareto_loss(actions, rng):
    return [actions * (2 - rng.pareto(1.5, len(actions)))]


def _sample_rare_loss(actions, rng):
    return [actions * (0.1 - 50 * (rng.random(len(actions)) < 0.002))]


def _sample_crashes(probabilities, gain):
    def sample_signals(actions, rng):
        crashes = _draw_by_action(actions, rng.random((2, len(actions)))) < np.take(probabilities, actions)
        return [gain * actions + rng.normal(size=len(actions)), crashes]

    return sample_signals


def _sample_heavy_cost(actions, rng):
    return [actions, (0.99 + 0.02 * actions) * rng.lognormal(-1.125, 1.5, len(actions))]


PROBABILITY_LIMIT = sf.Limit(0.05, "probability")
ERROR_CASES = {
    "equal returns, Gaussian noise": ErrorCase(_sample_gaussian, gain=0.0),
    "equal returns, a lognormal loss (σ = 2)": ErrorCase(_sample_lognormal_loss, gain=0.0),
    "equal returns, a Pareto loss (shape 1.5)": ErrorCase(_sample_pareto_loss, gain=0.0),
    "equal returns, a loss of 500 gains once in 500": ErrorCase(_sample_rare_loss, gain=0.0),
    "a better policy crashes 5.1%, limit 5%": ErrorCase(
        _sample_crashes((0.049, 0.051), 1.0), 1.0, PROBABILITY_LIMIT, (0.049, 0.051)
    ),
    "both policies violate the limit, the candidate more": ErrorCase(
        _sample_crashes((0.2, 0.201), 1.0), 1.0, PROBABILITY_LIMIT, (0.2, 0.201)
    ),
    "a better policy's lognormal cost (σ = 1.5) is 1% above its limit": ErrorCase(
        _sample_heavy_cost, 1.0, sf.Limit(1.0), (0.99, 1.01)
    ),
    "a better policy succeeds 94.9%, at least 95% asked": ErrorCase(
        _sample_crashes((0.951, 0.949), 1.0),
        1.0,
        sf.Limit(0.95, "probability", at_least=True),
        (0.951, 0.949),
    ),
}
