"""What the first-order algorithms share: minibatch Adam on a loss of the importance ratios."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from surefoot.algorithms.base import PerLimit, StepStatus
from surefoot.algorithms.on_policy.surrogate import Surrogates, SurrogateValues
from surefoot.algorithms.on_policy.update_rule import (
    UpdateContext,
    UpdateResult,
    make_candidate_step,
    make_null_step,
)
from surefoot.algorithms.on_policy.value_function import Advantages
from surefoot.core.config import FirstOrderConfig
from surefoot.core.trajectory import RolloutBatch
from surefoot.jax_utils.arrays import safe_divide, to_float64
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.optimization.control_flow import select_tree
from surefoot.optimization.minibatch_sgd import MinibatchAdam, Weights
from surefoot.policies.neural import Actor, PolicyParameters

MIN_MINIBATCH_SIZE = 128
MAX_GRADIENT_NORM = 0.5
MAX_LOG_RATIO = 10  # keeps an importance ratio finite


class Minibatch(NamedTuple):
    ratios: Float[Array, " B"]  # π_θ(a|s)/π(a|s)
    divergences: Float[Array, " B"]  # KL(π_θ ‖ π)
    advantages: Float[Array, "B K"]  # standardized
    sample_weights: Float[Array, " B"]  # they sum to 1

    def compute_clipped_surrogate(self, advantages: Float[Array, "B C"], clip: float) -> Float[Array, " C"]:
        """Return PPO's Ê[min(r·A, clip(r, 1 − ε, 1 + ε)·A)] (Schulman et al., 2017) for each column A."""
        ratios = self.ratios[:, None]
        return self.sample_weights @ jnp.minimum(
            ratios * advantages, jnp.clip(ratios, 1 - clip, 1 + clip) * advantages
        )

    def compute_lagrangian_advantages(self, multipliers: Float[Array, " L"]) -> Float[Array, "B 1"]:
        """Return (A − Σᵢ νᵢ·Aᵢ)/√(1 + |ν|²), whose standard deviation is about 1."""
        combined = self.advantages @ jnp.append(1, -multipliers)
        return combined[:, None] / jnp.sqrt(1 + multipliers @ multipliers)


type PolicyLoss = Callable[[Minibatch, Float[Array, " L"]], Float[Array, ""]]


class MinibatchOptimizer:
    """Minimizes `compute_loss(minibatch, coefficients)`, where `coefficients` has one entry per limit."""

    def __init__(self, config: FirstOrderConfig, actor: Actor, compute_loss: PolicyLoss) -> None:
        self._config, self._distribution, self._compute_loss = config, actor.distribution, compute_loss
        self._surrogates = Surrogates(config, actor)
        self._adam = MinibatchAdam(max_gradient_norm=MAX_GRADIENT_NORM)
        self._compiled_minimize = CompiledFunction(self._minimize)
        self.initial_state = self._adam.init(actor.initial_parameters.weights)

    def step(
        self, optimizer_state: optax.OptState, context: UpdateContext, coefficients: PerLimit
    ) -> UpdateResult[optax.OptState]:
        """Make `passes` over the batch. If the result is not finite, the weights and the state are kept."""
        xp = context.xp
        weights, next_optimizer_state, entropy, values = self._compiled_minimize(
            context.policy,
            optimizer_state,
            context.inputs.batch,
            context.advantages,
            context.permutation,
            coefficients.astype(np.float32),
            xp.asarray(self._config.learning_rate * context.step_size, np.float32),
            context.entropy_coefficient,
        )
        entropy = to_float64(entropy)
        candidate = make_candidate_step(context, xp.asarray(weights), context.step_size, values)
        is_finite = xp.isfinite(candidate.weights).all() & xp.isfinite(candidate.surrogate_changes).all()
        optimizer_state, candidate = select_tree(
            xp,
            is_finite,
            (next_optimizer_state, candidate),
            (optimizer_state, make_null_step(context, entropy)),
        )
        status = xp.where(is_finite, StepStatus.STEP, StepStatus.FAILED)
        return UpdateResult(optimizer_state, candidate, entropy, {"status": status})

    def _minimize(
        self,
        policy: PolicyParameters,
        optimizer_state: optax.OptState,
        batch: RolloutBatch,
        advantages: Advantages,
        permutation: Int[Array, " TN"],
        coefficients: Float[Array, " L"],
        learning_rate: Float[Array, ""],
        entropy_coefficient: Float[Array, ""],
    ) -> tuple[Weights, optax.OptState, Float[Array, ""], SurrogateValues]:
        """Return the new weights and optimizer state, the entropy before, and the surrogates after."""
        config, distribution, surrogates = self._config, self._distribution, self._surrogates
        samples = surrogates.create_samples(batch, advantages)
        old_distributions = surrogates.compute_distributions(policy, samples)

        def compute_loss(weights: Weights, rows: Int[Array, " B"]) -> Float[Array, ""]:
            selected, old = samples.select(rows), old_distributions[rows]
            new = surrogates.apply_policy(policy._replace(weights=weights), selected)
            sample_weights = safe_divide(selected.sample_weights, selected.sample_weights.sum())
            new_log_probabilities = distribution.log_probability(new, selected.actions)
            log_ratios = new_log_probabilities - distribution.log_probability(old, selected.actions)
            ratios = jnp.exp(jnp.where(sample_weights > 0, jnp.minimum(log_ratios, MAX_LOG_RATIO), 0))
            divergences = distribution.kl_divergence(new, old)
            minibatch = Minibatch(ratios, divergences, selected.advantages, sample_weights)
            loss = self._compute_loss(minibatch, coefficients)
            return loss - sample_weights @ surrogates.compute_regularizer(new, entropy_coefficient)

        batch_size = len(permutation)
        size = min(max(batch_size // config.minibatches, MIN_MINIBATCH_SIZE), batch_size)
        minibatches = jnp.resize(permutation, (math.ceil(config.passes * batch_size / size), size))
        weights, optimizer_state = self._adam.minimize(
            compute_loss, policy.weights, optimizer_state, minibatches, learning_rate=learning_rate
        )
        values = surrogates.evaluate(
            policy._replace(weights=weights), samples, old_distributions, entropy_coefficient
        )
        entropy = samples.sample_weights @ distribution.entropy(old_distributions)
        return weights, optimizer_state, entropy, values
