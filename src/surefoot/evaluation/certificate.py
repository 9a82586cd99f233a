"""The results of an evaluation, and their JSON schema.

`@stored_as` declares the key of each field in `certificate.json` and in the output of `--json`.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np

from surefoot.constraints.base import Constraint
from surefoot.constraints.registry import get_constraint_class
from surefoot.constraints.scenarios import get_column_name
from surefoot.core.episode_trace import Traces
from surefoot.core.stored_keys import get_stored_key, stored_as
from surefoot.statistics.capping import round_up
from surefoot.statistics.confidence_intervals import Interval

if TYPE_CHECKING:
    from jaxtyping import Float

Verdict = Literal["met", "violated", "undecided"]
EXACT_METHOD = "exact"
_MAX_CAPS_IN_HEADLINE = 4
_BOUNDS_KEYS = {"mean": "mean", "lower": "lower", "upper": "upper"}


@stored_as(**_BOUNDS_KEYS)
@dataclass(frozen=True)
class Bounds:
    """A sample mean with confidence bounds on the true mean. A bound is None where the samples give none."""

    mean: float
    lower: float | None
    upper: float | None

    @staticmethod
    def from_interval(values: Float[np.ndarray, " n"], interval: Interval) -> Bounds:
        lower, upper = (
            float(end) if math.isfinite(end) else None for end in (interval.lower, interval.upper)
        )
        return Bounds(mean=float(values.mean()), lower=lower, upper=upper)


@stored_as(
    **_BOUNDS_KEYS,
    limit="limit",
    kind="kind",
    verdict="verdict",
    histogram="histogram",
    cap="cap",
    exceedance_probability="exceedance_probability",
    length_cap="length_cap",
    cost="cost",
    above="above",
    at_least="at_least",
    scenario="scenario",
)
@dataclass(frozen=True)
class CostBounds(Bounds):
    """The result for one limit. The three fields on caps are None where the cost's range is known.

    Attributes:
        limit: The limit's value.
        kind: The limit's kind.
        verdict: "met" if `upper` is within the limit, "violated" if `lower` is above it.
        histogram: The bin centers and counts of the samples.
        cap: `upper` is proved for the mean of min(cost, cap). The cost is an episode's total, also for a
            limit per step; in a continuing task it is the mean per step after one reset.
        exceedance_probability: An upper bound on the probability that a sample exceeds a cap, or fails.
        length_cap: For a limit per step on episodes of no declared length, the cap on their length.
        cost: The cost that the limit reads.
        above: For a limit on a probability, the total that an episode must exceed.
        at_least: The limit is from below. Then `lower` proves it and `upper` refutes it, `cap` is a floor
            (`lower` is proved for the mean of max(cost, cap)), and to exceed it is to fall below it.
        scenario: With several scenarios, the worst for this limit, which these fields describe.
    """

    limit: float
    kind: str
    verdict: Verdict
    histogram: tuple[list[float], list[int]] | None = field(default=None, repr=False)
    cap: float | None = None
    exceedance_probability: float | None = None
    length_cap: int | None = None
    cost: str | None = None
    above: float = 0.0
    at_least: bool = False
    scenario: str | None = None

    @property
    def constraint(self) -> Constraint:
        return get_constraint_class(self.kind)(self.limit, self.above, at_least=self.at_least)

    @property
    def pessimistic_bound(self) -> float | None:
        """The confidence bound that must be within the limit for "met"."""
        return self.lower if self.at_least else self.upper

    @property
    def optimistic_bound(self) -> float | None:
        """The confidence bound that must be beyond the limit for "violated"."""
        return self.upper if self.at_least else self.lower

    @property
    def is_bound_within_limit(self) -> bool:
        bound = self.pessimistic_bound
        return bound is not None and self.constraint.compute_violation(bound) <= 0


def combine_verdicts(costs: dict[str, CostBounds]) -> Verdict:
    verdicts = {cost.verdict for cost in costs.values()}
    return "violated" if "violated" in verdicts else "undecided" if "undecided" in verdicts else "met"


def _format_span(values: Sequence[float | None], format_spec: str) -> str:
    """Return "3 to 5" for the range of the known `values`, "3" if they are equal, or "" if there are none."""
    known = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(format(value, format_spec) for value in known[:1] + known[-1:]))


def format_probability_bound(probability: float) -> str:
    return f"{round_up(100 * probability, 2):g}%"


@stored_as(
    verdict="verdict",
    confidence="confidence",
    episodes="episodes",
    steps="steps",
    method="method",
    policy_sha256="policy_sha256",
    return_="return",
    return_unit="return_unit",
    costs="costs",
    deterministic="deterministic",
    reason="reason",
    update="update",
    checkpoints_evaluated="checkpoints_evaluated",
    fingerprints="fingerprints",
    attempt="attempt",
    failed_episodes="failed_episodes",
    resets="resets",
    step_range="step_range",
    scope="scope",
    scenarios="scenarios",
    task="task",
    traces="traces",
)
@dataclass(frozen=True)
class Certificate:
    """What an evaluation shows about one policy.

    Attributes:
        verdict: "met" if every limit is met, "violated" if any is violated, and otherwise "undecided".
        confidence: The probability that all upper bounds hold, jointly over the limits and, in a run, over
            the checkpoints and attempts. The lower bounds hold separately, at the same level.
        episodes: The number of samples; 0 for a continuing task and for an exact evaluation.
        steps: The number of steps in the samples.
        method: The confidence interval used for each quantity.
        policy_sha256: The hash of the policy file; None for a function.
        return_: The bounds on the return.
        return_unit: Whether the return is per episode or per step.
        costs: Maps each limit's name to its result.
        deterministic: Whether the policy took its mean or most likely action.
        reason: The likely cause of a verdict other than "met".
        update: In a run, the update that produced the policy.
        checkpoints_evaluated: In a run, the number of policies that were evaluated.
        fingerprints: Hashes of what was evaluated.
        attempt: In a run directory, the index of this evaluation, from 1.
        failed_episodes: The number of samples in which the environment raised or timed out.
        resets: The number of samples of a continuing task.
        step_range: In a continuing task, the first and last measured step after a reset, from 1.
        scope: The sequence of episodes that is certified, if they are not independent.
        scenarios: Each scenario's certificate. Their bounds hold jointly at `confidence`. Then `costs`
            has each limit's worst scenario, `return_` is the mean over scenarios, and the counts are sums.
        task: The user's name for the environment.
        traces: A typical and the worst episode, for reports. They are not part of the JSON.
    """

    verdict: Verdict
    confidence: float
    episodes: int
    steps: int
    method: str
    policy_sha256: str | None
    return_: Bounds
    return_unit: Literal["episode", "step"]
    costs: dict[str, CostBounds]
    deterministic: bool = False
    reason: str | None = None
    update: int | None = None
    checkpoints_evaluated: int = 1
    fingerprints: dict[str, str] = field(default_factory=dict, repr=False)
    attempt: int = 1
    failed_episodes: int = 0
    resets: int = 0
    step_range: tuple[int, int] | None = None
    scope: str | None = None
    scenarios: dict[str, Certificate] = field(default_factory=dict, repr=False)
    task: str | None = None
    traces: Traces | None = field(default=None, repr=False, compare=False)

    @property
    def column_costs(self) -> dict[str, CostBounds]:
        """`costs` or, with scenarios, each (limit, scenario) pair's result under its name in the metrics."""
        return {
            get_column_name(name, scenario): cost
            for scenario, certificate in self.scenarios.items()
            for name, cost in certificate.costs.items()
        } or self.costs

    @property
    def headline(self) -> str:
        """The verdict, with every qualification of what it claims."""
        claim = {
            "met": "Every limit is met" if self.costs else "No limits were set",
            "violated": "A limit is violated",
            "undecided": "Not every limit is shown to be met" if self.costs else "No limits were given",
        }[self.verdict]
        parts = [*self.scenarios.values()] or [self]
        if self.scenarios and self.costs:
            claim += f" in {self._describe_scenarios()}"
        if step_ranges := dict.fromkeys(part.step_range for part in parts if part.step_range):
            ranges = " or ".join(f"{first:,} to {last:,}" for first, last in step_ranges)
            claim += f" over steps {ranges} after a reset"
        if scopes := dict.fromkeys(part.scope for part in parts if part.scope):
            claim += f" on {' or '.join(scopes)}"
        if self.verdict != "violated" and (caps := self._describe_caps()):
            claim += f", with {caps}"
        return claim

    @property
    def basis(self) -> str:
        """The samples and the confidence on which the verdict rests."""
        mode = ", deterministic" if self.deterministic else ""
        if self.method == EXACT_METHOD:
            return f"exact evaluation of the model{mode}"
        samples = f"{self.episodes:,} fresh episodes" if self.episodes else f"{self.steps:,} fresh steps"
        if self.resets:
            samples += f" from {self.resets:,} resets"
        if self.failed_episodes:
            samples += f", of which {self.failed_episodes:,} failed and count as the worst case"
        attempts = f" over {self.attempt} attempts" if self.attempt > 1 else ""
        return f"{samples}, {self.confidence * 100:g}% confidence{attempts}{mode}"

    def _describe_scenarios(self) -> str:
        names = [name for name, part in self.scenarios.items() if part.verdict == self.verdict]
        if len(names) == 1:
            return f"the scenario {names[0]!r}"
        count = "each" if len(names) == len(self.scenarios) else len(names)
        return f"{count} of {len(self.scenarios)} scenarios"

    def _describe_caps(self) -> str:
        descriptions, probabilities = [], []
        for name, cost in self.costs.items():
            results = [part.costs[name] for part in self.scenarios.values()] or [cost]
            if capped := [result for result in results if result.exceedance_probability is not None]:
                caps = _format_span([result.cap for result in capped], "g")
                length_caps = _format_span([result.length_cap for result in capped], ",")
                length = f" and episodes at {length_caps} steps" if length_caps else ""
                probabilities.append(max(result.exceedance_probability or 0.0 for result in capped))
                probability = format_probability_bound(probabilities[-1])
                clipped, crossed = ("floored", "crossed") if cost.at_least else ("capped", "exceeded")
                descriptions.append(
                    f"{name} {clipped} at {caps} per {'step' if self.step_range else 'episode'}"
                    f"{length} ({crossed} with probability at most {probability})"
                )
        if len(descriptions) <= _MAX_CAPS_IN_HEADLINE:
            return " and ".join(descriptions)
        largest = format_probability_bound(max(probabilities))
        return f"{len(descriptions)} costs capped (each cap exceeded with probability at most {largest})"

    def as_json(self) -> dict[str, object]:
        """Return the contents of `certificate.json`: the fields, and the headline."""
        return _encode_fields(self) | {"headline": self.headline}

    @staticmethod
    def from_json(text: bytes) -> Certificate:
        """Parse `certificate.json`, or raise `msgspec.DecodeError`. Unknown keys are ignored."""
        return msgspec.convert(_decode_certificate_fields(msgspec.json.decode(text)), Certificate)


@stored_as(first="first", second="second", better="better", return_="return", costs="costs", method="method")
@dataclass(frozen=True)
class Comparison:
    """Two policies' certificates, and simultaneous bounds on the first's means less the second's.

    `better` names the policy whose return is significantly higher.
    """

    first: Certificate
    second: Certificate
    better: Literal["first", "second", "undecided"]
    return_: Bounds
    costs: dict[str, Bounds]
    method: str

    @staticmethod
    def from_differences(
        first: Certificate, second: Certificate, return_: Bounds, costs: dict[str, Bounds], method: str
    ) -> Comparison:
        better: Literal["first", "second", "undecided"] = "undecided"
        if return_.lower is not None and return_.lower > 0:
            better = "first"
        elif return_.upper is not None and return_.upper < 0:
            better = "second"
        return Comparison(first, second, better=better, return_=return_, costs=costs, method=method)

    def as_json(self) -> dict[str, object]:
        return _encode_fields(self)


def _encode_fields(result: Bounds | Certificate | Comparison) -> dict[str, object]:
    """Return the fields of `result` as JSON values, under their stored keys."""
    return {
        get_stored_key(type(result), attribute.name): _encode_value(getattr(result, attribute.name))
        for attribute in dataclasses.fields(result)
        if attribute.name != "traces"
    }


def _encode_value(value: object) -> object:
    match value:
        case Certificate():
            return value.as_json()
        case Bounds():
            return _encode_fields(value)
        case dict():
            return {key: _encode_value(item) for key, item in value.items()}
        case _:  # the round trip turns tuples into lists, and numbers that are not finite into None
            return msgspec.json.decode(msgspec.json.encode(value))


def _decode_certificate_fields(stored: object) -> dict[str, object]:
    fields = _decode_fields(Certificate, stored)
    costs = msgspec.convert(fields.get("costs"), dict[str, object])
    scenarios = msgspec.convert(fields.get("scenarios", {}), dict[str, object])
    return fields | {
        "costs": {name: _decode_fields(CostBounds, cost) for name, cost in costs.items()},
        "return_": _decode_fields(Bounds, fields.get("return_")),
        "scenarios": {name: _decode_certificate_fields(part) for name, part in scenarios.items()},
    }


def _decode_fields(result_class: type[Bounds | Certificate], stored: object) -> dict[str, object]:
    """Return the values of the JSON object `stored` under the field names of `result_class`."""
    values = msgspec.convert(stored, dict[str, object])
    names = {get_stored_key(result_class, x.name): x.name for x in dataclasses.fields(result_class)}
    return {names[key]: value for key, value in values.items() if key in names}
