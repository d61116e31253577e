"""A load that transformers carries out, with its own choice of dtypes and devices.

While it runs, each layer is still of its dense class, which is all that a model's code expects. It
holds a blank for every tensor that is stored for it, and is converted afterwards.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinly._offload import is_offloaded, loaded, offload_like, rewritten
from thinly._printing import printable
from thinly.checkpoint import _slots
from thinly.checkpoint._changes import Change
from thinly.checkpoint._expert_changes import ExpertsChange, change_of, owners
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint._renaming import Renaming
from thinly.checkpoint.loading import finish
from thinly.convert import UNMASKED, changing


class SharedLoad:
    """Make one when the model is on the meta device, and call `finish` when it is filled."""

    def __init__(self, model: Any, files: Iterable[Path], config: dict[str, Any]) -> None:
        who = f"from_pretrained: {printable(model.config.name_or_path)}"
        self._model, self._checkpoint = model, Checkpoint.of_files(who, files, config)
        checkpoint, modules = self._checkpoint, dict(_slots.named_modules(model))
        checkpoint.verify()
        renaming = Renaming(checkpoint, model)
        stored = {renaming.of_key(key): tensor for key, tensor in checkpoint.stored().items()}
        self._aliases = set(map(renaming.of_key, checkpoint.manifest.tied))
        renaming.apply(layers_only=True)
        # A base model has no place for the head of the model that was saved.
        found = owners(checkpoint, modules)
        for name, owner in found.items():
            if owner is None and name.rpartition(".")[0] in modules and name in stored:
                raise ValueError(f"{who}: the model has no experts at {name!r}")
        names = {modules[n]: n for n in reversed(found.values()) if n is not None}
        self._changes = {
            change_of(checkpoint, name, module, keeps_dtype=True): (
                dict(module._parameters),
                dict(module._buffers),
            )
            for module, name in names.items()
        }
        self._declared_ties = dict(model.all_tied_weights_keys)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        for change in self._changes:
            needed = [_slots.joined(change.name, key) for key in change.places]
            if lacking := [key for key in needed if key not in checkpoint.tensors]:
                raise ValueError(f"{who}: the checkpoint lacks {lacking[0]!r}")
            if isinstance(change, ExpertsChange):
                self._add_blank_experts(change, stored)
            else:
                self._add_blanks(change, stored)

    def finish(self) -> None:
        model = self._model
        model._keys_to_ignore_on_load_unexpected = self._ignored
        with torch.inference_mode(False), changing(model):
            self._fill_aliases()
            for change, (parameters, buffers) in self._changes.items():
                self._convert(change, parameters, buffers)
            self._tie_again()
            finish(model, self._changes)

    def _convert(self, change: Change, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
        module = change.module
        # What stood for its pruned experts.
        blanks = {key: module._modules[key] for key in parameters.keys() & module._modules.keys()}
        away = {key: blank for key, blank in blanks.items() if is_offloaded(blank)}
        with rewritten(module), contextlib.ExitStack() as scope:
            for blank in away.values():
                scope.enter_context(loaded(blank))
            tensors = {key: self._loaded(change, key) for key in change.places}
            for key in blanks:
                del module._modules[key]
            _refill(module._parameters, parameters)
            _refill(module._buffers, buffers)
            change.prepare(tensors)
            change.commit(tensors)
        for key, blank in away.items():
            offload_like(module._modules[key], blank)

    def _add_blank_experts(self, change: ExpertsChange, stored: dict[str, Tensor]) -> None:
        """A matrix's own name cannot hold a blank, since those of its tensors go through it."""
        module = change.module
        # Initialising it would look for the dense matrices, and all its tensors are stored.
        module._is_hf_initialized = True
        for matrix in change.matrices:
            key, unmasked = matrix.key, f"{matrix.name}_{UNMASKED}"
            if matrix.pattern is None and unmasked not in stored:
                continue
            dense = module._parameters.pop(key)
            ignored = self._model._keys_to_ignore_on_load_unexpected or ()
            pattern = re.escape(".".join(matrix.name.split(".")[-2:])) + "$"
            self._model._keys_to_ignore_on_load_unexpected = {*ignored, pattern}
            if matrix.pattern is None:
                module._parameters[f"{key}_{UNMASKED}"] = dense
                continue
            blank = module._modules[key] = nn.Module()
            for part in ("values", "scales", *matrix.pattern.buffers()):
                if (full := f"{matrix.name}.{part}") not in stored:
                    continue
                empty = torch.empty_like(stored[full], device="meta")
                if part == "values" and change.places[f"{key}.values"].is_parameter:
                    blank._parameters[part] = nn.Parameter(empty.to(dense.dtype))
                else:
                    blank._buffers[part] = empty

    def _add_blanks(self, change: Change, stored: dict[str, Tensor]) -> None:
        module, dtype = change.module, change.module._parameters["weight"].dtype
        for key in ("weight", UNMASKED, *change.places, *change.ignored_keys()):
            full = _slots.joined(change.name, key)
            if full not in stored or (module._parameters.get(key) is not None and key != "weight"):
                continue
            place = change.places.get(key)
            is_parameter = key in ("weight", UNMASKED) or (place is not None and place.is_parameter)
            blank = torch.empty_like(stored[full], device="meta")
            if is_parameter:
                module._parameters[key] = nn.Parameter(blank.to(dtype))
            else:
                module._buffers[key] = blank
        for name, source in self._declared_ties.items():
            if _slots.joined(change.name, "weight") in (name, source):
                self._model.all_tied_weights_keys.pop(name, None)

    def _loaded(self, change: Change, key: str) -> Tensor:
        child, _, last = key.rpartition(".")
        holder = change.module._modules[child] if child else change.module
        own = holder._parameters | holder._buffers
        found = own.get(UNMASKED if key == "weight" else f"{key}_{UNMASKED}", own.get(last))
        source, place = (
            self._checkpoint.tensors[_slots.joined(change.name, key)],
            change.places[key],
        )
        is_filled = found is not None and getattr(found, "_is_hf_initialized", False)
        fits = is_filled and place.dtype in (None, found.dtype) and found.shape == source.shape
        # A tensor that is mapped from a file can start at any byte.
        if fits and found.data_ptr() % found.element_size() == 0:
            return found
        like = own["weight"] if found is None else found
        new = source.to(like.device, place.dtype or like.dtype, copy=True)
        return nn.Parameter(new) if place.is_parameter else new

    def _fill_aliases(self) -> None:
        """thinly stores any tied tensor once, but transformers knows only the declared ties."""
        slots = _slots.slots_of(dict(_slots.named_modules(self._model)))
        layers = {change.module for change in self._changes}
        for name in (self._aliases & slots.keys()) - self._model.all_tied_weights_keys.keys():
            if (slot := slots[name]).module not in layers:
                with rewritten(slot.module), torch.no_grad():
                    slot.get().copy_(self._checkpoint.tensors[name])

    def _tie_again(self) -> None:
        """A layer in training may share its weight with an embedding."""
        slots, ties = _slots.slots_of(dict(_slots.named_modules(self._model))), self._declared_ties
        for name in (ties.keys() & slots.keys()) - self._model.all_tied_weights_keys.keys():
            ours, theirs = slots[name].get(), slots.get(ties[name], slots[name]).get()
            can_tie = ours is not theirs and ours.device == theirs.device and not ours.is_meta
            if can_tie and torch.equal(ours, theirs):
                slots[name].set(theirs)
                self._model.all_tied_weights_keys[name] = ties[name]


def _refill(target: dict[str, Any], contents: dict[str, Any]) -> None:
    target.clear()
    target.update(contents)
