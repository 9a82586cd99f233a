"""Soft actor-critic's policy step (Haarnoja et al., 2018) with a Lagrange multiplier for each limit.

    maximize (Q_reward − Σᵢ λᵢ·Q_costᵢ) / (1 + Σᵢ λᵢ) + α·entropy

by Adam, with each Q standardized. λᵢ is a PI controller of the measured relative violation, and log α
integrates the shortfall of the entropy. The critics are CPO's, so their targets have no entropy term.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.algorithms.base import PerLimit
from surefoot.algorithms.off_policy.critic import QCritic
from surefoot.algorithms.off_policy.optimizers import AdamState
from surefoot.algorithms.off_policy.update_rule import (
    PolicySample,
    RuleMetrics,
    UpdateContext,
    compute_surrogates,
)
from surefoot.core.config import SACLagrangian
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import Array
from surefoot.jax_utils.arrays import safe_divide
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.policies.neural import Actor

MINIBATCH_COUNT = 16
INITIAL_TEMPERATURE, MIN_TEMPERATURE = 0.01, 1e-6
TEMPERATURE_RATE = 0.1  # the change of log α per policy step and per unit of entropy


@stored_as(adam="adam", integrals="integrals", temperature="temperature")
class SACState(NamedTuple):
    adam: AdamState
    integrals: PerLimit
    temperature: float


class SACLagrangianUpdate:
    def __init__(self, config: SACLagrangian, actor: Actor, critic: QCritic, limit_count: int) -> None:
        self._config, self._actor, self._critic = config, actor, critic
        adam = AdamState.create(actor.initial_parameters.weights)
        self.initial_state = SACState(adam, np.zeros(limit_count), INITIAL_TEMPERATURE)
        self._compiled_ascend = CompiledFunction(self._ascend)

    def step(
        self, state: SACState, context: UpdateContext
    ) -> tuple[SACState, Float[np.ndarray, " P"], RuleMetrics]:
        config = self._config
        errors = np.clip(context.errors, -1, 1)
        change = config.multiplier_rate * context.enforcement * errors
        integrals = np.clip(state.integrals + change / context.feedback_steps, 0, config.max_multiplier)
        multipliers = np.clip(integrals + change, 0, config.max_multiplier)
        coefficients = np.append(np.append(1, -multipliers) / (1 + multipliers.sum()), state.temperature)
        weights, adam, entropy, kl = self._compiled_ascend(
            context.sample,
            state.adam,
            coefficients.astype(np.float32),
            np.float32(context.step_size * config.learning_rate),
        )
        weights, entropy = np.asarray(weights), float(np.asarray(entropy))
        if not np.isfinite(weights).all():
            return state, np.asarray(context.sample.policy.weights), {"status": "failed", "kl": 0.0}
        shortfall = np.clip(context.min_entropy - entropy, -1, 1)
        temperature = np.clip(state.temperature * np.exp(TEMPERATURE_RATE * shortfall), MIN_TEMPERATURE, 1)
        metrics: RuleMetrics = {
            "status": "step",
            "kl": float(np.asarray(kl)),
            "step_share": context.step_size,
            "multipliers": multipliers,
        }
        return SACState(adam, integrals, float(temperature)), weights, metrics

    def _ascend(
        self,
        sample: PolicySample,
        adam: AdamState,
        coefficients: Float[Array, " K+1"],
        learning_rate: Float[Array, ""],
    ) -> tuple[Float[Array, " P"], AdamState, Float[Array, ""], Float[Array, ""]]:
        """Return the weights and Adam's state after one pass, the pass's entropy and its KL divergence."""
        actor, policy = self._actor, sample.policy
        scales = sample.weights.sum(axis=0) / MINIBATCH_COUNT * self._critic.get_value_scales(sample.critic)
        sample = sample._replace(weights=safe_divide(sample.weights, scales))

        def compute_objective(weights: Array, minibatch: PolicySample) -> tuple[Array, Array]:
            surrogates = compute_surrogates(actor, self._critic, minibatch, weights)
            return coefficients @ surrogates, surrogates[-1]

        def take_step(carry: tuple[Array, AdamState], rows: tuple) -> tuple[tuple[Array, AdamState], Array]:
            weights, adam = carry
            minibatch = sample._replace(states=rows[0], noise=rows[1], weights=rows[2])
            gradient, entropy = jax.grad(compute_objective, has_aux=True)(weights, minibatch)
            direction, adam = adam.transform_gradient(gradient)
            return (weights + learning_rate * direction, adam), entropy

        minibatches = jax.tree.map(
            lambda x: x.reshape(MINIBATCH_COUNT, len(x) // MINIBATCH_COUNT, *x.shape[1:]),
            (sample.states, sample.noise, sample.weights),
        )
        (weights, adam), entropies = jax.lax.scan(take_step, (policy.weights, adam), minibatches)
        old, new = (
            actor.bind(policy._replace(weights=x))(sample.states.obs, sample.states.masks)
            for x in (policy.weights, weights)
        )
        return weights, adam, entropies.mean(), jnp.mean(actor.distribution.kl_divergence(old, new))
