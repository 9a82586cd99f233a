"""`comparison.json`: how a run's policy compares with its baseline and its start policy."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from surefoot.core.migrations import Document, get_format_version
from surefoot.evaluation.certificate import Bounds, Certificate, Comparison
from surefoot.storage.file_names import COMPARISON_FILE
from surefoot.storage.json_file import open_json_document


class RunComparisons(NamedTuple):
    """The default describes a run with neither `baseline` nor `start_policy`.

    Attributes:
        baseline: The run's policy (first) and the baseline (second).
        start_policy: The trained policy (first) and the start policy (second).
        kept_start_policy: Whether the run's policy is the start policy instead of the trained one.
    """

    baseline: Comparison | None = None
    start_policy: Comparison | None = None
    kept_start_policy: bool = False

    @property
    def separate_baseline(self) -> Comparison | None:
        """`baseline`, unless the baseline is the start policy."""
        if self.baseline and self.start_policy and self.baseline.second == self.start_policy.second:
            return None
        return self.baseline

    def to_document(self) -> Document:
        return {
            "format_version": get_format_version("comparison"),
            "baseline": self.baseline and self.baseline.as_json(),
            "start_policy": self.start_policy and self.start_policy.as_json(),
            "kept_start_policy": self.kept_start_policy,
        }


class StoredComparison(msgspec.Struct):
    first: msgspec.Raw = msgspec.field(name="first")
    second: msgspec.Raw = msgspec.field(name="second")
    return_: Bounds = msgspec.field(name="return")
    costs: dict[str, Bounds] = msgspec.field(name="costs")
    method: str = msgspec.field(name="method")

    def to_comparison(self) -> Comparison:
        first, second = (Certificate.from_json(bytes(raw)) for raw in (self.first, self.second))
        return Comparison.from_differences(first, second, self.return_, self.costs, self.method)


class _StoredComparisons(msgspec.Struct):
    baseline: StoredComparison | None = msgspec.field(name="baseline")
    start_policy: StoredComparison | None = msgspec.field(name="start_policy")
    kept_start_policy: bool = msgspec.field(name="kept_start_policy")


def read_comparisons(directory: Path) -> RunComparisons:
    path = directory / COMPARISON_FILE
    if not path.exists():
        return RunComparisons()
    with open_json_document(path, "comparison") as document:
        stored = msgspec.json.decode(msgspec.json.encode(document), type=_StoredComparisons)
        return RunComparisons(
            baseline=stored.baseline.to_comparison() if stored.baseline else None,
            start_policy=stored.start_policy.to_comparison() if stored.start_policy else None,
            kept_start_policy=stored.kept_start_policy,
        )
