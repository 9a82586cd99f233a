"""What the trust-region algorithms share: the linearization before their step, and the line search after it.

g is the gradient of the reward's surrogate, each row bᵢ of B is the gradient of a cost's surrogate in its
limit's units, and H is the damped Fisher matrix, the Hessian of the mean KL divergence.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from surefoot.algorithms.base import PerLimit, StepStatus
from surefoot.algorithms.on_policy.surrogate import Distributions, Samples, Surrogates, SurrogateValues
from surefoot.algorithms.on_policy.update_rule import (
    RuleMetrics,
    UpdateContext,
    make_candidate_step,
    make_null_step,
)
from surefoot.algorithms.on_policy.value_function import Advantages
from surefoot.core.config import TrustRegionConfig
from surefoot.core.trajectory import RolloutBatch
from surefoot.jax_utils.arrays import safe_divide, to_float64
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.optimization.conjugate_gradient import ConjugateGradient
from surefoot.optimization.control_flow import select_tree
from surefoot.optimization.line_search import CandidateStep, LineSearchResult, run_line_search
from surefoot.optimization.qcqp import Flag, Scalar
from surefoot.optimization.trust_region import GradientMatrix, ParameterVector, Subproblem
from surefoot.policies.neural import Actor, PolicyParameters

CG_SQUARED_TOLERANCE = 1e-12  # of the residual, for right-hand sides whose largest entry is 1
RANK_TOLERANCE = 1e-5  # directions this close to linear dependence differ only by float32 rounding
MAX_FISHER_CHUNKS = 2  # bounds the memory of the Fisher sample where observations are large


class Linearization(NamedTuple):
    gradients: Float[Array, "K P"]  # of each standardized surrogate
    directions: Float[Array, "K P"]  # H⁻¹ times each gradient, up to a positive factor
    fisher_products: Float[Array, "K P"]  # H times each direction
    distributions: Distributions  # of the current policy
    entropy: Float[Array, ""]


class LinearizedProblem(NamedTuple):
    subproblem: Subproblem  # all its gradients are 0 unless `is_finite`
    is_finite: Flag
    distributions: Distributions
    entropy: Scalar
    cost_gradients: GradientMatrix  # B


class NaturalGradient:
    """`config` must have its defaults resolved."""

    def __init__(self, config: TrustRegionConfig, actor: Actor) -> None:
        assert config.max_kl and config.damping and config.cg_iterations, "call resolve_defaults first"
        self._config, self._distribution = config, actor.distribution
        self._max_kl, self._damping, self._cg_iterations = config.max_kl, config.damping, config.cg_iterations
        self._surrogates = Surrogates(config, actor)
        self._compiled_linearize = CompiledFunction(self._linearize)
        self._compiled_evaluate = CompiledFunction(self._evaluate)

    def linearize(self, context: UpdateContext, constraint_count: int) -> LinearizedProblem:
        """Return the subproblem in g, H and the rows of B of the first `constraint_count` limits."""
        linearization = self._compiled_linearize(
            context.policy,
            context.inputs.batch,
            context.advantages,
            context.permutation,
            context.entropy_coefficient,
        )
        xp, (gradients, directions, products) = context.xp, map(to_float64, linearization[:3])
        gradients = gradients * context.advantage_scales[:, None]
        arrays = xp.array([gradients, directions, products])[:, : 1 + constraint_count]
        is_finite = xp.isfinite(arrays).all()
        gradients, directions, products = xp.where(is_finite, arrays, 0)
        return LinearizedProblem(
            subproblem=Subproblem(gradients, directions, products, self._max_kl, RANK_TOLERANCE),
            is_finite=is_finite,
            distributions=linearization.distributions,
            entropy=to_float64(linearization.entropy),
            cost_gradients=gradients[1:],
        )

    def search_line(
        self,
        context: UpdateContext,
        problem: LinearizedProblem,
        step: ParameterVector,
        *,
        step_size: Scalar,
        offsets: PerLimit,
        is_recovery: Flag = False,
    ) -> tuple[CandidateStep, RuleMetrics]:
        """Run a backtracking line search on the sampled surrogates, from `step_size`·`step`.

        Args:
            context: The update's inputs.
            problem: From `linearize`.
            step: The full step in the weights.
            step_size: The first fraction of `step` to try.
            offsets: The subproblem's c, which bounds the increase of each cost.
            is_recovery: Whether an accepted step has the status "recovery" and not "step".

        Returns:
            The accepted step, or the unchanged weights if there is none; and `status` and `backtracks`.
        """
        xp, null_step = context.xp, make_null_step(context, problem.entropy)

        def evaluate_step(step_size: Scalar) -> CandidateStep:
            weights = (to_float64(context.policy.weights) + step_size * step).astype(np.float32)
            values = self._compiled_evaluate(
                context.policy._replace(weights=weights),
                context.inputs.batch,
                context.advantages,
                problem.distributions,
                context.entropy_coefficient,
            )
            return make_candidate_step(context, weights, step_size, values)

        result = run_line_search(evaluate_step, null_step, step_size, offsets, self._max_kl, self._config, xp)
        result = select_tree(xp, problem.is_finite, result, LineSearchResult(null_step, False, 0))
        status = xp.where(
            result.is_accepted,
            xp.where(is_recovery, StepStatus.RECOVERY, StepStatus.STEP),
            xp.where(problem.is_finite, StepStatus.REJECTED, StepStatus.FAILED),
        )
        return result.candidate, {"status": status, "backtracks": result.backtrack_count}

    def _linearize(
        self,
        policy: PolicyParameters,
        batch: RolloutBatch,
        advantages: Advantages,
        permutation: Int[Array, " TN"],
        entropy_coefficient: Float[Array, ""],
    ) -> Linearization:
        """Compute every gradient, and solve H·x = gradient for all of them by conjugate gradients."""
        samples = self._surrogates.create_samples(batch, advantages)
        gradients, distributions = self._surrogates.compute_gradients(policy, samples, entropy_coefficient)
        entropy = samples.sample_weights @ self._distribution.entropy(distributions)
        sample_count = min(self._config.fisher_samples, MAX_FISHER_CHUNKS * self._surrogates.chunk_row_count)
        multiply = self._make_fisher_product(policy, samples.select(permutation[:sample_count]))
        scaled_gradients = safe_divide(gradients, jnp.abs(gradients).max(axis=1, keepdims=True))
        solver = jax.lax.fori_loop(
            0,
            self._cg_iterations,
            lambda _, solver: solver.step(multiply, CG_SQUARED_TOLERANCE),
            ConjugateGradient.initialize(scaled_gradients),
        )
        products = scaled_gradients - solver.residual
        return Linearization(gradients, solver.solution, products, distributions, entropy)

    def _evaluate(
        self,
        candidate: PolicyParameters,
        batch: RolloutBatch,
        advantages: Advantages,
        old_distributions: Distributions,
        entropy_coefficient: Float[Array, ""],
    ) -> SurrogateValues:
        samples = self._surrogates.create_samples(batch, advantages)
        return self._surrogates.evaluate(candidate, samples, old_distributions, entropy_coefficient)

    def _make_fisher_product(
        self, policy: PolicyParameters, samples: Samples
    ) -> Callable[[Float[Array, "K P"]], Float[Array, "K P"]]:
        """Return v ↦ (JᵀMJ + damping·I)·v for each row v.

        J is the Jacobian of the distributions' parameters, and M their diagonal Fisher information.
        """
        distributions, jvp = jax.linearize(
            lambda weights: self._surrogates.apply_policy(policy._replace(weights=weights), samples),
            policy.weights,
        )
        vjp = jax.linear_transpose(jvp, policy.weights)
        sample_weights = safe_divide(samples.sample_weights, samples.sample_weights.sum())
        metric = self._distribution.fisher_diagonal(distributions) * sample_weights[:, None]

        def multiply(vector: Float[Array, " P"]) -> Float[Array, " P"]:
            return vjp(metric * jvp(vector))[0] + self._damping * vector

        return lambda vectors: jax.lax.map(multiply, vectors)
