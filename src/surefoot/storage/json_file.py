"""Reading and formatting the JSON files of a run or a sweep."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from surefoot.core.errors import BadInput
from surefoot.core.migrations import Document, FormatName, migrate_document


def format_json(document: object) -> bytes:
    """Return `document` as an indented JSON file."""
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


@contextlib.contextmanager
def open_json_document(path: Path, format_name: FormatName) -> Iterator[Document]:
    """Yield the JSON object in `path`, migrated to the current version of its format.

    Raises:
        BadInput: The file is unreadable or invalid, or the `with` block raises BadInput or a msgspec error.
    """
    try:
        yield migrate_document(format_name, msgspec.json.decode(path.read_bytes(), type=dict))
    except (OSError, msgspec.DecodeError, BadInput) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from None
