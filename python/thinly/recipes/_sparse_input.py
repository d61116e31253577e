"""A layer whose input is pruned 2:4. The input is packed, and the weight is the dense operand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinly._library import DTYPES
from thinly.recipes._arithmetic import Wanted
from thinly.recipes._harness import Arrangement, Settings, register
from thinly.recipes._steps import Part


def _forward(settings: Settings, inputs: Sequence[Any], stack: list[Tensor]) -> Tensor:
    x, weight, bias = inputs[:3]
    math = settings.arithmetic(x.device)
    packs = math.pack(x, settings.algorithm, True, settings.needs(1))
    stack += packs.transpose if settings.needs(1) else ()
    operand = math.forms(weight.to(math.dtype), None, Wanted()).plain
    y = math.multiply(operand, packs.plain, x.shape, None, transposed=True)
    return y if bias is None else y.add_(bias)


def _backward(
    settings: Settings, inputs: Sequence[Any], stack: list[Tensor], grad: Tensor
) -> list[Part]:
    _, weight, bias = inputs[:3]
    math = settings.arithmetic(grad.device)
    sums_dtype = DTYPES.index(bias.dtype) if settings.needs(2) else -1
    forms = math.forms(grad, None, Wanted(False, settings.needs(1), sums_dtype=sums_dtype))
    of_input = of_weight = None
    if settings.needs(1):
        of_weight = math.multiply(forms.transpose, tuple(stack), (weight.shape[1], grad.shape[0]))
        stack.clear()
    if settings.needs(0):
        with torch.autocast(grad.device.type, enabled=False):
            of_input = grad @ weight.to(math.dtype)
    return [of_input, of_weight, forms.sums]


SPARSE_INPUT = register(Arrangement(_forward, _backward, lambda settings, device: False))
