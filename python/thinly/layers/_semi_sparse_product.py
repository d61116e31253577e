"""y = x (W * M)^T + b with a fresh 2:4 mask M, and its gradients.

Products run in x's dtype. `keep` keeps the packed transpose from forward to backward, which
otherwise packs it again from the bitmask.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from thinly._library import bare_operator, operator, restored, skip_autograd
from thinly._modes import bare_apply
from thinly.ops import _bitmask
from thinly.ops import _two_four_native as native
from thinly.recipes._steps import empty_weight_gradient

_forward = bare_operator("semi_sparse_forward")
_backward = bare_operator("semi_sparse_backward")
skip_autograd("semi_sparse_forward")
skip_autograd("semi_sparse_backward")


def by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: int) -> Tensor:
    """The same function from torch's own operations: slower, but open to every transform."""
    masked = straight_through(weight, native.choose(weight.detach(), algorithm))
    return F.linear(x, masked.to(x.dtype), None if bias is None else bias.to(x.dtype))


def straight_through(weight: Tensor, bitmask: Tensor) -> Tensor:
    """The masked matrix, with the gradient of the unmasked one."""
    return weight + (_bitmask.masked(weight, bitmask) - weight.detach())


class _Product(torch.autograd.Function):
    """Of torch's ways to attach a backward, this costs the host least."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: int, keep: bool
    ) -> Tensor:
        y, saved = _forward(x, weight, bias, algorithm, keep)
        ctx.save_for_backward(x if weight.requires_grad else None, weight, saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        x, weight, saved = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if is_grad_enabled():
            return (
                *_differentiable_gradients(grad, x, weight, saved, needs[0], needs[2]),
                None,
                None,
            )
        try:
            return *_backward(grad, x, weight, saved, needs[0], needs[2]), None, None
        except (RuntimeError, ValueError) as error:
            raise restored(error) from None


with_gradients = bare_apply(_Product)
without_gradients = _forward
# The engine calls this, which would only look `backward` up again on each call.
_Product._backward_cls.apply = _Product.backward  # type: ignore[attr-defined]


def _differentiable_gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor, saved: Tensor, for_input: bool, for_bias: bool
) -> tuple[Tensor | None, ...]:
    """A second derivative may follow, so these gradients have a graph of their own."""
    shape = native.bitmask_shape(*weight.shape)
    masked = straight_through(weight, saved[len(saved) - math.prod(shape) :].view(shape))
    tokens = grad.reshape(-1, grad.shape[-1])
    return (
        grad @ masked.to(grad.dtype) if for_input else None,
        None if x is None else tokens.t() @ x.reshape(-1, x.shape[-1]),
        tokens.sum(0) if for_bias else None,
    )


_checked_forward = operator("semi_sparse_forward")


@torch.library.custom_op("thinly::semi_sparse_linear", mutates_args=())
def traceable(
    x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: int, keep_transpose: bool
) -> tuple[Tensor, Tensor]:
    """For torch.compile and torch.export, which would drop a Function's backward."""
    return _checked_forward(x, weight, bias, algorithm, keep_transpose)


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight = inputs[:2]
    ctx.save_for_backward(x if weight.requires_grad else None, weight, output[1])


traceable.register_autograd(_Product.backward, setup_context=_save_traced)


@traceable.register_fake
@torch.library.register_fake("thinly::semi_sparse_forward")
def _forward_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: int, keep_transpose: bool
) -> tuple[Tensor, Tensor]:
    out_features, in_features = weight.shape
    size = math.prod(native.bitmask_shape(out_features, in_features))
    if keep_transpose and native.plans(x.device, x.dtype).reason is None:
        size += native.packed_bytes(in_features, out_features, x.dtype)
    return x.new_empty(*x.shape[:-1], out_features), x.new_empty(size, dtype=torch.uint8)


@torch.library.register_fake("thinly::semi_sparse_backward")
def _backward_shapes(
    grad: Tensor, x: Tensor | None, weight: Tensor, saved: Tensor, for_input: bool, for_bias: bool
) -> tuple[Tensor | None, ...]:
    rows, cols = weight.shape
    return (
        grad.new_empty(*grad.shape[:-1], cols) if for_input else None,
        None if x is None else empty_weight_gradient(weight),
        weight.new_empty(rows) if for_bias else None,
    )
