"""The evaluation of several scenarios, which runs, `certify` and `compare` share."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

from surefoot.constraints.scenarios import add_scenario_context
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.evaluation.certifier import Certifier

type Pilots = Sequence[EpisodeStatistics | None]  # of each policy; None if it was not sampled


def evaluate_scenarios[R: (Certificate, Comparison)](
    scenarios: Collection[str], certifier: Certifier, evaluate: Callable[[str, Certifier], tuple[R, Pilots]]
) -> dict[str, R]:
    """Return each scenario's result. They hold jointly at the confidence of `certifier`.

    A cost that neither training nor a scenario's pilot saw takes its scale from the other scenarios' samples,
    and that scenario is evaluated again. Neither this choice nor that scale depends on the scenario's own
    samples, so the repetition spends no alpha.

    Args:
        scenarios: Their names.
        certifier: Of all the columns (see `expand_limits`).
        evaluate: Maps a scenario's name and certifier to its result, and the pilots of its samples.
    """

    def evaluate_in_context(name: str, certifier: Certifier) -> tuple[R, Pilots]:
        with add_scenario_context(name):
            return evaluate(name, certifier)

    certifiers = certifier.split_by_scenario(scenarios)
    first_pass = {name: evaluate_in_context(name, part) for name, part in certifiers.items()}
    results = {}
    for name, (result, pilots) in first_pass.items():
        others = [other for key, (other, _) in first_pass.items() if key != name]
        maxima = _fill_unseen_maxima(certifiers[name], pilots, others)
        if (maxima != certifiers[name].observed_maxima).any():
            result, _ = evaluate_in_context(
                name, dataclasses.replace(certifiers[name], observed_maxima=maxima)
            )
        results[name] = result
    return results


def _fill_unseen_maxima(
    certifier: Certifier, pilots: Pilots, others: Sequence[Certificate | Comparison]
) -> np.ndarray:
    """Return `certifier.observed_maxima`, with the largest sample in `others` for each unseen cost."""
    maxima = certifier.observed_maxima.astype(float)
    for index, name in enumerate(certifier.limits):
        is_unseen = any(pilot is not None and not pilot.values[:, 1 + index].any() for pilot in pilots)
        if is_unseen and not maxima[index]:
            maxima[index] = _find_largest_sample(others, name)
    return maxima


def _find_largest_sample(results: Sequence[Certificate | Comparison], name: str) -> float:
    """Return about the largest sample of the capped limit `name`, in the upper form, and at least 0."""
    certificates = [
        part for x in results for part in ((x.first, x.second) if isinstance(x, Comparison) else (x,))
    ]
    costs = (certificate.costs[name] for certificate in certificates)
    centers = (
        cost.constraint.to_upper_form(center)
        for cost in costs
        if cost.histogram and cost.cap is not None
        for center in cost.histogram[0]
    )
    return max([0.0, *centers])
