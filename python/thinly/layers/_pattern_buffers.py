"""A pattern as buffers: `pattern_shape`, and `bitmask` or `row_offsets` and `column_indices`."""

import torch
from torch import Tensor

from thinly.ops._pattern import BITMASK, BLOCK, BLOCK_SIDES, CSR, TWO_FOUR, Pattern

DTYPES = {
    "pattern_shape": torch.int64,
    "bitmask": torch.uint8,
    "row_offsets": torch.int64,
    "column_indices": torch.int32,
}


def of(pattern: Pattern) -> dict[str, Tensor | None]:
    indexed = pattern.columns is not None
    return {
        "pattern_shape": torch.tensor(pattern.sizes[1:5], device=pattern.first.device),
        "bitmask": None if indexed else pattern.first,
        "row_offsets": pattern.first if indexed else None,
        "column_indices": pattern.columns,
    }


def read(who: str, state: dict[str, Tensor], parameter: str) -> Pattern:
    """The validated pattern of a layer's state, whose keys have lost their prefix.

    `parameter` names the values or the weight. A missing key is a KeyError.
    """
    for name in state.keys() & DTYPES.keys():
        if not isinstance(state[name], Tensor) or state[name].dtype is not DTYPES[name]:
            raise ValueError(f"{who}, {name} must be a tensor of {DTYPES[name]}")
    main = state.get(parameter)
    if parameter in state and not (isinstance(main, Tensor) and main.is_floating_point()):
        raise ValueError(f"{who}, {parameter} must be a floating-point tensor")
    if state["pattern_shape"].shape != (4,) or state["pattern_shape"].is_meta:
        raise ValueError(f"{who}, pattern_shape must hold four integers")
    rows, cols, height, width = state["pattern_shape"].tolist()
    block = height, width
    if max(block) > BLOCK_SIDES[-1] or min(block) < 1:
        raise ValueError(f"{who}, pattern_shape gives blocks of {block}")

    if "bitmask" in state:
        first, columns, slots = state["bitmask"], None, state[parameter].numel()
        kind = TWO_FOUR if state[parameter].dim() == 2 else BITMASK
    else:
        first, columns = state["row_offsets"], state["column_indices"]
        kind, slots = CSR if block == (1, 1) else BLOCK, columns.numel() * height * width
    pattern = Pattern.of(kind, (rows, cols), slots, first, columns, block)
    pattern.validate(who)
    for name in state.keys() & {"bitmask", "row_offsets", "column_indices"}:
        shape = (rows, (cols + 7) // 8) if name == "bitmask" else (state[name].numel(),)
        if state[name].shape != shape:
            raise ValueError(f"{who}, {name} has shape {tuple(state[name].shape)}, not {shape}")
    return pattern
