"""The `Constraint` interface: everything that depends on the kind of a limit."""

import enum
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from surefoot.core.errors import BadInput

type Range = tuple[float, float]

# Relative allowance for rounding in an episode's total: three costs of 0.1 do not exceed 0.3.
THRESHOLD_TOLERANCE = 1e-6


class IntervalMethod(enum.Enum):
    """The confidence interval that is valid for a constrained mean."""

    CLOPPER_PEARSON = enum.auto()  # each sample is 0 or 1
    BETTING = enum.auto()  # each sample has a known range
    CAPPED_BETTING = enum.auto()  # no range is known, so the mean of min(sample, cap) is bounded


def compute_limit_scales(limit_values: np.ndarray) -> np.ndarray:
    """Return the unit in which margins and violations of each limit are measured, |d|."""
    return np.abs(limit_values)


@dataclass(frozen=True)
class Constraint:
    """The constraint J <= d of a constrained MDP. Each kind of limit is a subclass in the registry.

    An episode of T steps with costs c_t has the statistic

        X = sum_t g^t c_t                  with g = `get_step_discount`, or
        X = 1[sum_t c_t > threshold]       if `is_indicator`,

    and J = E[X], or J = E[X] / E[T] if `is_per_step`. The methods derive their results from these three
    choices, so a subclass sets the class attributes and overrides only what differs.

    With `at_least` the constraint is J >= d. Learners, solvers and confidence bounds handle only its *upper
    form*, f(J) <= f(d), where f is `to_upper_form`. Arguments and results are in the user's form.

    Attributes:
        value: The limit d.
        above: The total that an episode must exceed, if `is_indicator`.
        bounds: The range of one sample of J, if it is known.
        at_least: The constraint is J >= d.
        kind: The name in `Limit(kind=...)`, on the command line and in stored files.
        description: J as a noun phrase, for error messages.
        unit_label: The unit of J, for tables and chart axes.
        is_indicator: X is 0 or 1.
        is_per_step: J is a long-run mean per step, a ratio of two expectations.
        is_discounted: X weights step t by g^t.
        needs_episodes: J is undefined if episodes never end.
        needs_fresh_starts: J is defined in a continuing task too, but only resets sample it.
    """

    value: float
    above: float = 0.0
    bounds: Range | None = None
    at_least: bool = False

    kind: ClassVar[str]
    description: ClassVar[str]
    unit_label: ClassVar[str]
    is_indicator: ClassVar[bool] = False
    is_per_step: ClassVar[bool] = False
    is_discounted: ClassVar[bool] = False
    needs_episodes: ClassVar[bool] = False
    needs_fresh_starts: ClassVar[bool] = False

    def validate(self) -> None:
        """Raise `BadInput` if the fields are not valid for this kind."""
        if self.above and not self.is_indicator:
            raise BadInput("`above` belongs to a limit of the kind 'probability' only.")
        if self.bounds and not self.bounds[0] < self.bounds[1]:
            raise BadInput(f"bounds={self.bounds} must be (lowest, highest), with the first smaller.")

    # Sign and scale

    @property
    def sign(self) -> float:
        """The constraint is sign * J <= sign * d. Multiply a step's cost, or a change of J, by it."""
        return -1.0 if self.at_least else 1.0

    def to_upper_form[V: (float, np.ndarray)](self, values: V) -> V:
        """Map values of X or J to the upper form: if `at_least`, to -X, or to 1 - X for an indicator.

        The complement keeps an indicator in {0, 1}, and makes the limit's scale that of the rare event.
        """
        return float(self.is_indicator) - values if self.at_least else values

    def from_upper_form[V: (float, np.ndarray)](self, values: V) -> V:
        """Invert `to_upper_form`, which is an involution."""
        return self.to_upper_form(values)

    def from_upper_interval(self, lower: float, upper: float) -> Range:
        """Map an interval of the upper form to the user's form."""
        return (self.from_upper_form(upper), self.from_upper_form(lower)) if self.at_least else (lower, upper)

    @property
    def upper_value(self) -> float:
        """The limit d in the upper form."""
        return self.to_upper_form(self.value)

    @property
    def upper_bounds(self) -> Range | None:
        """`bounds` in the upper form."""
        return self.bounds and self.from_upper_interval(*self.bounds)

    @property
    def scale(self) -> float:
        """The unit of relative margins and violations."""
        return float(compute_limit_scales(np.asarray(self.upper_value)))

    def compute_violation(self, estimate: float) -> float:
        """Return sign * (`estimate` - d), which is positive if `estimate` (user's form) violates it."""
        return self.sign * (estimate - self.value)

    # Episode statistic

    @property
    def is_episode_total(self) -> bool:
        """X is the plain sum of an episode's costs, and J its mean."""
        return not (self.is_indicator or self.is_per_step or self.is_discounted)

    @property
    def exceedance_threshold(self) -> float:
        """The total above which an indicator is 1."""
        return self.above + THRESHOLD_TOLERANCE * abs(self.above)

    def get_step_discount(self, discount: float) -> float:
        """Return g, given the run's `discount` for limits."""
        return discount if self.is_discounted else 1.0

    def get_steps_per_unit(self, mean_episode_length: float) -> float:
        """Return the factor that converts a mean over steps into the unit of J."""
        return 1.0 if self.is_per_step else mean_episode_length

    def compute_range(self, step_range: Range, max_length: int | None, discount: float) -> Range | None:
        """Return the range of one sample of J, or None if it is unknown or not needed.

        Args:
            step_range: The range of the cost at one step.
            max_length: The maximum length of an episode, if it is known.
            discount: The run's discount for limits.
        """
        if self.is_indicator:
            return None
        if self.is_per_step:
            return step_range
        total_weight: float | None = max_length
        if self.is_discounted:
            step_discount = self.get_step_discount(discount)
            total_weight = (1 - step_discount ** (max_length or math.inf)) / (1 - step_discount)
        if total_weight is None:
            return None
        low, high = step_range
        return min(low * total_weight, low), max(high * total_weight, high)

    # Evaluation

    def get_interval_method(self, max_length: int | None) -> IntervalMethod:
        """Return the valid confidence interval, where a sample has at most `max_length` steps."""
        if self.is_indicator:
            return IntervalMethod.CLOPPER_PEARSON
        # A range per step bounds an episode's total only if its length is bounded too.
        has_range = self.bounds and (max_length or not self.is_per_step)
        return IntervalMethod.BETTING if has_range else IntervalMethod.CAPPED_BETTING

    def get_worst_case(self, max_cost: float) -> float:
        """Return the sample of J that a failed episode counts as, given the cost's range top or cap."""
        return 1.0 if self.is_indicator else max_cost

    # Finite models. `criterion` is `FiniteCMDP.criterion`.

    def is_model_criterion(self, criterion: str) -> bool:
        """Return True if `solve` reads this limit as a bound on the model's own criterion."""
        return False

    def get_simulated_kind(self, criterion: str) -> str:
        """Return the kind that measures this limit on the episodes of the model's simulator."""
        return self.kind

    def has_exact_value(self, criterion: str) -> bool:
        """Return True if J on the model's simulator equals the result of exact policy evaluation."""
        return False

    # Text

    @property
    def prefix(self) -> str:
        """What precedes the value in messages, as in `>=0.95/step`."""
        return ">=" if self.at_least else ""

    @property
    def violating_side(self) -> str:
        """The side of the limit on which it is violated."""
        return "below" if self.at_least else "above"

    def __str__(self) -> str:
        return f"{self.prefix}{self.value:g}{self.suffix}"

    @property
    def suffix(self) -> str:
        """What follows the value on the command line, as in `0.1/step`."""
        return f"/{self.kind}"
