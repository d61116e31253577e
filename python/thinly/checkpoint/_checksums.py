"""A hash of each tensor, kept in the header of the file that holds it."""

import ctypes
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from thinly.checkpoint._manifest import decoded, parsed

_KEY = "thinly.checksums"
_BYTES_FOR_A_THREAD = 2**22
# A smaller tensor is hashed in less time than threads take to pass the interpreter's lock.
_LARGE_BYTES = 2**17


def _bytes_of(tensor: Tensor) -> memoryview:
    # A view through NumPy would cost more than hashing a small tensor does.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _of_all(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Of contiguous tensors on the CPU, with as many threads as torch copies them with."""
    work = [(xxhash.xxh3_64(), _bytes_of(tensor)) for tensor in tensors.values()]
    large = sorted((job for job in work if len(job[1]) >= _LARGE_BYTES), key=lambda j: -len(j[1]))
    shares = sum(len(data) for _, data in large) // _BYTES_FOR_A_THREAD
    threads, left = min(torch.get_num_threads(), len(large), shares), iter(large)
    _feed(job for job in work if len(job[1]) < _LARGE_BYTES)
    with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
        others = [pool.submit(_feed, left) for _ in range(threads - 1)]
        _feed(left)
    for other in others:
        other.result()
    return {name: hasher.hexdigest() for name, (hasher, _) in zip(tensors, work, strict=True)}


def _feed(work: Iterable[tuple[xxhash.xxh3_64, memoryview]]) -> None:
    for hasher, data in work:
        # Unlike the one-call form, `update` lets other threads run in every release.
        hasher.update(data)


def as_metadata(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {_KEY: json.dumps(_of_all(tensors), separators=(",", ":"))}


def verify(who: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    where = f"{who}: its list of checksums"
    sums = parsed(where, decoded(where, metadata.get(_KEY, "{}")), dict[str, str])
    for name, found in _of_all(tensors).items():
        if sums.get(name) != found:
            fault = "does not match its checksum" if name in sums else "has no checksum"
            raise ValueError(f"{who}: {name!r} {fault}, so the file is damaged; copy it again")
