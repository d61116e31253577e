"""A hash of each tensor, kept in the header of the file that holds it."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from thinly.checkpoint._manifest import decoded, parsed

_KEY = "thinly.checksums"
_BYTES_FOR_A_THREAD = 2**24


def _of_one(tensor: Tensor) -> str:
    # Unlike the one-call form, `update` lets other threads run in every release.
    hasher = xxhash.xxh3_64()
    # A view through NumPy would cost more than hashing a small tensor does.
    hasher.update(memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())))
    return hasher.hexdigest()


def _of_all(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Of contiguous tensors on the CPU, with as many threads as torch copies them with."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    threads = min(torch.get_num_threads(), size // _BYTES_FOR_A_THREAD)
    if threads < 2:
        return {name: _of_one(tensor) for name, tensor in tensors.items()}
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(tensors, pool.map(_of_one, tensors.values()), strict=True))


def as_metadata(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {_KEY: json.dumps(_of_all(tensors), separators=(",", ":"))}


def verify(who: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    where = f"{who}: its list of checksums"
    sums = parsed(where, decoded(where, metadata.get(_KEY, "{}")), dict[str, str])
    for name, found in _of_all(tensors).items():
        if sums.get(name) != found:
            fault = "does not match its checksum" if name in sums else "has no checksum"
            raise ValueError(f"{who}: {name!r} {fault}, so the file is damaged; copy it again")
