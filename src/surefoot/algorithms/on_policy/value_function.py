"""The critic: one network with a value head for the reward and for each cost, normalized by PopArt."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Shaped

from surefoot.algorithms.on_policy.advantage_config import AdvantageConfig
from surefoot.algorithms.on_policy.advantages import (
    compute_centered_td_errors,
    compute_gae,
    select_bootstraps,
    subtract_paired_control_variate,
)
from surefoot.algorithms.on_policy.scenario_advantages import ScenarioLayout
from surefoot.constraints.limit import Limits, get_constraints
from surefoot.core.config import AlgorithmConfig
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import RolloutBatch, StepAnnotations
from surefoot.jax_utils.arrays import (
    compute_moments,
    flatten_time_axis,
    get_chunk_row_count,
    map_chunks,
    safe_divide,
)
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.optimization.minibatch_sgd import MinibatchAdam, Weights
from surefoot.policies.flat_weights import FlatWeights
from surefoot.policies.networks import Dense, Network
from surefoot.policies.normalization import NormalizerParameters, compute_features

MIN_MINIBATCH_SIZE = 64
MAX_PASS_MULTIPLIER = 4  # a small batch gets up to this many times `critic_passes`, to fill its minibatches
POPART_RATE = 0.2  # of the moving averages of the targets' mean and standard deviation
TIME_FEATURE_DECAY_STEPS = 100.0  # the effective horizon 1/(1 − γ) at the default discount
MAX_RELATIVE_TOTAL = 2  # clips the feature (episode total)/|threshold|


@stored_as(weights="weights", optimizer_state="optimiser", mean="mean", std="deviation")
class CriticState(NamedTuple):
    """A value is `mean` + `std`·output, so that the network is invariant to each signal's units."""

    weights: Weights
    optimizer_state: optax.OptState
    mean: Float[Array | np.ndarray, " K"]
    std: Float[Array | np.ndarray, " K"]  # 0 for a constant signal, whose advantages are then exactly 0


class Advantages(NamedTuple):
    """The advantages of a batch's T·N steps, and what the critic needs to fit the same batch."""

    standardized: Float[Array, "TN K"]  # centered, divided by `scale`, and weighted by the step discount
    scale: Float[Array, " K"]
    value_targets: Float[Array, "TN K"]  # V + the GAE, at `critic_lambda`, of the centered TD errors
    episode_features: Float[Array, "TN F"]  # the critic's inputs besides the observation
    sample_weights: Float[Array, " TN"]  # 1/(valid steps), or 0 for an invalid row


class Critic:
    """`estimate_advantages` and `fit` are the compiled forms of the private methods of the same names."""

    def __init__(
        self,
        config: AlgorithmConfig,
        observation_spec: ObservationSpec,
        limits: Limits,
        rng: np.random.Generator,
        scenario_env_counts: tuple[int, ...] = (),
    ) -> None:
        self._config, self._observation_spec, self._head_count = config, observation_spec, 1 + len(limits)
        self._indicator_columns = 1 + np.flatnonzero([x.is_indicator for x in get_constraints(limits)])
        self._scenarios = ScenarioLayout(scenario_env_counts)
        episode_feature_count = 2 + 2 * len(self._indicator_columns) + self._scenarios.scenario_count
        self._network = FlatWeights(
            Network(
                observation_spec,
                config.critic_hidden_sizes,
                self._head_count,
                rng,
                jax.nn.relu,
                episode_feature_count,
                use_tail_features=True,
            )
        )
        self._adam = MinibatchAdam()
        self.estimate_advantages = CompiledFunction(self._estimate_advantages)
        self.fit = CompiledFunction(self._fit)

    def init(self) -> CriticState:
        weights, zeros = self._network.initial_weights, np.zeros(self._head_count, np.float32)
        return CriticState(weights, self._adam.init(weights), mean=zeros, std=zeros)

    def _estimate_advantages(
        self,
        state: CriticState,
        normalizer: NormalizerParameters,
        batch: RolloutBatch,
        annotations: StepAnnotations,
        advantage_config: AdvantageConfig,
    ) -> Advantages:
        """Return the standardized GAE of each signal, and the critic's targets at `critic_lambda`."""

        def predict_values(obs: Array, episode_features: Array) -> Array:
            return state.mean + state.std * self._apply(state.weights, normalizer, obs, episode_features)

        def set_final_values(index: Array, final_values: Array) -> Array:
            row = final_rows[index]
            features = self._compute_episode_features(
                annotations.elapsed[row] + 1, annotations.totals_after[row], advantage_config
            )
            return final_values.at[row].set(predict_values(batch.final_obs[row], features))

        sample_weights = flatten_time_axis(batch.valid) / jnp.maximum(batch.valid.sum(), 1)
        episode_features = flatten_time_axis(
            self._compute_episode_features(annotations.elapsed, annotations.totals_before, advantage_config)
        )
        _, values = map_chunks(
            lambda chunk: (None, predict_values(*chunk)),
            (flatten_time_axis(batch.obs), episode_features),
            get_chunk_row_count(self._observation_spec.feature_count),
        )
        values = values.reshape(annotations.increments.shape)
        # Only the last row and the few rows with a truncation need the value of the next observation.
        needs_final_value = batch.truncated.any(axis=1).at[-1].set(True)
        final_rows = jnp.argsort(~needs_final_value)
        final_values = jax.lax.fori_loop(0, needs_final_value.sum(), set_final_values, jnp.zeros_like(values))

        signals, truncated = map(flatten_time_axis, (annotations.increments, batch.truncated))
        advantage_config = advantage_config._replace(
            bootstraps=select_bootstraps(signals, truncated, sample_weights, advantage_config)
        )
        td_errors = compute_centered_td_errors(
            values, final_values, sample_weights, batch, annotations, advantage_config
        )
        ended = batch.terminated | batch.truncated
        policy_lambdas = advantage_config.lambdas
        lambdas = jnp.stack([policy_lambdas, jnp.full_like(policy_lambdas, self._config.critic_lambda)])
        advantages, target_residuals = jax.vmap(
            lambda decays: flatten_time_axis(compute_gae(td_errors, ended, decays))
        )(advantage_config.discounts * lambdas)
        if self._config.twins:
            advantages = subtract_paired_control_variate(advantages, sample_weights, batch.valid.shape[1])

        advantages = self._scenarios.mask_advantages(advantages, sample_weights)
        mean, scale = compute_moments(advantages, sample_weights)
        elapsed = flatten_time_axis(annotations.elapsed)[:, None]
        step_weights = jnp.exp(elapsed * jnp.log(advantage_config.step_discounts))
        standardized = step_weights * safe_divide(advantages - mean, scale)
        return Advantages(
            standardized=jnp.where(sample_weights[:, None] > 0, standardized, 0),
            scale=scale,
            value_targets=flatten_time_axis(values) + target_residuals,
            episode_features=episode_features,
            sample_weights=sample_weights,
        )

    def _fit(
        self,
        state: CriticState,
        normalizer: NormalizerParameters,
        obs: Shaped[Array, "T N obs"],
        advantages: Advantages,
        permutation: Int[Array, " TN"],
    ) -> CriticState:
        """Minimize the squared error to the normalized targets, in minibatches that follow `permutation`."""
        state = self.update_popart(
            state, *compute_moments(advantages.value_targets, advantages.sample_weights)
        )
        targets = safe_divide(advantages.value_targets - state.mean, state.std)
        obs = flatten_time_axis(obs)

        def compute_loss(weights: Weights, rows: Int[Array, " B"]) -> Float[Array, ""]:
            outputs = self._apply(weights, normalizer, obs[rows], advantages.episode_features[rows])
            errors = outputs - targets[rows]
            return jnp.where(advantages.sample_weights[rows, None] > 0, errors**2, 0).mean()

        weights, optimizer_state = self._adam.minimize(
            compute_loss,
            state.weights,
            state.optimizer_state,
            self._split_minibatches(permutation),
            learning_rate=self._config.critic_learning_rate,
        )
        return state._replace(weights=weights, optimizer_state=optimizer_state)

    def update_popart(
        self, state: CriticState, target_mean: Float[Array, " K"], target_std: Float[Array, " K"]
    ) -> CriticState:
        """Update the normalization (μ, σ) to (μ′, σ′), and preserve the values (van Hasselt et al., 2016).

        The last layer becomes W′ = W·σ/σ′ and b′ = (b·σ + μ − μ′)/σ′. The first batch sets μ and σ directly.
        """
        rate = jnp.where(state.std > 0, POPART_RATE, 1.0)
        mean = state.mean + rate * (target_mean - state.mean)
        std = state.std + rate * (target_std - state.std)
        network = self._network.unflatten(state.weights)
        head = Dense(
            safe_divide(network.head.weight * state.std, std),
            safe_divide(network.head.bias * state.std + state.mean - mean, std) * (state.std > 0),
        )
        weights = self._network.flatten(eqx.tree_at(lambda module: module.head, network, head))
        return state._replace(weights=weights, mean=mean, std=std)

    def _split_minibatches(self, permutation: Int[Array, " TN"]) -> Int[Array, "steps B"]:
        passes = self._config.critic_passes
        assert passes is not None, "critic_passes must be resolved by resolve_defaults"
        row_count, step_count = passes * len(permutation), math.ceil(passes * self._config.critic_steps)
        size = min(max(math.ceil(row_count / step_count), MIN_MINIBATCH_SIZE), len(permutation))
        max_step_count = math.ceil(MAX_PASS_MULTIPLIER * row_count / size)
        return jnp.resize(permutation, (step_count, size))[:max_step_count]

    def _apply(
        self,
        weights: Weights,
        normalizer: NormalizerParameters,
        obs: Shaped[Array, "B obs"],
        episode_features: Float[Array, "B F"],
    ) -> Float[Array, "B K"]:
        features = compute_features(self._observation_spec, normalizer, obs)
        return jax.vmap(self._network.unflatten(weights))(
            jnp.concatenate([features, episode_features], axis=1)
        )

    def _compute_episode_features(
        self, elapsed: Int[Array, "*batch"], totals: Float[Array, "*batch K"], config: AdvantageConfig
    ) -> Float[Array, "*batch F"]:
        """Return a value's inputs besides the observation: the time, indicators' totals and the scenario."""
        elapsed = elapsed[..., None]
        elapsed_fraction = jnp.minimum(safe_divide(elapsed, config.horizon), 1)
        end_proximity = jnp.exp(jnp.minimum(elapsed - config.horizon, 0) / TIME_FEATURE_DECAY_STEPS)
        totals = totals[..., self._indicator_columns]
        thresholds = config.thresholds[self._indicator_columns]
        relative_totals = safe_divide(totals, jnp.abs(thresholds))
        features = jnp.concatenate(
            [
                config.time_feature_weight * (2 * elapsed_fraction - 1),
                config.time_feature_weight * end_proximity,
                totals > thresholds,
                jnp.clip(relative_totals, -MAX_RELATIVE_TOTAL, MAX_RELATIVE_TOTAL),
            ],
            axis=-1,
        )
        return self._scenarios.append_indicators(features)
