"""The result types of CPI."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, cast

import msgspec
import numpy as np

from surefoot.algorithms.cpi.state import Attempt
from surefoot.core.errors import SurefootError
from surefoot.statistics.capping import round_up

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.evaluation.certificate import Comparison
    from surefoot.policies.base import Policy
    from surefoot.policies.mixture import Mixture

type PolicyTable = Float[np.ndarray, "S A"]

Ending = Literal["converged", "budget", "stopped", "interrupted", "failed"]
#: "theorem" has the α of Theorem 4.4, and "large" a larger α whose gain was verified. On a known model,
#: "local" is a state-dependent mixture, and "direct" moves towards the optimal policy. From samples,
#: "recovery" lowers the violation of the limits, and may lower the return.
UpdateKind = Literal["theorem", "large", "local", "direct", "recovery"]


class PolicyMetrics(TypedDict):
    eta: float | None  # None if the budget allowed no rollout
    costs: dict[str, float]  # the limited quantities
    opt: NotRequired[float]  # on a known model; the remaining keys are from samples
    eta_lower: NotRequired[float | None]
    eta_upper: NotRequired[float | None]
    samples: NotRequired[int]
    steps: NotRequired[int]


class HistoryRecord(PolicyMetrics):
    """One iteration's policy, and the update made from it. The last record has no update."""

    loop: int
    epsilon: float
    step: UpdateKind | None
    alpha: float | None
    gain: float | None
    advantage: float | None


@dataclass(frozen=True)
class Guarantees:
    """The claims that hold jointly with at least `probability`. False means not shown."""

    improves: bool  # η increased at every update; from samples, also that there was one
    few_updates: bool  # there were at most 72R²/ε² updates
    near_greedy: bool  # OPT < 2ε for the returned policy
    feasible: bool | None  # the policy meets the limits, as does that of each update but a recovery
    probability: float
    notes: tuple[str, ...]  # the assumptions, and the reason for each claim that is not shown
    lowers_violation: bool | None = None  # each recovery update did; None if there was none

    @property
    def claims(self) -> dict[str, bool]:
        claims = {
            "every update improves": self.improves,
            "at most 72 R^2 / epsilon^2 updates": self.few_updates,
            "no policy has an advantage of 2 epsilon": self.near_greedy,
            "every recovery update lowers the violation": self.lowers_violation,
            "the policy meets the limits": self.feasible,
        }
        return {claim: holds for claim, holds in claims.items() if holds is not None}


@dataclass(frozen=True)
class Improvement:
    """The result of `surefoot.cpi`.

    Attributes:
        policy: (S, A) probabilities for a model, or a `Policy` for an environment.
        updates: The number of updates.
        history: One record per update, and one for `policy`.
        eta: η, the return from the restart distribution times 1 − γ, or divided by the episode length.
        value: The expected `criterion` from the start distribution. An estimate for an environment.
        costs: Each limited quantity, or each cost's discounted sum for a model. Estimates for an environment.
        epsilon: The smallest ε at which `policy` passed the stopping test, or else the last ε tried.
        ending: Why the run ended.
        guarantees: The claims that were shown.
        optimality_bound: For a model, an upper bound on η(π*) − η(policy). None if it is infinite.
        mismatch: For a model, the distribution mismatch coefficient ‖d*/μ‖∞. None if it is infinite.
        samples: The number of restarts.
        steps: The number of environment steps.
        limits: Each limit's value.
        path: The file that holds `policy`, if `out` was given.
        comparison: From samples, `policy` (first) against the start policy (second).
        reason: Why there was no update, or why `policy` is not shown to meet the limits.
        required_steps: An estimate of the `max_steps` that would remove `reason`.
        criterion: What `value` and `comparison` measure, as a noun phrase.
        folder: The run directory, if `out` named one.
        has_caps: Whether a claim is proved for capped values, as a range is unknown. The notes give the caps.
        attempts: From a simulator, the best candidate of each round and what became of it.
    """

    policy: PolicyTable | Policy = field(repr=False)
    updates: int
    history: list[HistoryRecord] = field(repr=False)
    eta: float | None
    value: float | None
    costs: dict[str, float]
    epsilon: float | None
    ending: Ending
    guarantees: Guarantees
    optimality_bound: float | None = None
    mismatch: float | None = None
    samples: int = 0
    steps: int = 0
    limits: dict[str, float] = field(default_factory=dict)
    path: str | None = None
    comparison: Comparison | None = field(default=None, repr=False)
    reason: str | None = None
    required_steps: int | None = None
    criterion: str = "discounted return"
    folder: Path | None = None
    has_caps: bool = False
    uses_masks: bool = False
    attempts: list[Attempt] = field(default_factory=list, repr=False)

    @property
    def ending_label(self) -> str:
        labels = {"converged": "Converged", "budget": "The budget ran out", "failed": "Failed"}
        return labels.get(self.ending, "Stopped")

    @property
    def headline(self) -> str:
        """One sentence on whether there was an update, and what is certified of the returned policy."""
        guarantees, comparison = self.guarantees, self.comparison
        if not self.updates:
            return "No update was made: the policy is the start policy"
        updates = f"{self.updates:,} update{'s' * (self.updates != 1)}"
        if comparison is None:
            first_eta, last_eta = (
                f"{x['eta']:.4g}" if x["eta"] is not None else "unknown"
                for x in (self.history[0], self.history[-1])
            )
            return f"η went from {first_eta} to {last_eta} in {updates}"
        gain = f"made no certified change in the {self.criterion}"
        if comparison.better == "first":
            gain = (
                f"raised the {self.criterion} by at least {-round_up(-(comparison.return_.lower or 0), 3):g}"
            )
        elif comparison.better == "second":
            gain = f"lowered the {self.criterion} by about {-comparison.return_.mean:.3g}"
        limits = {True: "; the limits are met", False: "; the limits are not shown to be met", None: ""}
        return f"{updates} {gain}{limits[guarantees.feasible]}" + " (for capped values)" * self.has_caps

    def as_json(self) -> dict[str, object]:
        """Return the output of `--json`. `policy` is the table of probabilities, or None."""
        table = self.table
        return vars(self) | {
            "headline": self.headline,
            "policy": None if table is None else table.tolist(),
            "guarantees": vars(self.guarantees),
            "comparison": self.comparison and self.comparison.as_json(),
            "folder": self.folder and str(self.folder),
            "attempts": msgspec.to_builtins(self.attempts),
        }

    @property
    def table(self) -> PolicyTable | None:
        """The policy's probabilities, or None unless they are a function of a Discrete observation."""
        if isinstance(self.policy, np.ndarray):
            return self.policy if self.policy.size else None
        if not hasattr(self.policy, "__array__"):
            return None
        # There is no table for other spaces, and a controller may raise for a state that never occurs.
        with contextlib.suppress(SurefootError):
            if not self.policy.has_function_component or is_memoryless(cast("Mixture", self.policy)):
                return np.asarray(self.policy)
        return None


def is_memoryless(policy: Mixture) -> bool:
    states = policy.list_discrete_observations()
    return all(
        controller.is_stateless
        or (states is not None and controller.is_deterministic_and_memoryless([*states]))
        for controller in policy.controllers
    )
