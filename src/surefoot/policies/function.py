"""A user's function or controller as a `StatefulPolicy`."""

from collections.abc import Sequence

import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.envs.base import ObservationBatch
from surefoot.policies.controllers import Controller, ControllerPool, PolicyFunction
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import PolicyOutput, StatefulPolicy


class FunctionPolicy(StatefulPolicy[ControllerPool]):
    """Calls `function` on each raw observation, with separate memory for each episode."""

    needs_raw_obs = True

    def __init__(self, function: PolicyFunction, actions: ActionSpec) -> None:
        self._controller, self._actions = Controller(function), actions

    def initial_state(self, env_count: int) -> ControllerPool:
        return ControllerPool(self._controller)

    def step(
        self,
        parameters: PolicyParameters | None,
        state: ControllerPool,
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, ControllerPool]:
        returned = state.compute_actions(range(len(observations.obs)), observations.raw or [])
        actions = self._actions.validate_actions(returned)
        if observations.masks is not None:
            columns = self._actions.get_mask_columns(actions)
            is_valid = np.take_along_axis(observations.masks, columns, axis=1).all(axis=1)
            if not is_valid.all():
                raise BadInput(
                    f"The policy chose {returned[is_valid.argmin()]!r}, which the action mask forbids."
                )
        return PolicyOutput(actions), state

    def reset_state(self, state: ControllerPool, indices: Sequence[int]) -> ControllerPool:
        state.start_episodes(indices)
        return state

    def supports_interleaving(self) -> bool:
        self._controller.finish_probe()
        return self._controller.supports_interleaving()
