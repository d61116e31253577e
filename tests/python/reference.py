"""Independent, slow and plain versions of what thinly computes, and the tolerances for them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ALGORITHMS = ["magnitude", "signed", "causal"]
LAYOUTS = ["contiguous", "transposed", "sliced", "misaligned", "strided"]


def tile_mask(x, algorithm="magnitude"):
    """The tile rule as the manual words it: sort each tile, then keep what has room."""
    rows, cols = x.shape
    values = x.detach().cpu().double().numpy()

    def tiles(matrix):
        padded = np.pad(matrix, ((0, -rows % 4), (0, -cols % 4)))
        grid = padded.reshape(-(-rows // 4), 4, -(-cols // 4), 4)
        return grid.swapaxes(1, 2).reshape(-1, 16)

    present, nan = tiles(np.ones((rows, cols), bool)), tiles(np.isnan(values))
    score = np.where(nan, 0, tiles(np.abs(values) if algorithm == "magnitude" else values))
    keys = [-score, ~nan]
    if algorithm == "causal":
        keys.append(np.broadcast_to(np.arange(16) // 4, score.shape))
    row_room = np.tile([1, 1, 2, 2] if algorithm == "causal" else [2] * 4, (len(score), 1))
    col_room = np.full_like(row_room, 2)
    kept, each = np.zeros_like(present), np.arange(len(score))
    for entry in np.lexsort(keys).T:
        row, col = divmod(entry, 4)
        keep = present[each, entry] & (row_room[each, row] > 0) & (col_room[each, col] > 0)
        kept[each, entry] = keep
        row_room[each, row] -= keep
        col_room[each, col] -= keep
    grid = kept.reshape(-(-rows // 4), -(-cols // 4), 4, 4).swapaxes(1, 2)
    mask = grid.reshape(rows + -rows % 4, cols + -cols % 4)[:rows, :cols]
    return torch.from_numpy(mask.copy()).to(x.device)


def bitmask_of(mask):
    rows, cols = mask.shape
    padded = F.pad(mask.cpu().long(), (0, -cols % 8, 0, -rows % 8))
    result = torch.zeros(len(padded) // 8, padded.shape[1] // 8, 8, dtype=torch.long)
    for row in range(8):
        for col in range(8):
            bit = 16 * (row // 4 * 2 + col // 4) + 4 * (row % 4) + col % 4
            result[..., bit // 8] |= padded[row::8, col::8] << bit % 8
    return result.to(mask.device, torch.uint8)


def laid_out(x, layout):
    """The same values in another layout, with NaN in all the memory around them."""
    *lead, rows, cols = x.shape
    if layout == "transposed":
        return laid_out(x.mT, "contiguous").mT
    if layout in ("contiguous", "misaligned"):
        start = 64 + (layout == "misaligned")
        view = x.new_full((x.numel() + 256,), torch.nan)[start : start + x.numel()].view(x.shape)
    elif layout == "sliced":
        canvas = x.new_full((*lead, rows + 2, cols + 16 + -cols % 8), torch.nan)
        view = canvas[..., 1:-1, 8 : 8 + cols]
    else:
        view = x.new_full((*lead, 2 * rows, 3 * cols), torch.nan)[..., ::2, ::3]
    return view.copy_(x)


def assert_product(actual, a, b, bias=None, rounded_first=False):
    """actual = a @ b + bias at every element, to its own rounding plus that of the sums.

    `rounded_first` allows for a dense product that cuBLAS rounds before it adds the bias.
    """
    a, b = a.detach().double(), b.detach().double()
    exact, size = a @ b, a.abs() @ b.abs()
    if bias is not None:
        exact, size = exact + bias.detach().double(), size + bias.detach().double().abs()
    assert actual.shape == exact.shape
    number = torch.finfo(actual.dtype)
    sums = torch.finfo(torch.float64 if actual.dtype is torch.float64 else torch.float32)
    allowed = 0.51 * number.eps * (exact.abs() + number.tiny) + 16 * sums.eps * size
    if rounded_first:
        allowed += 0.51 * number.eps * (a @ b).abs()
    wrong = ~((actual.detach().double() - exact).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} wrong, the first at {wrong.nonzero()[0].tolist()}"


class MaskedLinear(nn.Linear):
    """A dense layer under the reference mask, with a straight-through weight gradient."""

    def forward(self, x):
        pruned = (self.weight * ~tile_mask(self.weight)).detach()
        return F.linear(x, self.weight - pruned, self.bias)


def make_masked_twin(model):
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = MaskedLinear
    return model


def mlp(width=16, hidden=36, out=10):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, out))
