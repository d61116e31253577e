"""Masks of every kind, and checks of a layer with a fixed pattern against fp64."""

import torch
import torch.nn.functional as F
from torch import nn

from reference import assert_product
from thinly import SparseLinear
from thinly.ops import _planned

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


def spare_slots(mask, layer):
    spare = torch.ones(layer.values.numel(), dtype=torch.bool, device=mask.device)
    spare[slots_of(mask, layer)] = False
    return spare.view(layer.values.shape)


def assert_sampled(actual, mask, a, b):
    """actual = a @ b where the mask is set, and exactly zero elsewhere."""
    assert not actual[~mask].any()
    exact = (a.detach().double() @ b.detach().double()).to(actual.dtype)
    assert_product(torch.where(mask, actual, exact), a, b)


def expands_on_gpu(layer, x):
    plan = _planned.plan(layer._pattern(), _planned.LINEAR, x.dtype, len(x))
    return x.is_cuda and plan.kernel == _planned.EXPAND


def check_layer(layer, weight, mask, x, call=None):
    """The output and all three gradients, for an (out, in) masked weight."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x)
    assert y.is_contiguous()
    assert y.shape == (*x.shape[:-1], len(weight))
    grad = torch.randn_like(y)
    of_x, of_values, of_bias = torch.autograd.grad(y, [x, layer.values, layer.bias], grad)
    x, y, grad, of_x = (t.reshape(-1, t.shape[-1]) for t in (x, y, grad, of_x))
    assert_product(y, x, weight.t(), layer.bias, rounded_first=expands_on_gpu(layer, x))
    assert_product(of_x, grad, weight)
    assert_sampled(spread(of_values, mask, layer), mask, grad.t(), x)
    assert not of_values[spare_slots(mask, layer)].any()
    assert_product(of_bias[None], grad.new_ones(1, len(grad)), grad)
