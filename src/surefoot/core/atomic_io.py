"""Atomic file writes: write to a temporary file, then rename or link it."""

import contextlib
import itertools
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from surefoot.core.errors import BadInput
from surefoot.core.text import escape_control_characters
from surefoot.core.validation import validate_path

logger = logging.getLogger(__name__)


def validate_new_file(name: str, value: object) -> Path:
    """Return `value` as a path that does not exist, in a writable directory."""
    if (path := validate_path(name, value)).exists():
        raise BadInput(f"{path} already exists, and nothing is overwritten. Choose another name.")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise BadInput(f"The directory {path.parent} does not exist, or cannot be written to.")
    return path


@contextlib.contextmanager
def open_atomic(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Like `open`, but `path` is unchanged unless the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with _open_synced(temporary_path, mode, options) as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class OutputFile:
    """A file that is written atomically, any number of times, and never replaces another writer's file.

    If the name is taken when a write completes, the content goes to the first free name of `NAME-2.EXT`,
    `NAME-3.EXT`, ..., so neither file is lost.

    Attributes:
        path: The destination of the last write. Report this path to the user.
    """

    def __init__(self, path: Path) -> None:
        self.path = self._requested_path = path
        self._signature: tuple[int, int, int] | None = None

    @contextlib.contextmanager
    def open(self, mode: str, **options: Any) -> Iterator[IO[Any]]:
        """Like `open`. No file is created unless the block succeeds."""
        with self.stage() as temporary_path, _open_synced(temporary_path, mode, options) as file:
            yield file

    @contextlib.contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield a temporary path for a writer that takes a path, and publish it if the block succeeds."""
        temporary_path = self.path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            yield temporary_path
            self._publish(temporary_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _publish(self, temporary_path: Path) -> None:
        signature, requested = _get_signature(temporary_path), self._requested_path
        if self._signature and self._signature == _get_signature(self.path):
            temporary_path.replace(self.path)
        else:
            alternatives = (
                requested.with_stem(f"{requested.stem}-{number}") for number in itertools.count(2)
            )
            candidates = itertools.chain([requested], alternatives)
            self.path = next(path for path in candidates if _link_if_absent(temporary_path, path))
            if self.path != requested:
                message = f"{requested} was written by something else and is kept. Saved to {self.path}."
                logger.warning("%s", escape_control_characters(message))
        self._signature = signature


def _get_signature(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _link_if_absent(source: Path, target: Path) -> bool:
    """Atomically link `target` to `source`. Return False if `target` exists."""
    try:
        try:
            target.hardlink_to(source)
        except FileExistsError:
            raise
        except OSError:  # a file system without hard links: reserve the name, then replace it
            target.touch(exist_ok=False)
            source.replace(target)
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def _open_synced(path: Path, mode: str, options: dict[str, Any]) -> Iterator[IO[Any]]:
    with path.open(mode, **options) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
