"""The public `Policy`: input validation, seeding and saving for network policies and mixtures."""

import abc
import copy
import hashlib
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from surefoot.core.action_spec import ActionSpec
from surefoot.core.atomic_io import open_atomic
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationLeafSpec, ObservationSpec
from surefoot.core.validation import NonNegativeInt, validate_path, validate_value
from surefoot.envs.base import ObservationBatch
from surefoot.inference.policy_file import StoredMixture, StoredNetwork, encode_policy_file
from surefoot.policies.protocol import StatefulPolicy

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Shaped

    from surefoot.core.trajectory import Array

#: The largest observation that `act` validates with Python's `sum`, which is faster than NumPy on few values.
_MAX_FAST_PATH_SIZE = 512


class Policy(abc.ABC):
    """Maps raw observations to elements of the action space.

    `surefoot.train`, `surefoot.cpi` and `surefoot.load` return instances of its subclasses.

    Args:
        observations: The observation space.
        actions: The action space.
        seed: The seed of the noise that `act` samples. None uses the operating system's entropy.

    Attributes:
        deterministic: Whether the policy always selects the mode of its distribution. It is stored in the
            policy's file, so it is part of `sha256`.
        memory_size: The number of values that a network keeps between the steps of an episode.
    """

    deterministic = False
    memory_size = 0

    def __init__(self, observations: ObservationSpec, actions: ActionSpec, seed: int | None = None) -> None:
        self.observations, self.actions = observations, actions
        self._seed: int | None = validate_value("seed", seed, NonNegativeInt | None)
        self._rng = np.random.default_rng(self._seed)
        leaf, *other_leaves = observations.leaves
        is_small_array = (
            not (other_leaves or leaf.path or leaf.category_counts) and leaf.size <= _MAX_FAST_PATH_SIZE
        )
        self._fast_path_shape = leaf.shape if is_small_array else None
        self._origin = np.array(leaf.origin) if leaf.origin else None

    @property
    def noise_size(self) -> int:
        """The length of `act`'s `noise` for one observation."""
        return self.actions.noise_size

    @property
    def sha256(self) -> str:
        """The SHA-256 of the policy's file, which a certificate records as `policy_sha256`."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def has_memory(self) -> bool:
        """Whether a network's actions depend on the episode's earlier steps."""
        return self.memory_size > 0

    @property
    def has_function_component(self) -> bool:
        """Whether the policy calls a user's function, which a file cannot store."""
        return False

    def act(
        self,
        obs: Any,
        deterministic: bool = False,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> Any:
        """Return an action for one observation, or one action for each observation of a batch.

        A policy with memory treats each call as the next step of an episode, and each row of a batch as an
        episode of its own. Call `reset` between episodes.

        Args:
            obs: An observation as the environment returns it. A batch has a leading axis on every array, as
                from a vector environment.
            deterministic: Whether to return the mode of the action distribution instead of a sample. A
                deterministic policy always does.
            mask: The valid discrete actions, in the format of Gymnasium's `Space.sample`.
            noise: `noise_size` values for each observation that replace the policy's random numbers:
                standard normal for each continuous coordinate, then standard Gumbel for each discrete value.

        Returns:
            An element of the action space, with a leading batch axis if `obs` has one.

        Raises:
            BadInput: If `obs`, `mask` or `noise` has an invalid shape or value.
        """
        spec, deterministic = self.actions, deterministic or self.deterministic
        if mask is None and noise is None and (packed := self._try_pack_array(obs)) is not None:
            encoded = self._sample_unbatched_action(packed, deterministic)
            if encoded is not None:
                return spec.to_structure(spec.decode(encoded))
        observations, is_batched = self._parse_observations(obs, mask)
        noise = self._resolve_noise(noise, deterministic, row_count=len(observations.obs))
        actions = spec.decode(self._sample_actions(observations, noise))
        return spec.to_structure(actions if is_batched else actions[0])

    __call__ = act

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:  # noqa: B027
        """Start a new episode. It has no effect on a policy without memory.

        Args:
            rows: The rows of the batch whose episodes start, as indices or a Boolean mask. None is all.
        """

    def to_deterministic(self) -> Self:
        """Return a copy that always selects the mode of the action distribution, also when saved."""
        policy = copy.copy(self)
        policy.deterministic = True
        policy.reset()
        return policy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to the file `path`, which `surefoot.load` reads."""
        try:
            with open_atomic(validate_path("path", path), "wb") as file:
                file.write(self.to_bytes())
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}.") from None

    def to_bytes(self) -> bytes:
        """Return the contents of the file that `save` writes."""
        return encode_policy_file(self.to_stored())

    @abc.abstractmethod
    def to_stored(self) -> StoredNetwork | StoredMixture:
        """Return the policy in the schema of its file."""

    @abc.abstractmethod
    def to_stateful_policy(self, deterministic: bool = False) -> StatefulPolicy:
        """Return the policy in the form that a collector runs. It shares no state with `act`."""

    @abc.abstractmethod
    def trace_step(
        self,
        packed: Float[Array, "N D"],
        masks: Bool[Array, "N C"] | None,
        noise: Float[Array, "N Z"] | None,
        memory: Float[Array, "N M"] | None,
    ) -> tuple[Shaped[Array, "N A"], Float[Array, "N M"] | None]:
        """Return the encoded actions and the next memory, for export. No `noise` selects the mode."""

    @abc.abstractmethod
    def _sample_actions(
        self, observations: ObservationBatch, noise: Float[np.ndarray, "N Z"]
    ) -> Shaped[np.ndarray, "N A"]:
        """Return encoded actions, and advance the policy's memory by one step."""

    @abc.abstractmethod
    def _draw_noise(self, row_count: int) -> Float[np.ndarray, "N Z"]: ...

    def _sample_unbatched_action(
        self, packed: Float[np.ndarray, " D"], deterministic: bool
    ) -> Shaped[np.ndarray, " A"] | None:
        """Return `_sample_actions` for one observation, or None if the policy has no faster way."""
        return None

    def _try_pack_array(self, obs: object) -> Float[np.ndarray, " D"] | None:
        """Return `obs` packed if it is one finite array of a small Box, which is the common case."""
        if type(obs) is not np.ndarray or obs.shape != self._fast_path_shape or obs.dtype.kind != "f":
            return None
        packed = obs.ravel() if self._origin is None else obs.ravel() - self._origin
        packed = packed.astype(np.float32, copy=False)
        return packed if math.isfinite(sum(packed.tolist())) else None

    def _parse_observations(self, obs: Any, mask: ArrayLike | None) -> tuple[ObservationBatch, bool]:
        """Return the validated batch, and whether `obs` has a batch axis."""
        packed, is_batched = self._pack_observations(obs)
        masks = None if mask is None else self._parse_masks(mask, len(packed))
        raw = (_unbatch(obs) if is_batched else [obs]) if self.has_function_component else None
        return ObservationBatch(packed, masks, raw), is_batched

    def _pack_observations(self, obs: Any) -> tuple[Float[np.ndarray, "N D"], bool]:
        spec = self.observations
        if isinstance(obs, list) and obs and isinstance(obs[0], dict | tuple) and spec.leaves[0].path:
            return np.concatenate([self._pack_observations(item)[0] for item in obs]), True
        values = [_to_numeric_array(leaf.label, leaf.extract(obs)) for leaf in spec.leaves]
        is_batched = _has_batch_axis(spec.leaves, [value.shape for value in values])
        values = values if is_batched else [value[None] for value in values]
        if len({value.shape[:1] for value in values}) > 1:
            raise BadInput(
                "The arrays of a batch of observations must all have the same length, but their shapes are "
                f"{[value.shape for value in values]}."
            )
        packed = spec.pack(values, dtype=np.float32)
        if invalid := spec.find_invalid_row(packed):
            row, reason = invalid
            raise BadInput(f"Cannot act: {reason}" + (f" in row {row}." if is_batched else "."))
        return packed, is_batched

    def _parse_masks(self, mask: ArrayLike, row_count: int) -> Bool[np.ndarray, "N C"]:
        masks = _broadcast_rows("mask", self.actions.parse_mask(mask), row_count, self.actions.noise_size)
        if not self.actions.has_valid_action(masks).all():
            raise BadInput("The action mask allows no action.")
        return masks

    def _resolve_noise(
        self, noise: ArrayLike | None, deterministic: bool, row_count: int
    ) -> Float[np.ndarray, "N Z"]:
        if noise is None:
            if deterministic:
                return np.zeros((row_count, self.noise_size), np.float32)
            return self._draw_noise(row_count)
        noise = _to_numeric_array("noise", noise).astype(np.float32)
        if deterministic or not np.isfinite(noise).all():
            raise BadInput(
                "noise= must be finite, and cannot be used with deterministic=True or a deterministic policy."
            )
        return _broadcast_rows("noise", noise, row_count, self.noise_size)


def to_row_indices(rows: Sequence[int] | np.ndarray) -> list[int]:
    """Return the indices that the `rows` of `Policy.reset` select."""
    return (np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.ravel(rows)).tolist()


def _has_batch_axis(leaves: tuple[ObservationLeafSpec, ...], shapes: list[tuple[int, ...]]) -> bool:
    """Return True if values of these `shapes` have a leading batch axis.

    Like training, `act` ignores axes of length 1. An exact match with a batch axis takes precedence.
    """
    pairs = list(zip(leaves, shapes, strict=True))
    if not all(shapes):
        return False
    if all(shape[1:] == leaf.shape for leaf, shape in pairs):
        return True
    if all(leaf.accepts_shape(shape) for leaf, shape in pairs):
        return False
    return any(leaf.accepts_shape(shape[1:]) and not leaf.accepts_shape(shape) for leaf, shape in pairs)


def _unbatch(obs: Any) -> list[Any]:
    """Split a batch of raw observations along its leading axis."""
    if isinstance(obs, dict):
        return [dict(zip(obs, row, strict=True)) for row in zip(*map(_unbatch, obs.values()), strict=True)]
    return list(zip(*map(_unbatch, obs), strict=True)) if isinstance(obs, tuple) else list(obs)


def _to_numeric_array(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "fiub" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise BadInput(f"The {name} must be an array of numbers: {error}") from None


def _broadcast_rows(name: str, array: np.ndarray, row_count: int, row_size: int) -> np.ndarray:
    """Return `array` with shape (row_count, row_size). A single row is repeated."""
    if array.size == row_count * row_size:
        return array.reshape(row_count, row_size)
    if array.size != row_size:
        raise BadInput(
            f"The {name} has shape {array.shape}; expected {row_size} entries for each observation."
        )
    return np.tile(array.ravel(), (row_count, 1))
