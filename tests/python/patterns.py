"""Masks of every kind, and where the manual says that a fixed pattern keeps its values."""

import torch
import torch.nn.functional as F
from torch import nn

from reference import assert_product
from thinly import SparseLinear

# Each is stored differently, or takes another kernel.
KINDS = ["csr", "bitmask", "crowded", "2:4", "block", "full blocks"]
FORMATS = ["bitmask", "2:4", "block"]
_DENSITIES = {"csr": 0.01, "bitmask": 0.2, "crowded": 0.8}


def random_mask(kind, rows, cols, block=(16, 32)):
    if kind in _DENSITIES:
        return torch.rand(rows, cols) < _DENSITIES[kind]
    if kind == "2:4":
        order = torch.rand(rows, -(-cols // 4), 4).argsort(2)
        return (order < 2).flatten(1)[:, :cols] & (torch.rand(rows, cols) < 0.85)
    grid = torch.rand(-(-rows // block[0]), -(-cols // block[1])) < (0.3 if kind == "block" else 2)
    grid[-1, -1] = True
    return grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :cols]


def format_of(kind):
    return "unstructured" if kind in _DENSITIES else "2:4" if kind == "2:4" else "block"


def layer_and_twin(kind, rows, cols, device="cpu", dtype=torch.float32, mask=None, bias=True):
    """A sparse layer, a dense one with the masked weight, and the mask."""
    mask = (random_mask(kind, rows, cols) if mask is None else mask).to(device)
    twin = nn.Linear(cols, rows, bias, device, dtype)
    layer = SparseLinear.from_dense(twin, mask, format=format_of(kind))
    twin.weight.data *= mask
    return layer, twin, mask


def slots_of(mask, layer):
    """For each kept weight in row-major order, its place in the values, as the manual words it."""
    row, col = mask.nonzero(as_tuple=True)
    if layer.format == "unstructured":
        return torch.arange(len(row), device=mask.device)
    if layer.format == "2:4":
        groups = F.pad(mask, (0, -mask.shape[1] % 4)).unflatten(1, (-1, 4))
        second = (groups.cumsum(2).flatten(1)[row, col] == 2) | (col % 4 == 3)
        return row * layer.values.shape[1] + col // 4 * 2 + second
    _, height, width = layer.values.shape
    block = mask[::height, ::width].flatten().cumsum(0) - 1
    block = block[row // height * -(-mask.shape[1] // width) + col // width]
    return (block * height + row % height) * width + col % width


def spread(values, mask, layer):
    """A tensor shaped like the layer's values, as a matrix."""
    dense = values.new_zeros(mask.shape)
    dense[mask] = values.detach().flatten()[slots_of(mask, layer).to(values.device)]
    return dense


def packed(dense, mask, layer):
    """A matrix in the shape of the layer's values, with zeros in the spare slots."""
    values = dense.new_zeros(layer.values.numel())
    values[slots_of(mask, layer)] = dense[mask]
    return values.view(layer.values.shape)


def spare_slots(mask, layer):
    return ~packed(mask, mask, layer)


def assert_sampled(actual, mask, a, b):
    """actual = a @ b where the mask is set, and exactly zero elsewhere."""
    assert not actual[~mask].any()
    exact = (a.detach().double() @ b.detach().double()).to(actual.dtype)
    assert_product(torch.where(mask, actual, exact), a, b)
