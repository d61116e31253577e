"""Independent, slow and plain versions of what thinly computes, and the tolerances for them."""

import itertools
from typing import NamedTuple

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


def every_legal_tile():
    """A mask with each 4x4 tile that keeps at most two entries in every row and column."""
    rows = [row for row in itertools.product((0, 1), repeat=4) if sum(row) <= 2]
    tiles = torch.tensor(list(itertools.product(rows, repeat=4)))
    tiles = tiles[(tiles.sum(1) <= 2).all(1)]
    tiles = torch.cat([tiles, tiles[: -len(tiles) % 50]])
    return tiles.view(-1, 50, 4, 4).transpose(1, 2).reshape(-1, 200).bool()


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
    """The same values in another layout, with NaN in all the memory around them.

    "bare" and "bare transposed" have no memory around them, for a memory checker to guard.
    """
    if x.dim() == 1:
        return laid_out(x[None], layout)[0]
    *lead, rows, cols = x.shape
    if layout.endswith("transposed"):
        return laid_out(x.mT, "contiguous" if layout == "transposed" else "bare").mT
    if layout == "bare":
        return x.clone(memory_format=torch.contiguous_format)
    if layout in ("contiguous", "misaligned"):
        start = 64 + (layout == "misaligned")
        view = x.new_full((x.numel() + 256,), torch.nan)[start : start + x.numel()].view(x.shape)
    elif layout == "sliced":
        canvas = x.new_full((*lead, rows + 2, cols + 16 + -cols % 8), torch.nan)
        view = canvas[..., 1:-1, 8 : 8 + cols]
    else:
        view = x.new_full((*lead, 2 * rows, 3 * cols), torch.nan)[..., ::2, ::3]
    return view.copy_(x)


class Bounds(NamedTuple):
    """An fp64 result, and how far each element may lie from it."""

    exact: torch.Tensor
    allowed: torch.Tensor

    def widened(self, slack):
        return Bounds(self.exact, self.allowed + slack)

    def map(self, function):
        return Bounds(function(self.exact), function(self.allowed))


def rounding(exact, dtype):
    number = torch.finfo(dtype)
    return 0.51 * number.eps * (exact.abs() + number.tiny)


def product_bounds(dtype, a, b, bias=None, rounded_first=False):
    """a @ b + bias, to the rounding of the result plus that of the sums.

    `rounded_first` allows for a product and a bias that are each rounded before they are added.
    """
    a, b = a.detach().double(), b.detach().double()
    exact, size, slack = a @ b, a.abs() @ b.abs(), 0
    if bias is not None:
        wide = bias.detach().double()
        if rounded_first:
            slack = rounding(exact, dtype) + (wide - bias.detach().to(dtype).double()).abs()
        exact, size = exact + wide, size + wide.abs()
    sums = torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32)
    return Bounds(exact, rounding(exact, dtype) + 16 * sums.eps * size + slack)


def assert_within(results, bounds):
    """Every element of a tensor, or of each in a dict. A GPU is waited for only once."""
    results = results if isinstance(results, dict) else {"the result": results}
    right = {}
    for name, actual in results.items():
        assert actual.shape == bounds.exact.shape, name
        right[name] = (actual.detach() - bounds.exact).abs() <= bounds.allowed
    if right and not torch.stack([each.all() for each in right.values()]).all():
        raise AssertionError(
            "; ".join(_fault(name, results[name], ~each, bounds) for name, each in right.items())
        )


def _fault(name, actual, wrong, bounds):
    if not wrong.any():
        return f"{name}: right"
    first = tuple(wrong.nonzero()[0].tolist())
    found, exact, allowed = (t.expand_as(wrong)[first].item() for t in (actual, *bounds))
    return (
        f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong, the first at {first} is {found}, "
        f"not within {allowed:.3g} of {exact}"
    )


def assert_product(actual, a, b, bias=None, rounded_first=False):
    assert_within(actual, product_bounds(actual.dtype, a, b, bias, rounded_first))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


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


class Gated(nn.Module):
    def __init__(self, width=16, hidden=40, out=8, activation=F.silu):
        super().__init__()
        self.down, self.up, self.gate = (
            nn.Linear(*sizes) for sizes in ((hidden, out), (width, hidden), (width, hidden))
        )
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


def mlp(width=16, hidden=36, out=10):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, out))
