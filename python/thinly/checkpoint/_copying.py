"""Filling a model's tensors from a file's, fast enough to pay for having read them once before."""

import torch
from torch import Tensor

from thinly._library import operator

_copy_bytes = operator("copy_bytes")
_LARGE_BYTES = 2**18


def overwrite(target: Tensor, source: Tensor) -> None:
    """As `target.copy_(source)`, also for a Parameter or an inference tensor."""
    if target.is_inference():
        with torch.inference_mode():
            target.copy_(source)
    elif source.nbytes >= _LARGE_BYTES and _has_the_same_layout(target, source):
        _copy_bytes(target.detach(), source)
        torch.autograd.graph.increment_version(target)
    else:
        target.detach().copy_(source)


def _has_the_same_layout(target: Tensor, source: Tensor) -> bool:
    return (target.dtype, target.shape) == (source.dtype, source.shape) and all(
        each.is_cpu and each.is_contiguous() and not (each.is_conj() or each.is_neg())
        for each in (target, source)
    )
