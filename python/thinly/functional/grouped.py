"""Products in which each group of rows has a weight of its own, and a module of experts.

Group g has the rows from `ends[g - 1]` to `ends[g]`. `ends` is int32, on the rows' device, and must
ascend. Results are zero past the last end. Autocast does not apply.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.cuda import is_current_stream_capturing

from thinly._library import operator
from thinly._modes import is_plain_eager, needs_torch_operations
from thinly._two_four import ALGORITHMS
from thinly.functional import _grouped_dense as dense
from thinly.functional._operation import Operation
from thinly.functional.routing import (
    Gate,
    check_first_derivative,
    combine,
    dispatch,
    gate_settings,
    gated,
    route,
)
from thinly.weights import Users, derived, widened

Gradients = tuple[Tensor | None, ...]


class Stack(NamedTuple):
    """Pruned weights: one 2:4 pattern, of (groups * out, in) or (groups, out, in)."""

    bitmask: Tensor
    values: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None  # Of values in FP8.


class Trained(NamedTuple):
    """A dense weight of (groups, out, in). Each product masks it by the tile rule, unless
    `algorithm` is None, and its gradient is that of the unmasked weight.

    Without `keeps`, backward packs the weight again, so that FSDP2 can free all of it meanwhile.
    """

    weight: Tensor
    bias: Tensor | None = None
    algorithm: str | None = "magnitude"
    keeps: bool = True


Projection = Stack | Trained | Callable[[Tensor, Tensor], Tensor]


def grouped_linear(rows: Tensor, ends: Tensor, weights: Projection) -> Tensor:
    if isinstance(weights, Stack):
        return _FIXED(rows, weights.values, weights.bias, weights.scales, weights.bitmask, ends)
    if isinstance(weights, Trained):
        algorithm = None if weights.algorithm is None else ALGORITHMS[weights.algorithm]
        return _TRAINED(rows, weights.weight, weights.bias, ends, algorithm, weights.keeps)
    return weights(rows, ends)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    count: int,
    first: Projection,
    gate: Gate | Callable[[Tensor], Tensor],
    second: Projection,
) -> Tensor:
    """For each token of x, the sum of second(gate(first(x))) over its experts, times `weights`.

    `indices` and `weights` are (tokens, chosen). An index outside [0, count) adds nothing.
    """
    is_eager = is_plain_eager(x)
    if not is_eager and needs_torch_operations(x):
        raise ValueError(
            "sparse experts take no torch.func, forward-mode gradients, or nested or sparse "
            "inputs; use plain tensors and backward(), or call thinly.densify first"
        )
    if (
        isinstance(first, Stack)
        and isinstance(second, Stack)
        and isinstance(gate, Gate)
        and not _may_need_gradient(x, weights, *first, *second)
    ):
        y = _experts(x, indices, weights, count, *first, *gate_settings(gate), *second)
        if is_eager:
            _note_use(first.bitmask, y, False)
            _note_use(second.bitmask, y, False)
        return y
    routing = route(indices, count)
    rows = grouped_linear(dispatch(x, routing), routing.ends, first)
    rows = gated(rows, gate) if isinstance(gate, Gate) else gate(rows)
    return combine(grouped_linear(rows, routing.ends, second), weights, routing)


def _may_need_gradient(*tensors: Tensor | None) -> bool:
    if is_exporting():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _note_use(bitmask: Tensor, y: Tensor, recorded: bool) -> None:
    users = derived(bitmask).users
    if users.first_node:
        users.check_forward(recorded)
    if y.is_cuda and is_current_stream_capturing():
        users.note_capture(y, through_twin=False)


def _run_fixed(
    rows: Tensor,
    values: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    bitmask: Tensor,
    ends: Tensor,
    needed: int,
) -> list[Tensor]:
    y = _forward(rows, ends, bitmask, values, bias, scales)
    _note_use(bitmask, y, needed != 0)
    return [y]


def _save_fixed(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    rows, values, bias, scales, bitmask, ends, needed = inputs
    ctx.save_for_backward(rows if needed & 2 and scales is None else None, values, ends)
    # The pattern is no saved tensor, since a rewrite of the same bytes would count as a change.
    ctx.kept = bitmask, Users.changes, bias, scales, rows.shape[1]


def _fixed_gradients(ctx: Any, grad: Tensor) -> Gradients:
    check_first_derivative()
    bitmask, changes, bias, scales, cols = ctx.kept
    if changes != Users.changes:
        derived(bitmask).users.check_backward(changes)
    (rows, values, ends), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_rows = of_values = None
    if needs[0]:
        kept = values
        if scales is not None:
            # The rounding of the rows passes their gradient on as it is.
            kept = widened(values.flatten(0, -2), scales.flatten(), grad.dtype)
        shape = ends.shape[0], grad.shape[1], cols
        of_rows = dense.product(grad, _convert(bitmask, kept, cols, True).view(shape), ends)
    if rows is not None:
        whole = dense.outer(grad, rows, ends).flatten(0, 1)
        of_values = _convert(bitmask, whole, cols, False).view(values.shape)
    return of_rows, of_values, dense.sums(grad, ends).reshape(bias.shape) if needs[2] else None


def _run_trained(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ends: Tensor,
    algorithm: int | None,
    keeps: bool,
    needed: int,
) -> list[Tensor | None]:
    if weight.dim() != 3 or (weight.shape[0], weight.shape[2]) != (ends.shape[0], rows.shape[1]):
        raise ValueError(
            f"the weight is {tuple(weight.shape)}, but there are {ends.shape[0]} groups "
            f"and the input has {rows.shape[1]} features"
        )
    if algorithm is None:
        y = dense.product(rows, weight.to(rows.dtype).mT, ends)
        return [y if bias is None else y + _spread(bias, ends, y), None, None]
    bitmask, values, *transposes = _tile(weight, algorithm, rows.dtype, keeps and bool(needed & 1))
    return [_forward(rows, ends, bitmask, values, bias, None), *transposes]


def _spread(bias: Tensor, ends: Tensor, like: Tensor) -> Tensor:
    """Each row's bias, and zeros past the last end."""
    rows = torch.arange(like.shape[0], dtype=ends.dtype, device=ends.device)
    each = bias.to(like.dtype).reshape(ends.shape[0], like.shape[1])
    return torch.nn.functional.pad(each, (0, 0, 0, 1))[torch.bucketize(rows, ends, right=True)]


def _save_trained(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> None:
    rows, weight, bias, ends, ctx.algorithm, _, needed = inputs
    unmasked = weight if outputs[1] is None and needed & 1 else None
    ctx.save_for_backward(rows if needed & 2 else None, unmasked, ends, *outputs[1:])
    ctx.is_transposed = weight.stride(2) != 1
    ctx.bias_shape = None if bias is None else bias.shape


def _trained_gradients(ctx: Any, grad: Tensor) -> Gradients:
    check_first_derivative()
    (rows, unmasked, ends, *transposes), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_rows = of_weight = None
    if needs[0] and ctx.algorithm is None:
        of_rows = dense.product(grad, unmasked.to(grad.dtype), ends)
    elif needs[0]:
        if unmasked is not None:
            transposes = _tile(unmasked, ctx.algorithm, grad.dtype, True)[2:]
        of_rows = _forward(grad, ends, *transposes, None, None)
    # In the weight's own layout, which spares autograd a copy.
    if needs[1] and ctx.is_transposed:
        of_weight = dense.outer(rows, grad, ends).mT
    elif needs[1]:
        of_weight = dense.outer(grad, rows, ends)
    return of_rows, of_weight, dense.sums(grad, ends).reshape(ctx.bias_shape) if needs[2] else None


def _features(bitmask: Tensor, count: int) -> int:
    return math.prod(bitmask.shape[:-1]) // count


def _slots(cols: int) -> int:
    return (cols + 3) // 4 * 2


def _forward_shape(rows: Tensor, ends: Tensor, bitmask: Tensor, *others: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], _features(bitmask, ends.shape[0]))


def _experts_shape(x: Tensor, indices: Tensor, weights: Tensor, count: int, *stacks: Any) -> Tensor:
    return x.new_empty(x.shape[0], _features(stacks[-4], count))


def _convert_shape(bitmask: Tensor, source: Tensor, cols: int, to_dense: bool) -> Tensor:
    return source.new_empty(_features(bitmask, 1), cols if to_dense else _slots(cols))


def _tile_shapes(weight: Tensor, algorithm: int, dtype: torch.dtype, both: bool) -> Gradients:
    def stack(count: int, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        bitmask = weight.new_empty(count, rows, (cols + 7) // 8, dtype=torch.uint8)
        return bitmask, weight.new_empty(count, rows, _slots(cols), dtype=dtype)

    return *stack(*weight.shape), *(stack(*weight.mT.shape) if both else (None, None))


_forward = operator("grouped_forward", _forward_shape)
_experts = operator("grouped_experts", _experts_shape)
_convert = operator("grouped_convert", _convert_shape)
_tile = operator("grouped_tile", _tile_shapes)

_FIXED = Operation(
    "grouped_fixed",
    "Tensor rows, Tensor values, Tensor? bias, Tensor? scales, Tensor bitmask, Tensor ends",
    differentiable=3,
    run=_run_fixed,
    save=_save_fixed,
    backward=_fixed_gradients,
    fake=lambda rows, *inputs: [_forward_shape(rows, inputs[4], inputs[3])],
)
_TRAINED = Operation(
    "grouped_trained",
    "Tensor rows, Tensor weight, Tensor? bias, Tensor ends, int? algorithm, bool keeps",
    differentiable=3,
    run=_run_trained,
    save=_save_trained,
    backward=_trained_gradients,
)
