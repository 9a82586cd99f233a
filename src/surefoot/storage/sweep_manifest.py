"""`sweep.json`: a sweep's runs, and how its alpha is divided among them."""

from pathlib import Path

import msgspec

from surefoot.core.atomic_io import open_atomic
from surefoot.core.errors import BadInput
from surefoot.core.migrations import get_format_version
from surefoot.statistics.alpha_spending import get_attempt_alpha_fraction
from surefoot.storage.file_names import MANIFEST_FILE
from surefoot.storage.json_file import open_json_document


class _RunOutcome(msgspec.Struct):
    directory_name: str = msgspec.field(name="folder")
    error: str | None = msgspec.field(name="error")


class SweepManifest(msgspec.Struct, kw_only=True):
    """The schema of `sweep.json`.

    Attributes:
        batch_count: The number of calls that have added runs.
        alpha_fractions: By directory name, also of runs that the last call omitted.
        runs: Each `Trial` as JSON. It is kept encoded, as the file is rewritten after every run.
    """

    format_version: int = msgspec.field(name="format_version", default=get_format_version("sweep"))
    batch_count: int = msgspec.field(name="batch_count", default=0)
    alpha_fractions: dict[str, float] = msgspec.field(name="alpha_fractions", default_factory=dict)
    runs: list[msgspec.Raw] = msgspec.field(name="runs", default_factory=list)

    def allocate_alpha(self, names: list[str]) -> None:
        """Divide the next batch's fraction equally among those of `names` that have none (Bonferroni)."""
        if added := [name for name in names if name not in self.alpha_fractions]:
            self.batch_count += 1
            fraction = get_attempt_alpha_fraction(self.batch_count)
            self.alpha_fractions |= dict.fromkeys(added, fraction / len(added))

    def get_failures(self) -> list[str]:
        outcomes = (msgspec.json.decode(run, type=_RunOutcome) for run in self.runs)
        return [f"{outcome.directory_name}: {outcome.error}" for outcome in outcomes if outcome.error]

    def write(self, directory: Path) -> None:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with open_atomic(directory / MANIFEST_FILE, "wb") as file:
                file.write(msgspec.json.encode(self))
        except OSError as error:
            raise BadInput(f"Cannot write to {directory}: {error.strerror}.") from None


def read_manifest(directory: Path) -> SweepManifest:
    path = directory / MANIFEST_FILE
    if not path.exists():
        return SweepManifest()
    with open_json_document(path, "sweep") as document:
        msgspec.convert(document.get("runs"), list[_RunOutcome])
        return msgspec.json.decode(msgspec.json.encode(document), type=SweepManifest)
