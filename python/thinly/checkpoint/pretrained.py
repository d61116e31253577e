"""Checkpoints of transformers models, which carry the configuration to build the model from."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from thinly.checkpoint import _settings, _slots
from thinly.checkpoint._manifest import Manifest
from thinly.checkpoint._names import CONFIG, GENERATION, PathLike, as_path, is_one_file
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint.loading import DeviceLike, restore
from thinly.checkpoint.saving import SHARD_BYTES, write
from thinly.convert import NO_WEIGHTS, QUANT_METHOD, allow_plain_loading, check_model

_BY_HAND = "build the model yourself and call thinly.load"


def save_pretrained(model: nn.Module, folder: PathLike, *, shard_bytes: int = SHARD_BYTES) -> None:
    """`save` for a transformers model. It replaces any model in the folder, dense or packed."""
    who = "save_pretrained"
    check_model(who, model)
    inner: Any = _slots.unwrapped(model)
    if not isinstance(inner, _settings.import_transformers(who).PreTrainedModel):
        raise TypeError(
            f"{who}: expected a transformers model, not {type(inner).__name__}; use thinly.save"
        )
    if getattr(inner, "hf_quantizer", None) is not None:
        raise ValueError(
            f"{who}: another library has quantised the model, and thinly could not open it again; "
            "start from its weights in 16 or 32 bits"
        )
    path = as_path(who, folder)
    if is_one_file(path):
        raise ValueError(f"{who}: {path} names one file; pass a folder, or use thinly.save")
    config = copy.deepcopy(inner.config)
    config.architectures, config.dtype = [_slots.defined_class(inner).__name__], inner.dtype
    allow_plain_loading(config)
    vars(config).pop("transformers_weights", None)

    def write_settings(staging: Path, manifest: Manifest) -> None:
        config.quantization_config = {"quant_method": QUANT_METHOD, **manifest.to_dict()}
        if manifest.layers:
            config.transformers_weights = NO_WEIGHTS
        config.to_json_file(staging / CONFIG)
        if inner.can_generate():
            inner.generation_config.to_json_file(staging / GENERATION)

    write(who, model, path, shard_bytes, write_settings)


def from_pretrained(folder: PathLike, *, device: DeviceLike = None) -> Any:
    """A converted transformers model, in eval mode. Its dense form is never built.

    Args:
        folder: A local folder, saved by thinly, by transformers, or by compressed-tensors as
            "sparse-24-bitmask". Only classes of transformers itself are built, so no code that a
            folder holds or names is run.
        device: By default, the CPU.
    """
    transformers = _settings.import_transformers("from_pretrained")
    checkpoint = Checkpoint.open("from_pretrained", folder, (CONFIG, GENERATION))
    who, texts = checkpoint.who, checkpoint.settings
    if CONFIG not in texts:
        raise FileNotFoundError(f"{who}: it has no {CONFIG}; {_BY_HAND}")
    settings = _settings.read_config(who, CONFIG, texts[CONFIG])
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    cls = _settings.model_class_named(name)
    if cls is None:
        raise ValueError(f"{who}: transformers has no model class {name!r}; {_BY_HAND}")

    model = _settings.on_meta(who, cls, settings, len(checkpoint.tensors))
    restore(model, checkpoint, device)
    if model.can_generate() and GENERATION in texts:
        generation = _settings.read_config(who, GENERATION, texts[GENERATION])
        build = transformers.GenerationConfig.from_dict
        with _settings.blamed_on(f"{who}: {GENERATION} is damaged", generation, build):
            model.generation_config = build(dict(generation))
    model.name_or_path = model.config.name_or_path = str(as_path(who, folder))
    return model.eval()
