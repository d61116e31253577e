"""Sums of one sign in FP8, which a tensor core's own accumulation would shrink."""

import pytest
import torch

from thinly import Recipe, SemiSparseLinear

RECIPE = Recipe(weight_grad="mvue", fp8=True)
LONG = [pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (8192, 8300, 65536, 2**20)]


@pytest.mark.parametrize(("where", "tokens"), [("cpu", 16384), *LONG])
@pytest.mark.parametrize("recipe", [RECIPE, Recipe(fp8=True, operand="none")], ids=["mvue", "none"])
def test_a_weight_gradient_keeps_its_size(where, tokens, recipe):
    features = 256 if where == "cuda" else 16
    layer = SemiSparseLinear(features, features, False, where, torch.bfloat16, recipe=recipe)
    x, grad = (torch.randn(tokens, features, device=where).add_(1).bfloat16() for _ in range(2))
    layer(x).backward(grad)
    shares = layer.weight.grad.double() / (grad.double().t() @ x.double())
    assert abs(shares.mean() - 1) < 0.05
    # Each element has the noise of its own sample too.
    assert (shares - shares.mean()).abs().max() < 0.015 + 8 / tokens**0.5


@pytest.mark.parametrize("operand", ["weights", "none"])
@pytest.mark.parametrize("training", [True, False])
@torch.no_grad()
def test_an_output_keeps_its_size(device, operand, training):
    recipe = Recipe(fp8=True, operand=operand)
    layer = SemiSparseLinear(28672, 16, False, device, torch.bfloat16, recipe).train(training)
    layer.weight.uniform_(0.5, 1.5)
    x = (torch.rand(8, 28672, device=device) + 0.5).bfloat16()
    exact = x.double() @ (layer.weight * layer.mask()).double().t()
    torch.testing.assert_close(layer(x).double(), exact, rtol=0.025, atol=0)
