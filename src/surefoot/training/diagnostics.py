"""The likely cause of a run's failure to meet its limits, from its learning curves."""

import numpy as np
from jaxtyping import Float

from surefoot.evaluation.certificate import Certificate
from surefoot.evaluation.explanations import is_underpowered
from surefoot.training.checkpoint_candidates import MetricsHistory

_CONFLICT_AGREEMENT = 0.3  # a lower median of the metric "agreement" indicates conflicting limits
_SMOOTHING_DIVISOR = 10  # the moving average spans 1/10 of the run
_MIN_TREND_UPDATES = 20  # a shorter curve counts as still decreasing
_TREND_Z_SCORE = 2
_MIN_TREND_FRACTION = 0.2  # of the remaining violation; a smaller decrease is a plateau
_MIN_GROUP_FRACTION = 0.1  # of the measurements; a rarer outcome is taken for noise


def diagnose_failure(
    certificate: Certificate, metrics: MetricsHistory, is_time_limited: bool = False
) -> str | None:
    """Return the likely reason why a run's policy is not shown to meet its limits, or None if it is."""
    if certificate.verdict != "violated":
        remedy = "time_limit" if is_time_limited else "evaluation_steps, or train for more steps"
        hint = f" Raise {remedy}." if is_underpowered(certificate) else ""
        return certificate.reason and certificate.reason + hint
    if certificate.deterministic and (evidence := _find_need_for_randomness(certificate, metrics)):
        return (
            f"Only a random policy seems able to meet the limits: {evidence}. Train without "
            "deterministic=True, or give the policy memory with history=."
        )
    exceeded = {
        name: cost
        for name, cost in certificate.column_costs.items()
        if cost.constraint.compute_violation(cost.mean) > 0
    }
    constraints = {name: cost.constraint for name, cost in exceeded.items()}
    curves = {  # these and `minima` are in the upper form
        name: constraint.to_upper_form(
            np.array([value for row in metrics if (value := row["costs"].get(name)) is not None])
        )
        for name, constraint in constraints.items()
    }
    minima = {
        name: min(_compute_smoothed_minimum(curves[name]), constraint.to_upper_form(exceeded[name].mean))
        for name, constraint in constraints.items()
    }
    summary = "; ".join(
        f"{name}: {'most' if constraint.at_least else 'least'} seen in training "
        f"{constraint.from_upper_form(minima[name]):.4g}"
        for name, constraint in constraints.items()
    )
    has_several_limits = len(certificate.column_costs) > 1
    agreements = [row["agreement"] for row in metrics[len(metrics) // 2 :] if "agreement" in row]
    if has_several_limits and agreements and np.median(agreements) < _CONFLICT_AGREEMENT:
        return f"The limits seem to conflict: lowering one cost raises another ({summary})."
    if any(_is_decreasing(curves[name], x.upper_value) for name, x in constraints.items()):
        return f"Too few steps: the cost had not settled ({summary}). Resume with more."
    if all(minima[name] <= x.upper_value for name, x in constraints.items()):
        if has_several_limits:
            return f"The limits may conflict: each was met at some time, but not all together ({summary})."
        return f"Too few steps: the limit was met for a while, but not held ({summary}). Resume with more."
    trend = "rising below" if all(x.at_least for x in constraints.values()) else "falling above"
    return f"A limit seems unreachable: the cost stopped {trend} it ({summary})."


def _find_need_for_randomness(certificate: Certificate, metrics: MetricsHistory) -> str | None:
    """Describe how a random policy met the limits late in training, if no deterministic one did.

    That is the sampling policy, or a random choice between deterministic policies: the costs of such a choice
    are a convex combination of theirs.
    """
    rows, costs = metrics[len(metrics) // 2 :], certificate.column_costs

    def get_violations(key: str, rows: MetricsHistory) -> Float[np.ndarray, "updates L"]:
        values = [[row.get(key, {}).get(name) for name in costs] for row in rows]
        violations = [
            [cost.constraint.compute_violation(x) for cost, x in zip(costs.values(), row, strict=True)]
            for row in values
            if None not in row
        ]
        return np.reshape(violations, (-1, len(costs)))

    measured, sampled = get_violations("costs", rows), get_violations("sampling_costs", rows)
    if not len(measured) or (measured <= 0).all(axis=1).mean() >= _MIN_GROUP_FRACTION:
        return None
    if len(sampled) and (sampled.mean(axis=0) <= 0).all():
        return "in training the policy met them with its action noise, and not without"
    _, groups, sizes = np.unique(measured > 0, axis=0, return_inverse=True, return_counts=True)
    means = [
        measured[groups == x].mean(axis=0)
        for x in np.flatnonzero(sizes >= _MIN_GROUP_FRACTION * len(measured))
    ]
    if len(means) < 2:
        return None
    ones = np.ones(len(means))
    from scipy.optimize import linprog  # slow to import

    if linprog(ones, A_ub=np.transpose(means), b_ub=np.zeros(len(costs)), A_eq=[ones], b_eq=[1]).success:
        return (
            "each deterministic policy in training broke one of them, and a mixture of those would break none"
        )
    return None


def _compute_smoothed_minimum(curve: Float[np.ndarray, " updates"]) -> float:
    """Return the minimum of a moving average, as the minimum of single batches is mostly noise."""
    if not len(curve):
        return np.inf
    window = max(len(curve) // _SMOOTHING_DIVISOR, 1)
    return float(np.convolve(curve, np.full(window, 1 / window), "valid").min())


def _is_decreasing(curve: Float[np.ndarray, " updates"], limit: float) -> bool:
    """Compare the middle fifth of `curve` with the last, as updates shrink towards the end of any run."""
    if len(curve) < _MIN_TREND_UPDATES:
        return True
    middle, late = curve[2 * len(curve) // 5 : 3 * len(curve) // 5], curve[4 * len(curve) // 5 :]
    standard_error = np.sqrt((middle.var() + late.var()) / len(late))
    threshold = max(_TREND_Z_SCORE * standard_error, _MIN_TREND_FRACTION * (late.mean() - limit))
    return bool(middle.mean() - late.mean() > threshold)
