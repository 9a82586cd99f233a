"""Calling a user's callable, or its `reset()`, with the state of one episode swapped in."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.errors import RunFailed, SurefootError
from surefoot.policies.controllers.variables import Variable

#: From an observation, as the environment returns it, to an action.
type PolicyFunction = Callable[[Any], object]
#: The copy of the callable, followed by the value of each of its variables.
type EpisodeState = list[Any]


def call_with_states(
    call: Callable[[PolicyFunction, object], object],
    variables: Sequence[Variable],
    states: Sequence[EpisodeState],
    arguments: Sequence[object],
) -> list[object]:
    """Return `call(state[0], argument)` for each state and argument.

    During each call `variables` hold the values `state[1:]`, which are then updated in place. The variables'
    original values are restored at the end.

    Raises:
        RunFailed: If the user's code raises.
    """
    indexed_variables, results = list(enumerate(variables, start=1)), []
    originals = [variable.get_value() for variable in variables]
    try:
        for state, argument in zip(states, arguments, strict=True):
            for index, variable in indexed_variables:
                variable.set_value(state[index])
            results.append(call(state[0], argument))
            for index, variable in indexed_variables:
                state[index] = variable.get_value()
    except Exception as error:
        raise create_policy_error(error) from error
    finally:
        for variable, value in zip(variables, originals, strict=True):
            variable.set_value(value)
    return results


def compute_action(function: PolicyFunction, observation: object) -> object:
    """Return `function(observation)`. An array or list is copied, as the controller may reuse its buffer."""
    action = function(observation)
    return action.copy() if isinstance(action, np.ndarray | list) else action


def has_reset(function: PolicyFunction) -> bool:
    if (reset := _find_reset(function)) is None:
        return False
    try:
        inspect.signature(reset).bind()
    except TypeError:  # it requires arguments, so it is not the reset() of a controller
        return False
    except ValueError:  # a compiled function has no signature
        pass
    return True


def call_reset(function: PolicyFunction, _: object) -> None:
    if reset := _find_reset(function):
        reset()


def create_policy_error(error: Exception) -> SurefootError:
    return RunFailed(f"The policy raised {type(error).__name__}: {error}")


def _find_reset(function: object) -> Callable[[], object] | None:
    """Return the `reset()` of a controller, of a bound method's object or of a partial's function."""
    while not callable(reset := getattr(function, "reset", None)):
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function) and not isinstance(function.__self__, gym.Env):
            function = function.__self__
        else:
            return None
    return reset
