"""Recognising MLPs.

Names and types say too little: a forward can do anything. So a candidate's own forward runs on tiny
fp64 stand-ins for its layers, beside each fused form, and is fused as the one that it equals.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thinly.layers import _classes
from thinly.layers.fused_mlp import Fused, Fusion, is_sequential, set_fusions
from thinly.layers.semi_sparse import SemiSparseLinear, SemiSparseWeight
from thinly.recipes._steps import ACTIVATIONS

_NO_MLP = "it is not part of an MLP whose layers are all converted"
_UNKNOWN = "its MLP is not GELU, ReLU, squared ReLU or SiLU between linear layers, plain or gated"


def update_fusions(model: nn.Module, layers: set[nn.Module], fuse: bool) -> None:
    """Drops the fusions that involve `layers`, and with `fuse` looks for new ones."""
    for layer in layers:
        vars(layer).pop("_unfused_reason", None)
        if fuse:
            vars(layer)["_unfused_reason"] = _NO_MLP
    for parent in model.modules():
        if layers.isdisjoint(parent.children()):
            continue
        old = parent._fusions if isinstance(parent, Fused) else ()
        kept = [fusion for fusion in old if layers.isdisjoint(fusion.layers)]
        set_fusions(parent, [])
        set_fusions(parent, kept + (_recognise_all(parent, layers, kept) if fuse else []))


def fusion_states(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each layer that was to be fused: None if a call would fuse it, else the reason."""
    states: dict[nn.Module, str | None] = {}
    for module in model.modules():
        if "_unfused_reason" in vars(module):
            states.setdefault(module, vars(module)["_unfused_reason"])
        if isinstance(module, Fused):
            for fusion in module._fusions:
                states.update(dict.fromkeys(fusion.layers, module._why_unfused(fusion)))
    return states


def running_fusions(model: nn.Module) -> dict[nn.Module, Fusion]:
    """For each layer that a call would fuse, its MLP."""
    return {
        layer: fusion
        for module in model.modules()
        if isinstance(module, Fused)
        for fusion in module._fusions
        if module._why_unfused(fusion) is None
        for layer in fusion.layers
    }


def _recognise_all(parent: nn.Module, layers: set[nn.Module], kept: list[Fusion]) -> list[Fusion]:
    found, taken = [], {layer for fusion in kept for layer in fusion.layers}
    for candidate in _candidates(parent):
        own = {child for child in candidate.children() if isinstance(child, SemiSparseWeight)}
        if layers.isdisjoint(own) or not taken.isdisjoint(own):
            continue
        fusion = _recognise(candidate)
        if fusion is None:
            for layer in layers & own:
                vars(layer)["_unfused_reason"] = _UNKNOWN
        else:
            found.append(fusion)
            taken |= own
    return found


def _candidates(parent: nn.Module) -> Iterator[nn.Module]:
    """Modules that hold two or three converted layers, and nothing else with weights or state."""
    children: list[Any] = list(parent._modules.items())
    places = [i for i, (_, child) in enumerate(children) if isinstance(child, SemiSparseWeight)]
    options = [parent]
    if is_sequential(_classes.own_class(parent)):
        options = [nn.Sequential() for _ in places[1:]]
        for option, (start, end) in zip(options, itertools.pairwise(places), strict=True):
            option._modules.update(children[start : end + 1])
    for option in options:
        others = [m for m in option.children() if not isinstance(m, SemiSparseWeight)]
        linear = [m for m in option.children() if isinstance(m, SemiSparseWeight)]
        if len(linear) in (2, 3) and _orders(linear) and not _has_state(option, others):
            yield option


def _has_state(module: nn.Module, others: list[nn.Module]) -> bool:
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return bool(tensors) or any(other._modules or _has_state(other, []) for other in others)


def _orders(layers: list[SemiSparseWeight]) -> list[tuple[SemiSparseWeight, ...]]:
    """The orders in which the layers' sizes would make an MLP."""
    return [
        order
        for order in itertools.permutations(layers)
        if all(
            (layer.in_features, layer.out_features) == (order[0].in_features, order[-1].in_features)
            for layer in order[:-1]
        )
    ]


class _Marker(nn.Module):
    """Stands in for a Dropout. It bends what passes after the last layer, so that a match shows
    that nothing else follows."""

    def __init__(self, dropout: nn.Dropout, calls: list[Any], layer_count: int) -> None:
        super().__init__()
        self.note = (dropout, calls, layer_count)

    def forward(self, x: Tensor) -> Tensor:
        dropout, calls, layer_count = self.note
        is_outer = sum(isinstance(call, SemiSparseLinear) for call in calls) == layer_count
        calls.append((dropout, is_outer))
        return x.asinh() if is_outer else x


def _recognise(module: nn.Module) -> Fusion | None:
    if "forward" in vars(module):
        return None
    layers = [child for child in module.children() if isinstance(child, SemiSparseWeight)]
    with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        # Sizes over many scales show a clamp at any of them.
        x = torch.randn(2, 8, 8, dtype=torch.float64) * torch.logspace(-1, 3, 8)[:, None]
        tiny: dict[Any, Any] = {layer: SemiSparseLinear(8, 8, dtype=x.dtype) for layer in layers}
        calls: list[Any] = []
        for layer in tiny.values():
            layer.register_forward_hook(lambda layer, *_: calls.append(layer))
        try:
            outputs = [
                _run_stand_in(module, tiny, calls, x, training) for training in (False, True)
            ]
        except Exception:
            return None
        marks = [call for call in calls if isinstance(call, tuple)]
        inner, outer = (
            tuple(d for d, is_outer in marks if is_outer is side) for side in (False, True)
        )
        for order, activation in itertools.product(_orders(layers), range(len(ACTIVATIONS))):
            y = Fusion(tuple(tiny[layer] for layer in order), activation, ()).run(x)
            for _ in outer:
                y = y.asinh()
            if all(_matches(output, y) for output in outputs):
                functions = {name: value for name, value in vars(module).items() if callable(value)}
                parts = Fusion.parts_of({**module._modules, **functions})
                return Fusion(order, activation, parts, inner, outer, Fusion.settings_of(module))
    return None


def _matches(output: object, y: Tensor) -> bool:
    same_kind = isinstance(output, Tensor) and (output.shape, output.dtype) == (y.shape, y.dtype)
    return same_kind and torch.allclose(output, y, rtol=1e-7, atol=1e-7)  # type: ignore[arg-type]


def _bare_copy(module: nn.Module, training: bool) -> Any:
    """A shallow copy without the hooks, which must not see a trial run."""
    copy: Any = object.__new__(_classes.own_class(module))
    vars(copy).update(vars(module) | vars(nn.Module()), training=training, _compiled_call_impl=None)
    return copy


def _run_stand_in(
    module: nn.Module, tiny: dict[Any, Any], calls: list[Any], x: Tensor, training: bool
) -> object:
    calls.clear()
    stand_in = _bare_copy(module, training)
    for name, child in module._modules.items():
        if child is None or child in tiny:
            stand_in._modules[name] = tiny.get(child)
        elif type(child) is nn.Dropout:
            stand_in._modules[name] = _Marker(child, calls, len(tiny))
        else:
            stand_in._modules[name] = _bare_copy(child, training)
    return stand_in(x.clone())
