"""`ControllerPool` holds the state of a controller in each of several environments."""

from collections.abc import Iterable, Sequence

from surefoot.policies.controllers.controller import Controller
from surefoot.policies.controllers.invocation import EpisodeState, create_policy_error


class ControllerPool:
    """Maps environment indices to episode states, which are created on first use."""

    def __init__(self, controller: Controller) -> None:
        self.controller, self._version = controller, controller.version
        self._states: dict[int, EpisodeState] = {}
        self._is_first_episode = True  # of environment 0

    def __reduce__(self) -> tuple[type[ControllerPool], tuple[Controller]]:
        """A pickled or deep-copied pool is at the start of every episode."""
        return ControllerPool, (self.controller,)

    def copy(self) -> ControllerPool:
        """Return a pool whose calls do not advance this one's episodes."""
        duplicate = ControllerPool(self.controller)
        if self._version == self.controller.version:
            duplicate._states = {index: self.controller.copy_state(x) for index, x in self._states.items()}
        return duplicate

    def start_episodes(self, indices: Iterable[int]) -> None:
        for index in indices:
            if self._states.pop(index, None) and index == 0:
                self._is_first_episode = False

    def compute_actions(self, indices: Iterable[int], observations: Sequence[object]) -> list[object]:
        """Return the action of each environment in `indices`, and advance its state by one step."""
        controller, states = self.controller, self._states
        if controller.is_stateless:
            try:
                return list(map(controller.function, observations))
            except Exception as error:
                raise create_policy_error(error) from error
        controller.check_before_call()
        if self._is_first_episode:
            controller.record_observation(observations[0])
        if self._version != controller.version:
            self._version = controller.version
            states.clear()
        selected = [states.get(x) or states.setdefault(x, controller.create_episode_state()) for x in indices]
        return controller.compute_actions(selected, observations)
