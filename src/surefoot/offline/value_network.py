"""The action values of a policy, fitted to logged episodes by a network of the observation and the time.

Shapes: K signals, N steps, O coefficients (see `distributions`), A continuous coordinates.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.jax_utils.runtime import configure_jax
from surefoot.offline.dataset import Batch, Dataset, EpisodeIndices
from surefoot.offline.distributions import ActionModel, GaussianSteps
from surefoot.offline.kernels import compute_reverse_sums
from surefoot.offline.log_spaces import count_joint_actions
from surefoot.offline.logging_policy import get_actions, get_batch_rows
from surefoot.offline.signals import Signal
from surefoot.offline.value_table import TimeBaseline, shift_to_next_step
from surefoot.optimization.minibatch_sgd import REGRESSION_MINIBATCH_SIZE, Regression
from surefoot.policies.flat_weights import FlatWeights
from surefoot.policies.networks import Network
from surefoot.policies.normalization import NormalizerParameters, ObservationMoments, compute_features

HIDDEN_SIZES = (64, 64)
#: The first round fits the logged returns, and each later one the Retrace targets of the round before.
ROUND_COUNT, RETRACE_LAMBDA = 4, 0.8
#: Each round takes this many passes over the rows, within this many gradient steps.
EPOCHS_PER_ROUND, MAX_STEPS_PER_ROUND = 4, 1500
#: Rows times observation size that are kept for fitting.
MAX_TRAINING_ELEMENTS = 20_000_000
#: Every prediction has this many rows, so that it is compiled once.
PREDICTION_ROWS = 2048
MAX_SCALED_TIME = 8.0


class ValueNetwork:
    """Fitted Q evaluation with Retrace(λ) targets (Munos et al., 2016), for any observations.

    With continuous actions, Q is linear in the action's deviation from the policy's mean.
    """

    def __init__(self, data: Dataset, signals: list[Signal], rng: np.random.Generator) -> None:
        configure_jax()
        self._data, self._signals, actions = data, signals, data.action_spec
        # With discrete actions, the outputs are a state value and then each action's advantage.
        self._output_count = 1 + (actions.size if actions.is_continuous else count_joint_actions(actions))
        self._flat_weights = FlatWeights(
            Network(
                data.observation_spec, HIDDEN_SIZES, len(signals) * self._output_count, rng, extra_inputs=1
            )
        )
        self._weights = self._flat_weights.initial_weights
        self._regression, self._apply = Regression(self._compute_loss, rng), jax.jit(self._compute_outputs)

    def fit(self, episodes: EpisodeIndices, policy: ActionModel) -> None:
        data, self._policy = self._data, policy
        episodes = data.take_episodes(
            episodes, MAX_TRAINING_ELEMENTS // (data.observation_spec.size + len(self._signals))
        )
        batches = list(data.iterate_batches(episodes, get_batch_rows(data)))
        first_rows = np.concatenate([batch.rows[batch.offsets[:-1]] for batch in batches])
        whole = data.select_batch(np.searchsorted(data.offsets, first_rows))
        self._baseline = TimeBaseline(self._signals, whole)
        targets, packed = self._baseline.residual_returns, data.pack_observations(whole.rows)
        self._scales = np.where((deviations := targets.std(axis=1)) > 0, deviations, 1.0)
        self._normalizer = (
            ObservationMoments.empty(data.observation_spec)
            .update(packed)
            .to_normalizer(data.observation_spec)
        )
        self._mean_time = float(whole.times.mean()) or 1.0
        actions = get_actions(data, whole)
        if data.action_spec.is_continuous:
            deviations = actions - np.concatenate([self._compute_policy_means(batch) for batch in batches])
            self._action_scales = np.maximum(np.sqrt((deviations**2).mean(axis=0)), np.finfo(np.float32).tiny)
            actions = (deviations / self._action_scales).astype(np.float32)
        inputs = packed, self._scale_times(whole), actions
        step_count = min(EPOCHS_PER_ROUND * len(packed) // REGRESSION_MINIBATCH_SIZE, MAX_STEPS_PER_ROUND)
        for round_index in range(ROUND_COUNT if whole.times.any() else 1):
            if round_index:
                targets = np.concatenate([self._compute_targets(batch) for batch in batches], axis=1)
            columns = (*inputs, (targets.T / self._scales).astype(np.float32))
            self._weights = self._regression.fit(self._weights, self._normalizer, columns, step_count)

    def predict(self, batch: Batch) -> Float[np.ndarray, "K N O"]:
        row_count = len(batch.rows)
        padded = np.resize(np.arange(row_count), (-(-row_count // PREDICTION_ROWS), PREDICTION_ROWS))
        packed, times = self._data.pack_observations(batch.rows), self._scale_times(batch)
        blocks = [self._apply(self._weights, self._normalizer, packed[rows], times[rows]) for rows in padded]
        outputs = np.concatenate(blocks)[:row_count].swapaxes(0, 1) * self._scales[:, None, None]
        outputs = np.nan_to_num(outputs, posinf=0.0, neginf=0.0)
        outputs[..., 0] += self._baseline.predict(batch)
        if not self._data.action_spec.is_continuous:
            return np.ascontiguousarray(outputs[..., :1] + outputs[..., 1:])
        outputs[..., 1:] /= self._action_scales
        outputs[..., 0] -= np.einsum("kna,na->kn", outputs[..., 1:], self._compute_policy_means(batch))
        return outputs

    def _compute_targets(self, batch: Batch) -> Float[np.ndarray, "K N"]:
        """Return Q + Σ (γλ)^k c_1···c_k δ_k, less the time baseline, with c = min(1, π / μ)."""
        distribution, actions = self._policy(batch), get_actions(self._data, batch)
        traces = np.full(len(actions), RETRACE_LAMBDA)
        if self._data.probabilities is not None:
            log_ratios = distribution.compute_log_probabilities(actions) - np.log(
                self._data.probabilities[batch.rows]
            )
            traces *= np.exp(np.minimum(log_ratios, 0))
        targets = []
        for signal, coefficients in zip(self._signals, self.predict(batch), strict=True):
            action_values = distribution.compute_action_values(coefficients, actions)
            next_values = shift_to_next_step(distribution.compute_state_values(coefficients), batch)
            errors = signal.compute_increments(batch) + signal.discount * next_values - action_values
            targets.append(
                action_values + compute_reverse_sums(batch.offsets, errors, signal.discount * traces)
            )
        return np.array(targets) - self._baseline.predict(batch)

    def _compute_policy_means(self, batch: Batch) -> Float[np.ndarray, "N A"]:
        distribution = self._policy(batch)
        assert isinstance(distribution, GaussianSteps)
        return distribution.mean

    def _scale_times(self, batch: Batch) -> Float[np.ndarray, " N"]:
        return np.minimum(2 * (batch.times / self._mean_time - 1), MAX_SCALED_TIME).astype(np.float32)

    def _compute_outputs(
        self, weights: jax.Array, normalizer: NormalizerParameters, packed: jax.Array, times: jax.Array
    ) -> Float[jax.Array, "N K outputs"]:
        features = compute_features(self._data.observation_spec, normalizer, packed)
        outputs = jax.vmap(self._flat_weights.unflatten(weights))(jnp.column_stack([features, times]))
        return outputs.reshape(len(packed), len(self._signals), self._output_count)

    def _compute_loss(
        self,
        weights: jax.Array,
        normalizer: NormalizerParameters,
        packed: jax.Array,
        times: jax.Array,
        actions: jax.Array,
        targets: Float[jax.Array, "N K"],
    ) -> Float[jax.Array, ""]:
        outputs = self._compute_outputs(weights, normalizer, packed, times)
        if not self._data.action_spec.is_continuous:
            actions = jax.nn.one_hot(actions, self._output_count - 1)
        return jnp.mean((outputs[..., 0] + (outputs[..., 1:] * actions[:, None]).sum(axis=-1) - targets) ** 2)
