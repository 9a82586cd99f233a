"""Checkpoints of CPI's last certified policy."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from surefoot.algorithms.cpi.result import PolicyTable
from surefoot.core.atomic_io import OutputFile, validate_new_file
from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.validation import validate_path
from surefoot.storage.file_names import POLICY_FILE
from surefoot.tabular.formats.csv_writer import write_policy
from surefoot.tabular.model import FiniteCMDP

if TYPE_CHECKING:
    from surefoot.policies.base import Policy


class PolicyOutput:
    """A new file that each `save` replaces atomically: CSV for `csv_model`, or else safetensors."""

    def __init__(self, path: Path, csv_model: FiniteCMDP | None = None) -> None:
        self._file, self._csv_model = OutputFile(validate_new_file("out", path)), csv_model

    @classmethod
    def create(cls, out: str | os.PathLike[str], model: FiniteCMDP | None) -> Self:
        """`out` is a directory, unless it ends in .safetensors or .csv."""
        from surefoot.storage.run_directory import require_unused

        path = validate_path("out", out)
        if (suffix := path.suffix.lower()) == ".safetensors":
            return cls(path)
        if suffix == ".csv":
            if model is None:
                raise BadInput(f"out={path} is CSV, which is for a FiniteCMDP. Name a directory instead.")
            return cls(path, model)
        require_unused(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"Cannot write to {path}: {error.strerror}.") from None
        return cls(path / POLICY_FILE)

    @property
    def path(self) -> Path:
        return self._file.path

    @property
    def is_csv(self) -> bool:
        return self._csv_model is not None

    def save(self, policy: PolicyTable | Policy) -> None:
        try:
            if self._csv_model is None:
                with self._file.open("wb") as file:
                    file.write(_serialize_policy(policy))
            else:
                with self._file.stage() as path:
                    write_policy(self._csv_model, np.asarray(policy), path)
        except OSError as error:
            raise RunFailed(f"Cannot write {self.path}: {error.strerror}.") from error


def is_directory_path(out: object) -> bool:
    """Return whether `out=` names a directory."""
    return not isinstance(out, PolicyOutput | None) and validate_path("out", out).suffix.lower() not in (
        ".safetensors",
        ".csv",
    )


def to_output_policy(policy: PolicyTable | Policy, model: FiniteCMDP | None) -> PolicyTable | Policy:
    """Return the probabilities of `policy` on `model` if it has no controller, or else what a user gets."""
    if isinstance(policy, np.ndarray):
        return policy
    from surefoot.algorithms.cpi.paired_bounds import unwrap_policy
    from surefoot.policies.mixture import Mixture

    if not isinstance(policy, Mixture):
        return policy
    if model is None or policy.has_function_component:
        return unwrap_policy(policy)
    return policy.probabilities(np.arange(model.states), model.available)


def _serialize_policy(policy: PolicyTable | Policy) -> bytes:
    from surefoot.policies.mixture import create_table_policy

    return (create_table_policy(policy) if isinstance(policy, np.ndarray) else policy).to_bytes()
