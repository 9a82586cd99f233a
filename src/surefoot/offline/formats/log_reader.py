"""Selection of the reader for a source of logged steps."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_path
from surefoot.offline.formats.column_roles import ColumnRoles
from surefoot.offline.formats.csv_log import read_csv_log
from surefoot.offline.formats.log_table import LogArrays, assemble_arrays
from surefoot.offline.formats.minari_log import open_minari_dataset, read_minari_log
from surefoot.offline.formats.parquet_log import read_parquet_log
from surefoot.offline.log_spaces import to_action_space, to_observation_space

_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MINARI_ID_PATTERN = r"[-\w/]+-v\d+"


def read_log(
    source: object, roles: ColumnRoles, *, decimal: str | None, labels: Mapping[str, Sequence[str]]
) -> LogArrays:
    """Read `source`, which is that of `Dataset.read`. An error starts with the file's path."""
    if decimal not in (None, ".", ","):
        raise BadInput(f"decimal={decimal!r} must be '.' or ','.")
    if hasattr(source, "iterate_episodes"):
        return read_minari_log(source, roles)
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"source must be a path or a Minari dataset, not a {type(source).__name__}.")
    path = validate_path("source", source)
    try:
        if path.is_dir() or (not path.exists() and re.fullmatch(_MINARI_ID_PATTERN, path.as_posix())):
            return read_minari_log(open_minari_dataset(path), roles)
        return _read_file(path, roles, decimal, labels)
    except (OSError, ValueError, pa.ArrowException, msgspec.DecodeError) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        pa.default_memory_pool().release_unused()


def _read_file(
    path: Path, roles: ColumnRoles, decimal: str | None, labels: Mapping[str, Sequence[str]]
) -> LogArrays:
    with path.open("rb") as file:
        signature = file.read(len(_PARQUET_SIGNATURE))
    if signature in _WORKBOOK_SIGNATURES:
        raise BadInput("This is a workbook or a ZIP archive. Save the sheet as CSV, or extract the file.")
    if signature != _PARQUET_SIGNATURE:
        return assemble_arrays(read_csv_log(path, roles, decimal, labels), labels)
    table, metadata = read_parquet_log(path, roles)
    arrays = assemble_arrays(table, labels)
    if metadata.observations and roles.observations is None:
        arrays = arrays._replace(observation_space=to_observation_space(metadata.observations))
    if metadata.actions and roles.actions is None:
        arrays = arrays._replace(action_space=to_action_space(metadata.actions))
    return arrays
