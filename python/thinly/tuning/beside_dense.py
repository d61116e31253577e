"""Timing a layer, or a fused MLP as a whole, beside its dense form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinly._timer import Timer, Variant
from thinly.layers.fused_mlp import Fusion
from thinly.recipes._steps import ACTIVATIONS
from thinly.tuning.cache import Times

_DENSE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


@dataclass(frozen=True)
class Call:
    """How a layer was called. `computed` differs from `dtype` under autocast."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    computed: torch.dtype
    autocast: bool


def measure(
    timer: Timer, layers: Sequence[Any], fusion: Fusion | None, call: Call, backward: bool
) -> Times:
    """`layers` is one layer, or those of `fusion`."""
    x = torch.randn(call.shape, dtype=call.dtype, device=timer.device, requires_grad=backward)
    grad = x.new_empty(*call.shape[:-1], layers[-1].out_features, dtype=call.computed).normal_()

    def variant(modules: Sequence[Any], forward: Callable[[Tensor], Tensor]) -> Variant:
        trained = [p for module in modules for p in module.parameters() if p.requires_grad]

        def run(_: int) -> None:
            with torch.set_grad_enabled(backward):
                y = forward(x)
            if backward:
                torch.autograd.grad(y, [x, *trained], grad, allow_unused=True)
            torch.clear_autocast_cache()

        return run

    dense = [layer.to_dense() for layer in layers]
    # Not through __call__, so that the user's hooks see nothing.
    variants = {
        "dense": variant(dense, dense[0].forward if fusion is None else _mlp(dense, fusion)),
        "sparse": variant(layers, layers[0].forward if fusion is None else fusion.run),
    }
    return timer.measure(variants, graph=False)


def _mlp(layers: Sequence[Any], fusion: Fusion) -> Callable[[Tensor], Tensor]:
    activation = _DENSE_ACTIVATIONS[ACTIVATIONS[fusion.activation]]

    def forward(x: Tensor) -> Tensor:
        hidden = activation(layers[0].forward(x))
        return layers[-1].forward(hidden * layers[1].forward(x) if len(layers) == 3 else hidden)

    return forward
