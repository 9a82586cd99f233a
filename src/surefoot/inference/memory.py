"""The memory of a policy, and the network inputs that an observation and that memory make together.

With a history of k steps, packed observations o of size D, and encoded actions a of size A:

| Columns      | Memory at step t         | Inputs at step t                                        |
|--------------|--------------------------|---------------------------------------------------------|
| D            |                          | o(t)                                                    |
| (k − 1)·D    | o(t − j), j = 1 … k − 1  | o(t − j + 1) − o(t − j); for a category, 1 + o(t − j)   |
| k·A          | a(t − j), j = 1 … k      | the same: clipped to the bounds; for a category, 1 + a  |
| 1            | the age min(t, k)        | the same, as a category                                 |
| H            | a GRU's hidden state     | the same                                                |

Both are 0 for a step before the episode's start, so an episode starts with a memory of zeros. Consecutive
observations of a plant are nearly equal, and a network would need large weights of opposite signs to extract
a rate from them. Their differences hold the same information, and are standardized on their own scale.
"""

from typing import TYPE_CHECKING

import msgspec
import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import MAX_FEATURES, ObservationLeafSpec, ObservationSpec
from surefoot.inference.arrays import get_namespace

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Shaped

    from surefoot.core.trajectory import Array

MAX_HISTORY = 256


class MemoryLayout:
    """Pure functions of a memory of M values, for NumPy and JAX arrays with any leading axes.

    Args:
        observations: The environment's observations.
        actions: The environment's actions.
        history: k, at least 1.
        recurrent_size: H, or 0 for a feedforward network.

    Attributes:
        inputs: Describes the network's inputs as an observation of size D + M.
        size: M.
    """

    def __init__(
        self, observations: ObservationSpec, actions: ActionSpec, history: int, recurrent_size: int
    ) -> None:
        if not 1 <= history <= MAX_HISTORY:
            raise BadInput(f"history={history} is outside the supported range, 1 to {MAX_HISTORY}.")
        self._actions, self._history, self._observation_size = actions, history, observations.size
        self.inputs = _create_input_spec(observations, actions, history, recurrent_size)
        if self.inputs.feature_count > MAX_FEATURES:
            raise BadInput(
                f"With history={history} the policy has {self.inputs.feature_count:,} features, and it takes "
                f"at most {MAX_FEATURES:,}. Use a shorter history."
            )
        self.size = self.inputs.size - observations.size
        self._action_start = (history - 1) * observations.size
        self._age_index = self._action_start + history * actions.size
        leaves = observations.leaves
        is_category = np.repeat([leaf.kind == "category" for leaf in leaves], [leaf.size for leaf in leaves])
        self._is_category = np.tile(is_category, history - 1)
        self._lags = np.repeat(np.arange(1, history, dtype=np.float32), observations.size)
        self._action_offsets = (np.arange(actions.size) >= actions.continuous_size).astype(np.float32)

    def create_initial(self, *shape: int) -> Float[np.ndarray, "*shape M"]:
        return np.zeros((*shape, self.size), np.float32)

    def compute_inputs(
        self, packed: Shaped[Array, "... D"], memory: Float[Array, "... M"]
    ) -> Float[Array, "... D+M"]:
        xp, packed = get_namespace(packed, memory), packed.astype(np.float32)
        if self._history == 1:
            return xp.concatenate([packed, memory], axis=-1)
        earlier, later = memory[..., : self._action_start], self._shift_observations(packed, memory)
        changes = later - earlier
        if self._is_category.any():
            changes = xp.where(self._is_category, earlier + 1, changes)
        changes = xp.where(memory[..., self._age_index : self._age_index + 1] >= self._lags, changes, 0)
        return xp.concatenate([packed, changes, memory[..., self._action_start :]], axis=-1)

    def advance(
        self,
        memory: Float[Array, "... M"],
        packed: Shaped[Array, "... D"],
        encoded_actions: Shaped[Array, "... A"],
        hidden_state: Float[Array, "... H"] | None = None,
    ) -> Float[Array, "... M"]:
        """Return the memory after a step. `hidden_state` replaces the GRU's state."""
        xp = get_namespace(packed, memory, encoded_actions)
        blocks = [
            self._actions.clip_encoded(encoded_actions.astype(np.float32), xp) + self._action_offsets,
            memory[..., self._action_start : self._age_index - self._actions.size],
            xp.minimum(memory[..., self._age_index : self._age_index + 1] + 1, self._history),
            memory[..., self._age_index + 1 :] if hidden_state is None else hidden_state,
        ]
        if self._history > 1:
            blocks.insert(0, self._shift_observations(packed.astype(np.float32), memory))
        return xp.concatenate(blocks, axis=-1)

    def is_episode_start(self, inputs: Float[Array, "... D+M"]) -> Bool[Array, "..."]:
        return inputs[..., self._observation_size + self._age_index] == 0

    def _shift_observations(
        self, packed: Float[Array, "... D"], memory: Float[Array, "... M"]
    ) -> Float[Array, "... earlier"]:
        older = memory[..., : self._action_start - self._observation_size]
        return get_namespace(packed, memory).concatenate([packed, older], axis=-1)


def _create_input_spec(
    observations: ObservationSpec, actions: ActionSpec, history: int, recurrent_size: int
) -> ObservationSpec:
    def create_leaf(name: str, size: int, category_counts: tuple[int, ...] = ()) -> ObservationLeafSpec:
        return ObservationLeafSpec(
            (name,), "category" if category_counts else "real", (size,), "float32", category_counts
        )

    def add_absent_category(category_counts: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(count + 1 for count in category_counts)

    earlier = [
        msgspec.structs.replace(
            leaf, dtype="float32", category_counts=add_absent_category(leaf.category_counts), origin=()
        )
        for leaf in observations.leaves
    ]
    action_leaves = [create_leaf("action", actions.continuous_size)] if actions.continuous_size else []
    if counts := actions.discrete_category_counts:
        action_leaves.append(create_leaf("action", len(counts), add_absent_category(counts)))
    leaves = [*observations.leaves, *earlier * (history - 1), *action_leaves * history]
    leaves.append(create_leaf("age", 1, (history + 1,)))
    if recurrent_size:
        leaves.append(ObservationLeafSpec(("hidden_state",), "embedding", (recurrent_size,), "float32"))
    return ObservationSpec(tuple(leaves))
