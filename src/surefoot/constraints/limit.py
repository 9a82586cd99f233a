"""Limits: which cost is bounded, in what sense, and by how much."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np

from surefoot.constraints.base import Constraint, Range
from surefoot.constraints.registry import get_constraint_class
from surefoot.core.errors import BadInput
from surefoot.core.validation import ValidatedConfig

MAX_LIMITS = 256


@dataclass(frozen=True)
class Limit(ValidatedConfig):
    """A bound on the expected value of a cost.

    Attributes:
        value: The bound.
        kind: What is bounded: the total per `"episode"`, the cost per `"step"`, the `"discounted"` sum
            from the start, or the `"probability"` that an episode's total exceeds `above`.
        cost: The name of the cost to read; by default, the limit's own name.
        above: The threshold of a limit on a probability.
        bounds: The declared range of the quantity that is averaged.
        at_least: The bound is from below.
    """

    value: float
    kind: str = "episode"
    _: KW_ONLY
    cost: str | None = None
    above: float = 0.0
    bounds: tuple[float, float] | None = None
    at_least: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.constraint.validate()

    def __str__(self) -> str:
        return str(self.constraint)

    @property
    def constraint(self) -> Constraint:
        """The behaviour that depends on `kind`. Code outside this package never tests `kind` itself."""
        return get_constraint_class(self.kind)(self.value, self.above, self.bounds, self.at_least)

    def has_same_kind(self, other: Limit) -> bool:
        """Return True if both limits have the same kind and the same direction."""
        return (self.kind, self.at_least) == (other.kind, other.at_least)


Limits = dict[str, Limit]
type Quantity = tuple[str | None, str, float, bool]


def get_quantity(limit: Limit) -> Quantity:
    """Return what `limit` bounds and in which direction, regardless of its value."""
    return limit.cost, limit.kind, limit.above, limit.at_least


def describe_limit(name: str, limit: Limit) -> str:
    """Return `str(limit)` at full precision, followed by the cost, threshold and range where they are set."""
    parts = [f"{limit.constraint.prefix}{limit.value:.12g}{limit.constraint.suffix}"]
    parts += [f"of {limit.cost}"] if limit.cost not in (None, name) else []
    parts += [f"above {limit.above:.12g}"] if limit.above else []
    parts += [f"in {limit.bounds[0]:.12g}..{limit.bounds[1]:.12g}"] if limit.bounds else []
    return " ".join(parts)


def get_limits_fingerprint(limits: Limits) -> str:
    """Fields at their defaults are omitted, so that a new field does not change stored fingerprints."""
    entries = [
        (
            name,
            [
                (field.name, getattr(limit, field.name))
                for field in dataclasses.fields(limit)
                if getattr(limit, field.name) != field.default
            ],
        )
        for name, limit in sorted(limits.items())
    ]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def normalize_limits(requested: Mapping[str, float | Limit]) -> Limits:
    """Validate a user's limits, and return each as a `Limit` that names its cost."""
    if not isinstance(requested, Mapping):
        raise BadInput(f"limits must map names to limits, as in {{'cost': 25}}, not {requested!r}.")
    if len(requested) > MAX_LIMITS:
        raise BadInput(f"{len(requested)} limits are more than the {MAX_LIMITS} that one run can take.")
    limits = {}
    for name, value in requested.items():
        if not isinstance(name, str) or not name:
            raise BadInput(f"A limit's name must be text, not {name!r}.")
        try:
            limit = value if isinstance(value, Limit) else Limit(value)
        except BadInput as error:
            raise BadInput(f"The limit {name!r}: {error}") from None
        limits[name] = dataclasses.replace(limit, cost=limit.cost or name)
    return limits


def apply_known_ranges(
    limits: Limits, step_ranges: Mapping[str, Range], max_length: int | None, discount: float
) -> Limits:
    """Fill in missing `bounds` from each cost's range at one step and the maximum episode length."""

    def fill_bounds(limit: Limit) -> Limit:
        if limit.bounds or limit.cost not in step_ranges:
            return limit
        bounds = limit.constraint.compute_range(step_ranges[str(limit.cost)], max_length, discount)
        return dataclasses.replace(limit, bounds=bounds) if bounds and bounds[0] < bounds[1] else limit

    return {name: fill_bounds(limit) for name, limit in limits.items()}


def to_discounted_limits(limits: Limits) -> Limits:
    """Return limits of the same values on the discounted sums, which a discounted model's limits bound."""
    return {name: dataclasses.replace(limit, kind="discounted") for name, limit in limits.items()}


def get_constraints(limits: Limits) -> list[Constraint]:
    return [limit.constraint for limit in limits.values()]


def get_cost_names(limits: Limits) -> tuple[str, ...]:
    """Return the name of the cost that each limit reads."""
    return tuple(limit.cost or name for name, limit in limits.items())


def parse_limit(text: str) -> tuple[str, Limit]:
    """Parse the command-line form: `heat=25`, `service>=0.95/step`, or with a range `heat=25:0..1000`."""
    name, _, definition = text.rpartition("=")
    at_least = name.endswith(">")
    name = name[:-1] if name.endswith((">", "<")) else name
    definition, _, range_text = definition.partition(":")
    value_text, _, kind = definition.partition("/")
    try:
        value = float(value_text)
    except ValueError:
        name = ""
    if not name.strip():
        raise BadInput(
            f"Cannot read the limit {text!r}. Write NAME=VALUE, as in heat=25 or heat=0.1/step, or "
            '"NAME>=VALUE" in quotes for a limit from below.'
        )
    bounds = parse_range(range_text) if range_text else None
    return name.strip(), Limit(value, kind.strip() or Limit.kind, bounds=bounds, at_least=at_least)


def choose_limit_name(cost: str, limit: Limit, existing: Limits) -> str:
    """Return an unused name for a limit on `cost`, such as `heat`, `heat/step` or `heat/min`."""
    direction = "min" if limit.at_least else "max"
    has_kind = any(other.cost == limit.cost and other.kind == limit.kind for other in existing.values())
    names = cost, f"{cost}/{direction if has_kind else limit.kind}", f"{cost}/{limit.kind}/{direction}"
    if name := next((name for name in names if name not in existing), None):
        return name
    raise BadInput(f"The limit {cost}{limit.constraint.prefix or '='}{limit.value:g} has no unused name.")


def parse_range(text: str) -> Range:
    try:
        low, high = map(float, text.split(".."))
    except ValueError:
        raise BadInput(f"Cannot read the range {text!r}. Write LOW..HIGH, as in 0..1000.") from None
    return low, high


def get_limit_values(limits: Limits) -> np.ndarray:
    """Return each limit in the upper form (see `Constraint`), with shape (limits,)."""
    return np.array([constraint.upper_value for constraint in get_constraints(limits)])


def get_signs(limits: Limits) -> np.ndarray:
    """Return the factor that maps each limit's cost at one step to the upper form, with shape (limits,)."""
    return np.array([constraint.sign for constraint in get_constraints(limits)])


def to_upper_form(limits: Limits, values: np.ndarray, first_column: int = 0) -> np.ndarray:
    """Return a copy of `values` with the limited quantities in the upper form.

    Args:
        limits: The limits.
        values: Its last axis has one entry per limit from `first_column` on. Other entries are unchanged.
        first_column: 1 if the return comes first.
    """
    result = np.array(values, np.float64)
    for column, constraint in enumerate(get_constraints(limits), start=first_column):
        result[..., column] = constraint.to_upper_form(result[..., column])
    return result


def from_upper_form(limits: Limits, values: np.ndarray, first_column: int = 0) -> np.ndarray:
    """Invert `to_upper_form`, which is an involution."""
    return to_upper_form(limits, values, first_column)


def get_exceedance_thresholds(limits: Limits) -> np.ndarray:
    """Return 0 for the reward and then each limit's `exceedance_threshold`, with shape (1 + limits,)."""
    return np.array([0.0, *(constraint.exceedance_threshold for constraint in get_constraints(limits))])
