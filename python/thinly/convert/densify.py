"""Turning a model's sparse layers back into the layers that they came from."""

from torch import nn

from thinly.convert.fusion import update_fusions
from thinly.convert.selection import check_model
from thinly.layers._distributed import reshard
from thinly.layers.base import Layer, SharedWeights, parameter_bytes, tied_parameters
from thinly.layers.semi_sparse_activation import SemiSparseActivationLinear
from thinly.records import LayerReport, Report

_UNPRUNED = "it no longer prunes its input, so its outputs change"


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
    shared: SharedWeights = {key: {} for key in tied_parameters(model)}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Layer)}

    changed = {n for n, m in layers.items() if isinstance(m, SemiSparseActivationLinear)}
    commits = [layer._prepare_densify(masked, shared) for layer in layers.values()]
    for commit in commits:
        commit()
    update_fusions(model, set(layers.values()), fuse=False)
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
