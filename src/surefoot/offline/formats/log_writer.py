"""Writing a `Dataset` as Parquet or CSV, under the column names that `Dataset.read` expects by default."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from surefoot.core.atomic_io import OutputFile, validate_new_file
from surefoot.core.errors import BadInput, RunFailed
from surefoot.offline.formats import column_roles
from surefoot.offline.formats.parquet_log import METADATA_KEY, LogMetadata
from surefoot.tabular.formats.csv_names import escape_name

if TYPE_CHECKING:
    from surefoot.offline.dataset import Dataset


def validate_log_path(name: str, value: object) -> Path:
    if (path := validate_new_file(name, value)).suffix.lower() not in (".parquet", ".csv"):
        raise BadInput(f"A log is saved as a .parquet or a .csv file, not as {path.name}.")
    return path


def write_log(data: Dataset, path: str | os.PathLike[str]) -> Path:
    output = OutputFile(validate_log_path("path", path))
    is_csv, ids = output.path.suffix.lower() == ".csv", data.episode_ids
    if ids.dtype.kind == "T":
        ids = np.array([escape_name(x) if is_csv else x for x in ids.tolist()], object)
    columns = {column_roles.EPISODE: np.repeat(ids, np.diff(data.offsets))}
    for stem, values in ((column_roles.OBSERVATION, data.observations), (column_roles.ACTION, data.actions)):
        columns |= {f"{stem}_{index}": column for index, column in enumerate(values.T)}
    columns[column_roles.REWARD] = data.rewards
    columns |= {column_roles.COST_PREFIX + name: values for name, values in data.costs.items()}
    if data.probabilities is not None:
        columns[column_roles.PROBABILITY] = data.probabilities
    metadata = LogMetadata(
        observations=data.observation_spec, actions=data.action_spec if data.has_action_space else None
    )
    table = pa.table(columns, metadata={METADATA_KEY: msgspec.json.encode(metadata)})
    try:
        with output.open("wb") as file:
            (pyarrow.csv.write_csv if is_csv else pyarrow.parquet.write_table)(table, file)
    except OSError as error:
        raise RunFailed(f"Cannot write {output.path}: {error.strerror or error}.") from error
    return output.path
