"""Expanding and gathering through torch's own operations, which torch.func can follow."""

from torch import Tensor

from thinly.ops._pattern import Pattern


def expand(pattern: Pattern, values: Tensor) -> Tensor:
    rows, cols = pattern.shape
    # Spare slots all land on one element past the end.
    flat = values.new_zeros(rows * cols + 1).index_put((pattern.positions(),), values.flatten())
    return flat[:-1].view(rows, cols)


def gather(pattern: Pattern, dense: Tensor) -> Tensor:
    positions, size = pattern.positions(), pattern.shape[0] * pattern.shape[1]
    kept = dense.flatten()[positions.clamp(max=size - 1)]
    return kept.masked_fill(positions == size, 0).view(pattern.values_shape)
