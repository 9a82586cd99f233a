"""The interface between the off-policy agent and the algorithm that computes the policy step.

Shapes: S states, O distribution parameters, Z noise values, P weights, and K = 1 + L signals.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.algorithms.base import MetricValue, PerLimit
from surefoot.algorithms.off_policy.critic import CriticState, Objectives, QCritic
from surefoot.algorithms.off_policy.exploration import compute_centering_term, compute_entropy
from surefoot.algorithms.off_policy.replay_buffer import States
from surefoot.core.trajectory import Array
from surefoot.policies.neural import Actor
from surefoot.policies.parameters import PolicyParameters

# An array has one entry per limit, and is logged as a mapping from the limits' names.
type RuleMetrics = dict[str, MetricValue | PerLimit]


class PolicySample(NamedTuple):
    """The arrays from which the policy's objectives are computed."""

    policy: PolicyParameters
    critic: CriticState
    objectives: Objectives
    states: States
    noise: Float[Array, "S Z"]
    weights: Float[Array, "S K"]  # Σ_s weights·Q is each signal's surrogate, in its own units


class UpdateContext(NamedTuple):
    """The inputs of one policy step."""

    sample: PolicySample
    errors: PerLimit  # the filtered measurement of each cost minus its target, relative to its scale
    feedback_steps: float  # the policy steps until a step's effect is in `errors`
    enforcement: float  # rises from 0 to 1 as the limits are phased in
    min_entropy: float
    step_size: float  # the scheduled fraction of a full step


class UpdateRule[State](Protocol):
    """A policy step, constructed from `(config, actor, critic, limit_count)`. `State` is a pytree."""

    @property
    def initial_state(self) -> State: ...

    def step(
        self, state: State, context: UpdateContext
    ) -> tuple[State, Float[np.ndarray, " P"], RuleMetrics]:
        """Return the next state, the policy's next weights and the metrics."""


def compute_surrogates(
    actor: Actor, critic: QCritic, sample: PolicySample, weights: Float[Array, " P"]
) -> Float[Array, " K+1"]:
    """Return the surrogate of each signal, and then the entropy, of the policy with `weights`."""
    distributions = actor.bind(sample.policy._replace(weights=weights))(
        sample.states.obs, sample.states.masks
    )
    actions = critic.represent_policy_actions(distributions, sample.noise)
    values = critic.predict_values(sample.critic, sample.states, actions, sample.objectives)
    entropy = compute_entropy(actor, distributions, sample.noise) + compute_centering_term(
        actor, distributions
    )
    return jnp.append((sample.weights * values).sum(axis=0), entropy)
