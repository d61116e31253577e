"""Tuning a module of experts as a whole, with the routing that a sample gives it."""

import contextlib
import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinly._timer import Timer, Variant
from thinly.layers import ExpertMatrix, PackedExperts, expert_keys, expert_layer
from thinly.tuning import kernels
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


def tune_experts(cache: Cache, module: Any, calls: list[Call], backward: bool) -> float | None:
    """Its speed over transformers' own experts with dense weights, or None with no call."""
    layers: list[Any] = [expert_layer(module, key) for key in expert_keys(module)]
    totals = {"dense": 0.0, "sparse": 0.0}
    may_wait = backward or not all(isinstance(layer, PackedExperts) for layer in layers)
    for dtype, autocast, indices in calls:
        device = indices.device
        timer = (_EagerTimer if may_wait else Timer)(device, burst_seconds=0.01)
        with (
            torch.cuda.device(device) if indices.is_cuda else contextlib.nullcontext(),
            torch.autocast(device.type, autocast, autocast is not None),
        ):
            for layer in layers:
                if isinstance(layer, PackedExperts):
                    layer._reported_rows = indices.numel()
            stepping = partial(_stepping, layers[0].in_features, dtype, indices, backward)
            # One product's rounding goes through the gate into the next.
            kernels.choose(timer, cache, stepping(module), exact=False)
            kinds = [(type(x).__name__, x.experts, x.out_features, x.in_features) for x in layers]
            trained = [(p.dtype, p.requires_grad) for p in module.parameters()]
            problem = kinds, trained, dtype, autocast, tuple(indices.shape), backward
            measure = partial(_measure, timer, stepping, module)
            times = cache.times(device, problem, set(totals), measure)
        totals = {name: total + times[name] for name, total in totals.items()}
    return totals["dense"] / totals["sparse"] if calls else None


def _measure(timer: Timer, stepping: Any, module: Any) -> Times:
    dense, sparse = stepping(_dense_twin(module)), stepping(module)
    return timer.measure({"dense": lambda _: dense(), "sparse": lambda _: sparse()}, graph=False)


def _stepping(width: int, dtype: torch.dtype, indices: Tensor, backward: bool, module: Any) -> Step:
    """A step on random tokens. It does not go through __call__, so the user's hooks see nothing."""
    x = torch.randn(len(indices), width, dtype=dtype, device=indices.device, requires_grad=backward)
    shares = torch.rand(indices.shape, dtype=dtype, device=indices.device)
    trained = [p for p in module.parameters() if p.requires_grad]

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            y = type(module).forward(module, x, indices, shares)
        grads = torch.autograd.grad(y, [x, *trained], y, allow_unused=True) if backward else ()
        torch.clear_autocast_cache()
        return [y.detach(), *(each for each in grads if each is not None)]

    return step


def _dense_twin(module: Any) -> nn.Module:
    twin = object.__new__(module._dense_class)
    vars(twin).update(vars(module))
    twin._parameters, twin._modules = copy.copy(module._parameters), copy.copy(module._modules)
    for key in expert_keys(module):
        if (layer := twin._modules.pop(key, None)) is not None:
            weights = ExpertMatrix(module, key).oriented(layer.to_dense()).contiguous()
            twin._parameters[key] = nn.Parameter(weights, layer.values.requires_grad)
    return twin
