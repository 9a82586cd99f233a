"""Names in CSV files: their escaping, and the detection of a misspelt state."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from surefoot.core.text import normalize_name
from surefoot.tabular.base import IndexArray

#: As in a spreadsheet, this prefix marks a cell as literal text.
LITERAL_PREFIX = "'"
#: Names that need the prefix: the empty one, formulas (CSV injection), comments, and numbers with padding.
NEEDS_PREFIX = re.compile(r"$|[=+@'#]|-(?![1-9]\d*$)|0\d+$|\d+[.,]0+$")
#: A word of 3 to 40 letters can be a misspelling of another.
WORD = re.compile(r"([^\W\d_]{3,40})")


def escape_name(name: str, *, is_forced: bool = False) -> str:
    name = normalize_name(name)
    return LITERAL_PREFIX + name if is_forced or NEEDS_PREFIX.match(name) else name


def is_literal(cell: str) -> bool:
    return cell.lstrip().startswith(LITERAL_PREFIX)


def unescape_name(cell: str) -> str:
    """Normalise the spacing and the Unicode form, and invert `escape_name`."""
    return normalize_name(cell).removeprefix(LITERAL_PREFIX).lstrip()


def find_misspelt_states(
    names: Sequence[str], states: IndexArray, actions: IndexArray, next_states: IndexArray
) -> dict[int, int]:
    """Map each state that is probably a misspelling to the intended state, given the transitions.

    Nothing leads to such a state. Its name has a word that is in no successor's name, and one edit of that
    word gives the name of a successor that has none of its actions.
    """
    has_predecessor = np.bincount(next_states, minlength=len(names)) > 0
    if has_predecessor.all():
        return {}
    successors = {names[state].casefold(): state for state in np.flatnonzero(has_predecessor).tolist()}
    words, matches = set(WORD.findall(" ".join(successors))), {}
    words_by_key: dict[str, list[str]] = {}
    for word in words:
        for key in _get_deletions(word):
            words_by_key.setdefault(key, []).append(word)
    for state in np.flatnonzero(~has_predecessor).tolist():
        parts = WORD.split(names[state].casefold())
        for index, word in list(enumerate(parts))[1::2]:
            near_words = (
                ()
                if word in words
                else (x for key in _get_deletions(word) for x in words_by_key.get(key, ()))
            )
            for near_word in (other for other in near_words if _is_one_edit_apart(word, other)):
                match = successors.get("".join([*parts[:index], near_word, *parts[index + 1 :]]))
                if (
                    match is not None
                    and not np.isin(actions[states == state], actions[states == match]).any()
                ):
                    matches[state] = match
    return matches


def _get_deletions(word: str) -> list[str]:
    return [word[:index] + word[index + 1 :] for index in range(len(word) + 1)]


def _is_one_edit_apart(first: str, second: str) -> bool:
    """Return whether the words differ by an insertion, a deletion, a substitution or a transposition."""
    for _ in range(2):
        length = len([*itertools.takewhile(bool, map(str.__eq__, first, second, strict=False))])
        first, second = first[length:][::-1], second[length:][::-1]
    return max(len(first), len(second)) <= 1 or (len(first) == 2 and first == second[::-1])
