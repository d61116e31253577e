"""Turning a model's sparse layers back into the layers that they came from."""

from collections import Counter

from torch import nn

from thinly.convert.fusion import update_fusions
from thinly.convert.selection import check_model
from thinly.layers._distributed import reshard
from thinly.layers.base import Layer, SharedWeights, parameter_bytes
from thinly.records import LayerReport, Report


def densify(model: nn.Module, *, masked: bool = True) -> Report:
    """Restores the original layer types, in place.

    Args:
        model: The model to change. Under FSDP2, every rank must make the call.
        masked: True sets the pruned weights to zero, so that the outputs stay the same. A weight
            that another kind of module shares is untied for that. False hands back a
            `SemiSparseLinear`'s weight untouched, to finish training dense.
    """
    check_model("densify", model, for_one_layer="its to_dense() method")
    reshard(model)
    holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    shared: SharedWeights = {key: {} for key, count in holders.items() if count > 1}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Layer)}

    commits = [layer._prepare_densify(masked, shared) for layer in layers.values()]
    for commit in commits:
        commit()
    update_fusions(model, set(layers.values()), fuse=False)
    return Report(
        [
            LayerReport(name, "dense", 0.0, parameter_bytes(layer), "dense")
            for name, layer in layers.items()
        ]
    )
