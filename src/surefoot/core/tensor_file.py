"""Stored arrays: a safetensors file with a JSON description that carries its format version."""

import contextlib
from collections.abc import Iterator

import msgspec
import numpy as np
import safetensors.numpy

from surefoot.core.errors import BadInput
from surefoot.core.migrations import Document, FormatName, get_format_version, migrate_document

_DTYPES = {
    "BOOL": "bool", "C64": "complex64", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip


def encode_tensor_file(
    format_name: FormatName, arrays: dict[str, np.ndarray], description: Document
) -> bytes:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # A dtype that safetensors lacks, such as int4 or complex128, is stored as bytes along a last axis.
    if raw_dtypes := {
        name: x.dtype.name for name, x in arrays.items() if x.dtype.name not in _DTYPES.values()
    }:
        arrays |= {name: arrays[name][..., None].view(np.uint8) for name in raw_dtypes}
        description = description | {"raw_dtypes": raw_dtypes}
    # Stored as an array, because safetensors reads metadata only from files and writes it in no fixed order.
    text = msgspec.json.encode({"format_version": get_format_version(format_name)} | description)
    return safetensors.numpy.save(arrays | {"description": np.frombuffer(text, np.uint8)})


@contextlib.contextmanager
def decode_tensor_file(
    format_name: FormatName, data: bytes
) -> Iterator[tuple[dict[str, np.ndarray], Document]]:
    """Yield the arrays and the description, migrated to the current version.

    Raises:
        BadInput: `data` is invalid, or the `with` block raises a `KeyError` or a msgspec error.
    """
    try:
        arrays = {
            name: np.frombuffer(tensor["data"], _get_dtype(_DTYPES[tensor["dtype"]])).reshape(tensor["shape"])
            for name, tensor in safetensors.deserialize(data)
        }
        description = msgspec.json.decode(arrays.pop("description").tobytes(), type=dict)
        for name, dtype in description.get("raw_dtypes", {}).items():
            arrays[name] = arrays[name].view(_get_dtype(dtype))[..., 0]
        required = {"format_version": description["format_version"], "arrays": arrays}
        document = migrate_document(format_name, description | required)
        yield document.pop("arrays"), document
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError) as error:
        raise BadInput(f"The file is truncated, damaged or not a Surefoot {format_name} ({error}).") from None


def _get_dtype(name: str) -> np.dtype:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (registers bfloat16 and others; slow, so only on demand)
    return np.dtype(name)
