"""Any one of thinly's layers against fp64: its output and all its gradients, element by element."""

import copy
import math
from functools import partial

import torch
import torch.nn.functional as F

import thinly
from patterns import packed, spread
from recipe_reference import fp8_bounds, input_mask, through_fp8
from recorded import Calls
from reference import Bounds, assert_within, product_bounds, tile_mask
from thinly import (
    SemiSparseActivationLinear,
    SparseInputLinear,
    SparseLinear,
    SparseOutputLinear,
    functional,
)
from thinly import _two_four as native


def sampled(grad, seed=1, stream=0):
    """The MVUE sample of a gradient, as a dense matrix."""
    return native.sample(grad, torch.tensor([seed], device=grad.device), stream)[0].contiguous()


def as_matrix(x):
    return x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])


def is_conv1d(layer):
    return type(layer).__name__.endswith("Conv1D")


def step(model, x, grad, call=None, autocast=None):
    """One forward, and one backward outside autocast. Gives the output and gradients by name."""
    leaves = {"x": x.detach().requires_grad_(), **dict(model.named_parameters())}
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = (model if call is None else call)(leaves["x"])
    assert (y.shape, y.dtype, y.is_contiguous()) == (grad.shape, grad.dtype, True)
    found = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))
    return {**found, "x": as_matrix(found["x"]), "y": as_matrix(y)}


def check(layer, x, grad, mask=None, call=None, autocast=None, expands=False, seed=None, after=0):
    """Checks one step, and returns its results.

    Args:
        layer: One layer, or an MLP of layers with 2:4 weights.
        mask: That of a layer with a fixed pattern.
        call: Stands for the layer, for example its compiled form.
        expands: Allows for the dense product where the layer's plan does not show it.
        seed: Makes MVUE draw from it. Without one, `grad` must leave MVUE nothing to drop.
        after: How many tokens of zeros come before x, in place of a `call`.
    """
    if after:
        call = partial(_after_zeros, layer, after)
    if seed is not None:
        torch.manual_seed(seed)
    found = step(layer, x, grad, call, autocast)
    x, grad = as_matrix(x), as_matrix(grad)
    if isinstance(layer, SparseLinear):
        bounds = _of_fixed_weights(layer, x, grad, mask, expands)
    elif isinstance(layer, SparseInputLinear | SparseOutputLinear):
        bounds = _of_masked_tokens(layer, x, grad, mask)
    elif isinstance(layer, SemiSparseActivationLinear):
        bounds = _of_two_four_input(layer, x, grad, seed)
    elif hasattr(layer, "recipe"):
        bounds = _of_two_four_weights(layer, x, grad, expands, seed)
    else:
        bounds = _of_mlp(layer, x, grad, after)
    if "bias" in found and "bias" not in bounds:
        bounds["bias"] = sums_bounds(layer.bias.dtype, grad)
    for name, actual in found.items():
        assert_within({name: actual}, bounds[name])
    return found


def _after_zeros(layer, count, x):
    return layer(F.pad(x, (0, 0, count, 0)))[count:]


def check_layer(layer, weight, mask, x, call=None):
    """A SparseLinear, which must hold this (out, in) masked weight."""
    assert torch.equal(spread(layer.values, mask, layer), weight)
    check(layer, x, torch.randn(*x.shape[:-1], len(weight)).to(x), mask, call)


def sums_bounds(dtype, grad):
    return product_bounds(dtype, grad.new_ones(len(grad)), grad)


def _of_fixed_weights(layer, x, grad, mask, expands):
    dtype = grad.dtype
    x, weight = x.to(dtype), spread(layer.values, mask, layer).to(dtype)
    plan = functional.plans(layer._pattern(), dtype, len(x))["linear"]
    expands = expands or plan.startswith("expand")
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
        "bias": sums_bounds(dtype, grad),
    }
    masked = "x" if on_input else "y"
    bounds[masked] = bounds[masked].map(mask.mul)
    if matrices > 1:
        # Autograd adds up the matrices' rounded gradients.
        number, size = torch.finfo(dtype), grad.double().abs().t()
        for name, total in ("weight", size @ x.double().abs()), ("bias", size.sum(1)):
            bounds[name] = bounds[name].widened(matrices * number.eps * (total / 2 + number.tiny))
    return bounds


def _in_fp8(layer, grad):
    return layer.recipe.fp8 and layer.training and not native.fp8_obstacle(grad.device, grad.dtype)


def _arithmetic(layer, grad):
    """How a recipe rounds its operands, and the bounds on their product."""
    return (through_fp8, fp8_bounds) if _in_fp8(layer, grad) else (lambda x: x, product_bounds)


def _as_operand(layer, grad, matrix, mask=True):
    """FP8 rounds from the matrix's own dtype, by the largest of all its entries."""
    if not _in_fp8(layer, grad):
        return (matrix * mask).to(grad.dtype)
    return through_fp8(matrix * mask, matrix.abs().max() if matrix.numel() else None)


def _of_two_four_input(layer, x, grad, seed):
    dtype, (rounded, bounds_of) = grad.dtype, _arithmetic(layer, grad)
    mask, weight = input_mask(x, layer.recipe.algorithm), layer.weight.detach()
    if layer.recipe.algorithm == "magnitude":
        pruned = rounded((x * mask).to(dtype))
        of_weight = _weight_gradient(layer, (x * mask).to(dtype), grad, seed)
    else:
        pruned = _as_operand(layer, grad, x, mask)
        of_weight = bounds_of(dtype, rounded(grad).t(), pruned)
    operand = _as_operand(layer, grad, weight)
    return {
        "y": bounds_of(dtype, pruned, operand.t(), layer.bias, rounded_first=True),
        "x": product_bounds(dtype, grad, weight.to(dtype)),
        "weight": of_weight,
    }


def _of_two_four_weights(layer, x, grad, expands, seed):
    dtype, (rounded, bounds_of) = grad.dtype, _arithmetic(layer, grad)
    x, weight = x.to(dtype), (layer.weight.t() if is_conv1d(layer) else layer.weight).detach()
    is_dense = layer.recipe.operand != "weights"
    mask = is_dense or tile_mask(weight, layer.recipe.algorithm)
    weight, bias = _as_operand(layer, grad, weight, mask), layer.bias
    if is_dense and bias is not None:
        bias = bias.to(dtype)
    of_weight = _weight_gradient(layer, x, grad, seed)
    return {
        "y": bounds_of(dtype, rounded(x), weight.t(), bias, rounded_first=expands or is_dense),
        "x": bounds_of(dtype, rounded(grad), weight),
        "weight": of_weight.map(torch.t) if is_conv1d(layer) else of_weight,
    }


def _weight_gradient(layer, x, grad, seed):
    fp8 = _in_fp8(layer, grad)
    if layer.recipe.weight_grad == "dense" or grad.numel() == 0:
        if fp8 and layer.recipe.operand != "weights":
            return fp8_bounds(grad.dtype, through_fp8(grad).t(), through_fp8(x))
        return product_bounds(grad.dtype, grad.t(), x)
    # FP8 takes the sample before it is rounded to 16 bits.
    sample = grad.float() if fp8 and grad.element_size() == 2 else grad
    if seed is not None:
        torch.manual_seed(seed)
        sample = sampled(sample, torch.randint(2**63 - 1, (1,), device=x.device).item())
    if not fp8:
        return product_bounds(grad.dtype, sample.t(), x)
    x, largest = through_fp8(x), 2 * grad.float().abs().max()
    bounds = fp8_bounds(grad.dtype, through_fp8(sample, largest).t(), x)
    # Two kernels may differ in a sample's last bit, and so round it either way at a tie.
    above, below = (through_fp8(sample.float() * (1 + s), largest) for s in (2**-21, -(2**-21)))
    return bounds.widened((above - below).abs().t() @ x.abs())


def _hidden_mask(mlp, x, dtype, features):
    """What it has kept, since rounding decides near ties. Its own tests check that choice."""
    with Calls() as calls, torch.autocast(x.device.type, dtype, enabled=dtype != x.dtype):
        copy.deepcopy(mlp).requires_grad_()(x)
    saved = calls.results[calls.names.index("semi_sparse_forward")][-1]
    ones, metadata = native.empty_packed(x.new_empty(len(x), features, dtype=dtype))
    metadata = saved[ones.nbytes :][: metadata.numel()]
    return native.unpack(ones.fill_(1), metadata, len(x), features) != 0


def _of_mlp(mlp, x, grad, after):
    """Its hidden values are rounded too, so each result is held to a share of its largest element.

    The tight bounds on fused kernels are those of `check_epilogue`.
    """
    twin, fp8 = copy.deepcopy(mlp), False
    for layer in twin.modules():
        if not hasattr(layer, "recipe"):
            continue
        fp8 |= layer.recipe.fp8
        if layer.recipe.operand == "weights":
            weight = layer.weight.data.t() if is_conv1d(layer) else layer.weight.data
            weight *= tile_mask(weight, layer.recipe.algorithm)
        elif layer._prunes_input():
            # The number of tokens decides the kernel, and with it the rounding.
            whole = F.pad(x, (0, 0, after, 0))
            mask = _hidden_mask(mlp, whole, grad.dtype, layer.in_features)[after:]
            layer.register_forward_pre_hook(lambda _, hidden, mask=mask: hidden[0] * mask)
    thinly.densify(twin, masked=False)
    number = torch.finfo(grad.dtype)
    share = 0.3 if fp8 else number.eps * (4 if grad.element_size() == 2 else 64)
    return {
        name: Bounds(exact, share * exact.abs().max() + number.tiny if exact.numel() else 0)
        for name, exact in step(twin.double(), x.double(), grad.double()).items()
    }
