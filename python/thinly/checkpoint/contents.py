"""What a checkpoint holds, found without a model."""

from dataclasses import dataclass

import torch
from torch import nn

from thinly.checkpoint import _slots
from thinly.checkpoint._layers import stored_pattern, stored_tensors
from thinly.checkpoint._names import PathLike
from thinly.checkpoint._reading import Checkpoint
from thinly.recipe import Recipe


@dataclass(frozen=True)
class StoredLayer:
    """One of thinly's layers in a checkpoint.

    Attributes:
        type: The name of its class.
        dtype: That of its stored weights.
        sparsity: The share that its pattern prunes, or 0.5 for a mask that changes at each step.
        bytes: What its parameters and pattern take.
        dense_bytes: What a dense layer of its shape would take, in the dtype that it computes in.
        recipe: That of a semi-sparse layer, else None.
        fuse: Whether it was converted with `fuse=True`.
        experts: How many experts' rows `out_features` counts, or 0 for a linear layer.
    """

    name: str
    type: str
    format: str
    in_features: int
    out_features: int
    dtype: torch.dtype
    sparsity: float
    bytes: int
    dense_bytes: int
    recipe: Recipe | None
    fuse: bool
    experts: int = 0


@dataclass(frozen=True)
class Contents:
    """A checkpoint's format version, its layers, and the size of its files of tensors."""

    version: int
    layers: list[StoredLayer]
    bytes: int


def describe(path: PathLike) -> Contents:
    """Lists thinly's layers in a checkpoint. It validates their patterns, and reads no weight."""
    checkpoint = Checkpoint.open("describe", path)
    layers: dict[tuple[int, ...], StoredLayer] = {}
    for name, record in checkpoint.manifest.layers.items():
        state, pattern = stored_tensors(checkpoint, name), stored_pattern(checkpoint, name)
        main, bias = next(iter(state.values())), state.get("bias")
        sparsity = 0.5
        if pattern is not None:
            sparsity = 1 - pattern.count_kept() / max(pattern.shape[0] * pattern.shape[1], 1)
        dtype = getattr(torch, record.dtype) if record.dtype else main.dtype
        dense_bytes = record.in_features * record.out_features * dtype.itemsize
        layer = StoredLayer(
            name,
            record.type,
            record.format,
            record.in_features,
            record.out_features,
            main.dtype,
            sparsity,
            sum(tensor.nbytes for tensor in state.values()),
            dense_bytes + (0 if bias is None else bias.nbytes),
            record.recipe,
            record.fuse,
            record.experts,
        )
        # A layer that the model held under two names is listed once, as in a report.
        layers.setdefault(tuple(map(id, state.values())), layer)
    size = sum(file.stat().st_size for file in checkpoint.files)
    return Contents(checkpoint.manifest.version, list(layers.values()), size)


def model_bytes(model: nn.Module) -> int:
    """What a checkpoint of the model would take, less its headers."""
    slots = _slots.slots_of(dict(_slots.named_modules(model))).values()
    tensors = (slot.get() for slot in slots if not slot.is_transient)
    return sum({_slots.identity(tensor): tensor.nbytes for tensor in tensors}.values())
