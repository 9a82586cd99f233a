"""A user's function or controller as a `Policy`, for a run that keeps its `start_policy`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.envs.base import ObservationBatch
from surefoot.inference.policy_file import MixtureSpec, StoredMixture
from surefoot.policies.base import Policy, to_row_indices
from surefoot.policies.controllers import Controller, ControllerPool, PolicyFunction
from surefoot.policies.function import FunctionPolicy
from surefoot.policies.protocol import StatefulPolicy

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped


class ControllerPolicy(Policy):
    """Calls `function`, with separate memory for each row of a batch. Its file holds only the spaces."""

    def __init__(self, observations: ObservationSpec, actions: ActionSpec, function: PolicyFunction) -> None:
        super().__init__(observations, actions)
        self.function = function
        self._controller = Controller(function)
        self._controller.finish_probe()
        self.reset()

    @staticmethod
    def from_stored(stored: StoredMixture, function: PolicyFunction | None) -> ControllerPolicy:
        if not callable(function):
            raise BadInput(
                "The run kept the function that it started from, as training gave no policy that is shown to "
                "be as good. A file cannot hold a function: use it directly, or pass it to `load` as "
                "start_policy=. The trained network is in trained_policy.safetensors."
            )
        return ControllerPolicy(stored.spec.observations, stored.spec.actions, function)

    @property
    def has_function_component(self) -> bool:
        return True

    def act(
        self,
        obs: Any,
        deterministic: bool = False,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> Any:
        """Return the function's own action, which encoding would clip and round. It takes no noise."""
        observations, is_batched = self._parse_observations(obs, mask)
        actions = self._call_function(observations)
        return self.actions.to_structure(actions if is_batched else actions[0])

    __call__ = act

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        if rows is None:
            self._states = ControllerPool(self._controller)
        else:
            self._states.start_episodes(to_row_indices(rows))

    def to_stored(self) -> StoredMixture:
        return StoredMixture(MixtureSpec(self.observations, self.actions, ["controller"], [1.0]), [None])

    def to_stateful_policy(self, deterministic: bool = False) -> StatefulPolicy:
        return FunctionPolicy(self.function, self.actions)

    def trace_step(self, packed: object, masks: object, noise: object, memory: object) -> NoReturn:
        raise BadInput("The policy is your own Python function, which cannot be exported.")

    def _call_function(self, observations: ObservationBatch) -> Shaped[np.ndarray, "N ..."]:
        returned = self._states.compute_actions(range(len(observations.obs)), observations.raw or [])
        return self.actions.validate_actions(returned)

    def _sample_actions(
        self, observations: ObservationBatch, noise: Float[np.ndarray, "N Z"]
    ) -> Shaped[np.ndarray, "N A"]:
        return self.actions.encode(self._call_function(observations))

    def _draw_noise(self, row_count: int) -> Float[np.ndarray, "N Z"]:
        return np.zeros((row_count, self.noise_size), np.float32)


def unwrap_controller[T](policy: T) -> T | PolicyFunction:
    """Return the user's function if `policy` is a `ControllerPolicy`, and otherwise `policy`."""
    return policy.function if isinstance(policy, ControllerPolicy) else policy
