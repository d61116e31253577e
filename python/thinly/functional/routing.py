"""Between tokens and the rows of a grouped product, and the gate between two such products.

Each token chooses a few experts, and a *pair* is one of those choices. Sorted by expert, the pairs
are the rows. One whose expert is out of range is *unrouted*: it adds nothing and gets no gradient.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinly._library import operator
from thinly._two_four import ACTIVATIONS
from thinly.functional._operation import Operation


class Routing(NamedTuple):
    """Where the pairs lie among the rows. All are int32."""

    ends: Tensor  # Where each expert's rows end.
    pairs: Tensor  # Each row's token * chosen + slot, or -1 past the last end.
    places: Tensor  # Each pair's row, or -1, as (tokens, chosen).


class Gate(NamedTuple):
    """activation(first half) * second half. With `clamp`, which is (alpha, limit), gpt-oss's."""

    activation: str = "silu"
    clamp: tuple[float, float] | None = None


def route(indices: Tensor, count: int) -> Routing:
    """Sorts the pairs of (tokens, chosen) `indices` among `count` experts, keeping their order."""
    return Routing(*_sort(indices, count))


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Each row's token of x, and zeros past the last end."""
    return _MOVE(x, None, *routing, False)


def combine(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Each token's rows times its (tokens, chosen) `weights`, added in at least fp32."""
    return _MOVE(rows, weights, *routing, True)


def gated(hidden: Tensor, gate: Gate) -> Tensor:
    return _GATE(hidden, *gate_settings(gate))


def gate_settings(gate: Gate) -> tuple[int, bool, float, float]:
    """A gate as the operators take it."""
    if gate.activation not in ACTIVATIONS:
        raise ValueError(f"a gate's activation is one of {[*ACTIVATIONS]}, not {gate.activation!r}")
    alpha, limit = gate.clamp or (1.0, 0.0)
    return ACTIVATIONS[gate.activation], gate.clamp is not None, float(alpha), float(limit)


def check_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "thinly has no second derivative through sparse experts; call thinly.densify first"
        )


def _save_move(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    source, weights, *routing, ctx.to_tokens, needed = inputs
    ctx.save_for_backward(source if needed & 2 else None, weights, *routing)


def _move_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    check_first_derivative()
    (rows, weights, *routing), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _move(grad, weights, *routing, not ctx.to_tokens) if needs[0] else None,
        _weights_gradient(rows, grad, weights.dtype, *routing) if needs[1] else None,
    )


def _save_gate(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = inputs[1:-1]


def _gate_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    check_first_derivative()
    return (_gate(*ctx.saved_tensors, grad, *ctx.settings),)


def _sort_shapes(indices: Tensor, count: int) -> tuple[Tensor, ...]:
    empty = partial(indices.new_empty, dtype=torch.int32)
    return empty(count), empty(indices.numel()), empty(indices.shape)


def _move_shape(source: Tensor, *inputs: Any) -> Tensor:
    _, _, pairs, places, to_tokens = inputs
    return source.new_empty((places if to_tokens else pairs).shape[0], source.shape[1])


def _weights_shape(rows: Tensor, grad: Tensor, dtype: torch.dtype, *routing: Tensor) -> Tensor:
    return rows.new_empty(routing[2].shape, dtype=dtype)


def _gate_shape(hidden: Tensor, grad: Tensor | None, *settings: Any) -> Tensor:
    return hidden.new_empty(hidden.shape[0], hidden.shape[1] // (2 if grad is None else 1))


_sort = operator("routing_sort", _sort_shapes)
_move = operator("routing_move", _move_shape)
_weights_gradient = operator("routing_weights_gradient", _weights_shape)
_gate = operator("routing_gate", _gate_shape)

_MOVE = Operation(
    "routed",
    "Tensor source, Tensor? weights, Tensor ends, Tensor pairs, Tensor places, bool to_tokens",
    differentiable=2,
    run=lambda *inputs: [_move(*inputs[:-1])],
    save=_save_move,
    backward=_move_gradients,
)
_GATE = Operation(
    "gated",
    "Tensor hidden, int activation, bool clamped, float alpha, float limit",
    differentiable=1,
    run=lambda hidden, *inputs: [_gate(hidden, None, *inputs[:-1])],
    save=_save_gate,
    backward=_gate_gradients,
)
