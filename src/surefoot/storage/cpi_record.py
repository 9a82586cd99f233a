"""The schema of `cpi.json`, and reading a CPI run from its directory."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from surefoot.algorithms.cpi.result import Ending, Guarantees, HistoryRecord, Improvement
from surefoot.algorithms.cpi.state import SamplingCounters
from surefoot.core.errors import BadInput
from surefoot.core.migrations import get_format_version
from surefoot.evaluation.certificate import Comparison
from surefoot.policies.base import Policy
from surefoot.storage.comparison_file import StoredComparison
from surefoot.storage.file_names import (
    CHECKPOINT_DIRECTORY,
    CPI_FILE,
)
from surefoot.storage.json_file import open_json_document
from surefoot.storage.policy_loader import load
from surefoot.storage.stored_run import StoredRun


class CPIArguments(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of `cpi` that `config.toml` lacks. `chooser` is "python" for a Python object."""

    epsilon: float | None = msgspec.field(name="epsilon")
    delta: float = msgspec.field(name="delta")
    rule: Literal["fast", "theorem"] = msgspec.field(name="rule")
    discount: float | None = msgspec.field(name="discount")
    reward_range: tuple[float, float] | None = msgspec.field(name="reward_range")
    cost_range: dict[str, tuple[float, float]] | None = msgspec.field(name="cost_range")
    chooser: str | None = msgspec.field(name="chooser")
    sampled: bool = msgspec.field(name="sampled")
    max_steps: int | None = msgspec.field(name="max_steps")
    max_samples: int | None = msgspec.field(name="max_samples")
    max_updates: int | None = msgspec.field(name="max_updates")


class StoredGuarantees(msgspec.Struct, frozen=True, kw_only=True):
    improves: bool = msgspec.field(name="improves")
    few_updates: bool = msgspec.field(name="few_updates")
    near_greedy: bool = msgspec.field(name="near_greedy")
    feasible: bool | None = msgspec.field(name="feasible")
    probability: float = msgspec.field(name="probability")
    notes: tuple[str, ...] = msgspec.field(name="notes")
    lowers_violation: bool | None = msgspec.field(name="lowers_violation")


class StoredResult(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of `Improvement` that do not follow from the others. `comparison` is its `as_json()`."""

    history: list[dict[str, Any]] = msgspec.field(name="history")
    value: float | None = msgspec.field(name="value")
    epsilon: float | None = msgspec.field(name="epsilon")
    ending: Ending = msgspec.field(name="ending")
    guarantees: StoredGuarantees = msgspec.field(name="guarantees")
    limits: dict[str, float] = msgspec.field(name="limits")
    comparison: dict[str, object] | None = msgspec.field(name="comparison")
    reason: str | None = msgspec.field(name="reason")
    required_steps: int | None = msgspec.field(name="required_steps")
    criterion: str = msgspec.field(name="criterion")
    has_caps: bool = msgspec.field(name="has_caps")


class CPIRecord(msgspec.Struct, kw_only=True):
    """The schema of `cpi.json`.

    Attributes:
        arguments: Those of the latest call.
        start_digest: Identifies the start policy.
        counters: What the run has spent.
        result: The result as of the last update, or of the end of the run.
        comparisons: `Comparison.as_json()` of each update, or None for a theorem update.
    """

    format_version: int = msgspec.field(name="format_version", default=get_format_version("cpi"))
    arguments: CPIArguments = msgspec.field(name="arguments")
    start_digest: str = msgspec.field(name="start_digest")
    counters: SamplingCounters = msgspec.field(name="counters")
    result: StoredResult | None = msgspec.field(name="result", default=None)
    comparisons: list[dict[str, object] | None] = msgspec.field(name="comparisons", default_factory=list)

    @property
    def update_count(self) -> int:
        return len(self.comparisons)

    def get_history(self) -> list[HistoryRecord]:
        return msgspec.convert(self.result.history, list[HistoryRecord]) if self.result else []

    def get_comparisons(self) -> list[Comparison | None]:
        return list(map(_decode_comparison, self.comparisons))

    def to_result(self, policy: Policy | np.ndarray, directory: Path) -> Improvement:
        if (result := self.result) is None:
            raise BadInput(f"The CPI run in {directory} has no result yet. Resume it.")
        history = self.get_history()
        return Improvement(
            policy=policy,
            updates=self.update_count,
            history=history,
            eta=history[-1]["eta"],
            value=result.value,
            costs=history[-1]["costs"],
            epsilon=result.epsilon,
            ending=result.ending,
            guarantees=msgspec.convert(msgspec.structs.asdict(result.guarantees), Guarantees),
            samples=self.counters.sample_count,
            steps=self.counters.step_count,
            limits=result.limits,
            comparison=_decode_comparison(result.comparison),
            reason=result.reason,
            required_steps=result.required_steps,
            criterion=result.criterion,
            has_caps=result.has_caps,
            folder=directory,
            attempts=self.counters.attempts,
        )


def get_checkpoint_path(directory: Path, update_count: int) -> Path:
    return directory / CHECKPOINT_DIRECTORY / f"update-{update_count}.safetensors"


def read_cpi_record(directory: Path) -> CPIRecord:
    with open_json_document(directory / CPI_FILE, "cpi") as document:
        record = msgspec.convert(document, CPIRecord)
        if record.result and len(record.get_history()) != len(record.get_comparisons()) + 1:
            raise BadInput("Its history does not match its updates.")
    return record


def read_cpi_result(directory: Path) -> Improvement:
    """Return the result for a report. Its policy is empty if loading it would need the user's function."""
    StoredRun(directory).get_verified_certificate()
    record = read_cpi_record(directory)
    with contextlib.suppress(BadInput):
        return record.to_result(load(directory), directory)
    return record.to_result(np.zeros(0), directory)


def _decode_comparison(document: dict[str, object] | None) -> Comparison | None:
    if document is None:
        return None
    comparison = msgspec.json.decode(msgspec.json.encode(document), type=StoredComparison).to_comparison()
    return (
        dataclasses.replace(comparison, better="undecided")
        if document.get("better") == "undecided"
        else comparison
    )
