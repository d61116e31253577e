"""A semi-sparse layer, or an MLP of them, under any recipe: one operator for each direction.

Its inputs are x, then a weight and a bias for each of (last), (first, last) or (gate, up, last),
with None for the rest, then the products' dtype and the settings that the schema names.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from thinly import _tile_mask
from thinly import _two_four as native
from thinly._library import bare_operator
from thinly._modes import is_plain_eager
from thinly._two_four import OPERANDS, ROWS
from thinly.functional._operation import Operation

# What a fused MLP may have between its layers.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}

Part = Tensor | None

_WEIGHTS, _NONE, _INPUT, _ACTIVATIONS = (
    OPERANDS[name] for name in ("weights", "none", "input", "activations")
)
_MAXIMA_BYTES = 1024
_ANY_WEIGHT = 0b101010
# With a smaller gradient, freeing saved tensors early would cost more time than it is worth.
_WORTH_FREEING = 2**18

_forward = bare_operator("semi_sparse_forward")
_backward = bare_operator("semi_sparse_backward")


def straight_through(weight: Tensor, tile_mask: Tensor) -> Tensor:
    """The masked matrix, with the gradient of the unmasked one."""
    return weight + (_tile_mask.masked(weight, tile_mask) - weight.detach())


def two_of_four(x: Tensor) -> Tensor:
    """Each token's two largest magnitudes of every four features. The others get no gradient."""
    tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    mask = _tile_mask.to_mask(native.choose(tokens.detach(), ROWS), *tokens.shape)
    return torch.where(mask.reshape(x.shape), x, 0)


def _run(*inputs: Any) -> Sequence[Part]:
    outputs = _forward(*inputs)
    if inputs[8] in (_INPUT, _ACTIVATIONS):
        # The kernel's own bias runs along its sparse operand's rows, which here are tokens.
        bias = inputs[2 if inputs[3] is None else 4 if inputs[5] is None else 6]
        if bias is not None:
            # Selective checkpointing may hold on to the product.
            y = outputs[0] if is_plain_eager(outputs[0]) else outputs[0].clone()
            return y.add_(bias), *outputs[1:]
    return outputs


def _save(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Part]) -> None:
    x, w0, _, w1, _, w2 = inputs[:6]
    ctx.settings = inputs[8:]
    trains_firsts = inputs[-1] & (0b10 if w2 is None else 0b1010)
    keeps_x = trains_firsts and outputs[4] is None and inputs[8] != _INPUT
    ctx.save_for_backward(x if keeps_x else None, w0, w1, w2, *outputs[1:])


def _gradients(ctx: Any, grad: Tensor) -> Sequence[Part]:
    x, w0, w1, w2, *saved = ctx.saved_tensors
    operand, _, _, mvue, fp8, each_token, _, needed = ctx.settings
    is_plain = w1 is None and operand == _WEIGHTS and not (mvue or fp8 or each_token)
    if is_grad_enabled():
        if is_plain:
            return differentiable_gradients(grad, x, w0, saved[0], needed)
        raise RuntimeError(
            "thinly has no second derivative through a fused MLP, SemiSparseActivationLinear, MVUE "
            "or FP8; use SemiSparseLinear with the default recipe and fuse=False"
        )
    # Drawn here, so that forward uses the generator alike with and without checkpointing.
    draws = mvue and needed & _ANY_WEIGHT
    seed = torch.randint(2**63 - 1, (1,), device=grad.device) if draws else None
    frees = not is_plain and is_plain_eager(grad) and grad.numel() >= _WORTH_FREEING
    if frees:
        # Unless the graph is retained, these aliases are then the last holders of their memory.
        saved = [None if tensor is None else tensor.data for tensor in saved]
        ctx.maybe_clear_saved_tensors()
    of_x, more, *others = _backward(grad, x, w0, w1, w2, *saved, seed, frees, *ctx.settings)
    return of_x if more is None else of_x.add_(more), *others


def differentiable_gradients(
    grad: Tensor, x: Part, weight: Tensor, saved: Tensor, needed: int
) -> Sequence[Part]:
    """A second derivative may follow, so these gradients have a graph of their own."""
    of_x, tokens = None, grad.reshape(-1, grad.shape[-1])
    if needed & 1:
        shape = native.bitmask_shape(*weight.shape)
        masked = straight_through(weight, saved[len(saved) - math.prod(shape) :].view(shape))
        of_x = grad @ masked.to(grad.dtype)
    of_weight = None if x is None else tokens.t() @ x.reshape(-1, x.shape[-1])
    return of_x, of_weight, tokens.sum(0) if needed & 4 else None


@torch.library.register_fake("thinly::semi_sparse_forward")
def _forward_shapes(x: Tensor, *inputs: Any) -> tuple[Part, ...]:
    weights = [weight for weight in inputs[:6:2] if weight is not None]
    dtype, operand, algorithm, _, mvue, fp8, _, keeps_weights, needed = inputs[6:]
    tokens, last = math.prod(x.shape[:-1]), len(weights) - 1
    (out_features, hidden_features), in_features = weights[last].shape, x.shape[-1]
    y = x.new_empty(*x.shape[:-1], out_features, dtype=dtype)

    def room(size: int, wanted: object) -> Part:
        return x.new_empty(size, dtype=torch.uint8) if wanted else None

    def hidden_like(wanted: object) -> Part:
        return y.new_empty(tokens, hidden_features) if wanted else None

    if operand == _INPUT:
        shape = (tokens, in_features) if algorithm == ROWS else (in_features, tokens)
        size = native.packed_bytes(*shape, dtype, fp8 and algorithm != ROWS)
        return y, *[None] * 6, room(size, needed & 2)

    reaches_last, trains_last = needed % (2 << 2 * last), needed & 2 << 2 * last
    of_weights: list[Part] = [None] * 3
    for layer, (rows, cols) in enumerate(weight.shape for weight in weights):
        passes_gradient = reaches_last if layer == last else needed & 1
        if operand == _WEIGHTS:
            size = math.prod(native.bitmask_shape(rows, cols))
            size += native.packed_bytes(cols, rows, dtype, fp8) if keeps_weights else 0
            of_weights[layer] = room(size, passes_gradient)
        else:
            size = native.fp8_bytes(cols, rows)
            of_weights[layer] = room(size, passes_gradient and fp8 and keeps_weights)
    trains_firsts = needed & (0b1010 if last == 2 else 0b10)
    keeps_transposes = fp8 and (mvue or operand == _NONE)
    x_t = room(native.fp8_bytes(in_features, tokens), trains_firsts and keeps_transposes)
    if operand == _ACTIVATIONS:
        size = native.values_bytes(tokens, hidden_features, dtype)
        pre, up = (room(size, reaches_last and last > layer) for layer in range(2))
        size = native.packed_bytes(tokens, hidden_features, dtype) + _MAXIMA_BYTES
        return y, *of_weights, x_t, pre, up, room(size, reaches_last or trains_last)
    pre, up = (hidden_like(reaches_last and last > layer) for layer in range(2))
    hidden = hidden_like(last and trains_last)
    if keeps_transposes:
        hidden = room(native.fp8_bytes(hidden_features, tokens), last and trains_last)
    return y, *of_weights, x_t, pre, up, hidden


@torch.library.register_fake("thinly::semi_sparse_backward")
def _backward_shapes(grad: Tensor, x: Part, *inputs: Any) -> tuple[Part, ...]:
    weights, (operand, algorithm, _, mvue, fp8, _, _, needed) = inputs[:3], inputs[-8:]
    is_narrow = mvue or (fp8 and operand == _NONE)
    wanted = needed & 1, needed & 1 and weights[2] is not None
    found = [grad.new_empty(*grad.shape[:-1], weights[0].shape[1]) if w else None for w in wanted]
    for layer, weight in enumerate(weights):
        of_weight = None
        if needed & 2 << 2 * layer and operand == _INPUT and algorithm != ROWS:
            of_weight = grad.new_empty(weight.shape)
        elif needed & 2 << 2 * layer:
            is_wide = not is_narrow or (fp8 and weight.dtype == torch.float32)
            of_weight = native.empty_like(weight, weight.dtype if is_wide else grad.dtype)
        found += of_weight, weight.new_empty(weight.shape[0]) if needed & 4 << 2 * layer else None
    return tuple(found)


semi_sparse = Operation(
    "semi_sparse",
    "Tensor x, Tensor w0, Tensor? b0, Tensor? w1, Tensor? b1, Tensor? w2, Tensor? b2, "
    "ScalarType dtype, int operand, int algorithm, int activation, bool mvue, bool fp8, "
    "bool each_token, bool keeps_weights",
    differentiable=7,
    run=_run,
    save=_save,
    backward=_gradients,
)
