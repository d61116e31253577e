"""Saving a model, with what it takes to convert a fresh one."""

import json
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thinly import parallel
from thinly._library import DTYPES
from thinly._offload import is_offloaded, loaded
from thinly.checkpoint import _slots, _torch_masks, _writing
from thinly.checkpoint._manifest import LayerRecord, Manifest
from thinly.checkpoint._names import PathLike, as_path, is_one_file
from thinly.convert import (
    FORMAT_VERSION,
    check_model,
    layer_records,
)
from thinly.layers import (
    Patterned,
    SemiSparseExperts,
    SemiSparseWeight,
    SparseLinear,
    expert_keys,
    experts_stand_in,
    named_layers,
    stand_in,
)

SHARD_BYTES = 2 * 10**9


def save(model: nn.Module, path: PathLike, *, shard_bytes: int = SHARD_BYTES) -> None:
    """Writes a model for `load`. If it fails or is interrupted, an old checkpoint stays whole.

    Args:
        model: Under FSDP2 every rank must make the call, and the first one writes.
        path: One file if it ends in ".safetensors", and else a folder of shards. Other files in
            the folder are left alone.
        shard_bytes: The size of a folder's shards. A larger tensor gets a shard of its own.
    """
    check_model("save", model)
    write("save", model, as_path("save", path), shard_bytes)


def write(
    who: str,
    model: nn.Module,
    path: Path,
    shard_bytes: int,
    settings: _writing.Settings | None = None,
) -> None:
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"{who}: shard_bytes is {shard_bytes!r}; pass a positive integer")
    parallel.reshard(model)
    manifest, tensors = _collect(who, model, for_transformers=settings is not None)
    widest: Any = max(tensors.values(), key=parallel.mesh_dims, default=None)
    mesh: Any = widest.device_mesh if parallel.is_sharded(widest) else None
    writes = mesh is None or not any(mesh.get_coordinate())
    if mesh is not None:
        # All is gathered first, so that a writer that fails leaves no rank waiting.
        ranked: dict[int, Any] = {
            id(m.unmasked): m
            for _, m in named_layers(model)
            if isinstance(m, SemiSparseWeight | SemiSparseExperts)
        }
        ranked |= {id(m.values): m for m in model.modules() if isinstance(m, SparseLinear)}
        for name, tensor in tensors.items():
            layer = ranked.get(id(tensor))
            whole = parallel.whole(tensor) if layer is None else layer._stored_weight()
            tensors[name] = whole.cpu() if writes else tensor
    failed = True
    try:
        if writes and is_one_file(path):
            _writing.write_file(path, manifest, tensors)
        elif writes:
            _writing.write_folder(path, manifest, tensors, shard_bytes, settings)
        failed = False
    except OSError as error:
        raise type(error)(f"{who}: cannot write {path}: {error}") from None
    finally:
        failed = failed if mesh is None else _on_any_rank(mesh, failed)
    if failed:
        raise OSError(f"{who}: the first rank could not write {path}; see its error")


def _on_any_rank(mesh: Any, flag: bool) -> bool:
    flags = torch.tensor(int(flag), device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    return bool(flags)


def _collect(
    who: str, model: nn.Module, for_transformers: bool
) -> tuple[Manifest, dict[str, Tensor]]:
    modules = dict(_slots.named_modules(model))
    manifest, named = Manifest(FORMAT_VERSION), {}
    for name, record in layer_records(model, modules).items():
        manifest.layers[name] = LayerRecord.parse(f"{who}: layer {name!r}", record)
        if "experts" in record and not expert_keys(modules[name.rpartition(".")[0]]):
            raise ValueError(f"{who}: pass the module that holds these experts")
    for name, slot in _slots.slots_of(modules).items():
        tensor = slot.get()
        if tensor.is_meta and is_offloaded(slot.module):
            with loaded(slot.module):
                tensor = slot.get().cpu()
        # Such a buffer may be a cache of what the model last read.
        if not slot.is_transient:
            named[name] = tensor
        elif tensor.dtype in DTYPES:
            manifest.unsaved[name] = str(tensor.dtype).removeprefix("torch.")  # type: ignore[assignment]
    for name, module in _slots.with_extra_state(modules).items():
        state = module.get_extra_state()
        if isinstance(state, Tensor):
            named[name] = state
        elif _survives_json(state):
            manifest.extra_state[name] = state
        else:
            raise TypeError(f"{who}: {name!r} must be a tensor or fit in JSON; else use torch.save")
    if for_transformers:
        manifest.transformers = sys.modules["transformers"].__version__
        _fit_for_transformers(manifest, modules, named)

    tensors: dict[str, Tensor] = {}
    first_names: dict[Hashable, str] = {}
    for name, tensor in named.items():
        if reason := _why_unsaveable(tensor):
            raise ValueError(f"{who}: {name!r} {reason}")
        first = first_names.setdefault(_slots.identity(tensor), name)
        if first == name:
            tensors[name] = tensor
        else:
            manifest.tied[name] = first

    for name, module in modules.items():
        _check_complete(who, name, module)
        if isinstance(module, Patterned):
            # What could not be loaded must not replace what can.
            module._pattern().validate(f"{who}: layer {name!r}")
    return manifest, tensors


def _fit_for_transformers(
    manifest: Manifest, modules: dict[str, nn.Module], named: dict[str, Tensor]
) -> None:
    """Leaves it no weight to fill at random, and none to run without its mask."""
    for prefix, module in modules.items():
        for name in _torch_masks.masked_names(module):
            named[_slots.joined(prefix, name)] = _torch_masks.product(module, name)
    for name, record in manifest.layers.items():
        if (key := record.weight_key(name)) in named:
            named[record.unmasked_key(name)] = named[key]
        named[key] = experts_stand_in(record.experts) if record.experts else stand_in()


def _why_unsaveable(tensor: Tensor) -> str | None:
    if reason := _slots.oddity(tensor):
        return reason
    if tensor.dtype in (torch.complex32, torch.complex128):
        return f"is {tensor.dtype}, which safetensors cannot hold: use torch.save"
    return "is on the meta device: load it first" if tensor.is_meta else None


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False


def _check_complete(who: str, name: str, module: nn.Module) -> None:
    """Refuses a module that adds entries of its own to `state_dict`, which would be lost."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", keep_vars=True)
    for key in state.keys() - {*module._parameters, *module._buffers, _slots.EXTRA_STATE}:
        raise TypeError(
            f"{who}: {_slots.joined(name, key)!r} is neither a parameter nor a buffer; "
            "use torch.save for this model"
        )
