"""Reading text files, however they were saved."""

import codecs
import re
import warnings
from pathlib import Path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19]")


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """A file, or its first `limit` bytes. Unicode becomes UTF-8 with plain line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(None if limit is None else 4 * limit)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if encoding := _wide_encoding(data):
        data = data.decode(encoding, errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")[:limit]


def read_text(path: Path, limit: int | None = None) -> str:
    """The same as a string. A file that is blank, or is not text, is an error."""
    data = read_bytes(path, limit)
    if len(_CONTROLS.findall(data[:4096])) > len(data[:4096]) / 100:
        raise ValueError(f"{path} is not a text file; unpack it, or save it as UTF-8")
    try:
        # Incrementally, because the limit may fall inside a character.
        text = codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        text = data.decode(errors="replace")
        # A few bad bytes among many good characters are damage, not another encoding.
        if 2 * text.count("\ufffd") >= len(text) - len(text.encode("ascii", "ignore")):
            warnings.warn(f"{path} is not Unicode, so it is read as Windows-1252", stacklevel=2)
            text = data.decode("cp1252", errors="replace")
    if not text.strip():
        raise ValueError(f"{path} has no text in it")
    return text


def _wide_encoding(data: bytes) -> str | None:
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    # Without a mark, UTF-16 shows in the zero that goes with each space, line end or Latin letter.
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if marked or max(even, odd) <= 10 * min(even, odd) + len(data[:4096]) / 100:
        return marked
    return "utf-16-le" if odd > even else "utf-16-be"
