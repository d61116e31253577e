"""Tensors that a checkpoint leaves out, and that a transformers model can compute again."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thinly._library import DTYPES
from thinly.checkpoint import _slots
from thinly.checkpoint._reading import Checkpoint
from thinly.convert import is_transformers_model


def compute(checkpoint: Checkpoint, modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Values for such tensors on the meta device.

    They follow the configuration and this release of transformers, as they do for a dense model.
    """
    owners = {name: module for name, module in modules.items() if is_transformers_model(module)}
    slots = _slots.slots_of(modules) if owners else {}
    wanted = {name for name, slot in slots.items() if slot.is_transient and slot.get().is_meta}
    for prefix, owner in owners.items() if checkpoint.is_plain else ():
        omitted = {_slots.joined(prefix, key) for key in owner._keys_to_ignore_on_save or ()}  # type: ignore[union-attr]
        wanted |= (omitted & slots.keys()) - checkpoint.tensors.keys()
    found: dict[str, Tensor] = {}
    for prefix, owner in reversed(owners.items()):
        start = _slots.joined(prefix, "")
        if names := {name for name in wanted - found.keys() if name.startswith(start)}:
            # Those that stay unknown are reported by name.
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                found |= _from_twin(checkpoint, prefix, owner, names)
    return found


def _from_twin(
    checkpoint: Checkpoint, prefix: str, owner: Any, names: set[str]
) -> dict[str, Tensor]:
    """Has a twin without weights initialise itself."""
    dtype = owner.config.dtype if checkpoint.is_plain else None
    with _default_dtype(dtype if dtype in DTYPES else torch.float32):
        with torch.device("meta"):
            twin = _slots.defined_class(owner)(copy.deepcopy(owner.config))
        every = _slots.slots_of(dict(_slots.named_modules(twin, prefix)))
        slots = {name: slot for name, slot in every.items() if name in names}
        blanks = {}
        for name, slot in slots.items():
            blank = torch.zeros(slot.get().shape, dtype=slot.get().dtype, device="cpu")
            slot.set(nn.Parameter(blank, False) if slot.is_parameter else blank)
            blanks[name] = slot.get(), slot.get()._version
        with torch.random.fork_rng([]):
            twin.initialize_weights()

    found = {}
    for name, slot in slots.items():
        value, stored = slot.get(), checkpoint.tensors.get(name)
        untouched = value is blanks[name][0] and value._version == blanks[name][1]
        is_theirs = type(slot.module).__module__.startswith("transformers.")
        if untouched and not value.any() and (stored is not None or not is_theirs):
            continue
        saved_as = getattr(torch, checkpoint.manifest.unsaved.get(name, ""), None)
        dtype = saved_as if stored is None else stored.dtype
        # Indices and masks keep the dtype that the model's code expects.
        follows = value.is_floating_point() and dtype in DTYPES
        found[name] = value.detach().to(dtype if follows else value.dtype)
    return found


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
