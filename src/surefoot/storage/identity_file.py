"""`identity.json`: what a run directory's certificate is about, and the evaluations that it has had."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from surefoot.core.migrations import get_format_version
from surefoot.storage.file_names import ARCHIVE_DIRECTORY, CERTIFICATE_FILE, IDENTITY_FILE
from surefoot.storage.json_file import format_json, open_json_document

type Fingerprints = dict[str, str]

ENVIRONMENT_FINGERPRINTS = ("behavior", "code", "arguments")
MAX_HASHED_BYTES = 2**26


class SourceFile(msgspec.Struct, frozen=True):
    path: str = msgspec.field(name="path")
    sha256: str = msgspec.field(name="sha256")


class RunIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """The schema of `identity.json`.

    Attributes:
        fingerprints: Of the task on which the run was last trained.
        config_digest: Of the entries of `config.toml` that define the evaluated task.
        training_digest: Of `network=`, a `start_policy=` function and earlier environments.
        source_files: The files that the environment depends on.
        relative_paths: Maps an absolute path to the path relative to the run directory.
        alpha_fraction: This run's fraction of a sweep's alpha.
        attempts: The digest of each evaluation's inputs, or None if it is not reproducible.
    """

    format_version: int = msgspec.field(name="format_version", default=get_format_version("identity"))
    fingerprints: dict[str, str] = msgspec.field(name="fingerprints", default_factory=dict)
    config_digest: str | None = msgspec.field(name="config_digest", default=None)
    training_digest: str | None = msgspec.field(name="training_digest", default=None)
    source_files: list[SourceFile] = msgspec.field(name="source_files", default_factory=list)
    relative_paths: dict[str, str] = msgspec.field(name="relative_paths", default_factory=dict)
    alpha_fraction: float = msgspec.field(name="alpha_fraction", default=1.0)
    attempts: list[str | None] = msgspec.field(name="attempts", default_factory=list)

    def to_bytes(self) -> bytes:
        return format_json(self)

    def resolve_path(self, path: str, directory: Path) -> str:
        """Return the file's location in a project that moved with `directory`, and otherwise `path`."""
        if (relative := self.relative_paths.get(path)) is None:
            return path
        candidate = (directory.resolve() / relative).resolve()
        return str(candidate) if candidate.exists() else path

    def with_relative_paths(self, paths: Iterable[str], directory: Path) -> RunIdentity:
        directory = directory.resolve()
        relative_paths = {
            path: Path(os.path.relpath(path, directory)).as_posix()
            for path in paths
            if Path(path).anchor == directory.anchor
        }
        return msgspec.structs.replace(self, relative_paths=relative_paths)

    def has_edited_source(self, directory: Path) -> bool:
        """Whether a source file that still exists differs from the one that the run used."""
        return any(
            current.sha256 != file.sha256
            for file in self.source_files
            for current in read_source_files([Path(self.resolve_path(file.path, directory))])
        )


def read_identity(directory: Path) -> RunIdentity:
    """A directory from before `identity.json` has no fingerprints, and one attempt for each certificate."""
    path = directory / IDENTITY_FILE
    if not path.exists():
        certificates = [
            *directory.glob(CERTIFICATE_FILE),
            *directory.glob(f"{ARCHIVE_DIRECTORY}/*/{CERTIFICATE_FILE}"),
        ]
        return RunIdentity(attempts=[None] * len(certificates))
    with open_json_document(path, "identity") as document:
        return msgspec.convert(document, RunIdentity)


def read_source_files(paths: Iterable[Path]) -> list[SourceFile]:
    files = sorted({path.resolve() for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)})
    return [SourceFile(str(file), _hash_file(file)) for file in files]


def _hash_file(path: Path) -> str:
    """The hash of a large data file covers its size and its first `MAX_HASHED_BYTES`."""
    with path.open("rb") as file:
        return hashlib.sha256(b"%d:%b" % (path.stat().st_size, file.read(MAX_HASHED_BYTES))).hexdigest()


def is_same_environment(first: Fingerprints, second: Fingerprints) -> bool:
    """An unknown fingerprint equals no other."""
    return all(name in first and first[name] == second.get(name) for name in ENVIRONMENT_FINGERPRINTS)


def has_changed_environment(first: Fingerprints, second: Fingerprints) -> bool:
    """Whether the environment is known to differ. An edit that leaves its trace unchanged does not count."""
    names = {"behavior" if "behavior" in first.keys() & second.keys() else "code", "arguments"}
    return not names.isdisjoint(find_differences(first, second))


def is_same_task(first: Fingerprints, second: Fingerprints) -> bool:
    """Whether both have the same environment and limits."""
    return (
        is_same_environment(first, second) and "limits" in first and first["limits"] == second.get("limits")
    )


def find_differences(first: Fingerprints, second: Fingerprints) -> list[str]:
    """The names of the fingerprints that both have, with different values."""
    return [name for name, digest in first.items() if second.get(name, digest) != digest]
