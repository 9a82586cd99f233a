"""Selection of a model reader by file extension."""

import os
import zipfile
from collections.abc import Sequence

from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_path
from surefoot.tabular.base import StateLabel
from surefoot.tabular.formats.csv_model import parse_csv_model
from surefoot.tabular.formats.drn import read_drn
from surefoot.tabular.formats.explicit_model import to_model_arguments
from surefoot.tabular.formats.model_arguments import ModelArguments
from surefoot.tabular.formats.npz import read_npz
from surefoot.tabular.formats.prism import read_pexp, read_tra
from surefoot.tabular.formats.text_file import read_text, strip_gzip_suffix

EXPLICIT_READERS = {".tra": read_tra, ".pexp": read_pexp, ".drn": read_drn}
EXPORT_ADVICE = "Export the model from PRISM as .tra or .pexp, or from Storm as .drn."
UNSUPPORTED_FORMATS = {
    (".umb", ".umbt"): f"UMB files are not supported. {EXPORT_ADVICE}",
    (".jani",): f"JANI files are not supported. {EXPORT_ADVICE}",
    (".prism", ".nm", ".pm", ".sm"): f"The PRISM language is not supported. {EXPORT_ADVICE}",
    (".pomdp", ".pomdpx"): "POMDP files are not supported.",
    (".lab", ".sta", ".srew", ".trew", ".rew"): "This is a companion file. Give the .tra file beside it.",
    (".xz", ".bz2", ".zst"): "The only supported compression is gzip.",
    (".xls", ".parquet", ".mat", ".npy", ".json"): "Files of this type are not supported. Use CSV or NPZ.",
}


def read_model_file(
    path: str | os.PathLike[str],
    *,
    start: object,
    terminal: Sequence[StateLabel] | None,
    reward: str | None,
    goal: str | None,
) -> ModelArguments:
    """Read a model in any supported format. `FiniteCMDP.read` documents the arguments."""
    path = validate_path("path", path)
    suffix = strip_gzip_suffix(path).suffix.lower()
    for suffixes, message in UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise BadInput(message)
    try:
        if reader := EXPLICIT_READERS.get(suffix):
            return to_model_arguments(reader(path), reward=reward, goal=goal)
        if reward or goal:
            raise BadInput(f"{reward=} and {goal=} apply only to {', '.join(EXPLICIT_READERS)} files.")
        if suffix == ".npz":
            return read_npz(path)
        if zipfile.is_zipfile(path):
            raise BadInput("This is a workbook or an archive. Save the sheet as CSV.")
        return parse_csv_model(read_text(path), start, terminal=[] if terminal is None else terminal)
    except OSError as error:
        raise BadInput(f"{error.strerror}.") from None
