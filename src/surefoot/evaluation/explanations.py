"""The text fields of a certificate: its method, its scope and the reason for its verdict."""

from collections.abc import Mapping

from surefoot.evaluation.certificate import Certificate, CostBounds
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.statistics.power_analysis import MIN_SAMPLES


def describe_method(data: EvaluationData, return_method: str, cost_methods: Mapping[str, str]) -> str:
    parts = [f"{data.sample_count} fresh {data.sample_unit}", f"return: {return_method}"]
    return "; ".join(parts + [f"limit on {name}: {method}" for name, method in cost_methods.items()])


def describe_scope(data: EvaluationData) -> str | None:
    """Return the episodes to which the certificate applies, if they are a sequence and not independent."""
    if not data.requirements.is_sequence:
        return None
    if period := data.requirements.period:
        return f"the environment's cycle of {period:,} {data.sample_unit}"
    return f"{data.sample_count:,} consecutive {data.sample_unit} of the environment's sequence"


def explain_violation(costs: Mapping[str, CostBounds]) -> str | None:
    violated = ((name, cost) for name, cost in costs.items() if cost.verdict == "violated")
    return next((f"{name} is {cost.constraint.violating_side} its limit." for name, cost in violated), None)


def explain_verdict(certificate: Certificate, withholding_reasons: Mapping[str, str]) -> str | None:
    """Return the reason for a verdict other than "met". `withholding_reasons` is by limit name."""
    if certificate.verdict == "violated":
        return explain_violation(certificate.costs)
    if (name := _find_undecided_limit(certificate)) is None:
        return None
    if name in withholding_reasons:
        return withholding_reasons[name]
    cost = certificate.costs[name]
    if _is_at_extreme_limit(cost):
        remedy = "a slightly lower limit" if cost.at_least else "a small positive limit"
        return f"Sampling cannot prove that {name} is exactly {cost.limit:g}. Give it {remedy}."
    if cost.pessimistic_bound is None:
        needs_length = cost.constraint.is_per_step and not certificate.step_range
        length = ", and the longest episode with max_episode_steps" if needs_length else ""
        return f"No {name} was ever seen, so its size is unknown. Declare its range with bounds={length}."
    side = "within" if cost.constraint.compute_violation(cost.mean) <= 0 else cost.constraint.violating_side
    unit = "resets" if certificate.step_range else "episodes"
    reason = f"Too few {unit}: {name} is {side} its limit on average, but they cannot show it."
    if failed_count := certificate.failed_episodes:
        reason += f" The environment failed in {failed_count:,} of them, which count as the worst case."
    return reason


def is_underpowered(certificate: Certificate) -> bool:
    """Return True if the limit that `explain_verdict` names is undecided for lack of samples."""
    if certificate.scenarios and certificate.verdict == "undecided":
        return is_underpowered(next(x for x in certificate.scenarios.values() if x.verdict == "undecided"))
    if certificate.verdict != "undecided" or (name := _find_undecided_limit(certificate)) is None:
        return False
    cost = certificate.costs[name]
    if cost.pessimistic_bound is None:
        return False
    if cost.is_bound_within_limit:
        return 0 < certificate.resets < MIN_SAMPLES
    return not _is_at_extreme_limit(cost)


def _is_at_extreme_limit(cost: CostBounds) -> bool:
    """Return True if the mean equals a limit that allows no violating sample, such as a cost of 0."""
    return cost.mean == cost.limit and (cost.limit == 0 or (cost.at_least and cost.limit == 1))


def _find_undecided_limit(certificate: Certificate) -> str | None:
    return next((name for name, cost in certificate.costs.items() if cost.verdict == "undecided"), None)
