"""The interface through which a collector runs any policy in N environments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from surefoot.policies.parameters import PolicyParameters

if TYPE_CHECKING:
    from jaxtyping import Shaped

    from surefoot.envs.base import ObservationBatch
    from surefoot.inference.memory import MemoryLayout


class PolicyOutput(NamedTuple):
    """The actions of one step.

    Attributes:
        actions: Decoded actions, for the environments. `ActionSpec.to_structure` converts those of a Dict or
            Tuple space.
        encoded_actions: The samples before `ActionSpec.decode` clips them, from which a learner computes
            log-probabilities. None for a policy that is not trained.
        memory: A network's memory before the step, if it has any.
        next_memory: Its memory after the step, until `reset_state` is called.
    """

    actions: Shaped[np.ndarray, "N ..."]
    encoded_actions: Shaped[np.ndarray, "N A"] | None = None
    memory: Shaped[np.ndarray, "N M"] | None = None
    next_memory: Shaped[np.ndarray, "N M"] | None = None


class StatefulPolicy[State](Protocol):
    """A batched policy whose per-episode memory is an explicit `State` that the caller holds.

        state = policy.initial_state(env_count)
        while True:
            output, state = policy.step(parameters, state, observations, rng)
            ...  # step the environments with output.actions
            state = policy.reset_state(state, indices_of_new_episodes)

    The state is the memory of a network (`Actor`), or None if it has none, and the copies of the user's
    controllers for a `FunctionPolicy` or a `MixturePolicy`. A method may update `state` in place, so use only
    the returned one.

    Attributes:
        needs_raw_obs: Whether `step` reads `ObservationBatch.raw`.
        sha256: The hash of the policy file that describes this policy, if one does.
        deterministic: Whether `step` selects the mode of a distribution instead of a sample.
        memory_layout: Describes `PolicyOutput.memory`, if there is one. A collector then records the inputs.
    """

    needs_raw_obs: bool = False
    sha256: str | None = None
    deterministic: bool = False
    memory_layout: MemoryLayout | None = None

    @property
    def initial_parameters(self) -> PolicyParameters | None:
        """The `parameters` of `step` before training. None if nothing is trainable."""
        return None

    def initial_state(self, env_count: int) -> State:
        """Return the state of `env_count` environments, each at the start of an episode."""

    def step(
        self,
        parameters: PolicyParameters | None,
        state: State,
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, State]:
        """Select an action for each of the N environments, and return the next state."""

    def reset_state(self, state: State, indices: Sequence[int]) -> State:
        """Return `state` with the environments `indices` at the start of an episode."""

    def supports_interleaving(self) -> bool:
        """Return True if episodes share no memory, so N may exceed 1. Call it after the environment probe."""
        return True
