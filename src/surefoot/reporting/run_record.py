"""The data of a stored run that the report pages show."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.constraints.limit import Limits
from surefoot.constraints.scenarios import expand_limits, get_column_name
from surefoot.evaluation.certificate import Certificate, Comparison

if TYPE_CHECKING:
    from surefoot.storage.resume_record import ResumeRecord

# One update's line of the metrics log, as decoded JSON.
type UpdateMetrics = dict[str, Any]


class RunRecord(NamedTuple):
    name: str
    env: str
    algorithm: str
    limits: Limits
    settings: dict[str, object]  # of the run and of its algorithm
    metrics: list[UpdateMetrics]
    certificate: Certificate | None  # None if the run has not finished
    resume_records: list[ResumeRecord]  # the step budget and limits before each change
    scenarios: tuple[str, ...] = ()
    baseline_comparison: Comparison | None = None  # the run's policy, then the baseline
    start_comparison: Comparison | None = None  # the trained policy, then the start policy
    kept_start_policy: bool = False

    @property
    def column_limits(self) -> Limits:
        """The limits under their names in the metrics."""
        return expand_limits(self.limits, self.scenarios)

    def get_columns(self, name: str) -> dict[str | None, str]:
        """Map each scenario, or None if there are none, to the limit `name`'s key in the metrics."""
        return {x: get_column_name(name, x) for x in self.scenarios} or {None: name}

    def get_worst_costs(self, name: str) -> Float[np.ndarray, " updates"]:
        """Return the limit `name`'s estimate at each update, in whichever scenario is worst."""
        select = np.fmin if self.limits[name].at_least else np.fmax
        return select.reduce([self.get_metric("costs", x) for x in self.get_columns(name).values()])

    @property
    def is_certified(self) -> bool:
        return self.certificate is not None and self.certificate.verdict == "met"

    @property
    def task_key(self) -> tuple[str, ...]:
        """Equal for runs on the same environment, with the same `env_kwargs`, scenarios and functions."""
        return self.env, *(
            str(self.settings.get(name)) for name in ("env_kwargs", "scenarios", "env_fingerprint")
        )

    def get_limit_start(self, name: str) -> int:
        """Return the last update at which the column `name` was absent or of another kind, or 0."""
        name = next(x for x in self.limits if name in self.get_columns(x).values())
        return max(
            (
                record.after_update
                for record in self.resume_records
                if name not in record.limits or not record.limits[name].has_same_kind(self.limits[name])
            ),
            default=0,
        )

    def get_metric(self, key: str, name: str | None = None) -> Float[np.ndarray, " updates"]:
        """Return `metrics[key]`, or `metrics[key][name]`, at each update.

        A value is NaN if it is missing, or if it precedes the start of the limit `name`.
        """
        values = np.array(
            [line.get(key) if name is None else (line.get(key) or {}).get(name) for line in self.metrics],
            float,
        )
        if name in self.column_limits and key != "info":
            values[: self.get_limit_start(name)] = np.nan
        return values


def remove_duplicate_runs(runs: Iterable[RunRecord]) -> list[RunRecord]:
    """Keep one of the copies of a finished run, which must not count as several seeds."""
    distinct_runs: dict[object, RunRecord] = {}
    for index, run in enumerate(runs):
        # Different runs can keep the same start policy, so a run is identified by the policy that it trained.
        trained = run.start_comparison.first if run.start_comparison else run.certificate
        distinct_runs[(trained.policy_sha256, str(run.limits), run.task_key) if trained else index] = run
    return list(distinct_runs.values())
