"""The reader of Parquet logs. Rows are numbered as in a data frame, from 0."""

from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.offline.formats.column_roles import ColumnRoles
from surefoot.offline.formats.log_table import Column, LogTable

METADATA_KEY = b"surefoot"


class LogMetadata(msgspec.Struct):
    """The spaces, which `Dataset.save` stores in the schema. None stands for an inferred space."""

    observations: ObservationSpec | None = msgspec.field(name="observations", default=None)
    actions: ActionSpec | None = msgspec.field(name="actions", default=None)


def read_parquet_log(path: Path, roles: ColumnRoles) -> tuple[LogTable, LogMetadata]:
    """Read the columns in `roles` one at a time, which bounds the memory."""
    with pyarrow.parquet.ParquetFile(path) as file:
        header, stored = file.schema_arrow.names, (file.schema_arrow.metadata or {}).get(METADATA_KEY, b"{}")
        indices = roles.resolve(header)
        if not file.metadata.num_rows:
            raise BadInput("The file has no rows.")

        def read_column(index: int) -> Column:
            return _convert_column(header[index], file.read([header[index]]).column(0))

        columns = {index: read_column(index) for index in indices.values}
        table = LogTable(header, indices, columns, read_column(indices.episode), "Row {}".format)
    return table, msgspec.json.decode(stored, type=LogMetadata)


def _convert_column(name: str, column: pa.ChunkedArray) -> Column:
    if column.null_count:
        raise BadInput(f"Row {pc.index(column.is_null(), True).as_py()}, column {name!r} is empty.")
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    data_type = column.type
    if (
        pa.types.is_list(data_type)
        or pa.types.is_large_list(data_type)
        or pa.types.is_fixed_size_list(data_type)
    ):
        lengths = pc.list_value_length(column).to_numpy()
        if (is_different := lengths != lengths[0]).any():
            row = is_different.argmax()
            raise BadInput(
                f"Row {row}, column {name!r} has {lengths[row]} values, and row 0 has {lengths[0]}."
            )
        return np.asarray(pc.list_flatten(column).to_numpy()).reshape(len(column), -1)
    if pa.types.is_temporal(data_type):
        return np.asarray(column.cast(pa.int32() if data_type.bit_width == 32 else pa.int64()))
    if pa.types.is_decimal(data_type):
        return np.asarray(column.cast(pa.float64()))
    return np.asarray(column) if pa.types.is_primitive(data_type) else column.cast(pa.string())
