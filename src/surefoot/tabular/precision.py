"""The levels of arithmetic that a computation escalates through until its result can be verified."""

import contextlib
import decimal
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from surefoot.tabular.base import Real, RealArray, TabularModel

#: Up to this many states, LU factorisation is the fastest solver for any sparsity pattern.
MAX_DIRECT_SOLVE_STATES = 500
#: Decimal arithmetic is interpreted, at about a microsecond per operation, so it has a size limit.
MAX_DECIMAL_TRANSITIONS = 200_000
#: Up to this size it is cheap, and is also used to tighten a result that is already acceptable.
MAX_CHEAP_DECIMAL_TRANSITIONS = 3_000
DECIMAL_DIGITS = (60, 250, 1000)
FLOAT_EPSILON = float(np.finfo(float).eps)


class PrecisionError(ArithmeticError):
    """A computation failed at the current `Precision`. The message names the cause."""


@dataclass(frozen=True)
class Precision:
    """A number type and a class of algorithms.

    Attributes:
        digits: The significant digits of `Decimal`, or None for float64.
        is_direct: Whether linear systems are factorised, which is accurate in each component of the solution.
            Krylov methods are accurate only relative to the largest component.
        is_inexact: Whether policy iteration may evaluate policies inexactly.
    """

    digits: int | None = None
    is_direct: bool = False
    is_inexact: bool = False

    @functools.cached_property
    def epsilon(self) -> Real:
        """Twice the largest relative error of one operation."""
        return cast(Real, Decimal(f"1e{1 - self.digits}")) if self.digits else FLOAT_EPSILON

    def to_number(self, value: Real | Fraction) -> Real:
        if not self.digits:
            return float(value)
        if isinstance(value, Fraction):
            return cast(Real, Decimal(value.numerator) / value.denominator)
        return cast(Real, Decimal(value))

    def to_array(self, values: ArrayLike) -> RealArray:
        """Convert float64 `values` exactly."""
        array = np.asarray(values, float)
        return np.asarray(np.frompyfunc(Decimal, 1, 1)(array)) if self.digits else array

    def create_zeros(self, shape: int | tuple[int, ...]) -> RealArray:
        return np.full(shape, Decimal(0)) if self.digits else np.zeros(shape)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Set this thread's decimal context. Overflow is silent, as results are checked to be finite."""
        with decimal.localcontext(decimal.Context(self.digits)), np.errstate(all="ignore"):
            try:
                yield
            except decimal.DecimalException:
                raise PrecisionError("a linear system is singular to working precision") from None


ITERATIVE, DIRECT = Precision(), Precision(is_direct=True)
INEXACT = Precision(is_inexact=True)


def get_precisions(model: TabularModel) -> list[Precision]:
    """Return the precisions that suit the size of `model`, cheapest first."""
    precisions = [ITERATIVE, DIRECT] if model.states > MAX_DIRECT_SOLVE_STATES else [DIRECT]
    if _count_transitions(model) <= MAX_DECIMAL_TRANSITIONS:
        precisions += [Precision(digits, is_direct=True) for digits in DECIMAL_DIGITS]
    return precisions


def is_escalation_cheap(model: TabularModel) -> bool:
    return _count_transitions(model) <= MAX_CHEAP_DECIMAL_TRANSITIONS


def _count_transitions(model: TabularModel) -> int:
    return model.choice_transitions.nnz * (model.horizon or 1)
