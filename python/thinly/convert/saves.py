"""Making transformers' own saves of a converted model right.

transformers fills a missing weight at random, and ignores a tensor that it does not know. So a
pruned layer's `state_dict` has an empty `weight`, which no dense layer accepts, and the
configuration names the layers, so that `thinly.hf` can convert them again.
"""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from thinly.convert.fusion import fusion_states
from thinly.layers import (
    Layer,
    PackedExperts,
    Patterned,
    QuantizedSparseExperts,
    QuantizedSparseLinear,
    SemiSparseActivationLinear,
    SemiSparseExperts,
    SemiSparseWeight,
    SparseExperts,
    SparseInputLinear,
    SparseLinear,
    SparseOutputLinear,
    expert_keys,
    expert_layer,
    is_conv1d,
    is_linear,
    stand_in,
    tied_parameters,
)

FORMAT_VERSION = 2
QUANT_METHOD = "thinly"
# Where a layer's Parameter is stored, if its `weight` is masked or empty.
UNMASKED = "unmasked"

# Files spell these names, so they stay even if a class is renamed.
LAYER_TYPES: dict[str, type[Layer]] = {
    # These come before the classes from which they derive.
    "SemiSparseExperts": SemiSparseExperts,
    "SparseExperts": SparseExperts,
    "QuantizedSparseExperts": QuantizedSparseExperts,
    "SemiSparseLinear": SemiSparseWeight,
    "SemiSparseActivationLinear": SemiSparseActivationLinear,
    "SparseLinear": SparseLinear,
    "QuantizedSparseLinear": QuantizedSparseLinear,
    "SparseInputLinear": SparseInputLinear,
    "SparseOutputLinear": SparseOutputLinear,
}
# In place of a file's name. transformers refuses it and prints it, whatever its options are.
NO_WEIGHTS = "none until you `import thinly.hf`"
# Its own save deletes the setting for that name, but keeps an alias of it.
_WEIGHTS, WEIGHTS_ALIAS = "transformers_weights", "thinly_weights"

_described: "weakref.WeakSet[Any]" = weakref.WeakSet()


def mark_saves(model: nn.Module) -> None:
    """Call it after any change to the types or the recipes of a model's layers."""
    if "transformers" not in sys.modules:
        return
    for part in _outermost(model, _is_from_transformers):
        tied = tied_parameters(part)
        for module in filter(is_linear, part.modules()):
            # A module of experts gives its matrices their stand-ins itself.
            if not isinstance(module, PackedExperts):
                _set_hooks(module, is_tied=id(module._parameters.get("weight")) in tied)
    around = [owner for owner in _described if any(part is model for part in owner.modules())]
    for owner in around or list(_outermost(model, is_transformers_model)):
        _describe(owner)


def layer_records(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, dict[str, Any]]:
    """The `layers` of a manifest. `modules` are the model's, under the names to use."""
    fusions, records = fusion_states(model), {}
    matrices = {
        f"{name}.{key}" if name else key: expert_layer(module, key)
        for name, module in modules.items()
        for key in expert_keys(module)
    }
    for name, layer in (modules | matrices).items():
        if not isinstance(layer, Layer):
            continue
        record: dict[str, Any] = {
            "type": next(kind for kind, cls in LAYER_TYPES.items() if isinstance(layer, cls)),
            "in_features": layer.in_features,
            "out_features": layer.out_features,
            "format": layer.format if isinstance(layer, Patterned) else "2:4",
        }
        if isinstance(layer, QuantizedSparseLinear):
            record["dtype"] = str(layer.dtype).removeprefix("torch.")
        elif isinstance(layer, SemiSparseWeight | SemiSparseActivationLinear):
            record["recipe"] = dataclasses.asdict(layer.recipe)
            record |= {"transposed": is_conv1d(layer), "fuse": layer in fusions}
        elif isinstance(layer, SemiSparseExperts):
            record["recipe"] = dataclasses.asdict(layer.recipe)
            record["transposed"] = layer.holder.is_transposed
        if isinstance(layer, PackedExperts | SemiSparseExperts):
            record["experts"] = layer.experts
        records[name] = record
    return records


def is_stand_in(weight: object) -> bool:
    """That of a linear layer is (0, 0), and that of experts (experts, 0, 0)."""
    return isinstance(weight, Tensor) and weight.dim() <= 3 and weight.shape[-2:] == (0, 0)


def is_transformers_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def _is_from_transformers(module: nn.Module) -> bool:
    homes = (cls.__module__ for cls in type(module).__mro__)
    return not is_linear(module) and any(home.startswith("transformers.") for home in homes)


def _outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, wanted)


def _describe(model: Any) -> None:
    found = getattr(model.config, "quantization_config", None)
    is_ours = isinstance(found, dict) and found.get("quant_method") == QUANT_METHOD
    # Names leave out the wrappers that state_dict leaves out.
    named = model.named_modules(remove_duplicate=False)
    layers = layer_records(
        model, {n.replace("._checkpoint_wrapped_module", ""): m for n, m in named}
    )
    if not (is_ours or (found is None and layers)):
        return
    for part in model.modules():
        _described.discard(part)
    if any(other.config is model.config for other in _described):
        shared, own = model.config, copy.copy(model.config)
        for part in model.modules():
            if vars(part).get("config") is shared:
                part.config = own
    allow_plain_loading(model.config)
    if not all(map(_opens_as_dense, layers.values())):
        model.config.attribute_map = model.config.attribute_map | {_WEIGHTS: WEIGHTS_ALIAS}
        setattr(model.config, WEIGHTS_ALIAS, NO_WEIGHTS)
    if layers:
        manifest = {"quant_method": QUANT_METHOD, "version": FORMAT_VERSION, "layers": layers}
        model.config.quantization_config = manifest
        # Saving would go back to an older release's names, and cut or join weights to fit them.
        model._weight_conversions = []
        _described.add(model)
    else:
        del model.config.quantization_config
        vars(model).pop("_weight_conversions", None)


def _opens_as_dense(record: dict[str, Any]) -> bool:
    is_masked = record["type"] in ("SemiSparseLinear", "SemiSparseExperts")
    return is_masked and record["recipe"]["operand"] != "activations"


def allow_plain_loading(config: Any) -> None:
    """Takes out of a configuration what stops transformers from looking for the weights."""
    settings = vars(config)
    if settings.get(_WEIGHTS) == NO_WEIGHTS:
        del settings[_WEIGHTS]
    if settings.pop(WEIGHTS_ALIAS, None) is not None:
        aliases = {k: v for k, v in settings.pop("attribute_map", {}).items() if k != _WEIGHTS}
        if aliases != config.attribute_map:
            config.attribute_map = aliases


def _set_hooks(module: nn.Module, is_tied: bool) -> None:
    for key, hook in list(module._state_dict_hooks.items()):
        if getattr(hook, "hook", hook) in (_add_stand_in, _copy_unmasked):
            del module._state_dict_hooks[key]
    if isinstance(module, SparseLinear | QuantizedSparseLinear):
        module.register_state_dict_post_hook(_add_stand_in)
    elif is_tied and isinstance(module, SemiSparseWeight):
        module.register_state_dict_post_hook(_copy_unmasked)


# Pickles name these two.
def _copy_unmasked(layer: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """transformers refuses to save one tensor under two names, unless it declares both."""
    if (key := prefix + UNMASKED) in state:
        state[key] = state[key].clone()


def _add_stand_in(layer: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Also in shards, which accelerate merges into a file for transformers."""
    state.setdefault(f"{prefix}weight", stand_in())
