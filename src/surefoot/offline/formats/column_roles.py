"""Which columns of a log file hold the observations, actions, reward, costs, episodes and probabilities."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.core.errors import BadInput, format_name_suggestion

#: The column names that `Dataset.save` writes. Observations and actions are numbered: `action_0`.
OBSERVATION, ACTION, REWARD, EPISODE, PROBABILITY = (
    "observation",
    "action",
    "reward",
    "episode",
    "probability",
)
COST_PREFIX = "cost:"


class ColumnRoles(NamedTuple):
    """The arguments of `Dataset.read` that name columns. None selects the default."""

    observations: tuple[str, ...] | None
    actions: tuple[str, ...] | None
    reward: str | None
    costs: tuple[str, ...] | None
    episode: str | None
    probability: str | None
    step: str | None

    @staticmethod
    def create(*values: object) -> ColumnRoles:
        """Validate one value for each field."""
        fields: list = []
        for role, value in zip(ColumnRoles._fields, values, strict=True):
            is_list = role in ("observations", "actions", "costs")
            if value is None or (isinstance(value, str) and not is_list):
                fields.append(value)
                continue
            names = (value,) if isinstance(value, str) or not hasattr(value, "__iter__") else tuple(value)
            if not (is_list and all(isinstance(x, str) for x in names) and (names or role == "costs")):
                raise BadInput(f"{role}={value!r} must be {'column names' if is_list else 'a column name'}.")
            fields.append(names)
        return ColumnRoles(*fields)

    def count_matches(self, header: Sequence[str]) -> int:
        """Return how many of the requested columns `header` has, which identifies a file's header row."""
        requested = [*(self.observations or ()), *(self.actions or ()), *(self.costs or ())]
        requested += [self.reward or REWARD, self.episode or EPISODE, self.probability or PROBABILITY]
        return len({*map(normalize_name, requested)} & {*map(normalize_name, header)} - {""})

    def resolve(self, header: Sequence[str]) -> ColumnIndices:
        """Return the index in `header` of each column, or raise `BadInput` if one is missing or repeated."""
        by_name, by_key = defaultdict(list), defaultdict(list)
        for index, name in enumerate(header):
            by_name[name.strip()].append(index)
            by_key[normalize_name(name)].append(index)

        def find_numbered(role: str, stem: str) -> list[str]:
            if names := [name for name in header if re.fullmatch(rf"{stem}(_\d+)?", name.strip(), re.I)]:
                return sorted(names, key=lambda name: int(name.partition("_")[2] or 0))
            raise BadInput(f"Name the columns of the {role} with {role}=. The file has: {', '.join(header)}.")

        def find_column(role: str, name: str) -> int:
            if not (matches := by_name.get(name) or by_key.get(normalize_name(name))):
                suggestion = format_name_suggestion(name, filter(None, header))
                raise BadInput(f"There is no column {name!r} for {role}=. {suggestion}".rstrip())
            if len(matches) > 1:
                raise BadInput(f"Columns {matches[0] + 1} and {matches[1] + 1} are both named {name!r}.")
            return matches[0]

        saved_costs = {x.removeprefix(COST_PREFIX): x for x in header if x.startswith(COST_PREFIX)}
        cost_names = saved_costs if self.costs is None else self.costs
        has_probability = self.probability or PROBABILITY in by_key
        observations = self.observations or find_numbered("observations", OBSERVATION)
        return ColumnIndices(
            observations=[find_column("observations", name) for name in observations],
            actions=[find_column("actions", x) for x in self.actions or find_numbered("actions", ACTION)],
            reward=find_column("reward", self.reward or REWARD),
            costs={name: find_column("costs", saved_costs.get(name, name)) for name in cost_names},
            episode=find_column("episode", EPISODE if self.episode is None else self.episode),
            probability=find_column("probability", self.probability or PROBABILITY)
            if has_probability
            else None,
            step=find_column("step", self.step) if self.step else None,
        )


class ColumnIndices(NamedTuple):
    """`ColumnRoles` as indices into a file's header."""

    observations: list[int]
    actions: list[int]
    reward: int
    costs: dict[str, int]
    episode: int
    probability: int | None
    step: int | None

    @property
    def signals(self) -> list[int]:
        """The columns that must hold numbers, and cannot hold labels."""
        return [self.reward, *self.costs.values(), *([] if self.probability is None else [self.probability])]

    @property
    def values(self) -> list[int]:
        """Every column that is used, except one that only holds the episode ids."""
        steps = [] if self.step is None else [self.step]
        return list(dict.fromkeys([*self.observations, *self.actions, *self.signals, *steps]))


def normalize_name(name: str) -> str:
    """Return `name` without differences of case, Unicode form, spacing, hyphens and underscores."""
    text = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"(?<=\w)-(?=\w)|[\s_\ufeff\u200b]", "", text)
