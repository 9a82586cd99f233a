"""`Dither`: a controller with Gaussian noise added to its actions, so that they have a density."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.core.validation import to_float_array

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Dither:
    """The policy `controller(obs) + std * noise`, with independent standard normal noise at each step.

    The noise comes from NumPy's global generator, so copies of the policy do not repeat each other.

    Args:
        controller: A deterministic function `obs -> action`, or a controller with `reset()`.
        std: The noise's standard deviation in the action's units: one number, or one for each coordinate.
    """

    def __init__(self, controller: Callable[..., ArrayLike], std: ArrayLike) -> None:
        if not callable(controller):
            raise BadInput(
                f"controller must be a function from an observation to an action, not {controller!r}."
            )
        self.controller, self.std = controller, to_float_array("std", std).ravel()
        if not (self.std.size and np.isfinite(self.std).all() and (self.std > 0).all()):
            raise BadInput(f"std={std!r} must be finite and above 0.")

    def __call__(self, obs: object) -> np.ndarray:
        """Return the action before any clipping, which is the value to log."""
        mean = np.asarray(self.controller(obs), float)
        return mean + (self.get_std(mean.size) * np.random.standard_normal(mean.size)).reshape(mean.shape)

    def reset(self) -> None:
        if callable(reset := getattr(self.controller, "reset", None)):
            reset()

    def get_std(self, action_size: int) -> np.ndarray:
        """Return one standard deviation for each coordinate."""
        if self.std.size not in (1, action_size):
            raise BadInput(f"std has {self.std.size} values, but an action has {action_size}.")
        return np.broadcast_to(self.std, action_size)
