"""The certifier: from the episode statistics of one policy to confidence bounds and a verdict.

1. Each limit gets its alpha (below).
2. Each limited mean gets a one-sided upper and lower bound (`cost_intervals`).
3. A limit is "violated" if its lower bound is above it. It is "met" if its upper bound is within it and
   `_find_withholding_reason` finds no reason to distrust the samples. Else it is "undecided".
4. The verdict is "met" if every limit is met, and "violated" if any is violated.

The samples and these steps are in each limit's upper form (see `Constraint`), and the certificate is not.
A policy that exceeds a limit is called "met" with probability at most 1 - confidence. For a cost with no
known range this holds for E[min(cost, cap)], and P(cost > cap) is bounded separately.

Alpha is divided by union bounds. In a training run, each limit gets

    alpha = (1 - confidence) * sweep fraction * attempt fraction * candidate fraction / number of limits

    sweep fraction       1 outside a sweep (`SweepManifest.allocate_alpha`)
    attempt fraction     0.8 for the first evaluation, 0.2 / (k (k - 1)) for the k-th (`alpha_spending`)
    candidate fraction   0.7, 0.2 and 0.1 in order, or 1 for a single candidate (`model_selection`);
                         with a start policy, which gets 0.3, each is multiplied by 0.7

The product of these three is `Certifier.alpha_fraction`, which is 1 in `sf.certify`. Each of S scenarios
gets 1/S of it. A bound for a fixed sample size also multiplies alpha by `interim_alpha_fraction`, as
`sequential_test` calls the certifier at several sample sizes. `episode_sampler` collects the input.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from surefoot.constraints.limit import Limits, from_upper_form, get_constraints
from surefoot.constraints.scenarios import select_scenario_entries, select_scenario_limits
from surefoot.core.errors import BadInput
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certificate import Bounds, Certificate, CostBounds, Verdict, combine_verdicts
from surefoot.evaluation.cost_intervals import CostInterval, compute_cost_interval
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.explanations import describe_method, describe_scope, explain_verdict
from surefoot.evaluation.stationarity import find_nonstationarity
from surefoot.statistics.confidence_intervals import Interval, compute_skew_corrected_t_interval
from surefoot.statistics.estimators import compute_influence_values, to_limit_units

if TYPE_CHECKING:
    from jaxtyping import Float

_HISTOGRAM_BINS = 24
_RANGE_TOLERANCE = 1e-6  # relative allowance for rounding at the ends of a declared range


@dataclass(frozen=True)
class Certifier:
    """The test of one policy against its limits.

    Attributes:
        limits: The limits, with their known ranges.
        confidence: The stated confidence.
        observed_maxima: The largest value of each limited quantity in a sample during training.
        alpha_fraction: The fraction of `1 - confidence` that this policy's evaluation may spend.
        withholding_reasons: Maps a limit's name to a reason, from outside the samples, to withhold "met".
        exact_costs: Maps a limit's name to its exact result, which replaces the sampled one.
        scenario_count: The number of scenarios, of which this is one, that share `alpha_fraction` equally.
    """

    limits: Limits
    confidence: float
    observed_maxima: Float[np.ndarray, " L"]
    alpha_fraction: float = 1.0
    withholding_reasons: Mapping[str, str] = field(default_factory=dict)
    exact_costs: Mapping[str, CostBounds] = field(default_factory=dict)
    scenario_count: int = 1

    @property
    def alpha(self) -> float:
        """The error probability that all the limits of this scenario share."""
        return self.alpha_fraction * (1 - self.confidence) / self.scenario_count

    def certify(self, data: EvaluationData, interim_alpha_fraction: float = 1.0) -> Certificate:
        """Return the bounds and the verdict that `data` supports.

        Args:
            data: The samples so far.
            interim_alpha_fraction: The fraction of alpha that this interim analysis spends on bounds for a
                fixed sample size. A betting bound holds at every sample size, so it uses all of alpha.
        """
        completed = data.select_completed()
        influences = self.compute_influences(data, completed)
        sample_values = from_upper_form(self.limits, to_limit_units(completed, self.limits), first_column=1)
        # The return's two-sided interval is for information, and has no part in the verdict.
        return_interval = compute_skew_corrected_t_interval(
            influences[:, 0], interim_alpha_fraction * self.alpha / 2
        )

        costs: dict[str, CostBounds] = {}
        withholding_reasons: dict[str, str] = {}
        cost_methods: dict[str, str] = {}
        for column, (name, limit) in enumerate(self.limits.items(), start=1):
            if name in self.exact_costs:
                costs[name], cost_methods[name] = self.exact_costs[name], "exact"
                continue
            result = self.compute_interval(
                data, column, self.alpha / len(self.limits), interim_alpha_fraction
            )
            lower, upper, cost_methods[name] = result.interval
            constraint = limit.constraint
            verdict: Verdict = "violated" if lower > constraint.upper_value else "undecided"
            if upper <= constraint.upper_value:
                if reason := self._find_withholding_reason(data, name, column, influences[:, column]):
                    withholding_reasons[name] = reason
                else:
                    verdict = "met"
            interval = Interval(*constraint.from_upper_interval(lower, upper), cost_methods[name])
            costs[name] = CostBounds(
                **vars(Bounds.from_interval(constraint.from_upper_form(influences[:, column]), interval)),
                limit=limit.value,
                kind=limit.kind,
                verdict=verdict,
                histogram=_compute_histogram(sample_values[:, column]),
                cap=None if result.cap is None else constraint.from_upper_form(result.cap),
                exceedance_probability=result.exceedance_probability,
                length_cap=result.length_cap,
                cost=limit.cost,
                above=limit.above,
                at_least=limit.at_least,
            )

        certificate = Certificate(
            verdict=combine_verdicts(costs),
            confidence=self.confidence,
            episodes=0 if data.step_range else data.sample_count,
            steps=int(data.samples.lengths.sum()),
            method=describe_method(data, return_interval.method, cost_methods),
            policy_sha256=None,
            return_=Bounds.from_interval(influences[:, 0], return_interval),
            return_unit="step" if data.is_continuing else "episode",
            costs=costs,
            failed_episodes=int(data.samples.failed.sum()),
            resets=data.sample_count if data.step_range else 0,
            step_range=data.step_range,
            scope=describe_scope(data),
            task=data.task,
            traces=data.traces,
        )
        return dataclasses.replace(certificate, reason=explain_verdict(certificate, withholding_reasons))

    def split_by_scenario(self, scenarios: Collection[str]) -> dict[str, Certifier]:
        """Split the certifier of all columns (see `expand_limits`). Each scenario gets 1/S of alpha."""
        maxima = self.observed_maxima.reshape(len(scenarios), len(self.limits) // len(scenarios))
        maxima = np.where(maxima == 0, maxima.max(axis=0), maxima)  # an unseen cost has the others' size
        return {
            scenario: dataclasses.replace(
                self,
                limits=select_scenario_limits(self.limits, scenario),
                observed_maxima=observed_maxima,
                scenario_count=len(scenarios),
                withholding_reasons=select_scenario_entries(self.withholding_reasons, scenario),
            )
            for scenario, observed_maxima in zip(scenarios, maxima, strict=True)
        }

    def compute_influences(
        self, data: EvaluationData, samples: EpisodeStatistics
    ) -> Float[np.ndarray, "n K"]:
        """Return a row for each of `samples`, whose column means estimate the return and each cost."""
        validate_ranges(samples, self.limits)
        per_step = [
            data.is_continuing,
            *(constraint.is_per_step for constraint in get_constraints(self.limits)),
        ]
        return compute_influence_values(samples, np.array(per_step))

    def compute_interval(
        self, data: EvaluationData, column: int, alpha: float, interim_alpha_fraction: float = 1.0
    ) -> CostInterval:
        """Return the bounds, in the upper form, on the cost in `column`. Column 0 is the return."""
        return compute_cost_interval(
            data,
            column,
            list(self.limits.values())[column - 1],
            observed_max=self.observed_maxima[column - 1],
            alpha=alpha,
            interim_alpha_fraction=interim_alpha_fraction,
        )

    def _find_withholding_reason(
        self, data: EvaluationData, name: str, column: int, influences: Float[np.ndarray, " n"]
    ) -> str | None:
        """Return a reason to withhold "met" although the upper bound is within the limit."""
        return (
            data.requirements.invalid_reason
            or self.withholding_reasons.get(name)
            or find_nonstationarity(data, name, self.limits[name], column, influences)
        )


def validate_ranges(samples: EpisodeStatistics, limits: Limits) -> None:
    """Raise `BadInput` for a sample outside a limit's declared bounds, which the certificate assumes."""
    samples = samples.select(~samples.failed)  # a partial total may be below the range of a whole one
    for column, (name, limit) in enumerate(limits.items(), start=1):
        if limit.bounds:
            low, high = limit.bounds
            values = limit.constraint.from_upper_form(to_limit_units(samples, limits)[:, column])
            tolerance = _RANGE_TOLERANCE * max(abs(low), abs(high))
            if len(outside := values[(values < low - tolerance) | (values > high + tolerance)]):
                raise BadInput(
                    f"The limit {name!r} declares bounds={limit.bounds}, but {outside[0]:g} was measured."
                )


def _compute_histogram(values: Float[np.ndarray, " n"]) -> tuple[list[float], list[int]]:
    """Return bin centers and counts. Integers get bins of integer width, which avoids aliasing."""
    low, span = values.min(), np.ptp(values)
    is_integer = (values == np.round(values)).all() and np.abs(values).max() < 2**53
    if is_integer:
        width = math.ceil((span + 1) / _HISTOGRAM_BINS)
    else:
        width = span / _HISTOGRAM_BINS * (1 + 1e-9) or 1.0
    counts = np.bincount(((values - low) // width).astype(int))
    centers = low + width * np.arange(len(counts)) + (span > 0) * (width - is_integer) / 2
    return [float(f"{center:.12g}") for center in centers], counts.tolist()
