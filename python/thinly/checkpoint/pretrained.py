"""Checkpoints of transformers models, which carry the configuration to build the model from."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinly._library import DTYPES
from thinly._printing import printable
from thinly._text import read_settings
from thinly.checkpoint import _slots
from thinly.checkpoint._manifest import PathLike, as_path, is_one_file
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint.loading import DeviceLike, restore
from thinly.checkpoint.saving import SHARD_BYTES, write
from thinly.convert.selection import check_model
from thinly.layers import _classes

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_BY_HAND = "build the model yourself and call thinly.load"
# The settings that count a model's parts. Layers may share their tensors, so a few always pass.
_COUNTS = re.compile(r"(n|num|encoder|decoder)_(\w+_)?(layers?|blocks|experts)|num_labels|depths?")
_ANY_MODEL_MAY_HAVE = 1024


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
    cls = model_class_named(name)
    if cls is None:
        raise ValueError(f"{who}: transformers has no model class {name!r}; {_BY_HAND}")

    misfit = f"{_CONFIG} does not describe a {cls.__name__}"
    with _blamed_on(checkpoint, misfit):
        model = _on_meta(cls, settings)
    restore(model, checkpoint, device, with_transient=False)
    with _blamed_on(checkpoint, misfit):
        _rebuild_transient(checkpoint, model, _on_meta(cls, settings))
    if model.can_generate() and checkpoint.companion(_GENERATION).is_file():
        generation = _read_settings(checkpoint, _GENERATION)
        with _blamed_on(checkpoint, f"{_GENERATION} is damaged"):
            model.generation_config = transformers.GenerationConfig.from_dict(generation)
    model.name_or_path = model.config.name_or_path = str(checkpoint.path)
    return model.eval()


def model_class_named(name: object) -> Any:
    """One of transformers' own, or else None."""
    transformers = _transformers("from_pretrained")
    cls = getattr(transformers, str(name), None)
    return cls if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel) else None


def _transformers(who: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError(f"{who} needs transformers: run `pip install transformers`") from None
    return transformers


def _read_settings(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    most = max(_ANY_MODEL_MAY_HAVE, len(checkpoint.tensors))

    def decoded(members: dict[str, Any]) -> Any:
        # This is how transformers spells an infinity.
        if members.keys() == {"__float__"}:
            return float(str(members["__float__"]))
        # transformers would build that many before any could be found missing.
        for key in filter(_COUNTS.fullmatch, members):
            counts = members[key] if isinstance(members[key], list) else [members[key]]
            if any(isinstance(count, int) and count > most for count in counts):
                raise ValueError(f"{key!r} is {members[key]}, more than the checkpoint can hold")
        # Such a member can name a kernel, which transformers would download and run.
        return {key: value for key, value in members.items() if "_implementation" not in key}

    text = read_settings(checkpoint.companion(name))
    with _blamed_on(checkpoint, f"{name} is truncated or damaged"):
        settings = json.loads(text, object_hook=decoded)
    if not isinstance(settings, dict):
        raise ValueError(f"{checkpoint.who}: {name} must hold an object")
    return settings


@contextlib.contextmanager
def _blamed_on(checkpoint: Checkpoint, fault: str) -> Iterator[None]:
    """Bad settings make transformers raise errors of any type."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = printable(" ".join(str(error).split())) or type(error).__name__
        raise ValueError(f"{checkpoint.who}: {fault}: {cause}") from error


def _on_meta(cls: Any, settings: dict[str, Any]) -> Any:
    config = cls.config_class.from_dict(copy.deepcopy(settings))
    with torch.inference_mode(False), torch.device("meta"):
        return cls(config)


def _rebuild_transient(checkpoint: Checkpoint, model: Any, twin: Any) -> None:
    """Has a twin without weights compute the buffers that `state_dict` leaves out.

    They then follow the configuration and this version of transformers, as they do for a dense
    model. The checkpoint gives their precision, and the values of any that it does not compute.
    """
    ours, theirs = (_slots.slots_of(dict(_slots.named_modules(m))) for m in (model, twin))
    names = [name for name, slot in ours.items() if slot.is_transient]
    device = next(model.parameters()).device
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        for name in names:
            blank = theirs[name].get()
            buffer = torch.zeros(blank.shape, dtype=blank.dtype, device="cpu")
            stored = checkpoint.tensors.get(name, buffer)
            theirs[name].set(buffer.copy_(stored) if stored.shape == blank.shape else buffer)
        twin.initialize_weights()
        for name in names:
            buffer = theirs[name].get()
            dtype = checkpoint.tensors.get(name, buffer).dtype
            # Indices and masks keep the dtype that the model's code expects.
            follows = buffer.is_floating_point() and dtype in DTYPES
            ours[name].set(buffer.to(device, dtype if follows else buffer.dtype))
