"""`EnvSpec`, and the protocols of vector environments that are stepped from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.envs.labels import EnvLabels
from surefoot.envs.reward_cost import SignalReader

if TYPE_CHECKING:  # `surefoot.load` imports this module, and jaxtyping is slow to import
    from jaxtyping import Bool, Float, Shaped

# Seeds fit a 32-bit signed integer even after a vector environment has added each row's index.
_SEED_RANGE = 2**31 - 2**20


@dataclass(frozen=True)
class EnvSpec:
    """How to read an environment and how to drive it.

    Attributes:
        name: For messages.
        observations: Packs an observation into a vector of D numbers.
        actions: Converts the policy's coordinates to the environment's actions.
        signals: Reads K numbers from a step: the reward, and then each cost.
        uses_masks: Whether `info["action_mask"]` is honoured.
        max_episode_steps: The length at which Surefoot itself truncates episodes.
        exposes_raw_obs: Whether the policy takes observations as the environment gives them.
        labels: The user's names, for reports.
    """

    name: str
    observations: ObservationSpec
    actions: ActionSpec
    signals: SignalReader
    uses_masks: bool
    max_episode_steps: int | None
    exposes_raw_obs: bool = False
    labels: EnvLabels = EnvLabels()  # noqa: RUF009 (a tuple is immutable)

    @property
    def keeps_raw_obs(self) -> bool:
        return self.exposes_raw_obs or self.signals.has_functions


class ObservationBatch(NamedTuple):
    """What the policy acts on next, in N environments."""

    obs: Shaped[np.ndarray, "N D"]
    masks: Bool[np.ndarray, "N choices"] | None
    raw: list[Any] | None = None  # as the environments gave them, if the spec `exposes_raw_obs`

    def select(self, rows: np.ndarray) -> ObservationBatch:
        masks = None if self.masks is None else self.masks[rows]
        return ObservationBatch(self.obs[rows], masks, self.raw and [self.raw[row] for row in rows])


class VectorStepResult(NamedTuple):
    """One step of N environments. Events are lists of indices, because they are few."""

    observations: ObservationBatch  # after any resets
    signals: Float[np.ndarray, "N K"]
    terminated: list[int]
    truncated: list[int]
    reset_indices: list[int]  # environments that spent this step on a reset
    final_obs: Shaped[np.ndarray, "N D"]  # before any resets
    failed: list[int]  # environments whose simulator raised or timed out; they are truncated too


class HostVectorEnv(Protocol):
    """`env_count` environments that step together and reset themselves when an episode ends."""

    env_count: int

    def reset(self, seeds: list[int]) -> ObservationBatch: ...

    def step(self, actions: np.ndarray) -> VectorStepResult: ...

    def close(self) -> None: ...


class ResettableVectorEnv(HostVectorEnv, Protocol):
    """A vector environment whose caller can also step and reset chosen environments."""

    failed: list[int]  # those that failed in the last `step_envs`

    def step_envs(
        self, indices: Sequence[int], actions: np.ndarray
    ) -> tuple[np.ndarray, list[int], list[int]]:
        """Step without resetting. Return a row of signals for each index, and the ended indices."""

    def reset_envs(self, indices: Sequence[int]) -> None: ...

    def get_observations(self) -> ObservationBatch: ...


def draw_distinct_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.choice(_SEED_RANGE, count, replace=False)


def step_with_autoreset(vector_env: ResettableVectorEnv, actions: np.ndarray) -> VectorStepResult:
    """Implement `step` by `step_envs` and `reset_envs`."""
    signals, terminated, truncated = vector_env.step_envs(range(vector_env.env_count), actions)
    observations = before_resets = vector_env.get_observations()
    if terminated or truncated:
        vector_env.reset_envs(terminated + truncated)
        observations = vector_env.get_observations()
    return VectorStepResult(
        observations, signals, terminated, truncated, [], before_resets.obs, vector_env.failed
    )
