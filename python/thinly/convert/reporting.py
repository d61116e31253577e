"""Describing a model's layers."""

from dataclasses import replace

from torch import nn

from thinly._offload import loaded
from thinly.convert.coverage import coverage, is_layer, other_holders
from thinly.convert.fusion import fusion_states
from thinly.convert.obstacles import obstacles
from thinly.convert.selection import check_model, protected_unless_named
from thinly.layers import Layer, SemiSparseWeight, named_layers, weight_readers
from thinly.records import Report


def report(model: nn.Module) -> Report:
    """Describes thinly's layers in a model, or one bare layer, and what a conversion would skip.

    The kernels are those that a call would use here and now. So call it under `torch.autocast` to
    see those of autocast training.
    """
    check_model("report", model)
    layers = {name: module for name, module in named_layers(model) if is_layer(module)}
    dense = {name: layer for name, layer in layers.items() if not isinstance(layer, Layer)}
    skipped = protected_unless_named(model, dense) | obstacles(model, dense) if dense else {}
    return describe(model, layers, skipped | other_holders(model))


def describe(
    model: nn.Module,
    layers: dict[str, nn.Module],
    skipped: dict[str, str],
    notes: dict[str, str] | None = None,
) -> Report:
    """The report on those of `layers` that are thinly's and not in `skipped`."""
    # A matrix of experts is another object once it is converted.
    present = dict(named_layers(model))
    order = {name: place for place, name in enumerate(present)}
    in_order = dict(sorted(skipped.items(), key=lambda item: order.get(item[0], -1)))
    result = Report([], in_order, coverage(model))
    fusions, readers = fusion_states(model), _readers(model)
    for name in layers:
        layer = present[name]
        if name in skipped or not isinstance(layer, Layer):
            continue
        fused = layer in fusions and fusions[layer] is None
        with loaded(layer):
            if fused and isinstance(layer, SemiSparseWeight):
                record = layer._describe(name, fused=True)
            else:
                record = layer._describe(name)
        if layer in readers:
            read = f"{readers[layer]} reads its weight, and gets it masked but dense"
            record = replace(record, kernel="expand", reason=read)
        causes = dict.fromkeys([record.reason, fusions.get(layer), (notes or {}).get(name)])
        reason = "; ".join(filter(None, causes)) or None
        result.layers.append(replace(record, fused=fused, reason=reason))
    return result


def _readers(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that have been seen to be read and not called, and those that will be."""
    attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    plain = (each for each in attentions if type(each).forward is nn.MultiheadAttention.forward)
    return {each.out_proj: "MultiheadAttention.forward" for each in plain} | dict(weight_readers)
