"""Finding the shapes that a sample gives each layer, and tuning the layers at them."""

import contextlib
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from thinly._modes import compute_dtype
from thinly._timer import Timer
from thinly.convert.reporting import report
from thinly.convert.selection import check_model
from thinly.convert.trial import as_arguments, trial
from thinly.layers._patterned import Patterned
from thinly.layers.base import Layer
from thinly.layers.semi_sparse import SemiSparseWeight
from thinly.records import Report
from thinly.tuning import products, semi_sparse
from thinly.tuning.cache import Cache, Times


@dataclass(frozen=True)
class _Call:
    """How a layer was called. `computed` differs from `dtype` under autocast."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    computed: torch.dtype
    autocast: bool


def tune(model: nn.Module, sample_inputs: Any, *, backward: bool = False) -> Report:
    """Times each of thinly's layers at the shapes that a sample gives it, beside dense.

    Every kernel and setting of a product, expansion included, is checked and timed, and the fastest
    is used from then on. Timings are cached on disk. Parameters, gradients,
    buffers and the random state are left as they were.

    Args:
        model: A model or a bare layer. Call this under the autocast state that you will use.
        sample_inputs: A tensor, a sequence of arguments or a dict of keywords.
        backward: Whether to tune and time the gradients too.
    """
    check_model("tune", model)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Layer)}
    if not layers:
        raise ValueError("tune: the model has no sparse layer; call prune or sparsify first")
    if any(getattr(layer, "_is_fsdp_managed_module", False) for layer in layers.values()):
        raise ValueError("tune: the model is under FSDP2; tune it before wrapping it")
    devices = {tensor.device for tensor in model.parameters()}
    if any(device.type == "meta" for device in devices):
        raise ValueError("tune: the model is on the meta device; load it first")

    cache, speedups, console = Cache(), {}, Console(stderr=True)
    gpus = [device for device in devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus, device_type="cuda"):
        calls = _record_calls(model, list(layers.values()), sample_inputs)
        quiet = not console.is_terminal
        try:
            for name in track(layers, "Tuning", console=console, transient=True, disable=quiet):
                speedups[name] = _tune_layer(cache, layers[name], calls[layers[name]], backward)
        finally:
            cache.save()
    result = report(model)
    result.layers = [replace(layer, speedup=speedups[layer.name]) for layer in result.layers]
    return result


def _record_calls(model: nn.Module, layers: list[Layer], sample: Any) -> dict[Layer, list[_Call]]:
    positional, named = as_arguments("tune", "sample_inputs", sample)
    calls: dict[Layer, list[_Call]] = {layer: [] for layer in layers}

    def record(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], _: Any) -> None:
        x = next(itertools.chain(arguments, keywords.values()))
        if not x.is_nested and x.numel() > 0:
            autocast = torch.is_autocast_enabled(x.device.type)
            calls[layer].append(_Call(tuple(x.shape), x.dtype, compute_dtype(x), autocast))

    with trial(model), contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        model(*positional, **named)
    return calls


def _tune_layer(cache: Cache, layer: Layer, calls: list[_Call], backward: bool) -> float | None:
    """Its speed over dense in all its calls, or None if it had none or has no dense form."""
    device = next(layer.parameters()).device
    timer = Timer(device, burst_seconds=0.01)
    if not calls or (isinstance(layer, Patterned) and layer._pattern().too_large_to_expand):
        return None
    totals = {"dense": 0.0, "sparse": 0.0}
    for call in calls:
        with (
            torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
            torch.autocast(device.type, call.computed if call.autocast else None, call.autocast),
        ):
            identity: object = getattr(layer, "recipe", None)
            if isinstance(layer, Patterned):
                identity = products.family(layer._pattern())
            with torch.autocast(device.type, enabled=False):
                _choose_kernels(timer, cache, layer, call, backward)
            trained = [(tuple(p.shape)[1:], p.dtype, p.requires_grad) for p in layer.parameters()]
            kind = (type(layer).__name__, layer.out_features, layer._describe("").kernel)
            problem = (kind, identity, trained, call, backward)
            times = cache.times(
                device,
                problem,
                set(totals),
                lambda call=call: _time_beside_dense(timer, layer, call, backward),  # type: ignore[misc]
            )
        totals = {name: total + times[name] for name, total in totals.items()}
    return totals["dense"] / totals["sparse"]


def _choose_kernels(timer: Timer, cache: Cache, layer: Layer, call: _Call, backward: bool) -> None:
    rows = math.prod(call.shape[:-1])
    if isinstance(layer, Patterned):
        layer._reported_rows, tokens = rows, layer._tokens(rows)
        for product in list(layer._products)[: None if backward else 1]:
            products.choose(timer, cache, layer._pattern(), product, call.computed, tokens)
    elif isinstance(layer, SemiSparseWeight):
        layer._reported_rows = rows
        for transposed in (False, True)[: None if backward else 1]:
            semi_sparse.choose(timer, cache, layer, call.computed, rows, transposed)


def _time_beside_dense(timer: Timer, layer: Any, call: _Call, backward: bool) -> Times:
    x = torch.randn(call.shape, dtype=call.dtype, device=timer.device, requires_grad=backward)
    grad = x.new_empty(*call.shape[:-1], layer.out_features, dtype=call.computed).normal_()

    def run(module: nn.Module) -> None:
        with torch.set_grad_enabled(backward):
            # Not through __call__, so that the user's hooks see nothing.
            y = module.forward(x)
        if backward:
            trained = [p for p in module.parameters() if p.requires_grad]
            torch.autograd.grad(y, [x, *trained], grad, allow_unused=True)
        torch.clear_autocast_cache()

    dense = layer.to_dense()
    return timer.measure(
        {"dense": lambda _: run(dense), "sparse": lambda _: run(layer)}, graph=False
    )
