"""A safetensors file's tensors, as views of the mapped file.

The library's own views take 10 us each, which is a quarter of the time to load a small layer.
"""

import math
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from thinly._paths import in_utf8

_COMMON_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


def mapped(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors by name, and the metadata."""
    # This checks that the tensors follow one another from the header to the file's end.
    with in_utf8(file) as place, safe_open(place, "pt") as opened:
        size = os.path.getsize(place)
        data = torch.from_file(os.fspath(place), False, size, dtype=torch.uint8).numpy()
        offset, tensors = 8 + int.from_bytes(data[:8], "little"), {}
        for name in opened.offset_keys():
            tensors[name] = _view(opened, name, data, offset)
            offset += tensors[name].nbytes
        return dict(sorted(tensors.items())), opened.metadata() or {}


def _view(opened: Any, name: str, data: Any, offset: int) -> Tensor:
    entry = opened.get_slice(name)
    dtype, shape = _COMMON_DTYPES.get(entry.get_dtype()), entry.get_shape()
    if dtype is None or 0 in shape:
        return opened.get_tensor(name)
    flat = torch.frombuffer(data, dtype=dtype, count=math.prod(shape), offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)
