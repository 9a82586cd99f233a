"""Conversion between the encoded actions of a policy and the elements of an environment's action space.

Shapes: N actions with A elements each, and C mask entries. `xp` is `numpy` or `jax.numpy`.

An action of a Dict or Tuple space is one flat vector, with the Box elements first, until `to_structure`
splits it for the environment. It is trained like a Box, like a MultiDiscrete or, with both, as a "hybrid".
"""

import functools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec
import numpy as np
from gymnasium import spaces

from surefoot.core.action_tree import ActionPath, build_tree, iterate_subspaces
from surefoot.core.errors import BadInput
from surefoot.core.spaces import convert_space, describe_space

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jaxtyping import Bool, Float, Int, Shaped
    from numpy.typing import ArrayLike

    from surefoot.core.trajectory import Array

SpaceKind = Literal["box", "discrete", "multi_discrete", "multi_binary", "hybrid"]

#: The most coordinates, or discrete values over all elements, that a policy supports.
MAX_ACTION_OUTPUTS = 100_000
# A bound of this magnitude, such as the largest float32, means "unbounded" and does not set a scale.
_EFFECTIVELY_UNBOUNDED = 1e15
# Smaller bounds are placeholders too, if the range also includes values near 0: a billion on both sides, or
# the largest 32-bit integer on one side of a range that spans more than a 32-bit float resolves.
_FLOAT32_RESOLUTION = 2**24
MIN_TWO_SIDED_PLACEHOLDER = 10**9
MIN_ONE_SIDED_PLACEHOLDER = 2**31 - 1
# `ActionSpec.domain` clips bounds to this, so that the infinite bounds of all dtypes compare equal.
_MAX_COMPARED_BOUND = 1e30


class _AffineMap(NamedTuple):
    """action = clip(center + half_width·encoded, low, high), elementwise."""

    center: Shaped[np.ndarray, " A"]
    half_width: Shaped[np.ndarray, " A"]
    low: Float[np.ndarray, " A"]
    high: Float[np.ndarray, " A"]


class ActionPart(msgspec.Struct, frozen=True):
    """One Box, Discrete, MultiDiscrete or MultiBinary inside a Dict or Tuple."""

    path: ActionPath = msgspec.field(name="path")
    spec: ActionSpec = msgspec.field(name="spec")


# omit_defaults keeps the bytes, and so the SHA-256, of a policy that was stored without the optional fields.
class ActionSpec(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """An action space and its encoding: [-1, 1] for a bounded Box coordinate, else a zero-based index.

    A coordinate with a placeholder bound, such as 1e10, has unit scale like an unbounded one. It is mapped
    through sinh, which is linear near 0 and still reaches the bound if that is the true scale.

    Attributes:
        space: The type of the Gymnasium space, or of the flat vector of a Dict or Tuple.
        shape: The shape of one action.
        dtype: The name of its NumPy dtype.
        low: The flattened inclusive lower bounds, which are finite.
        high: The flattened inclusive upper bounds, which are finite.
        placeholder_low_indices: The coordinates whose lower bound is a placeholder for "unbounded".
        placeholder_high_indices: The same for upper bounds.
        parts: The leaves of a Dict or Tuple in the space's order, or empty for any other space.
    """

    space: SpaceKind = msgspec.field(name="space")
    shape: tuple[int, ...] = msgspec.field(name="shape")
    dtype: str = msgspec.field(name="dtype")
    low: tuple[float, ...] = msgspec.field(name="low")
    high: tuple[float, ...] = msgspec.field(name="high")
    placeholder_low_indices: tuple[int, ...] = msgspec.field(name="placeholder_low_indices", default=())
    placeholder_high_indices: tuple[int, ...] = msgspec.field(name="placeholder_high_indices", default=())
    parts: tuple[ActionPart, ...] = msgspec.field(name="parts", default=())

    @staticmethod
    def from_space(space: spaces.Space) -> ActionSpec:
        kind: SpaceKind
        low: ArrayLike
        high: ArrayLike
        space = convert_space(space)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = tuple(ActionPart(path, ActionSpec.from_space(x)) for path, x in iterate_subspaces(space))
            return _validate_size(_concatenate_parts(parts))
        if isinstance(space, spaces.Box):
            # JSON has no infinity, so infinite bounds are clipped to the largest finite value.
            max_bound = np.finfo(space.dtype).max if np.issubdtype(space.dtype, np.floating) else 2**53
            kind, (low, high) = "box", np.clip([space.low, space.high], -float(max_bound), float(max_bound))
        elif isinstance(space, spaces.Discrete):
            kind, low, high = "discrete", space.start, space.start + space.n - 1
        elif isinstance(space, spaces.MultiDiscrete):
            kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            kind, low, high = "multi_binary", np.zeros(space.shape), np.ones(space.shape)
        else:
            raise BadInput(
                f"The action space {describe_space(space)} is not supported. "
                "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of these."
            )
        flat_low, flat_high = (tuple(np.ravel(bound).astype(float).tolist()) for bound in (low, high))
        placeholders = _find_placeholder_bounds(space) if isinstance(space, spaces.Box) else ((), ())
        shape = tuple(map(int, space.shape or ()))
        return _validate_size(
            ActionSpec(kind, shape, str(space.dtype), flat_low, flat_high, placeholders[0], placeholders[1])
        )

    @property
    def is_continuous(self) -> bool:
        """Whether every element is continuous."""
        return self.space == "box"

    @functools.cached_property
    def continuous_size(self) -> int:
        """The number of continuous elements, which are the first of an encoded action."""
        if self.parts:
            return sum(part.spec.continuous_size for part in self.parts)
        return self.size if self.is_continuous else 0

    @property
    def domain(self) -> object:
        """A key that is equal for two specs of the same action space, whatever their dtypes and key order."""
        if self.parts:
            return {part.path: part.spec.domain for part in self.parts}
        bounds = np.clip([self.low, self.high], -_MAX_COMPARED_BOUND, _MAX_COMPARED_BOUND)
        return self.space, self.shape, bounds.astype(np.float32).tolist()

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def category_counts(self) -> tuple[int, ...]:
        """The number of mask columns of each element: its values, or 1 for a continuous element."""
        return (1,) * self.continuous_size + self.discrete_category_counts

    @functools.cached_property
    def discrete_category_counts(self) -> tuple[int, ...]:
        """The number of values of each discrete element."""
        bounds = zip(self.low[self.continuous_size :], self.high[self.continuous_size :], strict=True)
        return tuple(int(high - low) + 1 for low, high in bounds)

    @functools.cached_property
    def noise_size(self) -> int:
        """The number of noise values that sample one action, which is also C."""
        return sum(self.category_counts)

    @functools.cached_property
    def mask_offsets(self) -> Int[np.ndarray, " A"]:
        """The first mask column of each element."""
        return np.cumsum((0, *self.category_counts[:-1]))

    @functools.cached_property
    def leaves(self) -> list[tuple[ActionPath, ActionSpec, slice]]:
        """The path, spec and columns in a flat action of each of `parts`, or else of the whole space."""
        leaves, starts = [], {True: 0, False: self.continuous_size}
        for part in self.parts or [ActionPart(ActionPath(), msgspec.structs.replace(self))]:
            start = starts[part.spec.is_continuous]
            starts[part.spec.is_continuous] += part.spec.size
            leaves.append((part.path, part.spec, slice(start, start + part.spec.size)))
        return leaves

    def compute_overshoot(self, means: Float[Array, "N X"], xp: ModuleType = np) -> Float[Array, "N X"]:
        """Return the distance of each of the X = `continuous_size` encoded coordinates beyond its bounds."""
        has_low, has_high = (flags[: self.continuous_size] for flags in self._has_bounds)
        return has_high * xp.maximum(means - 1, 0) + has_low * xp.maximum(-means - 1, 0)

    def clip_encoded(self, actions: Float[Array, "... A"], xp: ModuleType = np) -> Float[Array, "... A"]:
        """Clip each continuous coordinate to its bounds, in encoded coordinates."""
        low, high = self._encoded_bounds
        return xp.minimum(xp.maximum(actions, low), high) if self.continuous_size else actions

    def decode(self, actions: Shaped[Array, "*N A"], xp: ModuleType = np) -> Shaped[Array, "*N ..."]:
        """Convert encoded actions to values in the space's own units, clipped to its bounds."""
        center, half_width, low, high = self._affine
        dtype = self._get_dtype(xp)
        if self._uses_sinh is not None:
            limit = math.asinh(2 * _EFFECTIVELY_UNBOUNDED)  # beyond every placeholder; avoids overflow
            stretched = xp.sinh(xp.minimum(xp.maximum(actions, -limit), limit)) / math.sinh(1)
            actions = xp.where(self._uses_sinh, stretched, actions)
        if not self.continuous_size:
            values = center + actions
        else:
            if xp is not np and np.issubdtype(dtype, np.integer):
                # The largest 32-bit integer rounds up as a 32-bit float, and would overflow in the cast.
                high = np.minimum(high, np.nextafter(np.float32(np.iinfo(dtype).max + 1), np.float32(0)))
            values = xp.minimum(xp.maximum(center + half_width * actions, low), high)
            if self._is_rounded is not None:
                values = xp.where(self._is_rounded, xp.round(values), values)
        values = values.astype(dtype)
        return values if len(self.shape) == 1 else values.reshape((*actions.shape[:-1], *self.shape))[()]

    def to_structure(self, actions: Shaped[Array, "*N ..."], xp: ModuleType = np) -> Any:
        """Return the result of `decode` as an element of the space, with any batch axis on every array."""
        if not self.parts:
            return actions
        return build_tree([part.path for part in self.parts], self.split_parts(actions, xp))

    def split_parts(self, actions: Shaped[Array, "*N A"], xp: ModuleType = np) -> list[Array]:
        """Return a new array, of the part's own shape and dtype, for each of `parts`."""
        arrays = []
        for _, spec, columns in self.leaves:
            shape = (*actions.shape[:-1], *spec.shape)
            array = actions[..., columns].astype(spec._get_dtype(xp)).reshape(shape)
            arrays.append(array[()] if spec.space == "discrete" else array)
        return arrays

    def to_elements(self, actions: Shaped[np.ndarray, "N ..."]) -> Sequence[Any] | np.ndarray:
        """Return each row of the result of `decode` as an element of the space. None shares its memory."""
        if not self.parts:
            return actions.copy()
        paths = [part.path for part in self.parts]
        return [build_tree(paths, self.split_parts(row)) for row in actions]

    def validate_actions(self, actions: Sequence[Any]) -> Shaped[np.ndarray, "N ..."]:
        """Stack N elements of the space, such as a user's function returns. Those of a Box are not clipped.

        It is the inverse of `to_elements`.

        Raises:
            BadInput: If one has the wrong size, is not finite or is outside a discrete space.
        """
        if self.parts:
            values = np.empty((len(actions), self.size), self.dtype)
            for path, spec, columns in self.leaves:
                items = [path.extract(action, "action") for action in actions]
                values[:, columns] = spec.validate_actions(items).reshape(len(actions), spec.size)
            return values
        try:
            values = np.array([np.ravel(action) for action in actions], np.float64)
            values = values.reshape(len(actions), self.size)
        except TypeError, ValueError:
            raise BadInput(
                f"The policy must return one action of shape {self.shape}, not {actions[0]!r}."
            ) from None
        _, _, low, high = self._affine
        is_valid = np.isfinite(values)
        if not self.is_continuous:
            is_valid &= (values >= low) & (values <= high) & (values == np.round(values))
        if not is_valid.all():
            invalid = actions[int(is_valid.all(axis=1).argmin())]
            raise BadInput(f"The policy returned {invalid!r}, which is not in the action space.")
        return values.astype(self.dtype).reshape(len(actions), *self.shape)

    def encode(self, actions: Shaped[np.ndarray, "N ..."]) -> Shaped[np.ndarray, "N A"]:
        """The inverse of `decode`."""
        center, half_width, _, _ = self._affine
        offsets = actions.reshape(len(actions), self.size) - center
        if not self.continuous_size:
            return offsets
        scaled = offsets / np.where(half_width > 0, half_width, 1)
        if self._uses_sinh is None:
            return scaled
        return np.where(self._uses_sinh, np.arcsinh(scaled * math.sinh(1)), scaled)

    def get_mask_columns(self, actions: Shaped[np.ndarray, "N ..."]) -> Int[np.ndarray, "N A"]:
        """Return the mask column of each element of decoded `actions`."""
        indices = np.where(np.arange(self.size) < self.continuous_size, 0, self.encode(actions))
        return indices.astype(np.int64) + self.mask_offsets

    def parse_mask(self, mask: Any, xp: ModuleType = np) -> Bool[Array, "... C"]:
        """Convert a user's mask in Gymnasium's format, with or without a batch axis, to booleans.

        MultiDiscrete takes one array per element, or their concatenation. MultiBinary takes 0 or 1
        to force an element and 2 to leave it free. A Dict or Tuple takes the same structure of masks, with
        None for a part without one, or one array with a flag for each value of each discrete element.
        """
        if self.parts and not self.is_continuous:
            return self._parse_structured_mask(mask, xp)
        if self.space == "multi_discrete" and isinstance(mask, tuple | list) and np.ndim(mask[0]):
            mask = xp.concatenate(_flatten_nested_mask(mask, len(self.shape), xp), axis=-1)
        mask = xp.asarray(mask)
        expected = self.shape if self.space == "multi_binary" else (self.noise_size,)
        if self.is_continuous or mask.shape[-len(expected) :] != expected:
            requirement = "a Box action space takes none" if self.is_continuous else f"expected {expected}"
            raise BadInput(f"The action mask has shape {mask.shape}; {requirement}.")
        if self.space == "multi_binary":
            return xp.stack([mask != 1, mask != 0], axis=-1).reshape(*mask.shape[: -len(expected)], -1)
        return mask != 0

    def has_valid_action(self, masks: Bool[Array, "... C"]) -> Bool[Array, "..."]:
        """Return whether every element has at least one valid value."""
        counts = masks.cumsum(axis=-1)[..., np.append(self.mask_offsets[1:], 0).astype(int) - 1]
        return (counts[..., 0] > 0) & (counts[..., 1:] > counts[..., :-1]).all(axis=-1)

    def _parse_structured_mask(self, mask: Any, xp: ModuleType) -> Bool[Array, "... C"]:
        blocks: list[Array] = [np.ones(self.continuous_size, bool)]
        is_sequence = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
        if isinstance(mask, Mapping) or is_sequence:
            for part in (x for x in self.parts if not x.spec.is_continuous):
                item = part.path.extract(mask, "action mask")
                blocks.append(
                    np.ones(part.spec.noise_size, bool) if item is None else part.spec.parse_mask(item, xp)
                )
        else:
            blocks.append(xp.asarray(mask) != 0)
            if blocks[1].shape[-1:] != (expected := (self.noise_size - self.continuous_size,)):
                raise BadInput(
                    f"The action mask has shape {blocks[1].shape}; expected {expected}, or a mask for each "
                    "part of the action."
                )
        batch_shapes = {block.shape[:-1] for block in blocks} - {()}
        if len(batch_shapes) > 1:
            raise BadInput(
                f"The parts of the action mask have different batch shapes: {sorted(batch_shapes)}."
            )
        batch_shape = max(batch_shapes, default=())
        return xp.concatenate([xp.broadcast_to(x, (*batch_shape, x.shape[-1])) for x in blocks], axis=-1)

    def _get_dtype(self, xp: ModuleType) -> np.dtype:
        """Return the dtype of a decoded action in `xp`. JAX narrows a 64-bit dtype to 32 bits."""
        return self._dtype if xp is np else xp.asarray(np.zeros(0, self._dtype)).dtype

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @functools.cached_property
    def _is_rounded(self) -> Bool[np.ndarray, " A"] | None:
        """Whether each element is a coordinate of an integer Box. None if there is no such element."""
        flags = np.zeros(self.size, bool)
        for _, spec, columns in self.leaves:
            flags[columns] = spec.is_continuous and not spec.dtype.startswith("float")
        return flags if flags.any() else None

    @functools.cached_property
    def _encoded_bounds(self) -> tuple[Float[np.ndarray, " A"], Float[np.ndarray, " A"]]:
        is_continuous, largest = np.arange(self.size) < self.continuous_size, np.finfo(np.float32).max
        low, high = (np.where(flags & is_continuous, np.float32(1), largest) for flags in self._has_bounds)
        return -low, high

    @functools.cached_property
    def _has_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each coordinate has a lower and an upper bound that sets its scale."""
        has_low = np.array(self.low) > -_EFFECTIVELY_UNBOUNDED
        has_high = np.array(self.high) < _EFFECTIVELY_UNBOUNDED
        has_low[list(self.placeholder_low_indices)] = False
        has_high[list(self.placeholder_high_indices)] = False
        return has_low, has_high

    @functools.cached_property
    def _uses_sinh(self) -> np.ndarray | None:
        indices = self.placeholder_low_indices + self.placeholder_high_indices
        return np.isin(np.arange(self.size), indices) if indices else None

    @functools.cached_property
    def _affine(self) -> _AffineMap:
        low, high = np.array(self.low), np.array(self.high)
        if not self.continuous_size:
            return _AffineMap(low.astype(np.int64), np.ones(self.size, np.int64), low, high)
        has_low, has_high = self._has_bounds
        # Where a bound is missing, [-1, 1] maps to an interval of width 2, which has unit scale.
        start = np.where(has_low, low, np.where(has_high, high - 2, -1))
        end = np.where(has_high, high, start + 2)
        is_continuous = np.arange(self.size) < self.continuous_size
        center = np.where(is_continuous, (start + end) / 2, low)
        return _AffineMap(center, np.where(is_continuous, (end - start) / 2, 1), low, high)


def _concatenate_parts(parts: tuple[ActionPart, ...]) -> ActionSpec:
    low, high, placeholder_low_indices, placeholder_high_indices = list[float](), list[float](), [], []
    for spec in sorted((part.spec for part in parts), key=lambda spec: not spec.is_continuous):
        placeholder_low_indices += [len(low) + index for index in spec.placeholder_low_indices]
        placeholder_high_indices += [len(low) + index for index in spec.placeholder_high_indices]
        low += spec.low
        high += spec.high
    is_continuous = [part.spec.is_continuous for part in parts]
    return ActionSpec(
        space="box" if all(is_continuous) else "hybrid" if any(is_continuous) else "multi_discrete",
        shape=(len(low),),
        dtype="float64" if any(is_continuous) else "int64",
        low=tuple(low),
        high=tuple(high),
        placeholder_low_indices=tuple(placeholder_low_indices),
        placeholder_high_indices=tuple(placeholder_high_indices),
        parts=parts,
    )


def _validate_size(spec: ActionSpec) -> ActionSpec:
    if not 0 < spec.noise_size <= MAX_ACTION_OUTPUTS:
        raise BadInput(
            f"The action space has {spec.noise_size:,} coordinates or choices. "
            f"A policy takes from 1 to {MAX_ACTION_OUTPUTS:,}."
        )
    return spec


def _find_placeholder_bounds(space: spaces.Box) -> tuple[tuple[int, ...], ...]:
    """Return the flat indices of the lower, and of the upper, bounds that are finite but mean "no bound"."""
    largest = float(np.finfo(space.dtype.name).max) if space.dtype.kind == "f" else np.inf
    # Row 0 is -low and row 1 is high, so that a wide bound is a large positive number in both.
    extents = np.minimum(np.array([space.low, space.high], np.float64).reshape(2, -1) * [[-1], [1]], largest)
    is_declared_infinite = ~np.array([space.bounded_below, space.bounded_above]).reshape(2, -1)
    smallest_magnitude = np.maximum(-extents.min(axis=0), 1)
    is_placeholder = (
        is_declared_infinite
        | (extents == largest)
        | (extents >= MIN_TWO_SIDED_PLACEHOLDER).all(axis=0)
        | ((extents >= MIN_ONE_SIDED_PLACEHOLDER) & (extents / smallest_magnitude >= _FLOAT32_RESOLUTION))
    )
    is_placeholder &= extents < _EFFECTIVELY_UNBOUNDED
    return tuple(tuple(np.flatnonzero(row).tolist()) for row in is_placeholder)


def _flatten_nested_mask(nested: object, depth: int, xp: ModuleType) -> list[Array]:
    if depth == 0 or not isinstance(nested, tuple | list):
        return [xp.asarray(nested)]
    return [leaf for inner in nested for leaf in _flatten_nested_mask(inner, depth - 1, xp)]
