"""Twin Q critics of the reward and of each limit, at several discounts, trained by fitted Q evaluation.

Each fit computes the targets of one sample with the current policy and networks,

    y = x − offset + γ·Q̄(s′, a′),    a′ ~ π(s′),

where Q̄ is the twins' mean, and then takes SOAP steps on its minibatches. The targets are fixed during a fit,
so there are no target networks. A return of n steps would add the environment's noise of n steps to y, and
that noise is what hides the effect of an action.

The loss is (Q − y)²/√(ε² + σ²), where σ(s, a) is the network's own estimate of |Q − y|. Otherwise the few
states with large errors, such as those before a crash, take the precision from the others. The weight does
not depend on y, so the minimizer is still the mean, which that of a Huber loss is not.

Inputs and targets are standardized by the recent steps. An untrained policy's can be larger by orders of
magnitude, and at their scale the states of a good policy would be indistinguishable.

Shapes: S states, G discounts, K signals, A action elements, O distribution parameters, Z noise values,
X inputs and W weights.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped

from surefoot.algorithms.base import AgentSpec
from surefoot.algorithms.off_policy.horizons import HORIZON_COUNT, blend_horizons, measure_reliability
from surefoot.algorithms.off_policy.optimizers import SoapState
from surefoot.algorithms.off_policy.replay_buffer import STRATUM_COUNT, States, Transitions
from surefoot.constraints.limit import get_constraints, get_exceedance_thresholds
from surefoot.core.stored_keys import stored_as
from surefoot.core.trajectory import Array
from surefoot.jax_utils.arrays import safe_divide
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.policies.flat_weights import FlatWeights
from surefoot.policies.networks import Network
from surefoot.policies.normalization import MAX_NORMALIZED_INPUT, NormalizerParameters, compute_features
from surefoot.policies.parameters import PolicyParameters

TWIN_COUNT = 2
RMS_EPSILON = 1e-6
MIN_RELATIVE_STD = 0.003  # of the recent steps, relative to that of the whole sample


@dataclass(frozen=True, kw_only=True)
class CriticSettings:
    """The constants of the critics. A rate is that of an exponential moving average, per fit.

    Attributes:
        minibatch_size: The steps in one gradient step.
        minibatch_count: The gradient steps in one fit.
        learning_rate_scale: Multiplies `critic_learning_rate`, whose default is for Adam.
        weight_decay_gain: The first layer's weight decay is this times the input count over the fit count.
            With many inputs and few steps, a network memorizes the noise of single steps.
        max_weight_decay: Bounds that decay in the first fits.
        preconditioner_interval: SOAP samples one in this many gradients, and decomposes as rarely in fits.
        statistics_rate: The rate of the moments of the inputs and targets, and of the reliabilities.
        min_error_scale: ε, in standard deviations of the targets.
        error_loss_weight: The weight of the loss of σ.
        reliability_sample_size: The states on which the twins are compared.
    """

    minibatch_size: int = 256
    minibatch_count: int = 16
    learning_rate_scale: float = 2.0
    weight_decay_gain: float = 4.0
    max_weight_decay: float = 0.5
    preconditioner_interval: int = 4
    statistics_rate: float = 0.1
    min_error_scale: float = 0.05
    error_loss_weight: float = 0.05
    reliability_sample_size: int = 256

    @property
    def sample_size(self) -> int:
        return self.minibatch_size * self.minibatch_count


class Objectives(NamedTuple):
    """The returns that the outputs predict."""

    discounts: Float[Array, "G K"]
    offsets: Float[Array, " K"]  # subtracted from each step: the limit d of a mean per step, otherwise 0
    max_episode_steps: Float[Array, ""]  # 0 for a continuing task


@stored_as(mean="mean", std="std")
class Moments(NamedTuple):
    mean: Float[Array, "..."]
    std: Float[Array, "..."]

    def update(self, samples: Float[Array, "S ..."], rate: Float[Array, ""]) -> Moments:
        """Move towards the moments of the recent steps among `samples`, which are every `STRATUM_COUNT`th."""
        # Centering on one row makes the variance of a constant exactly 0.
        centered = samples - samples[0]
        recent = centered[::STRATUM_COUNT]
        mean = samples[0] + recent.mean(axis=0)
        std = jnp.maximum(recent.std(axis=0), MIN_RELATIVE_STD * centered.std(axis=0))
        return Moments(self.mean + rate * (mean - self.mean), self.std + rate * (std - self.std))

    def standardize(self, values: Float[Array, "..."]) -> Float[Array, "..."]:
        return safe_divide(values - self.mean, self.std)


@stored_as(
    weights="weights",
    optimizer="optimizer",
    inputs="inputs",
    targets="targets",
    reliabilities="reliabilities",
)
class CriticState(NamedTuple):
    weights: Float[Array, " W"]
    optimizer: SoapState
    inputs: Moments  # (X,)
    targets: Moments  # (G, K)
    reliabilities: Float[Array, "G-1 K"]  # see `horizons`


class QCritic:
    """Pure functions of `CriticState`.

    An action is represented by a vector that is differentiable in the policy's weights. A continuous action
    is clipped as the environment receives it, and is an input. A discrete one is a vector p of probabilities,
    and Q = V(s) + p·A(s), which is exact for one action element and additive over several.
    """

    def __init__(
        self,
        settings: CriticSettings,
        hidden_sizes: tuple[int, ...],
        spec: AgentSpec,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self._actor = settings, spec.actor
        actions, sizes = spec.actor.actions, spec.scenario_env_counts
        self._is_continuous, self._value_shape = actions.is_continuous, (HORIZON_COUNT, 1 + len(spec.limits))
        self._indicators = 1 + np.flatnonzero([x.is_indicator for x in get_constraints(spec.limits)])
        self._thresholds = get_exceedance_thresholds(spec.limits)[self._indicators].astype(np.float32)
        self._scenarios = np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, axis=0) if sizes else None
        self._extra_count = 1 + 2 * len(self._indicators) + len(sizes) + self._is_continuous * actions.size
        # Blocks of G·K outputs: log σ, V, and the advantage of each discrete action.
        output_count = np.prod(self._value_shape) * (2 + (0 if self._is_continuous else actions.noise_size))
        self._flat_weights = FlatWeights(
            [
                Network(
                    spec.actor.observations,
                    hidden_sizes,
                    int(output_count),
                    rng,
                    activation=_apply_normalized_relu,
                    extra_inputs=self._extra_count,
                )
                for _ in range(TWIN_COUNT)
            ]
        )
        self.fit = CompiledFunction(self._fit)

    def init(self) -> CriticState:
        weights, (horizon_count, signal_count) = self._flat_weights.initial_weights, self._value_shape
        return CriticState(
            weights=weights,
            optimizer=SoapState.create(self._flat_weights),
            inputs=Moments(*np.zeros((2, self._actor.observations.size + self._extra_count), np.float32)),
            targets=Moments(*np.zeros((2, horizon_count, signal_count), np.float32)),
            reliabilities=np.ones((horizon_count - 1, signal_count), np.float32),
        )

    def represent_policy_actions(
        self, distributions: Float[Array, "S O"], noise: Float[Array, "S Z"]
    ) -> Float[Array, "S Z"]:
        """Return a reparameterized sample of a continuous action, or the probabilities of a discrete one."""
        if not self._is_continuous:
            return jnp.exp(distributions)
        return self._represent_actions(self._actor.distribution.sample(distributions, noise))

    def predict_values(
        self, state: CriticState, states: States, actions: Float[Array, "S Z"], objectives: Objectives
    ) -> Float[Array, "S K"]:
        """Return the Q that the policy follows, in the units of each signal."""
        values = self._predict_twins(state, states, actions, objectives).mean(axis=0)
        return blend_horizons(values, state.reliabilities)

    def get_value_scales(self, state: CriticState) -> Float[Array, " K"]:
        """Return the standard deviation of each signal's return at the longest horizon."""
        return state.targets.std[-1]

    def _fit(
        self,
        state: CriticState,
        policy: PolicyParameters,
        transitions: Transitions,
        noise: Float[Array, "S Z"],
        objectives: Objectives,
        learning_rate: Float[Array, ""],
    ) -> CriticState:
        """Return the state after one pass over `transitions`."""
        settings, next_states = self.settings, transitions.next_states
        distributions = self._actor.bind(policy)(next_states.obs, next_states.masks)
        next_actions = self.represent_policy_actions(distributions, noise)
        next_values = self._predict_twins(state, next_states, next_actions, objectives)
        targets = compute_td_targets(transitions, next_values.mean(axis=0), objectives)
        state = self._update_reliabilities(state, next_states, distributions, noise, objectives)

        actions = self._represent_actions(transitions.actions)
        inputs = self._stack_inputs(transitions.states, actions, objectives)
        fit_count = 1 + state.optimizer.adam.step_count // settings.minibatch_count
        rate = jnp.maximum(settings.statistics_rate, 1 / fit_count)
        state = state._replace(
            inputs=state.inputs.update(inputs, rate), targets=state.targets.update(targets, rate)
        )
        examples = self._compute_features(state.inputs, inputs), actions, state.targets.standardize(targets)
        return self._descend_loss(state, examples, learning_rate, fit_count)

    def _descend_loss(
        self,
        state: CriticState,
        examples: tuple[Array, ...],
        learning_rate: Float[Array, ""],
        fit_count: Int[Array, ""],
    ) -> CriticState:
        """Take one step on each minibatch of `examples`, the arguments of `_compute_loss`."""
        settings, layout = self.settings, self._flat_weights
        decay_mask = np.repeat(
            [key.endswith("hidden.0.weight") for key in layout.shapes],
            [*map(math.prod, layout.shapes.values())],
        )
        weight_decay = decay_mask * jnp.minimum(
            settings.weight_decay_gain * len(state.inputs.mean) / fit_count, settings.max_weight_decay
        )

        def take_step(carry: tuple[Array, SoapState], minibatch: list[Array]) -> tuple[tuple, Array]:
            weights, optimizer = carry
            gradient = jax.grad(self._compute_loss)(weights, *minibatch)
            direction, optimizer = optimizer.transform_gradient(layout, gradient)
            return (weights - learning_rate * (direction + weight_decay * weights), optimizer), gradient

        minibatches = [x.reshape(settings.minibatch_count, -1, *x.shape[1:]) for x in examples]
        (weights, optimizer), gradients = jax.lax.scan(
            take_step, (state.weights, state.optimizer), minibatches
        )
        interval = settings.preconditioner_interval
        should_decompose = (fit_count < interval) | (fit_count % interval == 0)
        optimizer = optimizer.update_bases(layout, gradients[::interval], should_decompose)
        return state._replace(weights=weights, optimizer=optimizer)

    def _compute_loss(
        self,
        weights: Float[Array, " W"],
        features: Float[Array, "S F"],
        actions: Float[Array, "S Z"],
        targets: Float[Array, "S G K"],
    ) -> Float[Array, ""]:
        settings = self.settings
        values, log_error_scales = self._apply_twins(weights, features, actions)
        errors, error_scales = values - targets, jnp.exp(log_error_scales)
        sample_weights = jax.lax.stop_gradient(jax.lax.rsqrt(settings.min_error_scale**2 + error_scales**2))
        # Its minimizer is σ = E|Q − y|.
        scale_loss = error_scales - jax.lax.stop_gradient(jnp.abs(errors)) * log_error_scales
        return (sample_weights * (errors**2 / 2 + settings.error_loss_weight * scale_loss)).mean()

    def _update_reliabilities(
        self,
        state: CriticState,
        states: States,
        distributions: Float[Array, "S O"],
        noise: Float[Array, "S Z"],
        objectives: Objectives,
    ) -> CriticState:
        """Compare the twins on the difference between two of the policy's actions in each state."""
        count = self.settings.reliability_sample_size
        states, distributions = jax.tree.map(
            lambda x: jnp.concatenate([x[:count]] * 2), (states, distributions)
        )
        actions = self._represent_actions(self._actor.distribution.sample(distributions, noise[: 2 * count]))
        first, second = jnp.split(self._predict_twins(state, states, actions, objectives), 2, axis=1)
        change = measure_reliability(first - second) - state.reliabilities
        return state._replace(reliabilities=state.reliabilities + self.settings.statistics_rate * change)

    def _predict_twins(
        self, state: CriticState, states: States, actions: Float[Array, "S Z"], objectives: Objectives
    ) -> Float[Array, "2 S G K"]:
        features = self._compute_features(state.inputs, self._stack_inputs(states, actions, objectives))
        outputs, _ = self._apply_twins(state.weights, features, actions)
        return state.targets.mean + state.targets.std * outputs

    def _represent_actions(self, actions: Shaped[Array, "S A"]) -> Float[Array, "S Z"]:
        spec = self._actor.actions
        if self._is_continuous:
            return actions - jnp.sign(actions) * spec.compute_overshoot(actions, jnp)
        elements = np.repeat(np.arange(spec.size), spec.category_counts)
        values = np.arange(spec.noise_size) - spec.mask_offsets[elements]
        return (actions[:, elements] == values).astype(np.float32)

    def _stack_inputs(
        self, states: States, actions: Float[Array, "S Z"], objectives: Objectives
    ) -> Float[Array, "S X"]:
        """Return the observation, what else the returns depend on, and a continuous action.

        A return ends at the time limit, so an input is γ to the power of the remaining steps. A probability
        limit depends on the episode's total so far, and a scenario's columns on the scenario.
        """
        remaining = jnp.maximum(objectives.max_episode_steps - states.elapsed, 0)
        totals = states.totals[:, self._indicators]
        columns = [
            states.obs,
            objectives.discounts[-1, 0] ** remaining[:, None],
            jnp.minimum(totals, self._thresholds),
            totals > self._thresholds,
            *([] if self._scenarios is None else [jnp.asarray(self._scenarios)[states.env_indices]]),
            *([actions] if self._is_continuous else []),
        ]
        return jnp.concatenate(columns, axis=1, dtype=np.float32)

    def _compute_features(self, moments: Moments, inputs: Float[Array, "S X"]) -> Float[Array, "S F"]:
        spec, std = self._actor.observations, jnp.asarray(moments.std)
        for leaf, columns in zip(spec.leaves, spec.columns, strict=True):
            if leaf.kind == "image":  # a scale per pixel would amplify the noise of nearly constant pixels
                std = std.at[columns].set(jnp.sqrt((std[columns] ** 2).mean()))
        normalizer = NormalizerParameters(
            moments.mean[: spec.size], safe_divide(jnp.ones(()), std[: spec.size])
        )
        extras = moments.standardize(inputs)[:, spec.size :].clip(-MAX_NORMALIZED_INPUT, MAX_NORMALIZED_INPUT)
        return jnp.concatenate([compute_features(spec, normalizer, inputs[:, : spec.size]), extras], axis=1)

    def _apply_twins(
        self, weights: Float[Array, " W"], features: Float[Array, "S F"], actions: Float[Array, "S Z"]
    ) -> tuple[Float[Array, "2 S G K"], Float[Array, "2 S G K"]]:
        """Return the standardized Q and log σ."""
        size, choice_count = math.prod(self._value_shape), actions.shape[1]
        identity, results = np.eye(size, dtype=np.float32), []
        for twin in self._flat_weights.unflatten(weights):
            log_error_scales, values, advantages = jnp.split(
                jax.vmap(twin)(features), [size, 2 * size], axis=1
            )
            if not self._is_continuous:  # XLA's matrix product is faster than its sum over a middle axis
                values += (advantages * actions.repeat(size, axis=1)) @ np.tile(identity, (choice_count, 1))
            results.append((values, log_error_scales))
        values, log_error_scales = (
            jnp.stack(arrays).reshape(TWIN_COUNT, -1, *self._value_shape)
            for arrays in zip(*results, strict=True)
        )
        return values, log_error_scales


def compute_td_targets(
    transitions: Transitions, next_values: Float[Array, "S G K"], objectives: Objectives
) -> Float[Array, "S G K"]:
    next_values = jnp.where(transitions.is_terminal[:, None, None], 0, next_values)
    return transitions.increments[:, None] - objectives.offsets + objectives.discounts * next_values


def _apply_normalized_relu(values: Float[Array, " X"]) -> Float[Array, " X"]:
    """RMS normalization bounds the features, which keeps bootstrapping from diverging."""
    return jax.nn.relu(values * jax.lax.rsqrt(jnp.mean(values**2) + RMS_EPSILON))
