"""The bytes that the demo trains on."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from thinly._text import read_bytes

_LIMIT = 16_000_000


def standard_library() -> bytes:
    """Python's own source, which every machine that runs this has."""
    root = Path(sysconfig.get_path("stdlib"))
    foreign = {"site-packages", "dist-packages", "test", "__pycache__", "encodings"}
    packages = [path for path in root.iterdir() if path.is_dir() and path.name not in foreign]
    files = [*root.glob("*.py"), *(file for path in packages for file in path.rglob("*.py"))]
    return b"".join(file.read_bytes() for file in sorted(files))[:_LIMIT]


def read_file(path: Path) -> bytes:
    """The start of a file. Text becomes UTF-8 with plain line ends, however it was saved."""
    return read_bytes(path, _LIMIT)


def split(data: bytes, context: int) -> tuple[Tensor, Tensor]:
    """Training and held-out bytes. The latter are a tenth, taken from all over the text."""
    needed = 20 * (context + 1)
    if len(data) < needed:
        raise ValueError(f"the text has {len(data)} bytes; the demo needs at least {needed}")
    pieces = 10 * max(1, min(50, len(data) // (100 * context)))
    parts = torch.frombuffer(bytearray(data), dtype=torch.uint8).tensor_split(pieces)
    return torch.cat([p for i, p in enumerate(parts) if i % 10 != 9]), torch.cat(parts[9::10])
