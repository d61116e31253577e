"""Paths with any name."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. Unlike Path.expanduser, it leaves `~draft` as a name."""
    return Path(os.path.expanduser(path))


def is_utf8(path: Path) -> bool:
    """Whether safetensors and tokenizers, which spell every path in UTF-8, can find it."""
    return str(path).encode(errors="replace") == os.fsencode(path)


@contextlib.contextmanager
def in_utf8(path: Path) -> Iterator[Path]:
    """The path if it `is_utf8`, and else a passing link to it that is."""
    if is_utf8(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        link.symlink_to(path.absolute())
        yield link
