"""Dense products on groups of rows, for the gradients that no sparse kernel gives.

They are operators so that compilers take them whole. torch's grouped product runs them where it
can, and otherwise a loop does, which waits for the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from thinly._library import operator

_clear = operator("grouped_clear")
_MOST_GROUPS = 1023


@torch.library.custom_op("thinly::grouped_dense", mutates_args=())
def product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each group's rows times its matrix of (groups, in, out), and zeros past the last end."""
    if _has_kernel(x, weight, ends):
        is_laid_out = weight.is_contiguous() or weight.mT.is_contiguous()
        weight = weight if is_laid_out and weight.data_ptr() % 16 == 0 else _aligned(weight)
        y = torch._grouped_mm(_aligned(x), weight, ends)
        _clear(y, ends)
        return y
    y = x.new_zeros(len(x), weight.shape[2])
    for group, rows in _groups(ends):
        torch.mm(x[rows], weight[group], out=y[rows])
    return y


@torch.library.custom_op("thinly::grouped_outer", mutates_args=())
def outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each group, left^T right over its rows."""
    if _has_kernel(left, right, ends):
        sums = torch._grouped_mm(_aligned(left).t(), _aligned(right), ends)
        # On Blackwell, torch leaves anything in the matrix of a group that has no rows.
        if torch.cuda.get_device_capability(left.device) >= (10, 0):
            is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
            sums.masked_fill_(is_empty[:, None, None], 0)
        return sums
    sums = left.new_zeros(len(ends), left.shape[1], right.shape[1])
    for group, rows in _groups(ends):
        torch.mm(left[rows].t(), right[rows], out=sums[group])
    return sums


def sums(rows: Tensor, ends: Tensor) -> Tensor:
    """Each group's sum of its rows."""
    # Eight columns are the fewest that torch's grouped product takes.
    return outer(rows, rows.new_ones(rows.shape[0], 8), ends)[..., 0]


@product.register_fake
def _product_shape(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


@outer.register_fake
def _outer_shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _has_kernel(left: Tensor, right: Tensor, ends: Tensor) -> bool:
    return (
        left.is_cuda
        and left.dtype is torch.bfloat16
        and len(ends) <= _MOST_GROUPS
        and all(t.numel() and t.shape[-1] % 8 == 0 for t in (left, right))
    )


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    if ends.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "thinly: a CUDA graph takes experts' gradients, and a matrix of theirs that stays "
            "dense, only in bfloat16 with widths that are multiples of 8; convert the model to "
            "bfloat16, or run this step outside the graph"
        )
    bounds = [0, *ends.tolist()]
    for group in range(len(ends)):
        if bounds[group] < bounds[group + 1]:
            yield group, slice(bounds[group], bounds[group + 1])
