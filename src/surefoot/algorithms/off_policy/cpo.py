"""CPO's step with g and B from the Q critics.

    maximize g·x    subject to    c + Bx ≤ 0    and    ½xᵀHx ≤ δ

g and the rows of B are the gradients of E[Q(s, a)], a ~ π(s), over replayed states. The lower bound on the
entropy is one more row of B, so it needs no temperature. The critics give the directions, and the measured
costs give c, so an error in a critic's level does not become a violation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from surefoot.algorithms.base import PerLimit
from surefoot.algorithms.off_policy.cost_control import OffsetController
from surefoot.algorithms.off_policy.critic import QCritic
from surefoot.algorithms.off_policy.replay_buffer import States
from surefoot.algorithms.off_policy.update_rule import (
    PolicySample,
    RuleMetrics,
    UpdateContext,
    compute_surrogates,
)
from surefoot.core.config import CPO
from surefoot.jax_utils.arrays import safe_divide
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.optimization.conjugate_gradient import ConjugateGradient
from surefoot.optimization.trust_region import Subproblem
from surefoot.policies.neural import Actor
from surefoot.policies.parameters import PolicyParameters

CG_SQUARED_TOLERANCE = 1e-12  # of the residual, for right-hand sides whose largest entry is 1
RANK_TOLERANCE = 1e-5  # directions this close to linear dependence differ only by float32 rounding
FISHER_SAMPLE_SIZE = 256
BISECTION_STEPS = 4  # for the fraction of the violations that one step removes; later steps correct its error


class Linearization(NamedTuple):
    """One row for the reward, one for each cost, and one for the negative entropy."""

    gradients: Float[Array, "K+1 P"]
    directions: Float[Array, "K+1 P"]  # H⁻¹ times each gradient, up to a positive factor
    fisher_products: Float[Array, "K+1 P"]  # H times each direction
    entropy: Float[Array, ""]


class ReplayCPOUpdate:
    """Its state is the integral term of each limit's PI controller."""

    def __init__(self, config: CPO, actor: Actor, critic: QCritic, limit_count: int) -> None:
        assert config.max_kl and config.damping and config.cg_iterations, "call resolve_defaults first"
        self._config, self._actor, self._critic = config, actor, critic
        self._max_kl, self._damping, self._cg_iterations = config.max_kl, config.damping, config.cg_iterations
        self._controller = OffsetController(max_proportional=config.recovery_share)
        self.initial_state = np.zeros(limit_count)
        self._compiled_linearize = CompiledFunction(self._linearize)
        self._compiled_search_line = CompiledFunction(self._search_line)

    def step(
        self, state: PerLimit, context: UpdateContext
    ) -> tuple[PerLimit, Float[np.ndarray, " P"], RuleMetrics]:
        sample, max_kl = context.sample, self._max_kl * context.step_size**2
        linearization = self._compiled_linearize(sample)
        arrays = np.array([np.asarray(array) for array in linearization[:3]], np.float64)
        entropy = float(np.asarray(linearization.entropy))
        if not np.isfinite(arrays).all():
            return state, np.asarray(sample.policy.weights), {"status": "failed", "kl": 0.0}
        subproblem = Subproblem(arrays[0], arrays[1], arrays[2], max_kl, RANK_TOLERANCE)

        fractions, state = self._controller.compute_output(
            state, context.errors, context.feedback_steps, context.enforcement
        )
        offsets = np.append(fractions, self._config.recovery_share) * subproblem.max_cost_change
        offsets[-1] = min(offsets[-1], context.min_entropy - entropy)
        radius_fraction = fractions.max(initial=self._config.recovery_share)
        offsets = subproblem.clip_violations(offsets, radius_fraction, BISECTION_STEPS)
        solution = subproblem.solve(offsets)

        weights, kl, step_size = self._compiled_search_line(
            sample.policy, sample.states, solution.step.astype(np.float32), np.float32(max_kl)
        )
        step_size = float(np.asarray(step_size))
        is_recovery = not solution.feasible or (fractions >= self._config.recovery_share).any()
        metrics: RuleMetrics = {
            "status": "rejected" if not step_size else "recovery" if is_recovery else "step",
            "kl": float(np.asarray(kl)),
            "step_share": context.step_size * step_size,
            "offset_fractions": fractions,
            "agreement": self._measure_agreement(subproblem, fractions),
            "prices": solution.multipliers[:-1] if solution.feasible else {},
        }
        return state, np.asarray(weights), metrics

    @staticmethod
    def _measure_agreement(subproblem: Subproblem, fractions: PerLimit) -> float:
        """Return 1 if the violated limits' gradients are aligned, and 0 if they conflict."""
        if len(fractions) < 2:
            return 1.0
        without_entropy = np.append(fractions, -1) * subproblem.max_cost_change
        return subproblem.compute_constraint_compatibility(without_entropy)

    def _linearize(self, sample: PolicySample) -> Linearization:
        policy = sample.policy
        surrogates, vjp = jax.vjp(
            lambda weights: compute_surrogates(self._actor, self._critic, sample, weights), policy.weights
        )
        signs = np.append(np.ones(len(surrogates) - 1), -1).astype(np.float32)
        gradients = jax.lax.map(lambda row: vjp(row)[0], np.diag(signs))

        states = jax.tree.map(lambda x: x[:FISHER_SAMPLE_SIZE], sample.states)
        distributions, jvp = jax.linearize(
            lambda weights: self._actor.bind(policy._replace(weights=weights))(states.obs, states.masks),
            policy.weights,
        )
        transpose = jax.linear_transpose(jvp, policy.weights)
        metric = self._actor.distribution.fisher_diagonal(distributions) / len(distributions)

        def multiply(vectors: Float[Array, "K+1 P"]) -> Float[Array, "K+1 P"]:
            return jax.lax.map(lambda x: transpose(metric * jvp(x))[0] + self._damping * x, vectors)

        scaled_gradients = safe_divide(gradients, jnp.abs(gradients).max(axis=1, keepdims=True))
        solver = jax.lax.fori_loop(
            0,
            self._cg_iterations,
            lambda _, solver: solver.step(multiply, CG_SQUARED_TOLERANCE),
            ConjugateGradient.initialize(scaled_gradients),
        )
        return Linearization(gradients, solver.solution, scaled_gradients - solver.residual, surrogates[-1])

    def _search_line(
        self, policy: PolicyParameters, states: States, step: Float[Array, " P"], max_kl: Float[Array, ""]
    ) -> tuple[Float[Array, " P"], Float[Array, ""], Float[Array, ""]]:
        """Backtrack until the sampled KL divergence is within `max_kl`. Return weights, KL and step size."""
        config, actor = self._config, self._actor
        old = actor.bind(policy)(states.obs, states.masks)

        def try_step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            trial = carry[0] + 1
            weights = policy.weights + config.backtrack_ratio**trial * step
            new = actor.bind(policy._replace(weights=weights))(states.obs, states.masks)
            return trial, actor.distribution.kl_divergence(old, new).mean()

        trial, kl = jax.lax.while_loop(
            lambda carry: ~(carry[1] <= max_kl) & (carry[0] + 1 < config.backtracks),
            try_step,
            (jnp.float32(-1), jnp.float32(np.inf)),
        )
        step_size = jnp.where(kl <= max_kl, config.backtrack_ratio**trial, 0)
        return policy.weights + step_size * step, jnp.where(kl <= max_kl, kl, 0), step_size
