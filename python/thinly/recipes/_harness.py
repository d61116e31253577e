"""Runs an arrangement of steps under autograd, in eager mode and under the compilers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinly._autograd import eager_function, traceable_operator
from thinly._library import DTYPES
from thinly.recipes._arithmetic import Exact, arithmetic
from thinly.recipes._steps import Part

# A matrix of (tokens, in), then a weight and a bias for each of up to three layers.
_INPUTS = 7


class Settings(NamedTuple):
    """What an arrangement depends on, as the integers that an operator can take."""

    arrangement: int
    dtype: int
    algorithm: int
    mvue: int
    fp8: int
    keep_packed: int
    activation: int = 0
    needed: int = 0  # A bit for each input whose gradient may be asked for.

    def needs(self, index: int) -> bool:
        return bool(self.needed >> index & 1)

    def arithmetic(self, device: torch.device) -> Exact:
        return arithmetic(device, DTYPES[self.dtype], self.fp8)


class Arrangement(NamedTuple):
    """Forward pushes onto a stack what backward pops, so each tensor is freed after its last use.

    Backward is handed the first input only if `keeps_input` says so.
    """

    forward: Callable[[Settings, Sequence[Any], list[Tensor]], Tensor]
    backward: Callable[[Settings, Sequence[Any], list[Tensor], Tensor], list[Part]]
    keeps_input: Callable[[Settings, torch.device], bool]


_ARRANGEMENTS: list[Arrangement] = []


def register(arrangement: Arrangement) -> int:
    _ARRANGEMENTS.append(arrangement)
    return len(_ARRANGEMENTS) - 1


def run(settings: Settings, x: Tensor, *parameters: Part) -> Tensor:
    """Applies an arrangement to the last dimension of x."""
    inputs = [x.flatten(0, -2) if x.dim() > 1 else x[None], *parameters]
    inputs += [None] * (_INPUTS - len(inputs))
    # An exported program has no guards, so any of its inputs may need a gradient later.
    needed, exporting = 0, torch.compiler.is_exporting()
    for index, tensor in enumerate(inputs):
        if tensor is not None and (tensor.requires_grad or exporting) and torch.is_grad_enabled():
            needed += 1 << index
    numbers = [*settings[:-1], needed]
    if torch.compiler.is_compiling():
        y = _traceable(*inputs, numbers)[0]
    else:
        y = _eager(*inputs, numbers) if needed else _forward(*inputs, numbers)[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def _forward(*arguments: Any) -> list[Tensor]:
    *inputs, numbers = arguments
    settings, stack = Settings(*numbers), list[Tensor]()
    return [_ARRANGEMENTS[settings.arrangement].forward(settings, inputs, stack), *stack]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, *parameters, numbers = inputs
    ctx.settings = settings = Settings(*numbers)
    keeps_input = _ARRANGEMENTS[settings.arrangement].keeps_input(settings, x.device)
    ctx.save_for_backward(x if keeps_input else None, *parameters, *output[1:])


def _backward(
    ctx: Any, grad: Tensor, release: Callable[[], None] = lambda: None
) -> tuple[Part, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "thinly has no second derivative through a fused MLP, SemiSparseActivationLinear, MVUE "
            "or FP8; use SemiSparseLinear with the default recipe and fuse=False"
        )
    if not ctx.settings.needed:
        raise RuntimeError("this model was exported under no_grad; export it again to train it")
    stack = list(ctx.saved_tensors)
    inputs, stack[:_INPUTS] = stack[:_INPUTS], []
    release()
    backward = _ARRANGEMENTS[ctx.settings.arrangement].backward
    gradients = backward(ctx.settings, inputs, stack, grad.contiguous())
    gradients = [
        g if needed else None for g, needed in zip(gradients, ctx.needs_input_grad, strict=False)
    ]
    return *gradients, *[None] * (_INPUTS + 1 - len(gradients))


def _forward_and_save(ctx: Any, *inputs: Any) -> Tensor:
    output = _forward(*inputs)
    _save(ctx, inputs, output)
    return output[0]


def _save_traced(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    _save(ctx, inputs, output)


# Unless the graph is retained, releasing leaves the stack with the only references.
_eager = eager_function(
    "Arranged",
    _forward_and_save,
    lambda ctx, grad: _backward(ctx, grad, ctx.maybe_clear_saved_tensors),
)
# Every step knows its shapes, so the same code serves as the fake.
_traceable = traceable_operator(
    "arranged",
    "(Tensor x, Tensor w0, Tensor? b0, Tensor? w1, Tensor? b1, Tensor? w2, Tensor? b2, "
    "SymInt[] numbers) -> Tensor[]",
    run=_forward,
    fake=_forward,
    save=_save_traced,
    backward=lambda ctx, grads: _backward(ctx, grads[0]),
)
