"""Loading a checkpoint into a model. All is checked and allocated before the model changes."""

import contextlib
import copy
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from thinly import parallel
from thinly._offload import is_offloaded
from thinly.checkpoint import _slots, _torch_masks, _unsaved
from thinly.checkpoint._changes import Change, Place
from thinly.checkpoint._copying import overwrite
from thinly.checkpoint._expert_changes import change_of, owners
from thinly.checkpoint._names import PathLike
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint._renaming import Renaming
from thinly.convert import changing, check_model, is_transformers_model, report, update_fusions
from thinly.layers import PackedExperts, is_linear
from thinly.records import Report

DeviceLike = torch.device | str | int | None

_REMEDY = "build the model as it was built for saving"


def load(model: nn.Module, path: PathLike, *, device: DeviceLike = None) -> Report:
    """Converts a model's layers to those of a checkpoint and fills it, in place.

    A layer that changes its shape gets new Parameters, so load before building the optimizer, and
    before DDP or FSDP2. If the call fails, the model is left as it was.

    Args:
        model: Built as the saved one was, before any conversion or after. It keeps its dtype and
            device. One on the meta device takes the checkpoint's dtype, and is never dense.
        path: A file or a folder that `save` or `save_pretrained` wrote.
        device: Where a model on the meta device goes. By default, the CPU.
    """
    check_model("load", model)
    restore(model, Checkpoint.open("load", path), device)
    return report(_slots.unwrapped(model))


@torch.inference_mode(False)
def restore(model: nn.Module, checkpoint: Checkpoint, device: DeviceLike) -> None:
    who, modules = checkpoint.who, dict(_slots.named_modules(model))
    _check_unwrapped(who, modules.values())
    destination = _destination(who, model, device)
    checkpoint.verify()
    if is_transformers_model(modules[""]):
        Renaming(checkpoint, modules[""]).apply()
    # Pruned experts change with the module that holds them.
    modules = {n: m for n, m in modules.items() if not (n and isinstance(m, PackedExperts))}
    with torch.no_grad():
        changes = _planned(checkpoint, modules)
        checkpoint.tensors |= _unsaved.compute(checkpoint, modules)
        places = _matched_places(checkpoint, modules, changes)
        chosen, copies = _allocate(places, destination)
    tensors = {
        change: {key: chosen[place] for key, place in change.places.items()}
        for change in changes.values()
    }
    for change, own in tensors.items():
        change.prepare(own)
    kept = {id(p) for module in model.modules() for p in module._parameters.values()}
    replaces = any(place.is_parameter and id(new) not in kept for place, new in chosen.items())
    if replaces and parallel.ddp_around(modules[""]) is not None:
        raise ValueError(f"{who}: the model needs new Parameters; load it before DDP wraps it")

    with changing(model):
        with torch.no_grad():
            _set_extra_state(checkpoint, modules)
        for change, own in tensors.items():
            change.commit(own)
        for target, source in copies:
            overwrite(target, source)
        finish(model, changes.values())


def finish(model: nn.Module, changes: Iterable[Change]) -> None:
    """Brings up to date what follows from the layers and their values."""
    fused = set()
    for change in changes:
        _torch_masks.refresh(change.module)
        if change.record is not None and change.record.fuse:
            fused.add(change.module)
    if fused:
        update_fusions(model, fused, fuse=True)
    update_fusions(model, set(filter(is_linear, model.modules())) - fused, fuse=False)


def _check_unwrapped(who: str, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if vars(module).get("_is_fsdp_managed_module"):
            raise ValueError(
                f"{who}: the model is under FSDP2; load it before wrapping it, "
                "or resume with torch.distributed.checkpoint"
            )
        if is_offloaded(module):
            raise ValueError(
                f"{who}: accelerate would bring the offloaded weights back; load the model first, "
                "or import thinly.hf and give transformers' from_pretrained a device_map"
            )


def _destination(who: str, model: nn.Module, device: DeviceLike) -> torch.device | None:
    if device is None:
        return None
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{who}: device {device!r} cannot be used: {cause}") from None
    if found.type == "meta":
        raise ValueError(f"{who}: the meta device holds no values; pass a CPU or a GPU")
    current = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if torch.device("meta") not in current and current - {found}:
        raise ValueError(
            f"{who}: `device` is for a model on the meta device; move this one with .to({device!r})"
        )
    return found


def _planned(checkpoint: Checkpoint, modules: dict[str, nn.Module]) -> dict[nn.Module, Change]:
    records = checkpoint.manifest.layers
    if missing := [name for name, owner in owners(checkpoint, modules).items() if owner is None]:
        raise ValueError(f"{checkpoint.who}: the model has no layer {_some(missing)}; {_REMEDY}")
    changes: dict[nn.Module, Change] = {}
    for name, module in modules.items():
        if module not in changes:
            changes[module] = change_of(checkpoint, name, module)
        elif records.get(name) != changes[module].record:
            raise _not_shared(checkpoint, changes[module].name, name)
    return changes


def _matched_places(
    checkpoint: Checkpoint, modules: dict[str, nn.Module], changes: dict[nn.Module, Change]
) -> dict[Place, Tensor | None]:
    """For each place the stored tensor, known to fit it, or None if it keeps its values."""
    who, stored, manifest = checkpoint.who, checkpoint.tensors, checkpoint.manifest
    every: dict[str, Place] = {}
    extra = _slots.with_extra_state(modules)
    known = {*extra, *manifest.transient}
    for prefix, module in modules.items():
        every |= {_slots.joined(prefix, k): place for k, place in changes[module].places.items()}
        known |= {_slots.joined(prefix, key) for key in changes[module].ignored_keys()}
    if checkpoint.is_plain:
        _tie_as_the_model_does(stored, every)
    to_fill = {
        n: place for n, place in every.items() if place.like.is_meta or not place.is_transient
    }
    lacking = [n for n, place in to_fill.items() if n not in stored and not place.is_transient]
    lacking += [name for name in extra if name not in stored and name not in manifest.extra_state]
    problems = [f"the checkpoint lacks {_some(lacking)}"] if lacking else []
    if surplus := [
        n for n in (*stored, *manifest.extra_state) if n not in known and n not in every
    ]:
        problems.append(f"the model lacks {_some(surplus)}")
    if problems:
        raise ValueError(f"{who}: {', and '.join(problems)}; {_REMEDY}")
    if unsaved := [name for name in to_fill if name not in stored]:
        raise ValueError(
            f"{who}: buffers outside state_dict are not saved, and {_some(unsaved)} cannot be "
            "filled on the meta device; give them values first, as a model has that is built "
            "under accelerate.init_empty_weights()"
        )

    first_names: dict[Place, str] = {}
    for name, place in to_fill.items():
        ours, theirs = place.like, stored[name]
        if reason := _slots.oddity(ours):
            raise ValueError(f"{who}: the model's {name!r} {reason}")
        if parallel.is_sharded(ours):
            raise ValueError(f"{who}: the model's {name!r} is sharded; load it before sharding it")
        resized, dtype = place.shape != theirs.shape and not place.is_transient, ours.dtype
        if resized or not _converts(theirs.dtype, dtype):
            raise ValueError(
                f"{who}: {name!r} is {theirs.dtype} of shape {tuple(theirs.shape)}, but the "
                f"model's is {dtype} of shape {place.shape}; {_REMEDY}"
            )
        first = first_names.setdefault(place, name)
        if stored[first] is not theirs and not place.is_transient:
            raise _not_shared(checkpoint, first, name)
    return dict.fromkeys(every.values()) | {p: stored[name] for p, name in first_names.items()}


def _tie_as_the_model_does(stored: dict[str, Tensor], places: dict[str, Place]) -> None:
    """transformers stores one of the names of a tied weight, and does not say so."""
    groups: dict[Hashable, list[str]] = {}
    for name, place in places.items():
        if place.stays and not _slots.oddity(place.like):
            groups.setdefault(_slots.identity(place.like), []).append(name)
    for names in (names for names in groups.values() if len(names) > 1):
        source = next((stored[name] for name in names if name in stored), None)
        for name in names:
            if source is not None and (name not in stored or torch.equal(stored[name], source)):
                stored[name] = source


def _allocate(
    places: dict[Place, Tensor | None], destination: torch.device | None
) -> tuple[dict[Place, Tensor], list[tuple[Tensor, Tensor]]]:
    """Each place's tensor, tied as in the checkpoint, and the copies that remain to be made."""
    chosen, copies = {}, []
    shared: dict[Hashable, Tensor] = {}
    claimed: set[Hashable] = set()
    for place, source in places.items():
        old = place.like
        device = destination or (torch.device("cpu") if old.is_meta else old.device)
        if source is None:
            chosen[place] = old.to(device)
            continue
        dtype = place.dtype or (source.dtype if old.is_meta else old.dtype)
        key, memory = (id(source), dtype, device, place.is_parameter), _slots.identity(old)
        if key in shared:
            is_tied = place.stays and _slots.identity(shared[key]) == memory
            chosen[place] = old if is_tied else shared[key]
        elif place.stays and old.device == device and not (memory in claimed or _is_broadcast(old)):
            chosen[place] = shared[key] = old
            claimed.add(memory)
            copies.append((old, source))
        else:
            new = source.to(device, dtype, copy=True)
            new = nn.Parameter(new, old.requires_grad) if place.is_parameter else new
            chosen[place] = shared[key] = new
    return chosen, copies


def _set_extra_state(checkpoint: Checkpoint, modules: dict[str, nn.Module]) -> None:
    with contextlib.ExitStack() as undo:
        for name, module in _slots.with_extra_state(modules).items():
            stored = checkpoint.tensors.get(name)
            state = checkpoint.manifest.extra_state[name] if stored is None else stored.clone()
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            module.set_extra_state(state)
        undo.pop_all()


def _converts(old: torch.dtype, new: torch.dtype) -> bool:
    """Within a kind of number. torch cannot convert the dtype that packs two in a byte."""
    kinds = {(d.is_floating_point, d.is_complex, d is torch.float4_e2m1fn_x2) for d in (old, new)}
    return len(kinds) == 1


def _is_broadcast(tensor: Tensor) -> bool:
    return any(
        step == 0 < size - 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _not_shared(checkpoint: Checkpoint, first: str, second: str) -> ValueError:
    return ValueError(
        f"{checkpoint.who}: {first!r} and {second!r} are one in the model, "
        f"but differ in the checkpoint; {_REMEDY}"
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
