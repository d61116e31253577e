"""Checkpoints of transformers models, which carry the configuration to build the model from."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinly.checkpoint import _slots
from thinly.checkpoint._manifest import PathLike, as_path, is_one_file
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint.loading import DeviceLike, restore
from thinly.checkpoint.saving import SHARD_BYTES, write
from thinly.convert.selection import check_model
from thinly.layers import _classes

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_BY_HAND = "build the model yourself and call thinly.load"


def save_pretrained(model: nn.Module, folder: PathLike, *, shard_bytes: int = SHARD_BYTES) -> None:
    """`save` for a transformers model: a folder that holds its configuration too."""
    who = "save_pretrained"
    check_model(who, model)
    inner: Any = _slots.unwrapped(model)
    if not isinstance(inner, _transformers(who).PreTrainedModel):
        raise TypeError(
            f"{who}: expected a transformers model, not {type(inner).__name__}; use thinly.save"
        )
    path = as_path(who, folder)
    if is_one_file(path):
        raise ValueError(f"{who}: {path} names one file; pass a folder, or use thinly.save")
    config, cls = copy.deepcopy(inner.config), _classes.own_class(inner)
    config.architectures = [getattr(cls, "_dense_class", cls).__name__]
    config.dtype = inner.dtype

    def write_configuration(staging: Path) -> None:
        config.to_json_file(staging / _CONFIG)
        if inner.can_generate():
            inner.generation_config.to_json_file(staging / _GENERATION)

    write(who, model, path, shard_bytes, write_configuration)


def from_pretrained(folder: PathLike, *, device: DeviceLike = None) -> Any:
    """The model that `save_pretrained` wrote, in eval mode. Its dense form is never built.

    Args:
        folder: A local folder. Only classes of transformers itself are built, so no code that a
            folder holds or names is run.
        device: By default, the CPU.
    """
    transformers = _transformers("from_pretrained")
    checkpoint = Checkpoint("from_pretrained", folder)
    who = checkpoint.who
    if not checkpoint.companion(_CONFIG).is_file():
        raise FileNotFoundError(f"{who}: it has no {_CONFIG}; {_BY_HAND}")
    settings = _read_settings(checkpoint, _CONFIG)
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    cls: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise ValueError(f"{who}: transformers has no model class {name!r}; {_BY_HAND}")

    model = _on_meta(checkpoint, cls, settings)
    restore(model, checkpoint, device, with_transient=False)
    _rebuild_transient(checkpoint, model, _on_meta(checkpoint, cls, settings))
    if model.can_generate() and checkpoint.companion(_GENERATION).is_file():
        generation = _read_settings(checkpoint, _GENERATION)
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    model.name_or_path = model.config.name_or_path = str(checkpoint.path)
    return model.eval()


def _transformers(who: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError(f"{who} needs transformers: run `pip install transformers`") from None
    return transformers


def _read_settings(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    def decoded(members: dict[str, Any]) -> Any:
        # This is how transformers spells an infinity.
        if members.keys() == {"__float__"}:
            return float(str(members["__float__"]))
        # Such a member can name a kernel, which transformers would download and run.
        return {key: value for key, value in members.items() if "_implementation" not in key}

    try:
        settings = json.loads(checkpoint.companion(name).read_bytes(), object_hook=decoded)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{checkpoint.who}: {name} is truncated or damaged: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{checkpoint.who}: {name} must hold an object")
    return settings


def _on_meta(checkpoint: Checkpoint, cls: Any, settings: dict[str, Any]) -> Any:
    try:
        config = cls.config_class.from_dict(copy.deepcopy(settings))
        with torch.inference_mode(False), torch.device("meta"):
            return cls(config)
    except Exception as error:
        raise ValueError(
            f"{checkpoint.who}: {_CONFIG} does not describe a {cls.__name__}: {error}"
        ) from error


def _rebuild_transient(checkpoint: Checkpoint, model: Any, twin: Any) -> None:
    """Has a twin without weights compute the buffers that `state_dict` leaves out.

    They then follow the configuration and this version of transformers, as they do for a dense
    model. The checkpoint gives their dtype, and the values of any that the class does not compute.
    """
    ours, theirs = (_slots.slots_of(dict(_slots.named_modules(m))) for m in (model, twin))
    names = [name for name, slot in ours.items() if slot.is_transient]
    device = next(model.parameters()).device
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        for name in names:
            blank, stored = theirs[name].get(), checkpoint.tensors.get(name)
            buffer = torch.zeros(blank.shape, dtype=blank.dtype, device="cpu")
            fits = stored is not None and stored.shape == blank.shape
            theirs[name].set(buffer.copy_(stored) if fits and stored is not None else buffer)
        twin.initialize_weights()
        for name in names:
            buffer = theirs[name].get()
            ours[name].set(buffer.to(device, checkpoint.tensors.get(name, buffer).dtype))
