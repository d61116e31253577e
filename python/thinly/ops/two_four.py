"""Choosing and applying masks that are 2:4 along both rows and columns."""

from typing import Any

import torch
from torch import Tensor

from thinly._checks import check_choice, check_matrix
from thinly.ops import _bitmask
from thinly.ops import _two_four_native as native
from thinly.ops.two_four_tensor import TwoFourTensor


def _check_dense(who: str, x: Tensor) -> None:
    if isinstance(x, TwoFourTensor):
        raise TypeError(f"{who}: x is already a TwoFourTensor; pass x.to_dense() to mask it anew")
    check_matrix(who, "x", x)


def tile(x: Tensor, algorithm: str = "magnitude") -> TwoFourTensor:
    """Keeps at most two entries in each row and each column of every aligned 4x4 tile of x.

    Args:
        x: A matrix of any shape and strides. The result is detached from it.
        algorithm: "magnitude" and "signed" keep entries greedily, from the largest absolute or
            signed value down. "causal" goes down the rows, keeping the 1, 1, 2 and 2 largest.
    """
    _check_dense("tile", x)
    check_choice("tile", "algorithm", algorithm, native.ALGORITHMS)
    return TwoFourTensor(x.shape, *native.tile(x.detach(), native.ALGORITHMS.index(algorithm)))


def apply(x: Tensor, bitmask: Tensor) -> TwoFourTensor:
    """Packs x under the mask of an earlier `tile`. The result is detached from x."""
    _check_dense("apply", x)
    bitmask = _bitmask.checked("apply", bitmask, x)
    _bitmask.check_two_four("apply", bitmask)
    # The copy keeps a later change to the caller's bitmask from reaching mask().
    return TwoFourTensor(x.shape, *native.apply(x.detach(), bitmask), bitmask.clone())


def apply_dense(x: Tensor, bitmask: Tensor) -> Tensor:
    """Returns x with the pruned entries set to zero. Its gradient is masked likewise."""
    _check_dense("apply_dense", x)
    return _ApplyDense.apply(x, _bitmask.checked("apply_dense", bitmask, x))


class _ApplyDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bitmask: Tensor) -> Tensor:
        ctx.save_for_backward(bitmask)
        return _bitmask.masked(x, bitmask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ApplyDense.apply(grad, *ctx.saved_tensors), None
