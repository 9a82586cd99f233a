"""Packing an observation of any supported space into one flat vector, and validating it.

Shapes: N packed observations of size D, and S discrete states. `xp` is `numpy` or `jax.numpy`.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from gymnasium import spaces

from surefoot.core.errors import BadInput
from surefoot.core.spaces import convert_space, describe_space, get_item, normalize_key

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped

    from surefoot.core.trajectory import Array

#: The most network inputs that a policy supports, after one-hot encoding.
MAX_FEATURES = 1_000_000
#: A Box with a shorter side is treated as a vector and not as an image.
MIN_IMAGE_SIDE = 8
#: `ObservationSpec.center_on` subtracts an origin from values of a larger magnitude.
MIN_CENTERED_MAGNITUDE = 1e3


class ObservationLeafSpec(msgspec.Struct, frozen=True):
    """One Box, Discrete, MultiDiscrete or MultiBinary inside an observation.

    Attributes:
        path: The Dict keys and Tuple indices that lead to the leaf, as `normalize_key` returns them.
        kind: Determines the leaf's features: standardized, passed through a convolution, or one-hot. A
            GRU's state is an "embedding", which is standardized to a total variance of 1.
        shape: The shape of the leaf.
        dtype: The name of its NumPy dtype.
        categories: The number of values of each element. Empty unless `kind` is "category".
        origin: Subtracted before the cast to float32: a category's first value, or a typical large value.
    """

    path: tuple[Any, ...] = msgspec.field(name="path")
    kind: Literal["real", "image", "category", "embedding"] = msgspec.field(name="kind")
    shape: tuple[int, ...] = msgspec.field(name="shape")
    dtype: str = msgspec.field(name="dtype")
    category_counts: tuple[int, ...] = msgspec.field(name="categories", default=())
    origin: tuple[float, ...] = msgspec.field(name="origin", default=())

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "path", normalize_key(self.path))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def feature_count(self) -> int:
        return sum(self.category_counts) or self.size

    @property
    def effective_size(self) -> int:
        """The expected squared norm of the leaf's features."""
        return 1 if self.kind == "embedding" else self.size

    @property
    def label(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def extract(self, obs: Any) -> Any:
        """Return this leaf of the raw observation `obs`."""
        try:
            for key in self.path:
                obs = get_item(obs, key)
        except KeyError, IndexError, TypeError:
            raise BadInput(f"{self.label} is in the observation space but not in the observation.") from None
        return obs

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        """Return True if `shape` equals this leaf's apart from axes of length 1, as for a scalar."""
        return [side for side in shape if side != 1] == [side for side in self.shape if side != 1]


class ObservationSpec(msgspec.Struct, frozen=True, dict=True):
    """An observation space. Packing concatenates its flattened leaves, with categories as indices."""

    leaves: tuple[ObservationLeafSpec, ...] = msgspec.field(name="parts")

    @staticmethod
    def from_space(space: spaces.Space) -> ObservationSpec:
        spec = ObservationSpec(tuple(_iterate_leaves(space, ())))
        if not 0 < spec.feature_count <= MAX_FEATURES:
            raise BadInput(
                f"The observation space has {spec.feature_count:,} features, counting each value of a "
                f"discrete space as one. A policy takes from 1 to {MAX_FEATURES:,}."
            )
        return spec

    @functools.cached_property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def effective_size(self) -> int:
        return sum(leaf.effective_size for leaf in self.leaves)

    @functools.cached_property
    def feature_count(self) -> int:
        return sum(leaf.feature_count for leaf in self.leaves)

    @functools.cached_property
    def dtype(self) -> type:
        """The packed dtype: uint8 if all leaves are uint8 images, which saves memory, else float32."""
        is_uint8 = all(leaf.dtype == "uint8" and leaf.kind == "image" for leaf in self.leaves)
        return np.uint8 if is_uint8 else np.float32

    @functools.cached_property
    def columns(self) -> list[slice]:
        """The columns of each leaf in a packed observation."""
        ends = np.cumsum([leaf.size for leaf in self.leaves]).tolist()
        return [slice(end - leaf.size, end) for leaf, end in zip(self.leaves, ends, strict=True)]

    @functools.cached_property
    def has_categories(self) -> bool:
        return bool(self._category_counts)

    @functools.cached_property
    def feature_blocks(self) -> list[tuple[slice | Int[np.ndarray, " F"], Float[np.ndarray, " F"] | None]]:
        """The packed columns of each run of features, and for a one-hot run the value that each one tests."""
        blocks: list[tuple[slice | np.ndarray, np.ndarray | None]] = []
        pairs = zip(self.leaves, self.columns, strict=True)
        for is_category, group in itertools.groupby(pairs, lambda pair: bool(pair[0].category_counts)):
            leaves, slices = zip(*group, strict=True)
            columns = slice(slices[0].start, slices[-1].stop)
            if not is_category:
                blocks.append((columns, None))
                continue
            counts = [count for leaf in leaves for count in leaf.category_counts]
            values = np.concatenate([np.arange(count, dtype=np.float32) for count in counts])
            indices = np.repeat(np.arange(columns.start, columns.stop), counts)
            blocks.append((columns if len(counts) == 1 else indices, values))  # one column broadcasts
        return blocks

    @functools.cached_property
    def feature_sources(self) -> tuple[Int[np.ndarray, " F"], Float[np.ndarray, " F"]]:
        """The packed column of each feature, and the value that it tests or -1 if it is not one-hot."""
        ends = np.zeros(self.size) if self._category_ends is None else self._category_ends
        counts = np.maximum(ends, 1).astype(int)
        columns = np.repeat(np.arange(self.size), counts)
        values = np.arange(len(columns)) - (counts.cumsum() - counts)[columns]
        return columns, np.where(ends[columns] > 0, values, -1).astype(np.float32)

    @functools.cached_property
    def state_count(self) -> int | None:
        """The number of distinct observations, or None unless all leaves are discrete."""
        return math.prod(self._category_counts) if all(leaf.category_counts for leaf in self.leaves) else None

    @property
    def shapes(self) -> dict[tuple[Hashable, ...], tuple[tuple[float, ...], ...]]:
        """A key that is equal for two specs of the same space, whatever the order of their Dict keys."""
        return {
            x.path: (x.shape, x.category_counts, x.origin if x.category_counts else ()) for x in self.leaves
        }

    def zeros(self, *shape: int) -> Shaped[np.ndarray, "... D"]:
        return np.zeros((*shape, self.size), self.dtype)

    def get_state_indices(self, packed: Shaped[Array, "N D"]) -> Int[Array, " N"]:
        """Return the row-major index of each discrete observation."""
        strides = np.cumprod([1, *self._category_counts[:0:-1]])[::-1]
        return (packed.astype(np.int32) * strides).sum(axis=1)

    def list_states(self) -> Shaped[np.ndarray, "S D"]:
        """Return every discrete observation, packed, in the order of `get_state_indices`."""
        return np.indices(self._category_counts).reshape(self.size, -1).T.astype(self.dtype)

    def center_on(self, example: Sequence[object]) -> ObservationSpec:
        """Return a spec whose origins are the large values in `example`, which has one value per leaf.

        A float64 or integer value such as a timestamp then keeps its low digits in the cast to float32.
        """

        def center_leaf(leaf: ObservationLeafSpec, value: object) -> ObservationLeafSpec:
            if leaf.kind != "real" or leaf.dtype in ("float32", "float16"):
                return leaf
            values = np.asarray(value, np.float64).ravel()
            large = np.isfinite(values) & (np.abs(values) > MIN_CENTERED_MAGNITUDE)
            if not large.any() or values.size != leaf.size:
                return leaf
            return msgspec.structs.replace(leaf, origin=tuple(np.where(large, values, 0).tolist()))

        return ObservationSpec(tuple(map(center_leaf, self.leaves, example, strict=True)))

    def pack(
        self, values: Sequence[Shaped[Array, "N ..."]], xp: ModuleType = np, dtype: type | None = None
    ) -> Shaped[Array, "N D"]:
        """Concatenate one array for each leaf. `dtype` overrides `self.dtype`."""
        flat = []
        for leaf, value in zip(self.leaves, values, strict=True):
            if value.shape[1:] != leaf.shape and not leaf.accepts_shape(value.shape[1:]):
                raise BadInput(f"{leaf.label} has shape {value.shape[1:]}, but its space says {leaf.shape}.")
            value = value.reshape(len(value), leaf.size)
            flat.append((value - np.array(leaf.origin) if leaf.origin else value).astype(dtype or self.dtype))
        return flat[0] if len(flat) == 1 else xp.concatenate(flat, axis=1)

    def is_valid(self, packed: Shaped[Array, "... D"], xp: ModuleType = np) -> Bool[Array, "... D"]:
        """Return whether each entry is finite and, for a category, an index in range."""
        if self._category_ends is None:
            return xp.isfinite(packed)
        in_range = (packed >= 0) & (packed < self._category_ends) & (packed == xp.floor(packed))
        return xp.where(self._category_ends > 0, in_range, xp.isfinite(packed))

    def find_invalid_row(self, packed: Shaped[np.ndarray, "N D"]) -> tuple[int, str] | None:
        """Return the index of the first invalid row and a description of its invalid entry, or None."""
        is_valid = self.is_valid(packed)
        if is_valid.all():
            return None
        row, column = np.argwhere(~is_valid)[0]
        leaf, columns = next(
            pair for pair in zip(self.leaves, self.columns, strict=True) if column < pair[1].stop
        )
        element = column - columns.start
        index = "".join(f"[{i}]" for i in np.unravel_index(element, leaf.shape))
        value = packed[row, column] + (leaf.origin[element] if leaf.origin else 0)
        reason = ", which is outside its space" if np.isfinite(value) else ""
        return int(row), f"{leaf.label}{index} is {value:g}{reason}"

    @functools.cached_property
    def _category_counts(self) -> list[int]:
        return [count for leaf in self.leaves for count in leaf.category_counts]

    @functools.cached_property
    def _category_ends(self) -> Float[np.ndarray, " D"] | None:
        """The category count of each column, which is 0 for a real value. None if there is no category."""
        ends = np.concatenate([leaf.category_counts or np.zeros(leaf.size) for leaf in self.leaves])
        return ends.astype(np.float32) if ends.any() else None


def _iterate_leaves(space: spaces.Space, path: tuple[Hashable, ...]) -> Iterator[ObservationLeafSpec]:
    space = convert_space(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, subspace in inner:
            yield from _iterate_leaves(subspace, (*path, key))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        kind: Literal["real", "image"] = "image" if _is_image(space) else "real"
        yield ObservationLeafSpec(path, kind, tuple(map(int, space.shape)), str(space.dtype))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        origin = tuple(np.ravel(space.start).astype(float).tolist()) if np.any(space.start) else ()
        yield ObservationLeafSpec(
            path, "category", counts.shape, str(space.dtype), tuple(counts.ravel().tolist()), origin
        )
    else:
        raise BadInput(
            f"The observation space {describe_space(space)} is not supported. Use Gymnasium's Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of these."
        )


def _is_image(space: spaces.Box | spaces.MultiBinary) -> bool:
    shape = space.shape
    if len(shape) == 3:
        return min(shape[:2] if is_channels_last(shape) else shape[1:]) >= MIN_IMAGE_SIDE
    return len(shape) == 2 and space.dtype == np.uint8 and min(shape) >= MIN_IMAGE_SIDE


def is_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[-1] <= shape[0]
