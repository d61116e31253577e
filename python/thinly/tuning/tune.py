"""Finding the shapes that a sample gives each layer, and tuning the layers at them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinly._modes import compute_dtype
from thinly._progress import progress
from thinly._timer import Timer
from thinly._trial import as_arguments, trial
from thinly.convert import check_model, report, running_fusions
from thinly.layers import (
    ConvertedExperts,
    Fusion,
    Layer,
    Patterned,
    expert_places,
    named_layers,
)
from thinly.recipe import Recipe
from thinly.records import Report
from thinly.tuning import beside_dense, experts, kernels
from thinly.tuning.cache import Cache, Times
from thinly.tuning.kernels import Step
from thinly.weights import derived


@dataclass(frozen=True)
class Call:
    """How a layer was called. `computed` differs from `dtype` under autocast."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    computed: torch.dtype
    autocast: bool


def tune(model: nn.Module, sample_inputs: Any, *, backward: bool = False) -> Report:
    """Times each of thinly's layers at the shapes that a sample gives it, beside dense.

    Every kernel and setting of a product, expansion included, is checked and timed, and the fastest
    is used from then on. A fused MLP, or a module of experts, is timed as a whole. Timings are
    cached on disk. Parameters, gradients, buffers and the random state are left as they were.

    Args:
        model: A model or a bare layer. Call this under the autocast state that you will use.
        sample_inputs: A tensor, a sequence of arguments or a dict of keywords.
        backward: Whether to tune and time the gradients too.
    """
    check_model("tune", model)
    layers = {name: module for name, module in named_layers(model) if isinstance(module, Layer)}
    if not layers:
        raise ValueError("tune: the model has no sparse layer; call prune or sparsify first")
    if any(layer._is_fsdp_managed_module for layer in layers.values()):
        raise ValueError("tune: the model is under FSDP2; tune it before wrapping it")
    for layer in layers.values():
        layer._check_unsplit("tune")
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if any(device.type == "meta" for device in devices):
        raise ValueError("tune: the model is on the meta device; load it first")

    cache, speedups = Cache(), {}
    fusions, places = running_fusions(model), expert_places(model)
    gpus = [device for device in devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus, device_type="cuda"):
        units = [places[x].holder if x in places else x for x in layers.values()]
        calls = _record_calls(model, list(dict.fromkeys(units)), sample_inputs)
        try:
            for name in progress(layers, "Tuning"):
                if layers[name] in places:
                    module = places[layers[name]].holder
                    found = [experts.tune(cache, module, call, backward) for call in calls[module]]
                else:
                    fusion = fusions.get(layers[name])
                    unit = (layers[name],) if fusion is None else fusion.layers
                    found = _tune_unit(cache, unit, fusion, calls[unit[0]], backward)
                speedups[name] = beside_dense.speedup(found)
        finally:
            cache.save()
    result = report(model)
    result.layers = [replace(layer, speedup=speedups[layer.name]) for layer in result.layers]
    return result


def _record_calls(model: nn.Module, layers: list[Any], sample: Any) -> dict[nn.Module, list[Any]]:
    positional, named = as_arguments("tune", "sample_inputs", sample)
    calls: dict[nn.Module, list[Any]] = {layer: [] for layer in layers}

    def record(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], _: Any) -> None:
        x, *others = itertools.chain(arguments, keywords.values())
        if isinstance(layer, ConvertedExperts):
            indices = keywords.get("top_k_index", others[0])
            calls[layer] += [experts.call_of(x, indices)] if indices.numel() else []
        elif not x.is_nested and x.numel() > 0:
            autocast = torch.is_autocast_enabled(x.device.type)
            calls[layer].append(Call(tuple(x.shape), x.dtype, compute_dtype(x), autocast))

    with trial(model), contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        model(*positional, **named)
    return calls


def _tune_unit(
    cache: Cache, layers: Sequence[Any], fusion: Fusion | None, calls: list[Call], backward: bool
) -> list[Times]:
    """For each call, a layer's or a fused MLP's time and that of its dense form, if any."""
    first = layers[0]
    if isinstance(first, Patterned) and first._pattern().too_large_to_expand:
        return []
    device = next(itertools.chain(first.parameters(), first.buffers())).device
    timer, recipe = Timer(device, burst_seconds=0.01), getattr(first, "recipe", Recipe())
    exact = fusion is None and not recipe.fp8 and recipe.weight_grad == "dense"
    forward = first.forward if fusion is None else fusion.run

    def stepping(call: Call, modules: Sequence[Any], run: Callable[[Tensor], Tensor]) -> Step:
        """On random data. It does not go through __call__, so the user's hooks see nothing."""
        x = torch.randn(call.shape, dtype=call.dtype, device=device, requires_grad=backward)
        grad = x.new_empty(*call.shape[:-1], modules[-1].out_features, dtype=call.computed)
        return beside_dense.stepping(modules, run, x, grad.normal_())

    def both(call: Call) -> tuple[Step, Step]:
        plain = [layer.to_dense() for layer in layers]
        forwards = [layer.forward for layer in plain]
        dense = forwards[0] if fusion is None else partial(fusion.unfused, forwards)
        return stepping(call, plain, dense), stepping(call, layers, forward)

    found = []
    for call in calls:
        autocast = call.computed if call.autocast else None
        with beside_dense.as_called(device, autocast), _random_parameters(layers):
            for layer in layers:
                vars(layer)["_reported_rows"] = math.prod(call.shape[:-1])
            kernels.choose(timer, cache, stepping(call, layers, forward), exact)
            activation = None if fusion is None else fusion.activation
            problem = ([_identity(layer) for layer in layers], activation, call, backward)
            found.append(beside_dense.times(timer, cache, problem, partial(both, call)))
    if isinstance(first, Patterned):
        # The timer's graphs are gone, and their addresses must not be taken for a later graph's.
        derived(first._pattern().first).users.in_a_graph()
    return found


@contextlib.contextmanager
def _random_parameters(layers: Sequence[Layer]) -> Iterator[None]:
    """Zeros would hide a wrong kernel, and the real ones may have hooks or belong to a graph."""
    kept = {layer: dict(layer._parameters) for layer in layers}
    try:
        for layer, parameters in kept.items():
            for name, old in parameters.items():
                if old is not None:
                    random = torch.randn_like(old).mul_(max(layer.in_features, 1) ** -0.5)
                    layer._parameters[name] = nn.Parameter(random, old.requires_grad)
        yield
    finally:
        for layer, parameters in kept.items():
            layer._parameters.update(parameters)


def _identity(layer: Layer) -> tuple[object, ...]:
    """What a layer's time depends on, besides its input. Counts that differ a little are one."""
    if isinstance(layer, Patterned):
        rule: object = layer._layout, f"{layer._slots:.1e}"
    else:
        rule = layer.recipe, layer.training
    trained = [(tuple(p.shape)[1:], p.dtype, p.requires_grad) for p in layer.parameters()]
    return type(layer).__name__, layer.out_features, layer._describe("").kernel, rule, trained
