"""The importance-sampled surrogates of the reward and of each cost around the current policy π.

For signal k, L_k(θ) = Ê[(π_θ(a|s)/π(a|s) − 1)·A_k(s, a)], where Ê is the mean over a batch's steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from surefoot.algorithms.on_policy.value_function import Advantages
from surefoot.core.config import AlgorithmConfig
from surefoot.core.trajectory import RolloutBatch
from surefoot.jax_utils.arrays import flatten_time_axis, get_chunk_row_count, map_chunks
from surefoot.optimization.minibatch_sgd import Weights
from surefoot.policies.neural import Actor, PolicyParameters
from surefoot.policies.sequences import order_by_sequence, unroll_hidden_states

type Distributions = Float[Array, "B outputs"]  # the parameters of the action distribution at each step


class Samples(NamedTuple):
    """Steps of a batch, along one axis."""

    obs: Shaped[Array, "B obs"]
    masks: Bool[Array, "B choices"] | None
    actions: Shaped[Array, "B action"]
    advantages: Float[Array, "B K"]  # standardized
    sample_weights: Float[Array, " B"]
    positions: Int[Array, " B"] | None = None  # for a recurrent policy: see `order_by_sequence`

    @staticmethod
    def from_batch(batch: RolloutBatch, advantages: Advantages) -> Samples:
        obs, masks, actions = jax.tree.map(flatten_time_axis, (batch.obs, batch.masks, batch.actions))
        return Samples(obs, masks, actions, advantages.standardized, advantages.sample_weights)

    def select(self, rows: Array) -> Samples:
        return jax.tree.map(lambda array: array[rows], self)


class SurrogateValues(NamedTuple):
    kl: Float[Array, ""]  # Ê[KL(π ‖ π_θ)]
    surrogates: Float[Array, " K"]  # L_k(θ), of standardized advantages
    objective_gain: Float[Array, ""]  # L_0(θ) plus the change in the regularizer
    entropy: Float[Array, ""]  # of π_θ


class Surrogates:
    """Functions to call inside compiled programs. They process `chunk_row_count` samples at a time."""

    def __init__(self, config: AlgorithmConfig, actor: Actor) -> None:
        self._overshoot_penalty = config.overshoot_penalty
        self._actor, self._distribution = actor, actor.distribution
        self.chunk_row_count = get_chunk_row_count(
            max(actor.observations.feature_count, actor.distribution.parameter_count)
        )

    def create_samples(self, batch: RolloutBatch, advantages: Advantages) -> Samples:
        """Return the steps of `batch`, in the order that `UpdateContext.permutation` indexes."""
        samples = Samples.from_batch(batch, advantages)
        if not self._actor.spec.recurrent_size:
            return samples
        samples, positions = order_by_sequence(samples, batch.valid.shape)
        return samples._replace(positions=jnp.asarray(positions))

    def apply_policy(self, policy: PolicyParameters, samples: Samples) -> Distributions:
        inputs = samples.obs
        if samples.positions is not None:
            inputs = unroll_hidden_states(self._actor, policy, inputs, samples.positions)
        return self._actor.bind(policy)(inputs, samples.masks)

    def compute_distributions(self, policy: PolicyParameters, samples: Samples) -> Distributions:
        """Return `apply_policy` for a whole batch, within bounded memory."""
        return map_chunks(
            lambda chunk: (None, self.apply_policy(policy, chunk)), samples, self.chunk_row_count
        )[1]

    def compute_gradients(
        self, policy: PolicyParameters, samples: Samples, entropy_coefficient: Float[Array, ""]
    ) -> tuple[Float[Array, "K P"], Distributions]:
        """Return ∇L_k = Ê[∇log π·A_k] at `policy`, and its distributions. Row 0 includes the regularizer."""

        def compute_chunk_gradients(chunk: Samples) -> tuple[Array, Distributions]:
            def compute_objectives(weights: Weights) -> tuple[Array, Distributions]:
                distributions = self.apply_policy(policy._replace(weights=weights), chunk)
                log_probabilities = self._distribution.log_probability(distributions, chunk.actions)
                regularizer = chunk.sample_weights @ self.compute_regularizer(
                    distributions, entropy_coefficient
                )
                objectives = (chunk.sample_weights * log_probabilities) @ chunk.advantages
                return objectives.at[0].add(regularizer), distributions

            _, vjp, distributions = jax.vjp(compute_objectives, policy.weights, has_aux=True)
            cotangents = jnp.eye(chunk.advantages.shape[1])
            return jax.lax.map(lambda cotangent: vjp(cotangent)[0], cotangents), distributions

        return map_chunks(compute_chunk_gradients, samples, self.chunk_row_count)

    def compute_regularizer(
        self, distributions: Distributions, entropy_coefficient: Float[Array, ""]
    ) -> Float[Array, " B"]:
        """Return each step's entropy bonus, minus a penalty on mean actions outside their bounds.

        Far outside a bound, every sampled action is clipped to the same value and the policy gradient is 0.
        """
        bonus, actions = entropy_coefficient * self._distribution.entropy(distributions), self._actor.actions
        if not actions.continuous_size:
            return bonus
        overshoot = actions.compute_overshoot(distributions[:, : actions.continuous_size], jnp)
        return bonus - self._overshoot_penalty * (overshoot**2).mean(axis=1)

    def evaluate(
        self,
        candidate: PolicyParameters,
        samples: Samples,
        old_distributions: Distributions,
        entropy_coefficient: Float[Array, ""],
    ) -> SurrogateValues:
        """Evaluate the policy `candidate` against the one that produced `old_distributions`."""
        distribution = self._distribution

        def compute_chunk_sums(pair: tuple[Samples, Distributions]) -> tuple[SurrogateValues, None]:
            chunk, old = pair
            new, sample_weights = self.apply_policy(candidate, chunk), chunk.sample_weights
            new_log_probabilities = distribution.log_probability(new, chunk.actions)
            log_ratios = new_log_probabilities - distribution.log_probability(old, chunk.actions)
            is_valid = sample_weights > 0
            kl = sample_weights @ jnp.where(is_valid, distribution.kl_divergence(old, new), 0)
            surrogates = (sample_weights * jnp.where(is_valid, jnp.expm1(log_ratios), 0)) @ chunk.advantages
            regularizer_change = sample_weights @ (
                self.compute_regularizer(new, entropy_coefficient)
                - self.compute_regularizer(old, entropy_coefficient)
            )
            entropy = sample_weights @ distribution.entropy(new)
            return SurrogateValues(kl, surrogates, surrogates[0] + regularizer_change, entropy), None

        return map_chunks(compute_chunk_sums, (samples, old_distributions), self.chunk_row_count)[0]
