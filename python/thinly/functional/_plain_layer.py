"""One semi-sparse layer under the default recipe, called eagerly.

It computes and saves what `semi_sparse` does, through operators with a third of the arguments. The
host binds an eager step of a model as large as ViT-L, and each argument costs it time.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from thinly import _two_four as native
from thinly._library import bare_operator, restored
from thinly.functional._operation import bare_apply
from thinly.functional._semi_sparse import Part, differentiable_gradients

_forward = bare_operator("plain_layer_forward")
_backward = bare_operator("plain_layer_backward")


class _PlainLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Part, settings: Any) -> Tensor:
        y, saved = _forward(x, weight, bias, *settings)
        ctx.settings = settings
        ctx.save_for_backward(x if settings[2] & 2 else None, weight, saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Part, ...]:
        _, keeps_weight, needed = ctx.settings
        if is_grad_enabled():
            return *differentiable_gradients(grad, *ctx.saved_tensors, needed), None  # type: ignore[call-arg]
        try:
            return *_backward(grad, *ctx.saved_tensors, keeps_weight, needed), None
        except (RuntimeError, ValueError) as error:
            raise restored(error) from None


_apply = bare_apply(_PlainLayer)


def plain_layer(x: Tensor, weight: Tensor, bias: Part, rule: int, keeps_weight: bool) -> Tensor:
    """For a caller that has checked `is_plain_eager(x)`."""
    trains_bias = bias is not None and bias.requires_grad
    needed = x.requires_grad | weight.requires_grad << 1 | trains_bias << 2
    try:
        if needed and is_grad_enabled():
            return _apply(x, weight, bias, (rule, keeps_weight, needed))
        return _forward(x, weight, bias, rule, keeps_weight, 0)[0]
    except (RuntimeError, ValueError) as error:
        raise restored(error) from None


@torch.library.register_fake("thinly::plain_layer_backward")
def _backward_shapes(grad: Tensor, x: Part, weight: Tensor, *inputs: Any) -> tuple[Part, ...]:
    """Compiled autograd traces the backward of an eager forward."""
    needed = inputs[-1]
    return (
        grad.new_empty(*grad.shape[:-1], weight.shape[1]) if needed & 1 else None,
        native.empty_like(weight, weight.dtype) if needed & 2 else None,
        weight.new_empty(weight.shape[0]) if needed & 4 else None,
    )
