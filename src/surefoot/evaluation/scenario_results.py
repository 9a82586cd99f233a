"""Joint results from the separate evaluations of several scenarios.

Each of S scenarios must have been evaluated with 1/S of alpha. By the union bound, all their confidence
bounds then hold together at the stated confidence.
"""

import dataclasses
import hashlib
import statistics
from collections.abc import Mapping, Sequence

from surefoot.core.errors import BadInput
from surefoot.evaluation.certificate import Bounds, Certificate, Comparison, CostBounds, combine_verdicts

_SEVERITY = ("met", "undecided", "violated")
_SHARED_FINGERPRINTS = ("limits", "policy")


def combine_certificates(certificates: Mapping[str, Certificate]) -> Certificate:
    """Return the joint certificate: each limit's worst scenario, and the mean of the scenarios' returns."""
    first, parts = next(iter(certificates.values())), list(certificates.values())
    if len({part.return_unit for part in parts}) > 1:
        raise BadInput(
            "Episodes end in only some scenarios, so the returns have no common unit. Set max_episode_steps."
        )
    costs = {name: _select_worst_cost(certificates, name) for name in first.costs}
    worst_name, worst = max(certificates.items(), key=lambda item: _SEVERITY.index(item[1].verdict))
    methods = {name: part.method for name, part in certificates.items()}
    return dataclasses.replace(
        first,
        verdict=combine_verdicts(costs),
        episodes=sum(part.episodes for part in parts),
        steps=sum(part.steps for part in parts),
        method=first.method
        if len(set(methods.values())) == 1
        else ". ".join(f"{name}: {method}" for name, method in methods.items()),
        return_=_average_bounds([part.return_ for part in parts]),
        costs=costs,
        reason=worst.reason and f"In the scenario {worst_name!r}: {worst.reason}",
        fingerprints=merge_fingerprints({name: part.fingerprints for name, part in certificates.items()}),
        failed_episodes=sum(part.failed_episodes for part in parts),
        resets=sum(part.resets for part in parts),
        scenarios=dict(certificates),
        traces=None,
    )


def combine_comparisons(
    comparisons: Mapping[str, Comparison], certificates: Sequence[Certificate] = ()
) -> Comparison:
    """Return the joint comparison, whose differences are the means of the scenarios' differences.

    `certificates` are the two policies' joint certificates, if they exist already.
    """
    parts = list(comparisons.values())
    first, second = certificates or (
        combine_certificates({name: part.first for name, part in comparisons.items()}),
        combine_certificates({name: part.second for name, part in comparisons.items()}),
    )
    return Comparison.from_differences(
        first,
        second,
        return_=_average_bounds([part.return_ for part in parts]),
        costs={name: _average_bounds([part.costs[name] for part in parts]) for name in parts[0].costs},
        method=parts[0].method,
    )


def merge_fingerprints(fingerprints: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Hash each entry that all scenarios have, with their names. The shared entries are kept as they are."""
    first = next(iter(fingerprints.values()))

    def merge_entry(key: str) -> str:
        digests = sorted((name, entries[key]) for name, entries in fingerprints.items())
        return (
            first[key] if key in _SHARED_FINGERPRINTS else hashlib.sha256(repr(digests).encode()).hexdigest()
        )

    return {
        key: merge_entry(key) for key in first if all(key in entries for entries in fingerprints.values())
    }


def _select_worst_cost(certificates: Mapping[str, Certificate], name: str) -> CostBounds:
    def get_severity(cost: CostBounds) -> tuple[int, float]:
        bound = cost.mean if cost.verdict == "violated" else cost.pessimistic_bound
        violation = float("inf") if bound is None else cost.constraint.compute_violation(bound)
        return _SEVERITY.index(cost.verdict), violation

    costs = (dataclasses.replace(x.costs[name], scenario=scenario) for scenario, x in certificates.items())
    return max(costs, key=get_severity)


def _average_bounds(bounds: Sequence[Bounds]) -> Bounds:
    def average_ends(ends: list[float | None]) -> float | None:
        known = [end for end in ends if end is not None]
        return statistics.fmean(known) if len(known) == len(ends) else None

    return Bounds(
        mean=statistics.fmean(x.mean for x in bounds),
        lower=average_ends([x.lower for x in bounds]),
        upper=average_ends([x.upper for x in bounds]),
    )
