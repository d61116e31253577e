"""Describing a model's layers."""

from dataclasses import replace

from torch import nn

from thinly.convert.fusion import fusion_states
from thinly.convert.obstacles import obstacles
from thinly.convert.selection import check_model
from thinly.layers.base import Layer, is_linear
from thinly.layers.semi_sparse import SemiSparseWeight
from thinly.records import Report


def report(model: nn.Module) -> Report:
    """Describes thinly's layers in a model, or one bare layer, and the layers it would skip.

    The kernels are those that a call would use here and now. So call it under `torch.autocast` to
    see those of autocast training.
    """
    check_model("report", model)
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    return describe(model, layers, obstacles(model, layers))


def describe(model: nn.Module, layers: dict[str, nn.Module], reasons: dict[str, str]) -> Report:
    """The report on `layers`, given the obstacles that some of them have."""
    result, fusions = Report(), fusion_states(model)
    for name, layer in layers.items():
        if isinstance(layer, Layer):
            fused = layer in fusions and fusions[layer] is None
            if fused and isinstance(layer, SemiSparseWeight):
                record = layer._describe_untuned(name)
            else:
                record = layer._describe(name)
            causes = dict.fromkeys([reasons.get(name), record.reason, fusions.get(layer)])
            reason = "; ".join(filter(None, causes)) or None
            result.layers.append(replace(record, fused=fused, reason=reason))
        elif name in reasons:
            result.skipped[name] = reasons[name]
    return result
