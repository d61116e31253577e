"""A layer's tensors in a checkpoint, checked against its record."""

import torch
from torch import Tensor

from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint._slots import joined
from thinly.weights import BUFFER_DTYPES, Pattern, from_buffers

_FP8 = {"values": torch.float8_e4m3fn, "scales": torch.float32}


def stored_tensors(checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    """A layer's tensors without their prefix, the weight or the values first."""
    record, who = checkpoint.manifest.layers[name], f"{checkpoint.who}: layer {name!r}"
    main = "values" if record.is_packed else "weight"
    needed = [*_FP8] if record.dtype else [main]
    state = {}
    for key in (*needed, "bias", *(() if record.recipe else BUFFER_DTYPES)):
        # torch.nn.utils.prune renames what it masks.
        own = record.weight_key(name) if key == "weight" else joined(name, key)
        for full in (own, f"{own}_orig"):
            if full in checkpoint.tensors:
                state[key] = checkpoint.tensors[full]
    for key in needed:
        if key not in state:
            lacking = record.weight_key(name) if key == "weight" else joined(name, key)
            raise ValueError(f"{who}: the checkpoint lacks {lacking!r}")
        dtype = state[key].dtype
        if not (dtype is _FP8[key] if record.dtype else dtype.is_floating_point):
            raise ValueError(f"{who}: {key!r} is {dtype}, which a {record.type} cannot have")
        if dtype.itemsize == 1 and not record.dtype:
            raise ValueError(f"{who}: {key!r} is {dtype}, but the layer is not quantised")
    each_row = (record.out_features,)
    expected = {"weight": record.weight_shape, "bias": each_row, "scales": each_row}
    for key in expected.keys() & state.keys():
        if state[key].shape != expected[key]:
            raise ValueError(
                f"{who}: its {key} has shape {tuple(state[key].shape)}, "
                f"but the manifest needs {expected[key]}"
            )
    return state


def stored_pattern(checkpoint: Checkpoint, name: str) -> Pattern | None:
    """The layer's validated pattern, if it is of a type that has one. It views the file."""
    record, state = checkpoint.manifest.layers[name], stored_tensors(checkpoint, name)
    if record.recipe is not None:
        return None
    who = f"{checkpoint.who}: layer {name!r}"
    try:
        pattern = from_buffers(who, state, "values" if record.is_packed else "weight")
    except KeyError as error:
        raise ValueError(f"{who}: the checkpoint lacks {joined(name, error.args[0])!r}") from None
    if surplus := (state.keys() & BUFFER_DTYPES.keys()) - pattern.buffers().keys():
        raise ValueError(f"{who}: it has both a bitmask and {min(surplus)}")
    if pattern.format != record.format:
        raise ValueError(
            f"{who}: its pattern is {pattern.format}, but the manifest says {record.format}"
        )
    if not record.is_packed:
        width = record.in_features if record.type == "SparseInputLinear" else record.out_features
        if pattern.shape[1] != width or pattern.columns is None:
            raise ValueError(f"{who}: its pattern is not that of a mask of (tokens, {width})")
    elif pattern.shape != (record.out_features, record.in_features):
        raise ValueError(f"{who}: its pattern holds a weight of shape {pattern.shape}")
    elif state["values"].shape != pattern.values_shape:
        raise ValueError(
            f"{who}: its values have shape {tuple(state['values'].shape)}, "
            f"but its pattern needs {pattern.values_shape}"
        )
    return pattern
