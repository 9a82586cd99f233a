"""The result of `surefoot.cpi` on a `Dataset`."""

from dataclasses import dataclass, field

from surefoot.algorithms.cpi.result import Improvement
from surefoot.offline.certificate import LoggedCertificate
from surefoot.offline.improvement import Candidate
from surefoot.reporting.formatting import format_bound


@dataclass(frozen=True, kw_only=True)
class LoggedImprovement(Improvement):
    """An `Improvement` from a log. Without an update, `policy` is `start_policy`, which may be None.

    Attributes:
        certificate: That of `policy`; without an update, that of the logged behaviour.
        candidates: Every proposed policy with its test, nearest to the logging policy first.
        required_episodes: Without an update, an estimate of the episodes that would show a gain, or None.
    """

    certificate: LoggedCertificate = field(repr=False)
    candidates: list[Candidate] = field(repr=False)
    required_episodes: int | None = None

    @property
    def headline(self) -> str:
        if not (self.updates and self.comparison):
            return "No update: the logging policy is returned unchanged"
        within_limits = ", within the limits" if self.limits else ""
        gain = self.comparison.return_
        lower = format_bound(gain.lower or 0.0, round_up=False)
        return f"The {self.criterion} rises by about {gain.mean:.3g}, and by at least {lower}{within_limits}"

    def as_json(self) -> dict[str, object]:
        """Return the contents of `logged_result.json`."""
        return {
            "headline": self.headline,
            "updates": self.updates,
            "reason": self.reason,
            "required_episodes": self.required_episodes,
            "criterion": self.criterion,
            "value": self.value,
            "costs": self.costs,
            "limits": self.limits,
            "guarantees": vars(self.guarantees),
            "certificate": self.certificate.as_json(),
            "comparison": self.comparison and self.comparison.as_json(),
            "candidates": [
                {
                    "max_kl": x.max_kl,
                    "gain": vars(x.gain),
                    "rejection": x.rejection,
                    "certificate": x.certificate.as_json(),
                }
                for x in self.candidates
            ],
            "path": self.path,
        }
