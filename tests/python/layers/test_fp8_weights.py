"""FP8 training and its Parameters: a large weight's scale, a gradient's width, a bias's place."""

import math

import pytest
import torch

from layer_reference import check, step
from recipe_reference import fp8_bounds, through_fp8
from reference import assert_within, tile_mask
from thinly import Recipe, SemiSparseLinear
from thinly import _two_four as native

BF16 = torch.bfloat16
SIDE = 4096
# The reference covers the last rows, where the guess does not look.
LAST = 64


@pytest.fixture(autouse=True)
def _needs_fp8(device):
    if reason := native.fp8_obstacle(device, BF16):
        pytest.skip(reason)


@pytest.mark.parametrize(("operand", "dtype"), [("weights", torch.float32), ("none", BF16)])
def test_a_large_weight_is_scaled_by_a_guess_or_by_what_exceeds_it(device, operand, dtype):
    recipe = Recipe(fp8=True, operand=operand)
    layer = SemiSparseLinear(SIDE, SIDE, bias=False, device=device, dtype=dtype, recipe=recipe)
    weight = layer.requires_grad_(False).weight.data
    guess = 4 * weight[: SIDE // 16].abs().max().item()
    x = torch.randn(5, SIDE).to(device, BF16).requires_grad_()
    grad = torch.zeros_like(x)
    grad[:, -LAST:].normal_()

    for outlier in 0.9 * guess, -1.1 * guess, 300 * guess, math.nan:
        weight[-3, -2] = outlier
        with torch.autocast(device.type, BF16):
            y = layer(x)
        (of_x,) = torch.autograd.grad(y, x, grad)
        if math.isnan(outlier):
            assert y.isnan().all()
            assert of_x.isnan().all()
            continue
        rows = weight[-LAST:]
        if operand == "weights":
            rows = rows * tile_mask(rows)
        rounded = through_fp8(rows, weight[-3, -2].abs().clamp_min(guess))
        assert_within(y[:, -LAST:], fp8_bounds(BF16, through_fp8(x.detach()), rounded.t()))
        assert_within(of_x, fp8_bounds(BF16, through_fp8(grad[:, -LAST:]), rounded))


@pytest.mark.parametrize("operand", ["weights", "none"])
def test_an_fp32_weights_gradient_is_never_rounded_to_16_bits(device, operand):
    # On a GPU each block takes several tiles, and the sums are cut into parts.
    tokens, rows, cols = (8400, 2064, 3000) if device.type == "cuda" else (200, 80, 136)
    recipe = Recipe(
        weight_grad="mvue" if operand == "weights" else "dense", fp8=True, operand=operand
    )
    layer = SemiSparseLinear(cols, rows, bias=False, device=device, recipe=recipe)
    x, grad = (torch.randn(tokens, side).to(device, BF16) for side in (cols, rows))
    # MVUE then has nothing to drop.
    grad[::2] = 0
    found = step(layer, x, grad, autocast=BF16)["weight"]

    largest = grad.abs().max() * (2 if operand == "weights" else 1)
    assert_within(found, fp8_bounds(torch.float32, through_fp8(grad, largest).t(), through_fp8(x)))
    assert (found != found.to(BF16)).float().mean() > 0.9


def test_a_dense_product_takes_a_bias_at_any_address(device):
    layer = SemiSparseLinear(
        40, 64, device=device, dtype=BF16, recipe=Recipe(fp8=True, operand="none")
    )
    layer.bias = torch.nn.Parameter(torch.randn(65).to(device, BF16)[1:])
    check(layer, *(torch.randn(40, side).to(device, BF16) for side in (40, 64)))
