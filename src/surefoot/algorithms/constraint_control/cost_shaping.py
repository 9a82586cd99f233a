"""Cost shaping (Achiam et al., 2017, section 6.3): constrain C⁺ = C + weight·P(a cost within T steps).

The shaped cost is a smoother upper bound on the true one, so approximation errors tend to be conservative.
A small network predicts the probability, and is refitted to each batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, Shaped

from surefoot.algorithms.base import UpdateInputs
from surefoot.algorithms.on_policy.advantage_config import get_steps_per_unit
from surefoot.constraints.limit import Limits, get_constraints
from surefoot.core.config import AlgorithmConfig
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import RolloutBatch, StepAnnotations
from surefoot.jax_utils.arrays import flatten_time_axis, get_chunk_row_count, map_chunks, to_float64
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.optimization.minibatch_sgd import MinibatchAdam, Weights
from surefoot.optimization.permutations import create_permutation
from surefoot.policies.flat_weights import FlatWeights
from surefoot.policies.networks import Network
from surefoot.policies.normalization import NormalizerParameters, compute_features


@dataclass(frozen=True, kw_only=True)
class CostPredictorConfig:
    """The network that predicts the probability of a cost, and its fit to each batch.

    Attributes:
        hidden_sizes: The widths of its hidden layers.
        initial_logit: Added to its output, so that an untrained network predicts about 5%.
        gradient_steps: Adam steps per batch.
        minibatch_size: Rows per Adam step.
        learning_rate: Adam's learning rate.
    """

    hidden_sizes: tuple[int, ...] = (32,)
    initial_logit: float = -3.0
    gradient_steps: int = 25
    minibatch_size: int = 512
    learning_rate: float = 1e-2


PREDICTOR = CostPredictorConfig()


@stored_as(weights="weights", optimizer_state="optimiser")
class ShapingState(NamedTuple):
    weights: Weights
    optimizer_state: optax.OptState


class CostShaper:
    def __init__(
        self,
        config: AlgorithmConfig,
        observation_spec: ObservationSpec,
        limits: Limits,
        rng: np.random.Generator,
    ) -> None:
        self._observation_spec, self._limits, self._horizon = observation_spec, limits, config.shaping_horizon
        constraints = get_constraints(limits)
        # An indicator is not a sum of costs, so nothing can be added to it.
        self._shaping_weights = np.array(
            [0 if constraint.is_indicator else config.shaping_weight for constraint in constraints],
            np.float32,
        )
        self._step_discounts = np.array(
            [constraint.get_step_discount(config.limit_discount) for constraint in constraints], np.float32
        )
        self._network = FlatWeights(Network(observation_spec, PREDICTOR.hidden_sizes, len(limits), rng))
        self._adam = MinibatchAdam()
        self._compiled_shape_batch = CompiledFunction(self._shape_batch)

    def init(self) -> ShapingState:
        return ShapingState(self._network.initial_weights, self._adam.init(self._network.initial_weights))

    def shape_costs(
        self, state: ShapingState, inputs: UpdateInputs, normalizer: NormalizerParameters, progress: float
    ) -> tuple[ShapingState, UpdateInputs]:
        """Refit the predictor, and add the shaping term to each step's cost and to the cost estimates."""
        permutation = create_permutation(inputs.batch.valid.size, progress, inputs.xp)
        state, annotations, mean_term = self._compiled_shape_batch(
            state, normalizer, inputs.batch, inputs.annotations, permutation
        )
        steps_per_unit = get_steps_per_unit(self._limits, inputs.episode_lengths)[1:]
        costs = inputs.costs._replace(mean=inputs.costs.mean + to_float64(mean_term) * steps_per_unit)
        return state, inputs._replace(annotations=annotations, costs=costs)

    def _shape_batch(
        self,
        state: ShapingState,
        normalizer: NormalizerParameters,
        batch: RolloutBatch,
        annotations: StepAnnotations,
        permutation: Int[Array, " TN"],
    ) -> tuple[ShapingState, StepAnnotations, Float[Array, " L"]]:
        """Return the refitted state, the shaped annotations, and the shaping term's mean over steps."""
        has_cost = annotations.increments[..., 1:] > 0
        steps_to_cost = count_steps_to_cost(has_cost, batch.terminated | batch.truncated)
        obs = flatten_time_axis(batch.obs)
        labels = flatten_time_axis(steps_to_cost <= self._horizon)
        valid = flatten_time_axis(batch.valid)[:, None]

        def predict_probabilities(weights: Weights, obs: Shaped[Array, "B obs"]) -> Float[Array, "B L"]:
            features = compute_features(self._observation_spec, normalizer, obs)
            return jax.nn.sigmoid(
                PREDICTOR.initial_logit + jax.vmap(self._network.unflatten(weights))(features)
            )

        def compute_loss(weights: Weights, rows: Int[Array, " B"]) -> Float[Array, ""]:
            return (valid[rows] * (predict_probabilities(weights, obs[rows]) - labels[rows]) ** 2).mean()

        minibatch_size = min(PREDICTOR.minibatch_size, len(permutation))
        minibatches = jnp.resize(permutation, (PREDICTOR.gradient_steps, minibatch_size))
        state = ShapingState(
            *self._adam.minimize(compute_loss, *state, minibatches, learning_rate=PREDICTOR.learning_rate)
        )
        _, probabilities = map_chunks(
            lambda chunk: (None, predict_probabilities(state.weights, chunk)),
            obs,
            get_chunk_row_count(self._observation_spec.feature_count),
        )
        terms = self._shaping_weights * probabilities * valid
        discounts = self._step_discounts ** flatten_time_axis(annotations.elapsed)[:, None]
        mean_term = (terms * discounts).sum(axis=0) / valid.sum()
        increments = annotations.increments.at[..., 1:].add(terms.reshape(has_cost.shape))
        return state, annotations._replace(increments=increments), mean_term


def count_steps_to_cost(has_cost: Bool[Array, "T N L"], ended: Bool[Array, "T N"]) -> Float[Array, "T N L"]:
    """Return the steps until the next cost, counting the current one; inf if the episode has no more."""

    def count_backward(next_count: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        step_has_cost, step_ended = row
        count = jnp.where(step_has_cost, 1, jnp.where(step_ended[:, None], jnp.inf, next_count + 1))
        return count, count

    initial = jnp.full(has_cost.shape[1:], jnp.inf)
    return jax.lax.scan(count_backward, initial, (has_cost, ended), reverse=True)[1]
