"""The transition tables of Gymnasium's toy-text environments."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.tabular.formats.model_arguments import ModelArguments, build_model_arguments

if TYPE_CHECKING:
    import gymnasium

#: An environment whose `P[state][action]` lists (probability, next_state, reward, terminated).
type ToyTextEnv = gymnasium.Env[int, int]


def read_toy_text(env: str | ToyTextEnv, env_kwargs: Mapping[str, Any]) -> ModelArguments:
    """Convert the environment's table, preserving its state indices.

    The successor of a terminating transition is terminal. If any such state is also reachable without
    termination, all terminating transitions lead to one additional terminal state instead.
    """
    import gymnasium  # slow to import

    if isinstance(env, str):
        if env not in gymnasium.registry:
            raise make_unknown_name_error("environment", env, gymnasium.registry)
        env = gymnasium.make(env, **env_kwargs)
    unwrapped = getattr(env, "unwrapped", env)
    if not isinstance(table := getattr(unwrapped, "P", None), Mapping):
        raise BadInput(
            f"{type(unwrapped).__name__} has no table of transitions `P`, as the toy-text environments have."
        )
    if getattr(unwrapped, "fickle_passenger", False):
        raise BadInput("fickle_passenger=True is not represented in Taxi's table of transitions.")
    entries = [
        (state, action, *entry) for state, row in table.items() for action in row for entry in row[action]
    ]
    states, actions, probabilities, next_states, rewards, terminated = map(
        np.array, zip(*entries, strict=True)
    )
    state_count, action_count, terminated = len(table), int(actions.max()) + 1, terminated.astype(bool)
    uniform = np.full(state_count, 1 / state_count)
    start = np.asarray(getattr(unwrapped, "initial_state_distrib", uniform), float)
    reachable, continuing = start > 0, ~terminated & (probabilities > 0)
    while not reachable[successors := next_states[reachable[states] & continuing]].all():
        reachable[successors] = True
    terminal = np.unique(next_states[terminated])
    if reachable[terminal].any():
        next_states = np.where(terminated, state_count, next_states)
        terminal, start = np.array([state_count]), np.append(start, 0)
    arguments = build_model_arguments(
        (len(start), action_count),
        rows=states * action_count + actions,
        next_states=next_states,
        probabilities=probabilities,
        rewards=rewards,
        costs={},
    )
    return arguments | {"start": start, "terminal": terminal.tolist()}
