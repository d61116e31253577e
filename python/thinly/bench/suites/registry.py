"""The host's cost of a registered operator, beside the same functions in an autograd Function."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinly import extend
from thinly._timer import Timer, Variant
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.checks import check_product

_BASELINE = "autograd.Function"
_SIZE = 8


@dataclass
class _Held:
    data: Tensor

    def to_dense(self) -> Tensor:
        return self.data


def _forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    ctx.save_for_backward(x, weight)
    return F.linear(x, matrix, bias)


def _backward(grad: Tensor, x: Tensor, matrix: Tensor) -> tuple[Tensor, ...]:
    return grad @ matrix, grad.t() @ x, grad.sum(0)


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _forward(ctx, x, weight, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return _backward(grad, *ctx.saved_tensors)


def _register() -> None:
    @extend.register_fwd_op_impl(F.linear, inp=(Tensor, _Held, Tensor))
    def forward(ctx: Any, inputs: Any, sparsifiers: Any) -> Tensor:
        x, weight, bias = inputs
        return _forward(ctx, x, weight, weight.wrapped_tensor.data, bias)

    @extend.register_bwd_op_impl(F.linear, inp=(Tensor, _Held, Tensor))
    def backward(ctx: Any, grads: Any, sparsifiers: Any) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        return _backward(grads[0], x, weight.wrapped_tensor.data)


def run(timer: Timer) -> Iterator[Case]:
    _register()
    x, weight = (torch.randn(_SIZE, _SIZE, requires_grad=True) for _ in range(2))
    bias, grad = torch.zeros(_SIZE, requires_grad=True), torch.randn(_SIZE, _SIZE)
    wrapped = extend.SparseTensorWrapper.wrapped_from_dense(_Held(weight.detach()), weight)

    def checked(name: str, linear: Any, w: Tensor) -> Variant:
        y = linear(x, w, bias)
        of_x, of_w = torch.autograd.grad(y, (x, w), grad)
        for result, a, b in ((y, x, weight), (of_x, grad, weight.t()), (of_w, grad.t(), x.t())):
            check_product(name, result.detach(), a.detach(), b.detach())
        return lambda _: linear(x, w, bias).backward(grad)

    variants = {
        _BASELINE: checked(_BASELINE, _Plain.apply, weight),
        SUBJECT: checked(SUBJECT, F.linear, wrapped),
    }
    # The host's speed drifts, so the two take many short turns.
    turns = replace(timer, burst_seconds=timer.burst_seconds / 10, rounds=20 * timer.rounds)
    times = turns.measure(variants, calls=20, graph=False)
    yield Case("forward and backward, 8 x 8", times, _BASELINE, floor=1 / 3, target=1 / 1.5)
