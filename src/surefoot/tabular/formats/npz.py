"""The NPZ format: one array per argument of `FiniteCMDP`, and `cost_NAME` for each cost."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.tabular.formats.model_arguments import ModelArguments

MAX_ARRAY_BYTES = 2**34
ARRAY_NAMES = [name for name in ModelArguments.__annotations__ if name != "costs"]
#: Sparse transitions are stored as these three arrays.
CSR_ARRAY_NAMES = ("transitions_data", "transitions_indices", "transitions_indptr")


def read_npz(path: Path) -> ModelArguments:
    try:
        _check_sizes(path)
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: array if array.ndim else array.item() for name, array in file.items()}
        if all(name in arrays for name in CSR_ARRAY_NAMES):
            data, indices, indptr = map(arrays.pop, CSR_ARRAY_NAMES)
            shape = (len(indptr) - 1, len(arrays.get("rewards", ())))
            arrays["transitions"] = sparse.csr_array((data, indices, indptr), shape)
            arrays["transitions"].check_format(full_check=True)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"Cannot read it as NPZ: {error}.") from None
    costs = {
        name.removeprefix("cost_"): arrays.pop(name) for name in list(arrays) if name.startswith("cost_")
    }
    for name in arrays.keys() - set(ARRAY_NAMES):
        raise make_unknown_name_error("array", name, [*ARRAY_NAMES, "cost_NAME"])
    if not {"transitions", "rewards"} <= arrays.keys():
        raise BadInput("The file needs the arrays `transitions` and `rewards`.")
    return cast(ModelArguments, arrays | {"costs": costs})


def _check_sizes(path: Path) -> None:
    """Raise `ValueError` before any allocation if the arrays are too large, or larger than their data."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
            raise ValueError(f"its uncompressed size exceeds {MAX_ARRAY_BYTES // 2**30} GiB")
        for member in archive.infolist():
            with archive.open(member) as file:
                is_version_1 = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
                    file
                )
            if (size := math.prod(shape) * max(dtype.itemsize, 1)) > member.file_size and not dtype.hasobject:
                raise ValueError(f"{member.filename} declares {size:,} bytes and has {member.file_size:,}")
