"""Finding the first invalid value in a batch, before anything learns from it."""

import enum
import functools

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.trajectory import RolloutBatch, StepAnnotations
from surefoot.envs.base import EnvSpec
from surefoot.envs.reward_cost import format_step_location
from surefoot.inference.arrays import get_namespace
from surefoot.jax_utils.arrays import get_array_module
from surefoot.jax_utils.compiled_function import jit_if_large
from surefoot.jax_utils.sharding import gather_array

MAX_SIGNAL_MAGNITUDE = 1e30  # so that an episode's total still fits in 32 bits


class _Stage(enum.IntEnum):
    """Where an invalid value can be, in the order of one step."""

    OBSERVATION, MASK, ACTION, SIGNALS, FINAL_OBSERVATION = range(5)


def validate_batch(batch: RolloutBatch, annotations: StepAnnotations, env_spec: EnvSpec) -> None:
    """Raise `BadInput` that names the first invalid value of `batch`, with its environment and step."""
    with np.errstate(over="ignore"):
        if np.asarray(is_batch_valid(batch, env_spec)):
            return
    empty_masks = batch.masks is not None and _find_empty_masks(env_spec.actions, batch.masks, batch.valid)
    signals, actions = np.asarray(batch.signals), np.asarray(batch.actions)
    obs, final_obs = gather_array(batch.obs), gather_array(batch.final_obs)
    bad_signals = ~(np.abs(signals) <= MAX_SIGNAL_MAGNITUDE)
    bad_obs, bad_final_obs = _find_invalid_observations(
        env_spec.observations, obs, final_obs, np.asarray(batch.valid), np.asarray(batch.terminated)
    )
    by_stage = np.broadcast_arrays(
        bad_obs, empty_masks, ~np.isfinite(actions).all(-1), bad_signals.any(-1), bad_final_obs
    )
    row, stage, index = np.argwhere(np.stack(by_stage, axis=1))[0]
    match stage:
        case _Stage.MASK:
            cause = "the action mask allows no action"
        case _Stage.ACTION:
            cause = f"the network gave the action {actions[row, index]}"
        case _Stage.SIGNALS:
            column = bad_signals[row, index].argmax()
            cause = f"{env_spec.signals.labels[column]} is {signals[row, index, column]:g}"
        case _:
            invalid = (obs if stage == _Stage.OBSERVATION else final_obs)[row, index]
            _, cause = env_spec.observations.find_invalid_row(invalid[None]) or (0, "")
    elapsed = int(np.asarray(annotations.elapsed)[row, index]) + (stage >= _Stage.ACTION)
    raise BadInput(f"{format_step_location(env_spec.name, index, elapsed)}: {cause}.")


def is_batch_valid(batch: RolloutBatch, env_spec: EnvSpec) -> Bool[Array, ""]:
    """This can be traced."""
    is_valid = _are_values_valid(
        env_spec.observations, batch.signals, batch.obs, batch.final_obs, batch.valid, batch.terminated
    )
    if batch.masks is None:
        return is_valid
    has_empty_mask = _find_empty_masks(env_spec.actions, batch.masks, batch.valid).any()
    return get_array_module(is_valid).asarray(is_valid) & ~has_empty_mask


def _find_empty_masks(
    actions: ActionSpec, masks: Bool[Array, "T N C"], valid: Bool[Array, "T N"]
) -> Bool[Array, "T N"]:
    xp = get_array_module(masks)
    return ~actions.has_valid_action(xp.asarray(masks)) & xp.asarray(valid)


def _find_invalid_observations[A: (Array, np.ndarray)](
    observations: ObservationSpec, obs: A, final_obs: A, valid: A, terminated: A
) -> tuple[A, A]:
    """Return two (T, N) masks. A terminal observation is not acted on, so it may be out of range."""
    xp = get_namespace(obs)
    final_is_valid = xp.where(
        terminated[..., None], xp.isfinite(final_obs), observations.is_valid(final_obs, xp)
    )
    return ~observations.is_valid(obs, xp).all(axis=-1) & valid, ~final_is_valid.all(axis=-1) & valid


@functools.partial(jit_if_large, static=(0,))
def _are_values_valid(
    observations: ObservationSpec,
    signals: Float[Array, "T N K"],
    obs: Float[Array, "T N D"],
    final_obs: Float[Array, "T N D"],
    valid: Bool[Array, "T N"],
    terminated: Bool[Array, "T N"],
) -> Bool[Array, ""]:
    bad_obs, bad_final_obs = _find_invalid_observations(observations, obs, final_obs, valid, terminated)
    return ~(bad_obs | bad_final_obs).any() & (abs(signals) < 2 * MAX_SIGNAL_MAGNITUDE).all()
