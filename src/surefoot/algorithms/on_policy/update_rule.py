"""The interface between the on-policy agent and the algorithm that computes the policy step.

A rule is a pure function of arrays from `context.xp`. It must not branch on their values in Python, as it is
traced in a compiled `train_step`.
"""

from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from surefoot.algorithms.base import PerLimit, UpdateInputs
from surefoot.algorithms.on_policy.surrogate import SurrogateValues
from surefoot.algorithms.on_policy.value_function import Advantages
from surefoot.core.trajectory import Array
from surefoot.jax_utils.arrays import to_float64
from surefoot.optimization.line_search import CandidateStep
from surefoot.optimization.qcqp import Scalar
from surefoot.policies.neural import PolicyParameters

#: A vector has one entry per limit, and is logged as a mapping from the limits' names.
type RuleMetrics = dict[str, Array]


class UpdateContext(NamedTuple):
    """The inputs of one policy step."""

    policy: PolicyParameters
    inputs: UpdateInputs
    advantages: Advantages  # standardized, so that a rule is invariant to the units of reward and cost
    advantage_scales: Float[Array, " K"]  # convert a mean of `advantages` to each limit's units
    permutation: Int[Array, " TN"]  # differs at each update
    progress: float  # from 0 to 1 over the run
    step_size: float  # the scheduled fraction of a full step
    entropy_coefficient: Float[Array, ""]  # in float32
    steps_per_limit: float  # of the batch, that measure each limit: all, or those of one scenario

    @property
    def xp(self) -> ModuleType:
        return self.inputs.xp

    @property
    def limits(self) -> PerLimit:
        return self.inputs.power_model.limits


class UpdateResult[State](NamedTuple):
    state: State
    candidate: CandidateStep  # the adopted weights, and their surrogates
    entropy_before: Scalar
    metrics: RuleMetrics


class UpdateRule[State](Protocol):
    """A policy step, constructed from `(config, actor, limit_count)`. `State` is any pytree of arrays."""

    @property
    def initial_state(self) -> State: ...

    def step(self, state: State, context: UpdateContext) -> UpdateResult[State]: ...


def make_candidate_step(
    context: UpdateContext, weights: Float[Array, " P"], step_size: Scalar, values: SurrogateValues
) -> CandidateStep:
    """Convert `values` to float64, and the surrogates to each limit's units."""
    kl, surrogates, objective_gain, entropy = map(to_float64, values)
    changes = surrogates * context.advantage_scales
    return CandidateStep(weights, step_size, kl, objective_gain, changes, entropy)


def make_null_step(context: UpdateContext, entropy: Scalar) -> CandidateStep:
    """Return the step that leaves the weights unchanged."""
    changes = np.zeros(len(context.advantage_scales))
    return CandidateStep(context.policy.weights, 0.0, 0.0, 0.0, changes, entropy)
