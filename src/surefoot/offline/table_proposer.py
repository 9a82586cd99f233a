"""Candidate tables near the logging policy: π(a|s) ∝ μ(a|s) · exp((A - Σ ν_j A_j) / η).

That is the maximum of the policy advantage under the logged visits, subject to a bound on the KL divergence
and on each cost's predicted change. η and ν solve the dual problem. Importance weights grow exponentially
with an episode's length, so each visit's divergence counts in proportion to the length of its episode. That
scales η in each state.

Shapes: S states, J actions, L limits.
"""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from surefoot.offline.dataset import Dataset, EpisodeIndices
from surefoot.offline.logging_policy import BATCH_ELEMENTS
from surefoot.offline.signals import Signal
from surefoot.policies.base import Policy
from surefoot.policies.mixture import Component, Mixture

if TYPE_CHECKING:
    from jaxtyping import Float

#: Bounds on η and ν, with each advantage in units of its standard deviation. The first bounds the weights
#: where the greedy policy is within the KL bound, and the second is reached where the limits are not.
MIN_TEMPERATURE, MAX_MULTIPLIER = 0.02, 100.0


class Proposer(Protocol):
    def propose(self, max_kl: float, offsets: Float[np.ndarray, " L"]) -> Policy:
        """Return a policy with a KL divergence of at most about `max_kl` per episode.

        Args:
            max_kl: The trust region around the logging policy.
            offsets: Each cost's predicted change, times its limit's sign, should be at most -offset.
        """


class TableProposer:
    """Proposes tables.

    Args:
        data: The log.
        episodes: The episodes whose visits weight the states.
        signals: The return, and then each limit's signal.
        signs: 1 for the return, and then each limit's sign.
        base: The logging policy.
        action_values: Its Q for each signal.
    """

    def __init__(
        self,
        data: Dataset,
        episodes: EpisodeIndices,
        signals: list[Signal],
        signs: Float[np.ndarray, " 1+L"],
        base: Float[np.ndarray, "S J"],
        action_values: Float[np.ndarray, "1+L S J"],
    ) -> None:
        visits = np.zeros((1 + len(signals), len(base)))  # undiscounted, and then with each signal's discount
        length_sums = np.zeros(len(base))
        for batch in data.iterate_batches(episodes, BATCH_ELEMENTS):
            states, lengths = data.get_state_indices(batch.rows), np.diff(batch.offsets)
            length_sums += np.bincount(states, np.repeat(lengths, lengths), len(base)) / len(episodes)
            for row, discount in zip(visits, [1.0, *(signal.discount for signal in signals)], strict=True):
                row += np.bincount(states, discount**batch.times, len(base)) / len(episodes)
        self._data, self._base, self._states = data, base, np.flatnonzero(visits[0])
        visits, base, action_values = (
            visits[:, self._states],
            base[self._states],
            action_values[:, self._states],
        )
        advantages = action_values - (base * action_values).sum(axis=2, keepdims=True)
        self._visits = length_sums[self._states] * visits[0].sum() / length_sums.sum()
        advantages *= signs[:, None, None] * (visits[1:] / self._visits)[..., None]
        scales = np.sqrt((base * advantages**2).sum(axis=2) @ self._visits)
        self._scales = np.where(scales > 0, scales, 1.0)
        self._advantages = advantages / self._scales[:, None, None]
        with np.errstate(divide="ignore"):
            self._log_base = np.log(base)

    def propose(self, max_kl: float, offsets: Float[np.ndarray, " L"]) -> Policy:
        scaled_offsets = offsets / self._scales[1:]

        def compute_logits(variables: np.ndarray) -> Float[np.ndarray, "S J"]:
            return self._log_base + np.tensordot([1, *-variables[1:]], self._advantages, 1) / variables[0]

        def compute_dual(variables: np.ndarray) -> tuple[float, np.ndarray]:
            temperature, multipliers, logits = variables[0], variables[1:], compute_logits(variables)
            probabilities = softmax(logits, axis=1)
            changes = (probabilities * self._advantages).sum(axis=2) @ self._visits
            log_partition = (logits.max(axis=1) - np.log(probabilities.max(axis=1))) @ self._visits
            kl = (changes[0] - multipliers @ changes[1:]) / temperature - log_partition
            dual = temperature * (log_partition + max_kl) - multipliers @ scaled_offsets
            return dual, np.array([max_kl - kl, *-(changes[1:] + scaled_offsets)])

        initial = np.array([(2 * max_kl) ** -0.5, *np.zeros(len(offsets))])
        bounds = [(MIN_TEMPERATURE, None), *[(0, MAX_MULTIPLIER)] * len(offsets)]
        solution = minimize(compute_dual, initial, jac=True, method="L-BFGS-B", bounds=bounds)
        table = self._base.copy()
        table[self._states] = softmax(compute_logits(solution.x), axis=1)
        return Mixture(self._data.observation_spec, self._data.action_spec, [Component("table", table)])
