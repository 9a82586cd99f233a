"""A constrained problem in the solvers' form, and the tolerances by which its solutions are judged."""

import functools
from dataclasses import dataclass

import numpy as np

from surefoot.constraints.limit import Limits, get_cost_names, get_limit_values, get_signs
from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.tabular.base import ChoiceMask, ChoiceSignals, FloatArray, IndexArray, LimitVector
from surefoot.tabular.model import FiniteCMDP

#: A cost may exceed its limit by this fraction of the limit.
FEASIBILITY_TOLERANCE = 1e-9
#: The target gap is the smaller of an absolute and a relative one, but at least the minimum relative one.
TARGET_ABSOLUTE_GAP = 1e-6
TARGET_RELATIVE_GAP = 1e-8
MIN_RELATIVE_GAP = 1e-10
#: No solution with a larger relative gap is returned.
MAX_RELATIVE_GAP = 1e-6


@dataclass(frozen=True)
class Problem:
    """Maximise the expectation of `signals[0]` subject to upper bounds on those of the other signals.

    Attributes:
        model: Supplies the transitions, the criterion and the start.
        signals: The objective, then the cost of each limit.
        limits: The upper bounds.
        idle: Under the total criterion, the choices that a policy may repeat for ever.
    """

    model: FiniteCMDP
    signals: ChoiceSignals
    limits: LimitVector
    idle: ChoiceMask

    @classmethod
    def from_limits(cls, model: FiniteCMDP, limits: Limits) -> Problem:
        rows, signs = get_signal_rows(model, limits)
        signals = model.choice_signals[rows] if limits else model.choice_signals[:1]
        if min(signs) < 0:
            signals = signals * signs[:, None]
        return cls(model, signals, get_limit_values(limits), idle=(signals == 0).all(axis=0))

    @functools.cached_property
    def tolerances(self) -> LimitVector:
        return get_feasibility_tolerances(self.signals[1:], self.limits)

    @functools.cached_property
    def reward_unit(self) -> float:
        """The scale of a value that is 0 or cancels to about 0."""
        return get_unit(self.signals[0])

    def get_target_gap(self, value: float) -> float:
        if (scale := abs(value)) < MAX_RELATIVE_GAP:  # otherwise `reward_unit` ≤ 1 need not be computed
            scale = max(scale, MAX_RELATIVE_GAP * self.reward_unit)
        return max(min(TARGET_ABSOLUTE_GAP, TARGET_RELATIVE_GAP * scale), MIN_RELATIVE_GAP * scale)

    def get_max_gap(self, value: float) -> float:
        return MAX_RELATIVE_GAP * max(abs(value), self.reward_unit)


def get_signal_rows(model: FiniteCMDP, limits: Limits) -> tuple[IndexArray, FloatArray]:
    """Return the model's signal and its sign in a `Problem`, for the objective and then for each limit."""
    cost_names = get_cost_names(limits)
    for (name, limit), cost_name in zip(limits.items(), cost_names, strict=True):
        if cost_name not in model.cost_names:
            raise make_unknown_name_error("cost", cost_name, model.cost_names)
        if not limit.constraint.is_model_criterion(model.criterion):
            raise BadInput(
                f"The limit {name!r} must be a bare number, which bounds the model's own criterion."
            )
    rows = np.array([0, *(1 + model.cost_names.index(name) for name in cost_names)])
    return rows, np.array([-1.0 if model.minimise else 1.0, *get_signs(limits)])


def get_feasibility_tolerances(costs: FloatArray, limits: LimitVector) -> LimitVector:
    """Return the amount by which each cost may exceed its limit, whatever the size of the cost's entries.

    A limit of 0 has no tolerance, unless its cost has both signs, whose cancellation is subject to rounding.
    """
    scales = [
        abs(limit) or get_unit(cost) * (cost.min() < 0) for cost, limit in zip(costs, limits, strict=True)
    ]
    return FEASIBILITY_TOLERANCE * np.array(scales, float)


def get_unit(signal: FloatArray) -> float:
    """Return the smallest nonzero magnitude in `signal`, but at most 1."""
    return float(np.abs(signal).min(initial=1, where=signal != 0))
