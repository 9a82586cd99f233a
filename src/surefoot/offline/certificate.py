"""The certificate of a policy that was evaluated on a log."""

from dataclasses import dataclass, field, fields

import msgspec

from surefoot.core.stored_keys import get_stored_key, stored_as
from surefoot.evaluation.certificate import Certificate, format_probability_bound
from surefoot.offline.logging_policy import ProbabilitySource

_MAX_RANGES_IN_HEADLINE = 4


@stored_as(
    **{x.name: get_stored_key(Certificate, x.name) for x in fields(Certificate)},
    probabilities="probabilities",
    overlap="overlap",
    effective_sample_size="effective_sample_size",
    mean_weight="mean_weight",
    max_weight="max_weight",
    pilot_episodes="pilot_episodes",
    return_cap="return_cap",
    return_exceedance_probability="return_exceedance_probability",
    return_standard_error="return_standard_error",
    model_return="model_return",
)
@dataclass(frozen=True, kw_only=True)
class LoggedCertificate(Certificate):
    """A `Certificate` from logged episodes, with the diagnostics of their importance weights w.

    Attributes:
        probabilities: Where the logging probabilities came from: its "policy", the "logged" column, or an
            "estimated" model. With the last there are no bounds.
        overlap: The mean of min(w, 1). It estimates 1 less the total variation distance between the
            episodes of the policy and of the log: 1 for the logging policy, and 0 for no episode in common.
        effective_sample_size: (Σ w)² / Σ w².
        mean_weight: Its expectation is 1, less the probability of an episode that the log cannot contain.
        max_weight: The largest w.
        pilot_episodes: The episodes that were used only for fitting. `episodes` excludes them.
        return_cap: The range to which returns were clipped for the bounds, if none was declared.
        return_exceedance_probability: An upper bound on the probability of a return outside that range, or
            of an episode that the log does not cover.
        return_standard_error: Of the estimated return. Under heavy weights it understates the error.
        model_return: The fitted value model's own estimate of the return, which is not evidence.
    """

    probabilities: ProbabilitySource
    overlap: float
    effective_sample_size: float
    mean_weight: float
    max_weight: float
    pilot_episodes: int
    return_cap: tuple[float, float] | None = field(default=None, repr=False)
    return_exceedance_probability: float | None = field(default=None, repr=False)
    return_standard_error: float | None = field(default=None, repr=False)
    model_return: float | None = field(default=None, repr=False)

    @property
    def headline(self) -> str:
        if self.probabilities == "estimated":
            return "Estimates only, with no guarantee: the log has no probabilities"
        return super().headline

    @property
    def basis(self) -> str:
        confidence = "" if self.probabilities == "estimated" else f", {self.confidence * 100:g}% confidence"
        return (
            f"{self.episodes:,} logged episodes{confidence}{', deterministic' * self.deterministic}; overlap "
            f"{self.overlap:.0%}, effective sample size {self.effective_sample_size:,.0f}"
        )

    @property
    def assumptions(self) -> list[str]:
        """What the bounds rest on, as sentences."""
        if self.probabilities == "estimated":
            return ["Nothing is guaranteed without the logging policy's probabilities."]
        notes = [
            "The bounds assume independent, complete episodes, an environment that has not changed since, "
            "and actions that were drawn with the stated probabilities."
        ]
        if self.return_cap and self.return_exceedance_probability is not None:
            (low, high), probability = self.return_cap, self.return_exceedance_probability
            notes.append(
                f"The bounds on the return are proved for returns clipped to {low:g}..{high:g}. The policy "
                f"leaves that range with probability at most {format_probability_bound(probability)}."
            )
        return notes

    @staticmethod
    def from_json(text: bytes) -> LoggedCertificate:
        stored = msgspec.json.decode(text, type=dict[str, object])
        keys = {x.name: get_stored_key(LoggedCertificate, x.name) for x in fields(LoggedCertificate)}
        values = {name: stored[key] for name, key in keys.items() if key in stored}
        return msgspec.convert(values | vars(Certificate.from_json(text)), LoggedCertificate)

    def _describe_caps(self) -> str:
        descriptions = []
        for name, cost in self.costs.items():
            if cost.exceedance_probability is not None:
                quantity = f"{name} less {cost.limit:g} per step" if cost.constraint.is_per_step else name
                probability = format_probability_bound(cost.exceedance_probability)
                descriptions.append(
                    f"{quantity} {'floored' if cost.at_least else 'capped'} at {cost.cap:g} per episode "
                    f"(crossed with probability at most {probability})"
                )
        return (
            " and ".join(descriptions)
            if len(descriptions) <= _MAX_RANGES_IN_HEADLINE
            else super()._describe_caps()
        )
