"""Behaviour cloning: a network policy that imitates the logging policy on the logged observations.

An importance weight multiplies the clone's error at every step, so the fit uses the most that is known:
the logging policy's distribution, or else the logged probabilities, or else only the logged actions.

Shapes: N steps, A action elements, C categories over all elements, O distribution parameters.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.inference.policy_file import PolicySpec
from surefoot.jax_utils.runtime import configure_jax
from surefoot.offline.action_models import get_affine_map
from surefoot.offline.dataset import Dataset, EpisodeIndices
from surefoot.offline.distributions import ActionModel
from surefoot.offline.logging_policy import MAX_TRAINING_ROWS, find_clipped_sides, get_batch_rows
from surefoot.optimization.minibatch_sgd import REGRESSION_MINIBATCH_SIZE, Regression
from surefoot.policies.distributions import LOG_STD_OUTPUT_SCALE
from surefoot.policies.neural import Actor, NetworkPolicy
from surefoot.policies.normalization import NormalizerParameters, ObservationMoments
from surefoot.policies.parameters import PolicyParameters

if TYPE_CHECKING:
    from jaxtyping import Float

HIDDEN_SIZES = (64, 64)
#: The passes over the rows with exact targets, and with sampled actions, which a longer fit would memorize.
EXACT_EPOCHS, SAMPLED_EPOCHS = 300, 15
MAX_STEPS = 30_000
#: The weight of the logged log-probabilities' error, relative to the likelihood of the logged actions.
PROBABILITY_LOSS_WEIGHT = 3.0
_MIN_STD = 1e-6  # in encoded coordinates


def clone_logging_policy(
    data: Dataset, episodes: EpisodeIndices, logging_model: ActionModel | None, rng: np.random.Generator
) -> NetworkPolicy:
    """Fit a new network to `episodes`. `logging_model` is the logging policy, if it is known."""
    configure_jax()
    batches = list(
        data.iterate_batches(data.take_episodes(episodes, MAX_TRAINING_ROWS), get_batch_rows(data))
    )
    rows, spec = np.concatenate([batch.rows for batch in batches]), data.observation_spec
    packed = data.pack_observations(rows)
    normalizer = ObservationMoments.empty(spec).update(packed).to_normalizer(spec)
    actor = Actor.create(PolicySpec(spec, data.action_spec, HIDDEN_SIZES, 1.0, int(rng.integers(2**31))))
    distributions = None
    if logging_model:
        distributions = [np.concatenate(field) for field in zip(*map(logging_model, batches), strict=True)]
    fit = _fit_gaussian if data.action_spec.is_continuous else _fit_categorical
    epochs = SAMPLED_EPOCHS if logging_model is None and data.probabilities is None else EXACT_EPOCHS
    step_count = min(epochs * len(rows) // REGRESSION_MINIBATCH_SIZE, MAX_STEPS)
    weights = fit(_Problem(actor, normalizer, packed, step_count, rng), data, rows, distributions)
    return NetworkPolicy(actor, PolicyParameters(weights, normalizer))


class _Problem:
    """Minimizes a loss of the network's distribution parameters and of per-row targets."""

    def __init__(
        self,
        actor: Actor,
        normalizer: NormalizerParameters,
        packed: np.ndarray,
        step_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.actor, self._normalizer, self._packed = actor, normalizer, packed
        self._step_count, self._rng = step_count, rng

    def minimize(
        self, compute_row_losses: Callable[..., jax.Array], *targets: np.ndarray
    ) -> Float[np.ndarray, " P"]:
        def compute_loss(
            weights: jax.Array, normalizer: NormalizerParameters, packed: jax.Array, *columns: jax.Array
        ) -> jax.Array:
            parameters = self.actor.compute_distributions(PolicyParameters(weights, normalizer), packed, None)
            return compute_row_losses(parameters, *columns).mean()

        columns = (self._packed, *(target.astype(np.float32) for target in targets))
        initial_weights = self.actor.initial_parameters.weights
        return np.array(
            Regression(compute_loss, self._rng).fit(
                initial_weights, self._normalizer, columns, self._step_count
            )
        )


def _compute_probability_loss(errors: Float[jax.Array, " N"]) -> Float[jax.Array, " N"]:
    """A pseudo-Huber loss of the error in the log-probability."""
    return PROBABILITY_LOSS_WEIGHT * jnp.sqrt(1 + errors**2)


def _fit_categorical(
    problem: _Problem, data: Dataset, rows: np.ndarray, distributions: list[np.ndarray] | None
) -> Float[np.ndarray, " P"]:
    """Minimize the cross-entropy of each action element."""
    spec = data.action_spec
    joint_actions = np.indices(spec.category_counts).reshape(spec.size, -1).T + spec.mask_offsets
    memberships = (joint_actions[..., None] == np.arange(spec.noise_size)).any(axis=1).astype(np.float32)
    targets = distributions[0] @ memberships if distributions else memberships[data.get_action_indices(rows)]
    if distributions or data.probabilities is None:
        return problem.minimize(lambda parameters, target: -(parameters * target).sum(axis=1), targets)

    def compute_row_losses(parameters: jax.Array, target: jax.Array, logged: jax.Array) -> jax.Array:
        log_likelihoods = (parameters * target).sum(axis=1)
        return _compute_probability_loss(log_likelihoods - logged) - log_likelihoods

    return problem.minimize(compute_row_losses, targets, np.log(data.probabilities[rows]))


def _fit_gaussian(
    problem: _Problem, data: Dataset, rows: np.ndarray, distributions: list[np.ndarray] | None
) -> Float[np.ndarray, " P"]:
    """Fit in standardized action coordinates, and then fold their scale into the output layer."""
    center, scale = get_affine_map(data.action_spec)
    actions, size = data.actions[rows].astype(float), data.action_spec.size
    mean, deviation = actions.mean(axis=0), np.maximum(actions.std(axis=0), _MIN_STD * scale)
    log_std_offset = np.zeros(size)

    def compute_reverse_kl(parameters: jax.Array, target_mean: jax.Array, target_std: jax.Array) -> jax.Array:
        log_ratios = parameters[:, size:] + log_std_offset - jnp.log(target_std)
        squared_errors = ((parameters[:, :size] - target_mean) / target_std) ** 2
        return (0.5 * (squared_errors + jnp.exp(2 * log_ratios)) - log_ratios).sum(axis=1)

    def compute_likelihood_loss(
        parameters: jax.Array, target: jax.Array, sides: jax.Array, logged: jax.Array | None = None
    ) -> jax.Array:
        noise = (target - parameters[:, :size]) * jnp.exp(-parameters[:, size:])
        log_densities = -0.5 * noise**2 - parameters[:, size:] - 0.5 * math.log(2 * math.pi)
        log_likelihoods = jnp.where(
            sides == 0, log_densities, jax.scipy.special.log_ndtr(-sides * noise)
        ).sum(axis=1)
        if logged is None:
            return -log_likelihoods
        return (
            _compute_probability_loss((log_likelihoods - logged) * (sides == 0).all(axis=1)) - log_likelihoods
        )

    if distributions:
        target_mean, target_std = (distributions[0] - mean) / deviation, distributions[1] / deviation
        log_std_offset = np.log(target_std).mean(axis=0)
        weights = problem.minimize(compute_reverse_kl, target_mean, target_std)
    else:
        targets = [(actions - mean) / deviation, find_clipped_sides(data, actions)]
        if data.probabilities is not None:
            targets.append(np.log(data.probabilities[rows]) + np.log(deviation).sum())
        weights = problem.minimize(compute_likelihood_loss, *targets)
    arrays = problem.actor.split_weights(weights)
    arrays["head.weight"][:, :size] *= deviation / scale
    arrays["head.bias"][:size] = (arrays["head.bias"][:size] * deviation + mean - center) / scale
    arrays["head.bias"][size:] += (log_std_offset + np.log(deviation / scale)) / LOG_STD_OUTPUT_SCALE
    return weights
