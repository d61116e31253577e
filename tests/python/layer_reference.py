"""Any one of thinly's layers against fp64: its output and all its gradients, element by element."""

import math
from functools import partial

import torch

from patterns import packed, spread
from recipe_reference import fp8_bounds, through_fp8
from reference import assert_within, laid_out, product_bounds, tile_mask
from thinly import SemiSparseActivationLinear, SparseInputLinear, SparseLinear, SparseOutputLinear
from thinly.ops import _planned
from thinly.ops import _two_four_native as native
from thinly.recipes import _steps as steps


def sampled(grad, seed=1, stream=0):
    """The MVUE sample of a gradient, as a dense matrix."""
    values, metadata, _ = steps.sample(grad, torch.tensor([seed], device=grad.device), stream, -1)
    return native.unpack(values, metadata, *grad.shape[::-1]).t()


def as_matrix(x):
    return x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])


def is_conv1d(layer):
    return type(layer).__name__.endswith("Conv1D")


def gradient_for(y, layout="contiguous", lossless=False):
    """With `lossless`, two tokens in every four are zero, so that MVUE has nothing to drop."""
    grad = torch.randn(y.shape)
    if lossless:
        tokens = as_matrix(grad)
        tokens[1::4] = tokens[2::4] = 0
    return laid_out(grad.to(y), layout)


def step(model, x, call=None, autocast=None, gradient=gradient_for):
    """One forward and one backward outside autocast: the output's gradient, and the results."""
    leaves = {"x": x.detach().requires_grad_(), **dict(model.named_parameters())}
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = (model if call is None else call)(leaves["x"])
    grad = gradient(y)
    found = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))
    assert (y.shape[:-1], y.dtype, y.is_contiguous()) == (x.shape[:-1], autocast or x.dtype, True)
    return as_matrix(grad), {**found, "x": as_matrix(found["x"]), "y": as_matrix(y)}


def assert_results(found, bounds):
    for name, actual in found.items():
        assert_within({name: actual}, bounds[name])


def check(
    layer,
    x,
    mask=None,
    call=None,
    autocast=None,
    grad_layout="contiguous",
    expands=False,
    seed=None,
):
    """Checks one step.

    Args:
        mask: That of a layer with a fixed pattern.
        call: Stands for the layer, for example its compiled form.
        expands: Whether a layer with a 2:4 weight has been made to call the dense product.
        seed: Makes MVUE draw from it. Without one, the gradient leaves MVUE nothing to drop.
    """
    mvue = hasattr(layer, "recipe") and layer.recipe.weight_grad == "mvue"

    def gradient(y):
        grad = gradient_for(y, grad_layout, lossless=mvue and seed is None)
        if seed is not None:
            torch.manual_seed(seed)
        return grad

    grad, found = step(layer, x, call, autocast, gradient)
    if isinstance(layer, SparseLinear):
        bounds = _of_fixed_weights(layer, as_matrix(x), grad, mask)
    elif isinstance(layer, SparseInputLinear | SparseOutputLinear):
        bounds = _of_masked_tokens(layer, as_matrix(x), grad, mask)
    elif isinstance(layer, SemiSparseActivationLinear):
        bounds = _of_two_four_input(layer, as_matrix(x), grad)
    else:
        bounds = _of_two_four_weights(layer, as_matrix(x), grad, expands, seed)
    if layer.bias is not None and "bias" not in bounds:
        bounds["bias"] = _column_sums(layer.bias.dtype, grad)
    assert_results(found, bounds)


def check_layer(layer, weight, mask, x, call=None):
    """A SparseLinear, which must hold this (out, in) masked weight."""
    assert torch.equal(spread(layer.values, mask, layer), weight)
    check(layer, x, mask, call)


def _column_sums(dtype, grad):
    return product_bounds(dtype, grad.new_ones(len(grad)), grad)


def _of_fixed_weights(layer, x, grad, mask):
    dtype = grad.dtype
    x, weight = x.to(dtype), spread(layer.values, mask, layer).to(dtype)
    expands = _planned.plan(layer._pattern(), _planned.LINEAR, dtype, len(x))[0] == _planned.EXPAND
    return {
        "y": product_bounds(dtype, x, weight.t(), layer.bias, rounded_first=expands),
        "x": product_bounds(dtype, grad, weight),
        "values": product_bounds(dtype, grad.t(), x).map(partial(packed, mask=mask, layer=layer)),
    }


def _of_masked_tokens(layer, x, grad, mask):
    dtype, matrices = grad.dtype, len(x) // max(len(mask), 1)
    x, weight, mask = x.to(dtype), layer.weight.detach().to(dtype), mask.repeat(matrices, 1)
    on_input = isinstance(layer, SparseInputLinear)
    x, grad = (x * mask, grad) if on_input else (x, grad * mask)
    bounds = {
        "y": product_bounds(dtype, x, weight.t(), layer.bias, rounded_first=True),
        "x": product_bounds(dtype, grad, weight),
        "weight": product_bounds(dtype, grad.t(), x),
        "bias": _column_sums(dtype, grad),
    }
    masked = "x" if on_input else "y"
    bounds[masked] = bounds[masked].map(mask.mul)
    if matrices > 1:
        # Autograd adds up the matrices' rounded gradients.
        number, size = torch.finfo(dtype), grad.double().abs().t()
        for name, total in ("weight", size @ x.double().abs()), ("bias", size.sum(1)):
            bounds[name] = bounds[name].widened(matrices * number.eps * (total / 2 + number.tiny))
    return bounds


def _arithmetic(layer):
    """How a recipe rounds its operands, and the bounds on their product."""
    return (through_fp8, fp8_bounds) if layer.recipe.fp8 else (lambda x: x, product_bounds)


def _of_two_four_input(layer, x, grad):
    dtype, (rounded, bounds_of) = grad.dtype, _arithmetic(layer)
    pruned = rounded((x * tile_mask(x, layer.recipe.algorithm)).to(dtype))
    weight = layer.weight.detach().to(dtype)
    return {
        "y": bounds_of(dtype, pruned, rounded(weight).t(), layer.bias, rounded_first=True),
        "x": product_bounds(dtype, grad, weight),
        "weight": bounds_of(dtype, rounded(grad).t(), pruned),
    }


def _of_two_four_weights(layer, x, grad, expands, seed):
    dtype, (rounded, bounds_of) = grad.dtype, _arithmetic(layer)
    x, weight = x.to(dtype), (layer.weight.t() if is_conv1d(layer) else layer.weight).detach()
    weight = rounded((weight * tile_mask(weight, layer.recipe.algorithm)).to(dtype))
    of_weight = _weight_gradient(layer.recipe, x, grad, seed)
    return {
        "y": bounds_of(dtype, rounded(x), weight.t(), layer.bias, rounded_first=expands),
        "x": bounds_of(dtype, rounded(grad), weight),
        "weight": of_weight.map(torch.t) if is_conv1d(layer) else of_weight,
    }


def _weight_gradient(recipe, x, grad, seed):
    if recipe.weight_grad == "dense" or grad.numel() == 0:
        return product_bounds(grad.dtype, grad.t(), x)
    # FP8 takes the sample before it is rounded to 16 bits.
    sample = grad.float() if recipe.fp8 and grad.element_size() == 2 else grad
    if seed is not None:
        torch.manual_seed(seed)
        sample = sampled(sample, torch.randint(2**63 - 1, (1,), device=x.device).item())
    if not recipe.fp8:
        return product_bounds(grad.dtype, sample.t(), x)
    x, largest = through_fp8(x), 4 * grad.float().abs().max()
    bounds = fp8_bounds(grad.dtype, through_fp8(sample, largest).t(), x)
    # Two kernels may differ in a sample's last bit, and so round it either way at a tie.
    above, below = (through_fp8(sample.float() * (1 + s), largest) for s in (2**-21, -(2**-21)))
    return bounds.widened((above - below).abs().t() @ x.abs())
