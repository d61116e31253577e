"""Turning a model's sparse layers back into the layers that they came from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from thinly import guards
from thinly._offload import is_offloaded, loaded, offload_like, rewritten
from thinly.convert.changing import changing, making_trainable_tensors
from thinly.convert.forwards import has_foreign_forward, rebinding_forwards
from thinly.convert.fusion import update_fusions
from thinly.convert.obstacles import adapted_layers
from thinly.convert.protected import tied_layers, transformers_models
from thinly.convert.selection import check_model
from thinly.layers import (
    ExpertMatrix,
    Layer,
    SemiSparseActivationLinear,
    SemiSparseExperts,
    SemiSparseWeight,
    SharedWeights,
    expert_places,
    named_layers,
    parameter_bytes,
    put_experts,
    tied_parameters,
    weight_readers,
)
from thinly.parallel import reshard
from thinly.records import LayerReport, Report

_UNPRUNED = "it no longer prunes its input, so its outputs change"


@making_trainable_tensors()
def densify(model: nn.Module, *, masked: bool = True) -> Report:
    """Restores the original layer types, in place.

    Args:
        model: The model to change. Under FSDP2, every rank must make the call.
        masked: True sets the pruned weights to zero, so that the outputs stay the same. A weight
            that another kind of module shares is untied for that, in a transformers model's
            configuration too. False hands back a `SemiSparseLinear`'s weight untouched, to finish
            training dense, and lets a layer that prunes its input stop doing so.
    """
    check_model("densify", model, for_one_layer="its to_dense() method")
    reshard(model)
    shared: SharedWeights = {key: {} for key in tied_parameters(model)}
    layers: dict[str, Any] = {
        name: module for name, module in named_layers(model) if isinstance(module, Layer)
    }
    places = expert_places(model)
    _check_unwrapped(model, layers, places)

    semi_sparse = SemiSparseWeight | SemiSparseActivationLinear
    changed = {n for n, m in layers.items() if isinstance(m, semi_sparse) and m._prunes_input()}
    commits = [
        _prepare_experts(name, x, places[x], masked) if x in places else _prepare(x, masked, shared)
        for name, x in layers.items()
    ]
    layers |= {name: places[layer] for name, layer in layers.items() if layer in places}
    with changing(model):
        for commit in commits:
            commit()
        update_fusions(model, set(layers.values()), fuse=False)
        _record_untying(model, set(layers.values()))
    return Report(
        [
            LayerReport(
                name,
                "dense",
                0.0,
                parameter_bytes(layer),
                "dense",
                reason=_UNPRUNED if name in changed else None,
            )
            for name, layer in layers.items()
        ]
    )


def _check_unwrapped(
    model: nn.Module, layers: dict[str, Layer], places: dict[nn.Module, ExpertMatrix]
) -> None:
    adapted = adapted_layers(model)
    for name, own in layers.items():
        layer = places[own].holder if own in places else own
        if layer in adapted:
            raise ValueError(
                f"densify: layer {name!r} has a peft adapter, which needs its mask; "
                "call merge_and_unload() or unload() first"
            )
        if has_foreign_forward(layer):
            raise ValueError(
                f"densify: the forward of layer {name!r} has been wrapped, and the wrapper would "
                "go on calling the sparse one; remove it first, with `del layer.forward`"
            )


def _prepare(layer: Layer, masked: bool, shared: SharedWeights) -> Callable[[], None]:
    with loaded(layer):
        prepared = layer._prepare_densify(masked, shared)
    # There is no room to keep an offloaded layer's dense weight until the others have theirs.
    step = None if is_offloaded(layer) else prepared

    def commit() -> None:
        old = layer._parameters.get("weight")
        # Only under inference mode can a weight that was made there change in place.
        is_inference = any(p.is_inference() for p in layer.parameters(recurse=False))
        with rewritten(layer), torch.inference_mode(is_inference):
            (step or layer._prepare_densify(masked, shared))()
        weight_readers.pop(layer, None)
        if old is not None and id(old) in shared and layer.get_parameter("weight") is not old:
            guards.split(old, layer.get_parameter("weight"), "densify untied it")

    return commit


def _prepare_experts(
    name: str, layer: Any, place: ExpertMatrix, masked: bool
) -> Callable[[], None]:
    module, is_away = place.holder, is_offloaded(layer)

    def unpacked() -> nn.Parameter:
        with loaded(layer):
            weights = place.oriented(layer.to_dense()).contiguous()
        return nn.Parameter(weights, layer.values.requires_grad)

    if isinstance(layer, SemiSparseExperts):
        layer._check_own("weight", "densify")
        dense = None
    else:
        layer._check_densify()
        dense = None if is_away else unpacked()

    def commit() -> None:
        has_hook = is_offloaded(module)
        with rebinding_forwards(module), rewritten(module):
            if isinstance(layer, SemiSparseExperts):
                with torch.inference_mode(layer.weight.is_inference()):
                    put_experts(place, name, layer._masked_in_place() if masked else layer.weight)
            else:
                put_experts(place, name, unpacked() if dense is None else dense)
        if is_away and not has_hook:
            offload_like(module, layer)

    return commit


def _record_untying(model: nn.Module, layers: set[nn.Module]) -> None:
    """transformers would tie a head again, and leave its weight out of a save."""
    for each in transformers_models(model):
        head = each.get_output_embeddings()
        if head not in layers or head in tied_layers(each):
            continue
        # The one flag stands for every tie that the model declares, so the others end too.
        for name in each.get_expanded_tied_weights_keys(all_submodels=False):
            owner, _, key = name.rpartition(".")
            module, old = each.get_submodule(owner), each.get_parameter(name)
            if id(old) in tied_parameters(each):
                setattr(module, key, own := nn.Parameter(old.detach().clone(), old.requires_grad))
                guards.split(old, own, "densify untied it")
            each.all_tied_weights_keys.pop(name, None)
        for config in (each.config, each.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
