"""The errors that Surefoot raises."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from surefoot.policies.base import Policy

#: The lowest `difflib` similarity ratio at which a name is suggested.
MIN_NAME_SIMILARITY = 0.5
#: An error message lists the valid names only if there are at most this many.
MAX_LISTED_CHOICES = 24


class SurefootError(Exception):
    """The base class of Surefoot's errors. If a run had started, `policy` is its last valid policy."""

    policy: Policy | None = None


class BadInput(SurefootError, ValueError):
    """A setting, limit, file or value from an environment cannot be used. The message names the cause."""


class RunFailed(SurefootError, RuntimeError):
    """The environment raised, a worker died or a file could not be written."""


class Infeasible(SurefootError):
    """No policy meets the limits. `least_costs` has each cost's minimum, ignoring the other limits."""

    def __init__(self, message: str, least_costs: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.least_costs = least_costs or {}


class Unbounded(BadInput):
    """A finite model has no finite optimum."""


def attach_policy(error: BaseException, policy: Policy) -> None:
    """Set `error.policy`. It is omitted when `error` is pickled, as a policy holds compiled functions."""
    attributes = vars(error)

    def reduce_without_policy(protocol: int) -> tuple[object, ...]:
        kept = {name: value for name, value in attributes.items() if name not in ("policy", "__reduce_ex__")}
        return *error.__reduce__()[:2], kept

    attributes.update(policy=policy, __reduce_ex__=reduce_without_policy)


def make_unknown_name_error(category: str, name: object, choices: Iterable[object]) -> BadInput:
    """Return the error for a `name` that is not among `choices`. `category` is a noun, such as "setting"."""
    return BadInput(f"Unknown {category} {name!r}. {format_name_suggestion(name, choices)}".rstrip())


def format_name_suggestion(name: object, choices: Iterable[object]) -> str:
    """Return sentences that give the choice nearest to `name` and list `choices`. Either can be omitted.

    An anagram of `name` takes precedence, as `difflib` scores transposed letters low in a short name.
    """
    names, text = [str(choice) for choice in choices], str(name)
    anagrams = [choice for choice in names if sorted(choice.lower()) == sorted(text.lower())]
    sentences = []
    if nearest := anagrams or difflib.get_close_matches(text, names, n=1, cutoff=MIN_NAME_SIMILARITY):
        sentences.append(f"Did you mean {nearest[0]!r}?")
    if 0 < len(names) <= MAX_LISTED_CHOICES:
        sentences.append(f"The choices are: {', '.join(names)}.")
    return " ".join(sentences)
