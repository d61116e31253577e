"""Why a linear layer cannot be converted safely."""

from torch import Tensor, nn

from thinly._library import DTYPES
from thinly.convert.forwards import has_foreign_forward, is_plain_product
from thinly.layers import (
    ExpertMatrix,
    Layer,
    conv1d_class,
    is_pruned_by_torch,
    own_class,
    tied_parameters,
    why_not_experts,
)
from thinly.parallel import is_sharded

_EVERY_MODULES = frozenset(vars(nn.Module()))


def obstacles(
    model: nn.Module, layers: dict[str, nn.Module], allow_torch_masks: bool = False
) -> dict[str, str]:
    """Maps the names of those `layers` that must be skipped to the reasons."""
    adapted, listed = adapted_layers(model), _listed_parameters(model)
    reasons, tied = {}, None
    for name, layer in layers.items():
        if isinstance(layer, ExpertMatrix) and not isinstance(layer, Layer):
            tied = tied_parameters(model) if tied is None else tied
            if layer.holder in adapted:
                reasons[name] = "it has a peft adapter; merge that first"
            elif id(layer.weight) in tied:
                reasons[name] = "its weights are tied to another module's; give it its own first"
        holder = listed.get(id(layer._parameters.get("weight")))
        if layer in adapted and not isinstance(layer, Layer):
            reasons[name] = "it belongs to a peft adapter; merge that first"
        elif holder:
            reasons[name] = f"{holder} holds its weight too, and would use it unmasked"
        elif reason := _obstacle(layer, allow_torch_masks):
            reasons[name] = reason
    return reasons


def adapted_layers(model: nn.Module) -> set[nn.Module]:
    """The layers that peft has wrapped, and those of its adapters."""
    wrappers = (module for module in model.modules() if hasattr(module, "adapter_layer_names"))
    return {layer for wrapper in wrappers for layer in wrapper.modules()}


def _listed_parameters(model: nn.Module) -> dict[int, str]:
    """The ids of the Parameters that lie in a module's plain list, tuple or dict, and where."""
    found = {}
    for module in model.modules():
        for name in vars(module).keys() - _EVERY_MODULES:
            value = vars(module)[name]
            if isinstance(value, list | tuple | dict):
                for item in value.values() if isinstance(value, dict) else value:
                    if isinstance(item, nn.Parameter):
                        found[id(item)] = f"{type(module).__name__}.{name}"
    return found


def _obstacle(layer: nn.Module, allow_torch_masks: bool) -> str | None:
    if isinstance(layer, Layer):
        return None
    if isinstance(layer, ExpertMatrix):
        if has_foreign_forward(layer.holder):
            return f"{type(layer.holder).__name__} has its own forward"
        if reason := why_not_experts(layer.holder):
            return reason
    elif has_foreign_forward(layer) or not _multiplies_plainly(layer):
        return f"{type(layer).__name__} has its own forward"
    weight = layer._parameters.get("weight")
    if allow_torch_masks and is_pruned_by_torch(layer):
        weight = layer._parameters["weight_orig"]
    if weight is None:
        return "its weight is computed by a parametrization or a hook"
    if isinstance(weight, nn.UninitializedParameter):
        return "it is lazy: run the model once first"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}"
    if is_sharded(weight):
        managed = getattr(layer, "_is_fsdp_managed_module", False)
        return None if managed else "its weight is split by tensor parallelism"
    if type(weight) not in (nn.Parameter, Tensor):
        return f"its weight is a {type(weight).__name__}"
    return None


def _multiplies_plainly(layer: nn.Module) -> bool:
    forward = type(layer).forward
    if not isinstance(layer, nn.Linear):
        return forward is getattr(conv1d_class(), "forward", None)
    return forward is nn.Linear.forward or is_plain_product(
        own_class(layer), layer.bias is not None
    )
