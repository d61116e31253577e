"""Dense FP8 training, as a peer: e4m3 with a fresh scale for each tensor, in all three products."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float().clamp_min(1e-30) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def multiply(
    x: tuple[Tensor, Tensor], w: tuple[Tensor, Tensor], bias: Tensor | None = None
) -> Tensor:
    """x w^T + bias in bf16, with fast accumulation."""
    a, b = x[0].contiguous(), w[0].contiguous().t()
    return torch._scaled_mm(a, b, x[1], w[1], bias, None, torch.bfloat16, use_fast_accum=True)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        operands = quantised(x), quantised(weight)
        ctx.save_for_backward(*operands[0], *operands[1])
        return multiply(*operands, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        rounded, scale = quantised(grad)
        return (
            multiply((rounded, scale), (weight.t(), weight_scale)),
            multiply((rounded.t(), scale), (x.t(), x_scale)),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _Product.apply(input, self.weight, self.bias)


def fp8_copy(model: nn.Module) -> nn.Module:
    """Meant to be compiled, which fuses the quantising into the kernels around it."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
    return model
