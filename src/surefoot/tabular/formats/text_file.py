"""Reading the text of a model file or a policy file."""

import functools
import gzip
import itertools
import zlib
from pathlib import Path

from surefoot.core.errors import BadInput
from surefoot.core.text import detect_encoding

MAX_TEXT_BYTES = 2**30
CHUNK_BYTES = 2**20


def strip_gzip_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_text(path: Path) -> str:
    """Return the decoded file with LF line endings. A file named *.gz is decompressed."""
    if (size := path.stat().st_size) <= MAX_TEXT_BYTES:
        try:
            with open(path, "rb") if strip_gzip_suffix(path) == path else gzip.open(path) as file:
                chunks = iter(functools.partial(file.read, CHUNK_BYTES), b"")
                size = len(data := b"".join(itertools.islice(chunks, MAX_TEXT_BYTES // CHUNK_BYTES + 1)))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadInput(f"Cannot decompress {path.name}: {error}.") from None
    if size > MAX_TEXT_BYTES:
        raise BadInput(
            f"A text file may have at most {MAX_TEXT_BYTES // 2**30} GiB. Use NPZ for larger models."
        )
    try:
        return data.decode(detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise BadInput(f"The text is damaged: {error}.") from None
