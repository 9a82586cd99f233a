"""The forms in which `report` and `replay` take a stored run."""

import os
from pathlib import Path
from typing import Protocol, runtime_checkable

from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_path


@runtime_checkable
class StoredResult(Protocol):
    """A `Run`, a `Sweep` or one run of a sweep. Their own modules import JAX, which reports do not need."""

    @property
    def folder(self) -> Path | None: ...


type RunReference = StoredResult | str | os.PathLike[str]


def get_run_directory(run: object, purpose: str) -> Path:
    """Return the directory of a `RunReference`. `purpose`, such as "report", is for the error message."""
    directory = run.folder if isinstance(run, StoredResult) else run
    if directory is None:
        raise BadInput(f"A {purpose} needs the directory of a run. Train with out=.")
    return validate_path("run", directory)
