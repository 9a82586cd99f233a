"""Storm's direct encoding (DRN), which PRISM also exports."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.tabular.formats.explicit_model import MAX_INDEX, ExplicitModel, parse_real, validate_model_type
from surefoot.tabular.formats.text_file import read_text

#: The keyword, the index or name, the list of rewards and the labels.
DECLARATION = re.compile(r'(state|action)\s+("[^"]*"|[^\s\[]+)\s*(?:\[([^\]]*)\])?(.*)')


def read_drn(path: Path) -> ExplicitModel:
    header, _, body = read_text(path).partition("@model")
    sections = {
        name: value.split() for name, value in re.findall(r"@(\w+):?([^@]*)", re.sub(r"//.*", "", header))
    }
    if not body.strip():
        raise BadInput("Expected a DRN file's line `@model`, and then its states.")
    validate_model_type(" ".join(sections.get("type") or ["(none)"]))
    if sections.get("parameters"):
        validate_model_type("parametric MDP or DTMC")
    placeholders = re.findall(r"^\s*(\$\d+)\s*:\s*(\S+)", header, re.MULTILINE)
    constants, reward_names = dict(placeholders), sections.get("reward_models", [])
    # For each choice: its state, its index there, the index of its first transition, and its rewards.
    choices: list[tuple[int, int, int, list[float]]] = []
    next_states, probabilities, labels = [], [], defaultdict(list)
    state, choice, state_rewards = -1, -1, list[float]()
    for line_number, line in enumerate(body.split("\n"), start=header.count("\n") + 1):
        if not (line := line.partition("//")[0].strip()):
            continue
        try:
            if line[0].isdigit() and choice >= 0:
                next_state, text = map(str.strip, line.split(":"))
                next_states.append(min(int(next_state), MAX_INDEX))
                probabilities.append(parse_real(constants.get(text, text)))
                continue
            if not (match := DECLARATION.fullmatch(line)):
                raise ValueError
            texts = map(str.strip, match[3].split(",")) if match[3] else ["0"] * len(reward_names)
            rewards = [parse_real(constants.get(text, text)) for text in texts]
            if rewards and not reward_names and not choices:  # Storm writes no name for an unnamed structure
                reward_names, state_rewards = ["reward"], [0.0]
            if len(rewards) != len(reward_names):
                raise ValueError
            if match[1] == "action" and state >= 0:
                choice += 1
                choices.append(
                    (
                        state,
                        choice,
                        len(next_states),
                        [*map(float.__add__, rewards, state_rewards, strict=True)],
                    )
                )
                continue
            if int(match[2]) != state + 1 or (choice < 0 <= state):
                raise ValueError
            state, choice, state_rewards = state + 1, -1, rewards
            for label in re.findall(r'"[^"]*"|\S+', match[4]):
                labels[label.strip('"')].append(state)
        except BadInput:
            raise
        except ValueError, ArithmeticError:
            raise BadInput(f"Line {line_number}: cannot read {line!r} here.") from None
    for noun, count in (("states", state + 1), ("choices", len(choices))):
        if (declared := "".join(sections.get(f"nr_{noun}", []))) not in ("", str(count)):
            raise BadInput(f"The file is incomplete: it declares {declared} {noun} and defines {count}.")
    lengths = np.diff([*(first for _, _, first, _ in choices), len(next_states)])
    if choice < 0 or not lengths.all():
        empty_state = state if choice < 0 else choices[lengths.argmin()][0]
        raise BadInput(
            f"The file is incomplete: state {empty_state} has no action, or one with no transition."
        )
    if max(next_states) > state:
        raise BadInput(
            f"The file is incomplete: it leads to state {max(next_states)}, and ends at state {state}."
        )
    transitions = np.column_stack([np.repeat([x[:2] for x in choices], lengths, axis=0), next_states])
    structures = {
        name: np.repeat([x[3][index] for x in choices], lengths) for index, name in enumerate(reward_names)
    }
    return ExplicitModel(state + 1, transitions, np.array(probabilities), structures, dict(labels))
