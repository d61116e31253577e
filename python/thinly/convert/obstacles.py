"""Why a linear layer cannot be converted safely."""

from torch import Tensor, nn

from thinly._library import DTYPES
from thinly.convert.weight_readers import weight_readers
from thinly.layers._distributed import is_sharded
from thinly.layers.base import Layer, conv1d_class
from thinly.layers.sparse_linear import is_pruned_by_torch


def obstacles(
    model: nn.Module, layers: dict[str, nn.Module], allow_torch_masks: bool = False
) -> dict[str, str]:
    """Maps the names of those `layers` that must be skipped to the reasons."""
    readers = weight_readers(model)
    reasons = {
        name: _obstacle(layer, readers.get(layer), allow_torch_masks)
        for name, layer in layers.items()
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _obstacle(layer: nn.Module, reader: str | None, allow_torch_masks: bool) -> str | None:
    if reader:
        return f"{reader} reads its weight directly, which would bypass the mask"
    if isinstance(layer, Layer):
        return None
    base = nn.Linear if isinstance(layer, nn.Linear) else conv1d_class()
    if base is None or type(layer).forward is not base.forward or "forward" in vars(layer):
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
