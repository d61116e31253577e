"""Reading text files, however they were saved."""

import codecs
import io
import math
import re
import unicodedata
import warnings
from pathlib import Path

from thinly._printing import printable

# As safetensors allows a header.
MOST_JSON_BYTES = 100_000_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_NARROW = "utf-8-sig"
_SAMPLE_BYTES = 2**16
# All but white space, the escape of coloured logs, and the end mark of DOS.
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_BAD_BYTES = re.compile(r"[\udc80-\udcff]")


def read_text(path: Path, limit: int | None = None) -> str:
    """A file, or its first `limit` characters, with plain line ends. It may be a pipe.

    A file that is blank, or is not text, is an error.
    """
    name = printable(path)
    try:
        with open(path, "rb") as file:
            data = bytearray(file.read(_SAMPLE_BYTES))
            encoding = _encoding_of(bytes(data))
            if encoding is None:
                raise ValueError(f"{name} is not a text file; unpack it, or save it as UTF-8")
            # The longest character is a line end of two units, or one of four bytes.
            enough = math.inf if limit is None else 4 + limit * (8 if "32" in encoding else 4)
            while len(data) < enough and (more := file.read(2**20)):
                data += more
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None

    def decoded(encoding: str, errors: str = "replace") -> str:
        count = None if limit is None else min(limit, len(data))
        return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read(count)

    text = decoded(encoding, "surrogateescape" if encoding == _NARROW else "replace")
    if bad := _BAD_BYTES.subn("", text)[1]:
        # A few bad bytes among many good characters are damage, not another encoding.
        foreign = len(text) - len(text.encode("ascii", "ignore"))
        if 2 * bad >= foreign and not data.startswith(codecs.BOM_UTF8):
            warnings.warn(f"{name} is not Unicode, so it is read as Windows-1252", stacklevel=2)
            encoding = "cp1252"
        text = decoded(encoding)
    if not text.strip():
        raise ValueError(f"{name} has no text in it")
    return text


def read_bytes(path: Path, limit: int) -> bytes:
    """The first `limit` bytes of the same in UTF-8."""
    return read_text(path, limit).encode()[:limit]


def read_settings(path: Path) -> str:
    """The text of a JSON file. One that is too large to be settings is refused unread."""
    if (size := path.stat().st_size) > MOST_JSON_BYTES:
        raise ValueError(
            f"{printable(path)} has {size:,} bytes, but a JSON file may have {MOST_JSON_BYTES:,}"
        )
    return read_text(path)


def _encoding_of(sample: bytes) -> str | None:
    """None if it is not text. Legacy encodings count as UTF-8 here."""
    marked = next((name for mark, name in _MARKS if sample.startswith(mark)), None)
    if marked is None and len(_CONTROLS.findall(sample.decode("latin-1"))) <= len(sample) / 100:
        return _NARROW
    readings = {
        name: sample.decode(name, "replace") for name in ([marked] if marked else _UNMARKED)
    }
    # Latin letters in the wrong byte order are Chinese ones, so the likeliest has most ASCII.
    return max(
        (name for name, text in readings.items() if _is_plausible(text)),
        key=lambda name: len(readings[name].encode("ascii", "ignore")),
        default=None,
    )


def _is_plausible(text: str) -> bool:
    unused = sum(each == "\ufffd" or unicodedata.category(each) in ("Cn", "Co") for each in text)
    return unused + len(_CONTROLS.findall(text)) <= len(text) / 50
