"""Tuning a module of experts as a whole, with the routing that a sample gives it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thinly._timer import Timer, Variant
from thinly.layers import ExpertMatrix, PackedExperts, expert_keys, expert_layer
from thinly.tuning import beside_dense, kernels
from thinly.tuning.cache import Cache, Times
from thinly.tuning.kernels import Step

# The input's dtype, the autocast's if any, and the experts of each token.
Call = tuple[torch.dtype, torch.dtype | None, Tensor]


class _EagerTimer(Timer):
    """For a step with a dense grouped product, which may wait for the device."""

    def measure(
        self, variants: Mapping[str, Variant], *, calls: int = 1, graph: bool = True
    ) -> Times:
        return super().measure(variants, calls=calls, graph=False)


def call_of(x: Tensor, indices: Tensor) -> Call:
    kind = x.device.type
    return (
        x.dtype,
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        indices,
    )


def tune(cache: Cache, module: Any, call: Call, backward: bool) -> Times:
    """Its time, and that of transformers' own experts with dense weights."""
    dtype, autocast, indices = call
    layers: list[Any] = [expert_layer(module, key) for key in expert_keys(module)]
    packed = [layer for layer in layers if isinstance(layer, PackedExperts)]
    for layer in packed:
        layer._reported_rows = indices.numel()
    may_wait = backward or len(packed) < len(layers)
    timer = (_EagerTimer if may_wait else Timer)(indices.device, burst_seconds=0.01)

    def stepping(experts: Any) -> Step:
        """On random tokens. It does not go through __call__, so the user's hooks see nothing."""
        x = torch.randn(len(indices), layers[0].in_features, dtype=dtype, device=indices.device)
        shares = torch.rand(indices.shape, dtype=dtype, device=indices.device)
        return beside_dense.stepping(
            [experts],
            lambda x: type(experts).forward(experts, x, indices, shares),
            x.requires_grad_(backward),
            torch.randn_like(x),
        )

    with beside_dense.as_called(indices.device, autocast):
        # One product's rounding goes through the gate into the next.
        kernels.choose(timer, cache, stepping(module), exact=False)
        kinds = [(type(x).__name__, x.experts, x.out_features, x.in_features) for x in layers]
        trained = [(p.dtype, p.requires_grad) for p in module.parameters()]
        problem = kinds, trained, dtype, autocast, tuple(indices.shape), backward
        return beside_dense.times(
            timer, cache, problem, lambda: (stepping(_dense_twin(module)), stepping(module))
        )


def _dense_twin(module: Any) -> nn.Module:
    twin = object.__new__(module._dense_class)
    vars(twin).update(vars(module))
    twin._parameters, twin._modules = copy.copy(module._parameters), copy.copy(module._modules)
    for key in expert_keys(module):
        if (layer := twin._modules.pop(key, None)) is not None:
            weights = ExpertMatrix(module, key).oriented(layer.to_dense()).contiguous()
            twin._parameters[key] = nn.Parameter(weights, layer.values.requires_grad)
    return twin
