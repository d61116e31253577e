"""Rounding a pruned model's 2:4 layers to FP8, for serving."""

from torch import nn

from thinly._checks import check_choice
from thinly._offload import is_offloaded
from thinly.convert.changing import changing, making_trainable_tensors
from thinly.convert.forwards import has_foreign_forward
from thinly.convert.obstacles import adapted_layers
from thinly.convert.reporting import describe
from thinly.convert.selection import Selector, check_model, select
from thinly.layers import (
    Layer,
    PackedExperts,
    QuantizedSparseLinear,
    SparseLinear,
    make_quantized,
    make_quantized_experts,
    quantized_values,
    tied_parameters,
)
from thinly.parallel import ddp_around, is_sharded
from thinly.records import Report


@making_trainable_tensors()
def quantize(
    model: nn.Module,
    encoding: str,
    *,
    include: Selector | None = None,
    exclude: Selector | None = None,
) -> Report:
    """Turns each 2:4 `SparseLinear` into a `QuantizedSparseLinear`, in place, and experts likewise.

    Args:
        model: A pruned model. If the call fails, it is left as it was.
        encoding: "fp8".
        include: Glob patterns over qualified names, or a predicate of (name, module).
        exclude: The layers to leave out, in the same form.
    """
    check_model("quantize", model, for_one_layer="thinly.quantize(nn.Sequential(layer), 'fp8')")
    check_choice("quantize", "encoding", encoding, ["fp8"])
    layers, _, others = select("quantize", model, include, exclude)
    skipped = others | _reasons(model, layers)
    pending = {n: m for n, m in layers.items() if n not in skipped and isinstance(m, SparseLinear)}
    if len(skipped.keys() & layers.keys()) == len(layers):
        name = next(iter(layers))
        raise ValueError(
            f"quantize: no layer can be quantized ({name}: {skipped[name]}); "
            "it takes those of thinly.prune(model, thinly.NM(2, 4))"
        )
    if pending and ddp_around(next(iter(pending.values()))) is not None:
        raise ValueError("quantize: the model is under DDP; quantize it before wrapping it")

    rounded = {}
    for name, layer in pending.items():
        who = f"quantize: layer {name!r}"
        if layer._is_fsdp_managed_module or is_sharded(layer.values):
            raise ValueError(f"{who}: it is sharded; quantize the model before sharding it")
        if layer.values.is_meta:
            raise ValueError(f"{who}: the weight is on the meta device; load it first")
        layer._check_own("values", "quantize")
        layer._check_change(layer._pattern(), new_values=True)
        rounded[name] = quantized_values(who, layer)
    with changing(model):
        for name, layer in pending.items():
            make = make_quantized_experts if isinstance(layer, PackedExperts) else make_quantized
            make(layer, name, layer._pattern(), *rounded.pop(name))
    return describe(model, layers, skipped)


def _reasons(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str]:
    reasons, adapted, tied = {}, adapted_layers(model), tied_parameters(model)
    for name, layer in layers.items():
        if isinstance(layer, QuantizedSparseLinear):
            continue
        if not isinstance(layer, Layer):
            reasons[name] = "it is not pruned"
        elif not isinstance(layer, SparseLinear):
            reasons[name] = f"it is a {type(layer).__name__}"
        elif layer.format != "2:4":
            reasons[name] = f"its format is {layer.format}, and only 2:4 is quantized"
        elif layer in adapted:
            reasons[name] = "it has a peft adapter; merge that first"
        elif id(layer.values) in tied:
            reasons[name] = "its values are tied to another module's"
        elif is_offloaded(layer):
            reasons[name] = "it is offloaded; quantize the model before offloading it"
        elif has_foreign_forward(layer):
            reasons[name] = "its forward has been wrapped; remove the wrapper first"
    return reasons
