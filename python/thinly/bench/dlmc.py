"""Reading the patterns of the Deep Learning Matrix Collection."""

import gzip
import zlib
from pathlib import Path

import torch

from thinly import ops


def read_dlmc(folder: Path) -> list[tuple[str, ops.Csr]]:
    """The name and the pattern of each file under the folder."""
    files = sorted([*folder.rglob("*.smtx"), *folder.rglob("*.smtx.gz")])
    if not files:
        raise ValueError(f"--data is {folder}; name a folder of DLMC files, *.smtx or *.smtx.gz")
    return [(path.name.partition(".smtx")[0], _read_pattern(path)) for path in files]


def _read_pattern(path: Path) -> ops.Csr:
    """The file is text: `rows, cols, kept`, then the CSR offsets, then the columns."""
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        rows, cols, kept, *rest = map(int, content.replace(b",", b" ").split())
        indices = torch.tensor(rest, dtype=torch.int64)
        return ops.Csr((rows, cols), indices[: rows + 1], indices[rows + 1 :], torch.ones(kept))
    except (EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is not a DLMC file: {error}") from None
