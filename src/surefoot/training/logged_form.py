"""Converts an update's metrics from the learner's upper form (see `Constraint`) to the user's form."""

from surefoot.algorithms.base import Metrics
from surefoot.constraints.limit import Limits

_LEVEL_KEYS = ("costs", "aims")  # values of a limited quantity
_SIGNED_KEYS = ("total_costs", "cost_surrogates", "margins")  # sums of a cost, and changes of the quantity


def to_logged_metrics(metrics: Metrics, limits: Limits) -> Metrics:
    """Return `metrics` with the entries of limits from below in the user's form.

    Errors, multipliers and prices are magnitudes, and `share_above` counts violations, so they are unchanged.
    """
    constraints = {name: limit.constraint for name, limit in limits.items() if limit.at_least}

    def convert_value(key: str, name: str, value: float | None) -> float | None:
        if value is None or name not in constraints:
            return value
        return constraints[name].from_upper_form(value) if key in _LEVEL_KEYS else 0.0 - value

    return metrics | {
        key: {name: convert_value(key, name, value) for name, value in values.items()}
        for key in (*_LEVEL_KEYS, *_SIGNED_KEYS)
        if isinstance(values := metrics.get(key), dict)
    }
