"""User-supplied text: its encoding, the comparison of names, and escaping for terminals."""

import re
import unicodedata

from surefoot.core.errors import BadInput

#: With more candidates, a short Windows-1252 file can be taken for another single-byte encoding.
TEXT_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")

# C0, DEL, C1, the line and paragraph separators, and the bidirectional embeddings, overrides and isolates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# The soft hyphen, the zero-width space, the directional marks, the word joiner and the byte-order mark.
_INVISIBLE_CHARACTERS = re.compile(r"[\xad\u200b\u200e\u200f\u2060\ufeff]")


def detect_encoding(data: bytes) -> str:
    """Return the name of the codec of `data`, which may be the prefix of a file."""
    import chardet  # slow to import

    result = chardet.detect(data, include_encodings=TEXT_ENCODINGS, max_bytes=len(data) + 1)
    if result["encoding"] is None:
        raise BadInput("The file is not text in UTF-8, UTF-16 or Windows-1252.")
    return result["encoding"]


def normalize_name(name: str) -> str:
    """Return `name` in Unicode form NFC, without invisible characters, and with single ASCII spaces."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", name)).split())


def escape_control_characters(text: str, *, keep_newlines: bool = False) -> str:
    r"""Return `text` with each control character replaced by its Python escape, such as `\x1b`.

    Pass `keep_newlines=True` for a multi-line message, and leave it False for a name.
    """
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)
