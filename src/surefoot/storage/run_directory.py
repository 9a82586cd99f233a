"""The run directory: locking and atomic writes."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec

from surefoot.constraints.limit import Limits
from surefoot.core.atomic_io import open_atomic
from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.run_config import RunConfig
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certificate import Certificate
from surefoot.policies.base import Policy
from surefoot.storage.comparison_file import RunComparisons
from surefoot.storage.file_names import (
    ARCHIVE_DIRECTORY,
    CERTIFICATE_FILE,
    CHECKPOINT_DIRECTORY,
    COMPARISON_FILE,
    CONFIG_FILE,
    EPISODES_FILE,
    IDENTITY_FILE,
    METRICS_FILE,
    POLICY_FILE,
    REPORT_FILE,
    START_POLICY_FILE,
    TENSORBOARD_DIRECTORY,
    TRACES_FILE,
    TRAINED_POLICY_FILE,
    list_checkpoints,
)
from surefoot.storage.identity_file import RunIdentity, read_identity
from surefoot.storage.json_file import format_json
from surefoot.storage.metrics_log import MetricsLog
from surefoot.storage.tensorboard import TensorBoardWriter
from surefoot.storage.traces_file import encode_traces

MAX_CHECKPOINT_COUNT = 2


def update_relative_paths(directory: Path) -> None:
    """Recompute the file references of a run that was written elsewhere and copied to `directory`."""
    if (directory / IDENTITY_FILE).exists():
        identity = read_identity(directory)
        with open_atomic(directory / IDENTITY_FILE, "wb") as file:
            file.write(identity.with_relative_paths(identity.relative_paths, directory).to_bytes())


def require_unused(path: Path) -> None:
    if _is_in_use(path):
        alternative = find_unused_path(path if path.name else path.resolve())
        raise BadInput(
            f"{path} is already in use, and nothing is overwritten. Choose another directory, such as "
            f"{alternative}."
            + (" To continue the run in it, resume it." if (path / CONFIG_FILE).exists() else "")
        )


def find_unused_path(path: Path) -> Path:
    """Return the first of `path`, `path-2`, `path-3`, ... that is unused."""
    alternatives = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], alternatives) if not _is_in_use(candidate))


class RunDirectory:
    """Locked by one process at a time. Files are replaced atomically."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tensorboard_writer: TensorBoardWriter | None = None
        try:
            (path / CHECKPOINT_DIRECTORY).mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(path / CHECKPOINT_DIRECTORY / ".lock", thread_local=False)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BadInput(f"{path} is already in use by a run that is still going.") from None
        except OSError as error:
            raise BadInput(f"Cannot write to {path}: {error.strerror}.") from None

    def close(self) -> None:
        if self._tensorboard_writer:
            self._tensorboard_writer.close()
        self._lock.release()

    def begin_training(
        self,
        *,
        config_text: str,
        identity: RunIdentity,
        limits: Limits,
        run_config: RunConfig,
        update_count: int,
        step_count: int,
    ) -> None:
        """Write the config and identity, archive earlier results, and open the logs at `update_count`."""
        with self._convert_os_errors():
            # These exist if the user chose an older checkpoint, as when the latest is damaged.
            later_checkpoints = [
                file for file in list_checkpoints(self.path) if int(file.stem) > update_count
            ]
            if later_checkpoints or (self.path / CERTIFICATE_FILE).exists():
                self._archive_results(
                    int(later_checkpoints[-1].stem) if later_checkpoints else update_count, later_checkpoints
                )
            for name in (COMPARISON_FILE, TRAINED_POLICY_FILE):  # of a run that was killed while saving
                (self.path / name).unlink(missing_ok=True)
            self._write_file(IDENTITY_FILE, identity.to_bytes())
            self._write_file(CONFIG_FILE, config_text.encode())
            self._metrics_log = MetricsLog(
                self.path, limits, run_config.log_info, update_count, run_config.log_all_episodes
            )
            self._tensorboard_writer = (
                TensorBoardWriter(self.path / TENSORBOARD_DIRECTORY, step_count)
                if run_config.tensorboard
                else None
            )

    def register_attempt(self, inputs_digest: str | None) -> int:
        """Count an evaluation before it starts, as it may be killed, and return its index from 1.

        An evaluation with the `inputs_digest` of an earlier one repeats its episodes, and keeps its index.
        """
        identity = read_identity(self.path)
        if inputs_digest and inputs_digest in identity.attempts:
            return identity.attempts.index(inputs_digest) + 1
        attempts = [*identity.attempts, inputs_digest]
        self._write_file(IDENTITY_FILE, msgspec.structs.replace(identity, attempts=attempts).to_bytes())
        return len(attempts)

    def log_update(self, metrics: dict[str, Any], episodes: EpisodeStatistics) -> None:
        with self._convert_os_errors():
            self._metrics_log.log_update(metrics, episodes)
            if self._tensorboard_writer:
                self._tensorboard_writer.log_update(metrics)

    def save_checkpoint(self, update_count: int, checkpoint: bytes) -> None:
        with self._convert_os_errors():
            self._metrics_log.flush()
            self._write_file(f"{CHECKPOINT_DIRECTORY}/{update_count:08}.safetensors", checkpoint)
            for old in list_checkpoints(self.path)[:-MAX_CHECKPOINT_COUNT]:
                old.unlink()

    def save_policy(self, policy: Policy) -> None:
        self._write_file(POLICY_FILE, policy.to_bytes())

    def save_start_policy(self, policy: Policy) -> None:
        self._write_file(START_POLICY_FILE, policy.to_bytes())

    def save_results(
        self, policy: Policy, trained_policy: Policy, certificate: Certificate, comparisons: RunComparisons
    ) -> None:
        """The certificate is written last, as it marks the run as finished."""
        if comparisons.kept_start_policy:
            self._write_file(TRAINED_POLICY_FILE, trained_policy.to_bytes())
        self.save_policy(policy)
        if comparisons != RunComparisons():
            self._write_json(COMPARISON_FILE, comparisons.to_document())
        compared = [x for x in (comparisons.baseline, comparisons.start_policy) if x]
        certificates = [certificate, *(x.first for x in compared), *(x.second for x in compared)]
        self._write_file(TRACES_FILE, encode_traces(certificates))
        self._write_json(CERTIFICATE_FILE, certificate.as_json())

    def _archive_results(self, update_count: int, later_checkpoints: list[Path]) -> None:
        archive = find_unused_path(self.path / ARCHIVE_DIRECTORY / f"update-{update_count}")
        archive.mkdir(parents=True, exist_ok=True)
        for name in (CONFIG_FILE, POLICY_FILE, *((METRICS_FILE, EPISODES_FILE) if later_checkpoints else ())):
            if (self.path / name).exists():
                shutil.copy(self.path / name, archive)
        identity = read_identity(self.path)
        relative_paths = {path: f"../../{relative}" for path, relative in identity.relative_paths.items()}
        (archive / IDENTITY_FILE).write_bytes(
            msgspec.structs.replace(identity, relative_paths=relative_paths).to_bytes()
        )
        results = (REPORT_FILE, CERTIFICATE_FILE, COMPARISON_FILE, TRAINED_POLICY_FILE, TRACES_FILE)
        for file in (*(self.path / name for name in results), *later_checkpoints):
            if file.exists():
                file.replace(archive / file.name)

    def _write_json(self, name: str, document: object) -> None:
        self._write_file(name, format_json(document))

    def _write_file(self, name: str, content: bytes) -> None:
        with self._convert_os_errors(), open_atomic(self.path / name, "wb") as file:
            file.write(content)

    @contextlib.contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailed(f"Cannot write {error.filename or self.path}: {error.strerror}.") from error


def _is_in_use(path: Path) -> bool:
    """A run that was killed before it wrote its config leaves its directory unused."""
    ignored_paths = {path / CHECKPOINT_DIRECTORY, path / CHECKPOINT_DIRECTORY / ".lock", path / IDENTITY_FILE}
    ignored_paths |= {path / f".{name}.partial" for name in (CONFIG_FILE, IDENTITY_FILE)}
    return path.exists() and (not path.is_dir() or any(x not in ignored_paths for x in path.rglob("*")))
