"""Candidate networks near the logging policy: CPO's trust-region step on a network's output layer.

The distribution's parameters are linear in that layer, so the quadratic model of the KL divergence is
accurate, and few weights are fitted to the log's noise. Each gradient is computed on two halves of the
episodes. A direction from one half is scored on the other, which selects the damping and predicts each
cost's change without the optimism of an in-sample fit.

Shapes: N steps, F hidden features with a constant, O outputs, L limits, K = 1 + L.
"""

from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.offline.action_models import create_action_model
from surefoot.offline.dataset import Batch
from surefoot.offline.distributions import GaussianSteps
from surefoot.offline.estimator import OffPolicyEstimator
from surefoot.offline.kernels import compute_reverse_sums
from surefoot.offline.logging_policy import MAX_TRAINING_ROWS
from surefoot.offline.value_table import shift_to_next_step
from surefoot.optimization.trust_region import Subproblem
from surefoot.policies.base import Policy
from surefoot.policies.distributions import LOG_STD_OUTPUT_SCALE
from surefoot.policies.neural import NetworkPolicy
from surefoot.policies.normalization import compute_features

if TYPE_CHECKING:
    from jaxtyping import Float

GAE_LAMBDA = 0.8
#: The Fisher matrix is estimated from this many rows.
FISHER_ROWS = 20_000
#: The candidates for its damping, relative to its mean eigenvalue.
DAMPINGS = 10.0 ** np.arange(-3, 2)
_MIN_CURVATURE = 1e-12


class NetworkProposer:
    """Proposes changes of `base`, a built-in network that imitates the logging policy.

    Args:
        estimator: Its value model is that of `base`, and its pilot is the episodes to propose on.
        signs: 1 for the return, and then each limit's sign.
        base: The network.
    """

    def __init__(
        self, estimator: OffPolicyEstimator, signs: Float[np.ndarray, " K"], base: NetworkPolicy
    ) -> None:
        data = estimator.data
        if any(leaf.kind == "image" for leaf in data.observation_spec.leaves):
            raise BadInput("CPI from a log does not support image observations.")
        model = create_action_model("start_policy", base, data)
        assert model
        self._estimator, self._signs, self._base, self._model = estimator, signs, base, model
        episodes = data.take_episodes(estimator.pilot, MAX_TRAINING_ROWS)
        halves = np.array([self._compute_gradients(episodes[start::2]) for start in (0, 1)])
        fisher_episodes = data.take_episodes(episodes, FISHER_ROWS)
        batch = data.select_batch(fisher_episodes)
        self._features = self._compute_hidden_features(batch) / np.sqrt(len(fisher_episodes))
        self._curvatures = self._compute_scores(batch)[1]
        half_directions = self._solve_natural_gradients(halves)
        self._directions = half_directions.mean(axis=0)
        # changes[k, j] is the change of signal k along direction j.
        self._changes = np.einsum("hkfo,hjfo->kj", halves[::-1], half_directions) / 2
        self._gram = self._compute_fisher_products(self._directions)

    def propose(self, max_kl: float, offsets: Float[np.ndarray, " L"]) -> Policy:
        step = Subproblem(self._changes, np.eye(len(self._gram)), self._gram, max_kl).solve(offsets).step
        change, base = np.tensordot(step, self._directions, 1), self._base
        weights = np.array(base.parameters.weights)
        arrays = base.actor.split_weights(weights)
        arrays["head.weight"] += change[:-1]
        arrays["head.bias"] += change[-1]
        return NetworkPolicy(base.actor, base.parameters._replace(weights=weights))

    def _compute_hidden_features(self, batch: Batch) -> Float[np.ndarray, "N F"]:
        base = self._base
        arrays, packed = (
            base.actor.split_weights(base.parameters.weights),
            self._estimator.data.pack_observations(batch.rows),
        )
        features = compute_features(base.observations, base.parameters.normalizer, packed)
        for layer in range(len(base.actor.spec.hidden_sizes or ())):
            features = np.tanh(features @ arrays[f"hidden.{layer}.weight"] + arrays[f"hidden.{layer}.bias"])
        return np.column_stack([features, np.ones(len(features))])

    def _compute_scores(self, batch: Batch) -> tuple[Float[np.ndarray, "N O"], Float[np.ndarray, "N O"]]:
        """Return ∂ log π(a_t) / ∂ outputs, and the diagonal term of the outputs' Fisher matrix."""
        data, distribution = self._estimator.data, self._model(batch)
        parameters = np.exp(
            self._base.compute_distributions(data.pack_observations(batch.rows), None), dtype=float
        )
        if not isinstance(distribution, GaussianSteps):
            columns = (
                data.action_spec.encode(data.actions[batch.rows]).astype(int) + data.action_spec.mask_offsets
            )
            scores = -parameters
            scores[np.arange(len(scores))[:, None], columns] += 1
            return scores, parameters
        noise = (self._estimator.logging.read_actions(batch).actions - distribution.mean) / distribution.std
        encoded_std = parameters[:, noise.shape[1] :]
        scores = np.hstack([noise / encoded_std, LOG_STD_OUTPUT_SCALE * (noise**2 - 1)])
        return scores, np.hstack([encoded_std**-2, np.full(noise.shape, 2 * LOG_STD_OUTPUT_SCALE**2)])

    def _compute_gradients(self, episodes: np.ndarray) -> Float[np.ndarray, "K F O"]:
        """Return each signal's policy gradient per episode, with GAE(λ) advantages."""
        estimator, gradients = self._estimator, np.zeros(())
        for batch in estimator.iterate_batches(episodes):
            steps, distribution = estimator.compute_signal_steps(batch), self._model(batch)
            advantages = []
            for index, coefficients in enumerate(estimator.values.predict(batch)[: len(self._signs)]):
                values, discount = (
                    distribution.compute_state_values(coefficients),
                    estimator.signals[index].discount,
                )
                errors = steps.increments[index] + discount * shift_to_next_step(values, batch) - values
                sums = compute_reverse_sums(
                    batch.offsets, errors, np.full(len(errors), discount * GAE_LAMBDA)
                )
                advantages.append(self._signs[index] * steps.discounts[index] * sums)
            features, scores = self._compute_hidden_features(batch), self._compute_scores(batch)[0]
            gradients = gradients + np.array([features.T @ (scores * x[:, None]) for x in advantages])
        return gradients / max(len(episodes), 1)

    def _compute_fisher_products(self, directions: Float[np.ndarray, "K F O"]) -> Float[np.ndarray, "K K"]:
        """Return xᵢᵀ·H·xⱼ, for the Fisher matrix H of a whole episode."""
        changes, actions = self._features @ directions, self._base.actions
        if not actions.is_continuous:  # a constant added to an element's logits changes nothing
            means = np.add.reduceat(changes * self._curvatures, actions.mask_offsets, axis=-1)
            changes -= np.repeat(means, actions.category_counts, axis=-1)
        flat = (changes * np.sqrt(self._curvatures)).reshape(len(directions), -1)
        return np.asarray(flat @ flat.T)

    def _solve_natural_gradients(self, halves: Float[np.ndarray, "2 K F O"]) -> Float[np.ndarray, "2 K F O"]:
        """Solve with one Fisher block per output, and each signal's damping by cross-validation."""
        candidates = np.zeros((len(DAMPINGS), *halves.shape))
        for output, curvatures in enumerate(self._curvatures.T):
            eigenvalues, vectors = np.linalg.eigh(self._features.T @ (self._features * curvatures[:, None]))
            damped = eigenvalues + DAMPINGS[:, None, None, None] * eigenvalues.mean() + _MIN_CURVATURE
            candidates[..., output] = (halves[..., output] @ vectors / damped) @ vectors.T
        norms = np.sqrt([self._compute_fisher_products(x.mean(axis=0)).diagonal() for x in candidates])
        held_out = np.einsum("hkfo,dhkfo->dk", halves[::-1], candidates)
        best = (held_out / np.where(norms > 0, norms, 1)).argmax(axis=0)
        return np.stack([candidates[damping, :, signal] for signal, damping in enumerate(best)], axis=1)
