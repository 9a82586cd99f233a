"""What the explicit formats of the PRISM and Storm model checkers have in common."""

import operator
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.tabular.base import FloatArray, IndexArray
from surefoot.tabular.formats.model_arguments import ModelArguments, build_model_arguments

if TYPE_CHECKING:
    from jaxtyping import Int

#: The state, the choice (the action's index within its state) and the next state of each transition.
type TransitionIndices = Int[np.ndarray, "transitions 3"]

MAX_INDEX = 2**31 - 1
#: The model types that a message names differently from the file.
TYPE_DESCRIPTIONS = {"IDTMC": "interval DTMC", "IMDP": "interval MDP", "MA": "Markov automaton"}


class Lines(NamedTuple):
    """Some lines of a file, with the number of each."""

    numbers: IndexArray | list[int]
    texts: list[str]

    def drop_first(self) -> Lines:
        return Lines(self.numbers[1:], self.texts[1:])

    def make_error(self, index: int) -> BadInput:
        return BadInput(f"Line {self.numbers[index]}: cannot read {' '.join(self.texts[index].split())!r}.")


class ExplicitModel(NamedTuple):
    state_count: int
    transitions: TransitionIndices
    probabilities: FloatArray  # of each transition
    reward_structures: dict[str, FloatArray]  # the reward of each transition
    labels: dict[str, list[int]]  # the states that have each label


def to_model_arguments(model: ExplicitModel, *, reward: str | None, goal: str | None) -> ModelArguments:
    """Select the objective. The remaining reward structures become costs.

    Args:
        model: The parsed file. Its label "init" gives the start states; by default, state 0.
        reward: The name of a reward structure; optional if there is only one. With a `goal`, "reach" selects
            the reachability probability, which is also the default if there is no reward structure.
        goal: The label of the terminal states; selects the total criterion.
    """
    structures, (states, choices, next_states) = dict(model.reward_structures), model.transitions.T
    if goal is not None and goal not in model.labels:
        raise make_unknown_name_error("label", goal, model.labels)
    if reward is None and len(structures) == 1:
        (reward,) = structures
    is_reachability = (
        goal is not None and reward not in structures and (reward == "reach" or not (reward or structures))
    )
    if is_reachability:
        rewards = np.isin(next_states, model.labels[goal or ""]).astype(float)
    elif reward is None:
        raise BadInput(
            f"Choose a reward structure ({', '.join(structures) or 'there is none'}), or 'reach' with a goal."
        )
    elif reward in structures:
        rewards = structures.pop(reward)
    else:
        raise make_unknown_name_error("reward structure", reward, structures)
    if any(not 0 <= state < model.state_count for labelled in model.labels.values() for state in labelled):
        raise BadInput(f"A label is on a state outside 0 to {model.state_count - 1}.")
    action_count = int(choices.max()) + 1
    arguments = build_model_arguments(
        (model.state_count, action_count),
        rows=states * action_count + choices,
        next_states=next_states,
        probabilities=model.probabilities,
        rewards=rewards,
        costs=structures,
    )
    initial_states = model.labels.get("init") or [0]
    arguments["start"] = np.bincount(initial_states, minlength=model.state_count) / len(initial_states)
    if goal is not None:
        if is_reachability and set(initial_states) & set(model.labels[goal]):
            raise BadInput(f"An initial state already has the label {goal!r}.")
        arguments |= {"terminal": model.labels[goal], "discount": 1, "must_terminate": not is_reachability}
    return arguments


def validate_model_type(name: str) -> None:
    if name.upper() not in ("MDP", "DTMC"):
        description = TYPE_DESCRIPTIONS.get(name.upper(), name.upper() if name.isalpha() else name)
        raise BadInput(f"The model type {description} is not supported; only MDP and DTMC are.")


def parse_indexed_values(lines: Lines, index_count: int) -> tuple[IndexArray, FloatArray]:
    """Parse lines of `index_count` non-negative integers, a real number and optionally an action's name."""
    if not lines.texts:
        return np.zeros((0, index_count), np.int64), np.zeros(0)
    remaining = iter(lines.texts)
    try:
        table = np.loadtxt(
            (f"{text} unnamed" for text in remaining),
            [("indices", np.int64, (index_count,)), ("value", float), ("initial", "U1")],
            comments=None,
            converters={index_count: parse_real},
            usecols=range(index_count + 2),
            ndmin=1,
        )
    except ValueError as error:
        if isinstance(error.__cause__, BadInput):
            raise error.__cause__ from None
        raise lines.make_error(-1 - operator.length_hint(remaining)) from None
    indices = table["indices"]
    is_invalid = np.strings.isdigit(table["initial"]) | ((indices < 0) | (indices > MAX_INDEX)).any(axis=1)
    if is_invalid.any():
        raise lines.make_error(int(is_invalid.argmax()))
    return indices.copy(), table["value"].copy()


def parse_real(text: str) -> float:
    """Parse a decimal or a fraction. Raise `BadInput` for an interval."""
    if "[" in text:
        validate_model_type("interval MDP or DTMC")
    return float(Fraction(text)) if "/" in text else float(text)
