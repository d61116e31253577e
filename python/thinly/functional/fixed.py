"""The products of a fixed pattern. W is the matrix with `values` on it.

A layer's step makes one operator call for each direction. Behind that, the gradients of `linear`,
`sampled`, `expand` and `gather` are again among the four, so derivatives of any order are exact and
sparse. Operands have one dtype, and autocast does not apply.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.cuda import is_current_stream_capturing

from thinly._library import bare_operator
from thinly._modes import is_plain_eager, needs_torch_operations
from thinly.functional._operation import Operation
from thinly.weights import Pattern, Users, derived, pattern_of, widened

_NAMES = "sparse_forward", "sparse_backward", "sparse_convert", "sparse_plans"
_forward, _backward, _convert, _plans = map(bare_operator, _NAMES)

Gradients = tuple[Tensor | None, ...]


def linear(
    pattern: Pattern,
    values: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
    column_major: bool = False,
) -> Tensor:
    """x W^T + bias, or x W if `transposed`. `column_major` gives the transpose of that matrix."""
    if not needs_torch_operations(x):
        arrays = pattern.first, pattern.columns, pattern.layout
        return _call(LINEAR, x, values, x, bias, None, *arrays, transposed, column_major)
    weight = _expandable(pattern).expand(values)
    if weight.requires_grad and not torch.compiler.is_compiling():
        weight.register_hook(partial(_add_to_watchers, pattern.first))
    y = F.linear(
        x, weight.t() if transposed else weight, None if bias is None else bias.to(x.dtype)
    )
    return y.t().contiguous() if column_major else y


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The values of left^T right. Both have their tokens in the leading dimensions."""
    if needs_torch_operations(left):
        return _expandable(pattern).gather(_as_matrix(left).t() @ _as_matrix(right))
    return _call(_SAMPLED, left, left, right, *_parts(pattern))


def expand(pattern: Pattern, values: Tensor) -> Tensor:
    if needs_torch_operations(values):
        return pattern.expand(values)
    return _call(_CONVERT, values, values, *_parts(pattern), True)


def gather(pattern: Pattern, dense: Tensor) -> Tensor:
    if needs_torch_operations(dense):
        return pattern.gather(dense)
    return _call(_CONVERT, dense, dense, *_parts(pattern), False)


def add_bias(pattern: Pattern, y: Tensor, bias: Tensor) -> Tensor:
    """In place and only eagerly, as a thin product, in half the time of torch's broadcast."""
    return _AddBias.apply(y, bias, _parts(pattern))


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor, parts: Sequence[Any]) -> Tensor:
        ctx.parts, ctx.like = parts, bias.detach()
        ctx.mark_dirty(y)
        return y.addmm_(y.new_ones(len(y), 8), F.pad(bias[None], (0, 0, 0, 7)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        if is_grad_enabled() or not is_plain_eager(grad):
            return grad, grad.sum(0), None
        # Not the thin product's own gradient: cuBLAS would round the parts of its long sum.
        found = derived(ctx.parts[0]).call(_backward, *ctx.parts, grad, None, None, ctx.like, False)
        return grad, found[2], None


def plans(
    pattern: Pattern, dtype: torch.dtype, tokens: int, quantized: bool = False, layer: bool = False
) -> dict[str, str]:
    """For each product, the kernel that would run it, or "expand: " and the reason.

    With `layer`, the gradients are those of `linear`, which one kernel may compute together.
    """
    like = torch.empty(0, dtype=dtype, device="cpu")
    words = derived(pattern.first).call(_plans, *_parts(pattern), like, tokens, quantized, layer)
    return dict(zip(("linear", "transposed", "sampled"), words, strict=True))


def _call(operation: Operation, probe: Tensor, *inputs: Any) -> Tensor:
    return operation.eager(*inputs) if is_plain_eager(probe) else operation.twin(*inputs)


def _parts(pattern: Pattern) -> tuple[Tensor, Tensor | None, Sequence[int], int]:
    return pattern.first, pattern.columns, pattern.layout, pattern.slots


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _expandable(pattern: Pattern) -> Pattern:
    if pattern.too_large_to_expand:
        raise ValueError(
            "torch.func, forward-mode gradients, and nested or sparse inputs need the dense "
            f"matrix, but {pattern.shape} is too large; use plain tensors and backward()"
        )
    return pattern


def _add_to_watchers(first: Tensor, dense: Tensor) -> None:
    for total in derived(first).users.watchers:
        total += dense.detach()


def _keep(ctx: Any, parts: Sequence[Any]) -> None:
    """The pattern is no saved tensor, since a rewrite of the same bytes would count as a change."""
    ctx.parts, ctx.changes = parts, Users.changes


def _kept(ctx: Any) -> Pattern:
    if ctx.changes != Users.changes:
        derived(ctx.parts[0]).users.check_backward(ctx.changes)
    return pattern_of(*ctx.parts)


def _run_linear(
    values: Tensor,
    x: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    first: Tensor,
    columns: Tensor | None,
    layout: Sequence[int],
    transposed: bool,
    column_major: bool,
    needed: int,
) -> list[Tensor]:
    known = derived(first)
    if known.users.first_node and not transposed:
        known.users.check_forward(needed != 0)
    y = known.call(
        _forward,
        first,
        columns,
        layout,
        values.numel(),
        values,
        scales,
        x,
        bias,
        transposed,
        column_major,
    )
    if y.is_cuda and is_current_stream_capturing():
        known.users.note_capture(y, through_twin=type(layout) is list)
    return [y]


def _fake_linear(values: Tensor, x: Tensor, *inputs: Any) -> list[Tensor]:
    *_, layout, transposed, column_major, _ = inputs
    features = layout[transposed]
    return [x.new_empty((features, x.shape[0]) if column_major else (*x.shape[:-1], features))]


def _save_linear(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    ctx.save_for_backward(inputs[0], inputs[1] if inputs[-1] & 1 and inputs[3] is None else None)
    ctx.kept = inputs[2:], Users.changes


def _linear_gradients(ctx: Any, grad: Tensor) -> Gradients:
    (bias, scales, first, columns, layout, transposed, column_major, _), changes = ctx.kept
    if changes != Users.changes:
        derived(first).users.check_backward(changes)
    (values, x), needs = ctx.saved_tensors, ctx.needs_input_grad
    slots = values.numel()
    if scales is not None and needs[1]:
        # The rounding of x passes its gradient on as it is.
        values = widened(values, scales, grad.dtype)
    if not (transposed or column_major or is_grad_enabled()) and is_plain_eager(grad):
        known = derived(first)
        values, bias = values if needs[1] else None, bias if needs[2] else None
        watched = bool(known.users.watchers)
        found = known.call(_backward, first, columns, layout, slots, grad, x, values, bias, watched)
        if found[3] is not None:
            _add_to_watchers(first, found[3])
        return found[:3]

    pattern, grad = pattern_of(first, columns, layout, slots), grad.t() if column_major else grad
    of_values = of_x = of_bias = None
    if needs[2]:
        of_bias = _as_matrix(grad).sum(0, dtype=bias.dtype)
    if needs[1]:
        of_x = linear(pattern, values, grad, None, not transposed, column_major)
        of_x = of_x.t() if column_major else of_x
    if needs[0]:
        of_values = sampled(pattern, *((x, grad) if transposed else (grad, x)))
    return of_values, of_x, of_bias


def _run_sampled(left: Tensor, right: Tensor, *inputs: Any) -> list[Tensor]:
    known = derived(inputs[0])
    found = known.call(_backward, *inputs[:4], left, right, None, None, bool(known.users.watchers))
    if found[3] is not None:
        _add_to_watchers(inputs[0], found[3])
    return [found[0]]


def _save_sampled(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    _keep(ctx, inputs[2:6])


def _sampled_gradients(ctx: Any, grad: Tensor) -> Gradients:
    (left, right), pattern, needs = ctx.saved_tensors, _kept(ctx), ctx.needs_input_grad

    def gradient(other: Tensor, transposed: bool) -> Tensor:
        # Operands that are transposed views get gradients of the same kind.
        column_major = other.dim() == 2 and other.stride(0) == 1
        result = linear(pattern, grad, other, None, transposed, column_major)
        return result.t() if column_major else result

    return gradient(right, False) if needs[0] else None, gradient(left, True) if needs[1] else None


def _run_convert(source: Tensor, *inputs: Any) -> list[Tensor]:
    known = derived(inputs[0])
    result = known.call(_convert, *inputs[:4], source, inputs[4])
    if result.is_cuda and is_current_stream_capturing():
        known.users.note_capture(result, through_twin=type(inputs[2]) is list)
    return [result]


def _fake_convert(source: Tensor, *inputs: Any) -> list[Tensor]:
    pattern = pattern_of(*inputs[:4])
    return [source.new_empty(pattern.shape if inputs[4] else pattern.values_shape)]


def _save_convert(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    ctx.to_dense = inputs[5]
    _keep(ctx, inputs[1:5])


_PATTERN = "Tensor first, Tensor? columns, int[] layout"

LINEAR = Operation(
    "pattern_linear",
    f"Tensor values, Tensor x, Tensor? bias, Tensor? scales, {_PATTERN}, "
    "bool transposed, bool column_major",
    differentiable=3,
    run=_run_linear,
    save=_save_linear,
    backward=_linear_gradients,
    fake=_fake_linear,
)
_SAMPLED = Operation(
    "pattern_sampled",
    f"Tensor left, Tensor right, {_PATTERN}, SymInt slots",
    differentiable=2,
    run=_run_sampled,
    save=_save_sampled,
    backward=_sampled_gradients,
    fake=lambda left, right, *inputs: [left.new_empty(pattern_of(*inputs[:4]).values_shape)],
)
_CONVERT = Operation(
    "pattern_convert",
    f"Tensor source, {_PATTERN}, SymInt slots, bool to_dense",
    differentiable=1,
    run=_run_convert,
    save=_save_convert,
    backward=lambda ctx, grad: ((gather if ctx.to_dense else expand)(_kept(ctx), grad),),
    fake=_fake_convert,
)
