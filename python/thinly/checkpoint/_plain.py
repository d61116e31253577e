"""Folders that another library saved: transformers, or compressed-tensors.

The configuration's manifest dates from the last conversion, and several models may share one
configuration. So the tensors say which layers are sparse, and the manifest only what they cannot.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinly._printing import printable
from thinly.checkpoint._manifest import LayerRecord, Manifest, object_in
from thinly.checkpoint._slots import joined
from thinly.convert import FORMAT_VERSION, QUANT_METHOD, UNMASKED, is_stand_in

_TELLING = ("weight", "values", "pattern_shape", UNMASKED)
_BITMASK_24 = "sparse-24-bitmask"


def names_sparse_layers(config: Path) -> bool:
    """Whether a config.json is that of a model for thinly to open."""
    found = _compression(object_in(printable(config.parent), config))
    return found.get("quant_method") == QUANT_METHOD or _sparse_format(found) == _BITMASK_24


def stated_manifest(who: str, settings: dict[str, Any]) -> Manifest:
    found = _compression(settings)
    if found.get("quant_method") == QUANT_METHOD:
        return Manifest.parse(who, found)
    if _sparse_format(found) == _BITMASK_24 and (
        found.get("config_groups") or found.get("kv_cache_scheme") or found.get("transform_config")
    ):
        raise ValueError(
            f"{who}: compressed-tensors has quantised or rotated it, and thinly reads only 16-bit "
            f"and 32-bit {_BITMASK_24}; take the model that it was made from"
        )
    return Manifest(FORMAT_VERSION)


def translate(who: str, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Gives compressed-tensors' 2:4 layers thinly's names. The layouts are the same."""
    if _sparse_format(_compression(settings)) != _BITMASK_24:
        return
    for name in [key.removesuffix(".compressed") for key in tensors if key.endswith(".compressed")]:
        shape = tensors.pop(f"{name}.shape", None)
        if shape is None or shape.numel() != 2 or shape.dtype is not torch.int64:
            raise ValueError(f"{who}: layer {name!r} must have a shape of two integers")
        tensors[f"{name}.values"] = tensors.pop(f"{name}.compressed")
        tensors[f"{name}.pattern_shape"] = torch.cat([shape.flatten(), shape.new_ones(2)])


def layers_in(
    who: str, tensors: dict[str, Tensor], stated: dict[str, LayerRecord], dtype: object
) -> dict[str, LayerRecord]:
    """`dtype` is the configuration's."""
    layers, trains = {}, any(key.endswith((f".{UNMASKED}", f"_{UNMASKED}")) for key in tensors)
    for name in dict.fromkeys(key.rpartition(".")[0] for key in tensors):
        has = {key for key in _TELLING if joined(name, key) in tensors}
        if has >= {"pattern_shape", "values"}:
            layers[name] = _packed(f"{who}: layer {name!r}", name, tensors, dtype)
        elif has & {"pattern_shape", UNMASKED} or is_stand_in(tensors.get(joined(name, "weight"))):
            layers[name] = _required(who, name, stated)
        # A recipe may leave some of its layers' weights whole.
        elif "weight" in has and trains and (record := _stated(name, stated)) and record.recipe:
            layers[name] = record
    # The name of a matrix of experts is that of its tensor.
    for name in [key for key, tensor in tensors.items() if tensor.dim() == 3 and key not in layers]:
        if is_stand_in(tensors[name]) or f"{name}_{UNMASKED}" in tensors:
            layers[name] = _required(who, name, stated)
        elif trains and (record := _stated(name, stated)) and record.recipe:
            layers[name] = record
    return layers


def _required(who: str, name: str, stated: dict[str, LayerRecord]) -> LayerRecord:
    if (record := _stated(name, stated)) is None:
        raise ValueError(
            f"{who}: the configuration does not say how {name!r} was converted; "
            "convert the model in the same way, and use load_state_dict"
        )
    return record


def _packed(who: str, name: str, tensors: dict[str, Tensor], dtype: object) -> LayerRecord:
    shape, values = (tensors[joined(name, key)] for key in ("pattern_shape", "values"))
    if shape.shape != (4,) or shape.dtype is not torch.int64:
        raise ValueError(f"{who}: pattern_shape must hold four integers")
    experts = len(tensors[name]) if is_stand_in(tensors.get(name)) else 0
    kind = "SparseExperts" if experts else "SparseLinear"
    record = {
        "type": kind,
        "experts": experts,
        "in_features": int(shape[1]),
        "out_features": int(shape[0]),
        "format": {2: "2:4", 3: "block"}.get(values.dim(), "unstructured"),
    }
    if values.dtype is torch.float8_e4m3fn:
        record |= {"type": f"Quantized{kind}", "dtype": dtype or "float32"}
    return LayerRecord.parse(who, record)


def _stated(name: str, stated: dict[str, LayerRecord]) -> LayerRecord | None:
    """A model and its base model share their configuration, and either may have been converted."""
    if name in stated:
        return stated[name]
    within = name.partition(".")[2]
    others = (record for other, record in stated.items() if other.partition(".")[2] == name)
    return stated.get(within) or next(others, None)


def _compression(settings: dict[str, Any]) -> dict[str, Any]:
    for holder in (settings, settings.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and isinstance(holder.get(key), dict):
                return holder[key]
    return {}


def _sparse_format(compression: dict[str, Any]) -> object:
    sparsity = compression.get("sparsity_config")
    return sparsity.get("format") if isinstance(sparsity, dict) else None
