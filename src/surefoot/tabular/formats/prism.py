"""The explicit files of PRISM and Storm: .tra with its companion files, and PRISM's single file, .pexp."""

import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.core.validation import SUM_TOLERANCE
from surefoot.tabular.base import FloatArray, IndexArray
from surefoot.tabular.formats.explicit_model import (
    ExplicitModel,
    Lines,
    TransitionIndices,
    parse_indexed_values,
    validate_model_type,
)
from surefoot.tabular.formats.text_file import read_text, strip_gzip_suffix

#: The first line of each section of a .pexp file. The name of a reward structure precedes its title.
SECTION_START = re.compile(
    r"^(?:# *Reward structure.*\n\s*)?"
    r"# *(Transitions|States|Observations|Labels|State rewards|Transition rewards)\b",
    re.MULTILINE,
)
#: What may follow the stem of a .tra file in the stem of its reward files: PRISM's index, or a name.
REWARD_FILE_SUFFIXES = {".srew": r"\d*|\..+", ".trew": r"\d*|\..+", ".rew": r"\d*|[._-].+"}


class _Transitions(NamedTuple):
    state_count: int
    indices: TransitionIndices
    probabilities: FloatArray
    has_choices: bool


def read_tra(path: Path) -> ExplicitModel:
    """Read a transition file, with the label file and the reward files that belong to it."""
    transitions, labels = _parse_transitions(read_text(path)), {}
    structures: dict[str, FloatArray] = {}
    for companion, suffix, extension in _find_companion_files(path):
        try:
            text = read_text(companion)
            if extension == ".lab":
                labels = _parse_labels(text)
                continue
            kind: Literal["state", "transition", "storm"] = (
                "storm" if extension == ".rew" else "state" if extension == ".srew" else "transition"
            )
            name = _find_reward_name(text) or suffix.lstrip("._-") or "reward"
            structures[name] = structures.get(name, 0) + _parse_rewards(_split_lines(text), kind, transitions)
        except BadInput as error:
            raise BadInput(f"{companion.name}: {error}") from None
    return ExplicitModel(*transitions[:3], structures, labels)


def read_pexp(path: Path) -> ExplicitModel:
    """Read the concatenation of PRISM's explicit files, each below a comment with its title."""
    text = read_text(path)
    starts = [*SECTION_START.finditer(text)]
    if not starts or starts[0][1] != "Transitions":
        raise BadInput("Expected a first section with the title `# Transitions`.")
    ends = [*(match.start() for match in starts[1:]), len(text)]
    transitions, labels = _parse_transitions(text[: ends[0]]), {}
    structures: dict[str, FloatArray] = {}
    section_counts = {"State rewards": 0, "Transition rewards": 0}
    for match, end in zip(starts, ends, strict=True):
        section = text[match.start() : end]
        if match[1] == "Labels":
            labels = _parse_labels(section)
        elif match[1] in section_counts:
            section_counts[match[1]] += 1
            lines = _split_lines(section, first_line=text.count("\n", 0, match.start()) + 1)
            rewards = _parse_rewards(
                lines, "state" if match[1] == "State rewards" else "transition", transitions
            )
            name = _find_reward_name(section) or str(section_counts[match[1]])
            structures[name] = structures.get(name, 0) + rewards
    if list(structures) == ["1"]:
        structures = {"reward": structures["1"]}
    return ExplicitModel(*transitions[:3], structures, labels)


def _find_companion_files(path: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield each file of the model, with what its stem adds to that of `path`, and its extension.

    A file belongs to the .tra file with the longest stem that its name fits. One that exists both plain and
    compressed is yielded once, in the form of `path` if possible.
    """
    stem, is_compressed = strip_gzip_suffix(path).stem, strip_gzip_suffix(path) != path
    paths = sorted(path.parent.glob(glob.escape(stem) + "*"), reverse=not is_compressed)
    files = {strip_gzip_suffix(other): other for other in paths}
    longer_stems = [
        name.stem for name in files if name.suffix.lower() == ".tra" and len(name.stem) > len(stem)
    ]
    for name, file in sorted(files.items()):
        extension, suffix = name.suffix.lower(), name.stem.removeprefix(stem)
        pattern = "" if extension == ".lab" else REWARD_FILE_SUFFIXES.get(extension)
        if (
            pattern is not None
            and re.fullmatch(pattern, suffix)
            and not any(re.fullmatch(f"{re.escape(other)}(?:{pattern})", name.stem) for other in longer_stems)
        ):
            yield file, suffix, extension


def _split_lines(text: str, first_line: int = 1) -> Lines:
    """Return the lines that are neither blank nor a comment."""
    texts = text.split("\n")
    is_data = [line.lstrip()[:1] not in "#" for line in texts]  # the empty string is in any string
    return Lines(first_line + np.flatnonzero(is_data), [*itertools.compress(texts, is_data)])


def _parse_transitions(text: str) -> _Transitions:
    """Parse the transitions below PRISM's counts or Storm's model type."""
    if title := re.match(r"\s*# *Transitions \((.+)\)", text):
        validate_model_type(title[1])
    lines = _split_lines(text)
    header = " ".join(lines.texts[0].split()).lower() if lines.texts else ""
    if re.fullmatch(r"ctmc|ctmdp|ma|pomdp|\d+( \d+){3}", header):
        validate_model_type(header if header.isalpha() else "POMDP")
    if not re.fullmatch(r"mdp|dtmc|\d{1,18}( \d{1,18}){1,2}", header) or len(lines.texts) < 2:
        raise BadInput("Expected a first line of `mdp`, `dtmc` or PRISM's counts, and then transitions.")
    has_choices = header == "mdp" or header.count(" ") == 2
    lines = lines.drop_first()
    is_row_form = any(":" in token for token in lines.texts[0].split()[1:2])
    indices, probabilities = _parse_transition_values(
        _expand_rows(lines, has_choices) if is_row_form else lines, has_choices
    )
    state_count = int(indices[:, [0, 2]].max()) + 1
    pairs = _group_rows(indices[:, :2])
    sums = np.bincount(pairs, probabilities)
    if not header.isalpha():
        declared_states, *declared = map(int, header.split())
        counts = [len(sums), len(indices)][-len(declared) :]
        if declared != counts or state_count > declared_states:
            raise BadInput(
                f"The first line declares {header} ({'states, choices' if has_choices else 'states'} and "
                f"transitions), but there are {' '.join(map(str, [state_count, *counts]))}."
            )
        state_count = declared_states
    if max(state_count, indices[:, 1].max()) > 2 * len(indices):
        raise BadInput(
            f"The file has {len(indices):,} transitions, too few for its {state_count:,} states or choices."
        )
    if not has_choices and len(invalid := np.flatnonzero(np.abs(sums[pairs] - 1) > SUM_TOLERANCE)):
        raise BadInput(
            f"The probabilities of state {indices[invalid[0], 0]} sum to {sums[pairs[invalid[0]]]:.8g}, "
            "not 1. If they are rates, the model is a CTMC, which is not supported."
        )
    if (
        not header.isalpha()
    ):  # as in PRISM, a deadlock gets a self-loop; the counts show that nothing is missing
        deadlocks = np.setdiff1d(np.arange(state_count), indices[:, 0])
        indices = np.vstack([indices, deadlocks[:, None] * [1, 0, 1]])
        probabilities = np.append(probabilities, np.ones(len(deadlocks)))
    return _Transitions(state_count, indices, probabilities, has_choices)


def _expand_rows(lines: Lines, has_choices: bool) -> Lines:
    """Convert PRISM's row form, with one line `state probability:successor ...` for each choice."""
    numbers, texts, previous_state, choice = list[int](), list[str](), "", 0
    for line_number, (state, *entries) in zip(lines.numbers, map(str.split, lines.texts), strict=True):
        previous_state, choice = state, choice + 1 if state == previous_state else 0
        prefix = [state, str(choice)] if has_choices else [state]
        texts += [" ".join(prefix + entry.split(":")[::-1]) for entry in entries if ":" in entry]
        numbers += [line_number] * (len(texts) - len(numbers))
    return Lines(numbers, texts)


def _parse_transition_values(lines: Lines, has_choices: bool) -> tuple[TransitionIndices, FloatArray]:
    indices, values = parse_indexed_values(lines, index_count=3 if has_choices else 2)
    return indices if has_choices else np.insert(indices, 1, 0, axis=1), values


def _find_reward_name(text: str) -> str | None:
    match = re.search(r'^# *Reward structure:? *"(.+)"', text, re.MULTILINE)
    return match[1] if match else None


def _parse_rewards(
    lines: Lines, kind: Literal["state", "transition", "storm"], transitions: _Transitions
) -> FloatArray:
    """Return the reward of each transition. PRISM's files begin with counts, and Storm's show their kind."""
    if kind == "storm":
        kind = "state" if not lines.texts or len(lines.texts[0].split()) == 2 else "transition"
    else:
        counts, lines = lines.texts[0].split() if lines.texts else ["no"], lines.drop_first()
        if (counts[0], counts[-1]) != (str(transitions.state_count), str(len(lines.texts))):
            raise BadInput(
                f"The rewards declare {counts[0]} states and {counts[-1]} entries, but the model has "
                f"{transitions.state_count} states and {len(lines.texts)} entries follow."
            )
    if kind == "state":
        keys, values = parse_indexed_values(lines, index_count=1)
        states = np.arange(transitions.state_count)[:, None]
        return _match_rewards(states, keys, values, lines, "state")[transitions.indices[:, 0]]
    keys, values = _parse_transition_values(lines, transitions.has_choices)
    return _match_rewards(transitions.indices, keys, values, lines, "transition")


def _match_rewards(
    targets: IndexArray, keys: IndexArray, values: FloatArray, lines: Lines, noun: str
) -> FloatArray:
    """Return the value whose key equals each row of `targets`, or 0.

    The repeats of a target take the repeats of its key in order, and any further ones take the last.
    """
    groups = _group_rows(np.vstack([targets, keys]))
    target_groups, key_groups = groups[: len(targets)], groups[len(targets) :]
    target_counts, key_counts = (
        np.bincount(x, minlength=groups.max() + 1) for x in (target_groups, key_groups)
    )
    if len(invalid := np.flatnonzero((key_counts > target_counts)[key_groups])):
        problem = (
            f"the {noun} is listed twice"
            if target_counts[key_groups[invalid[-1]]]
            else f"the model has no such {noun}"
        )
        raise BadInput(f"Line {lines.numbers[invalid[-1]]}: {problem}.")
    positions = np.empty(len(targets), np.int64)
    positions[np.argsort(target_groups, kind="stable")] = np.arange(len(targets))
    repeats, counts = (
        positions - (np.cumsum(target_counts) - target_counts)[target_groups],
        key_counts[target_groups],
    )
    sources = (np.cumsum(key_counts) - key_counts)[target_groups] + np.minimum(repeats, counts - 1)
    return np.append(values[np.argsort(key_groups, kind="stable")], 0)[np.where(counts > 0, sources, -1)]


def _group_rows(rows: IndexArray) -> IndexArray:
    """Number the distinct rows in sorted order. `np.unique(axis=0)` does the same, but much more slowly."""
    order, groups = np.lexsort(rows.T[::-1]), np.zeros(len(rows), np.int64)
    groups[order[1:]] = np.diff(rows[order], axis=0).any(axis=1).cumsum()
    return groups


def _parse_labels(text: str) -> dict[str, list[int]]:
    """Parse a .lab file. PRISM refers to labels by the ids in its first line, and Storm by name."""
    name_by_id = dict(re.findall(r'(\d+)="([^"]*)"', text))
    declared = re.search(r"#DECLARATION(.*?)#END", text, re.DOTALL)
    labels: dict[str, list[int]] = {
        name: [] for name in (declared[1].split() if declared else name_by_id.values())
    }
    if not labels:
        raise BadInput("Expected a declaration of the labels.")
    for state, state_labels in re.findall(r"^[ \t]*(\d{1,18})(?::|[ \t])(.*)$", text, re.MULTILINE):
        for label in state_labels.split():
            if (name := name_by_id.get(label, label)) not in labels:
                raise BadInput(f"State {state} has the label {label!r}, which is not declared.")
            labels[name].append(int(state))
    return labels
