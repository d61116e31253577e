"""On a GPU, a small 2:4 layer's gradients come from one kernel."""

import itertools

import pytest
import torch

import thinly
from layer_reference import check, step
from patterns import layer_and_twin, spare_slots
from reference import assert_same

pytestmark = pytest.mark.gpu

# Tokens, out and in: one vector, whole tiles, and ragged tiles with ragged steps.
SHAPES = [(1, 8, 8), (256, 256, 256), (131, 200, 72), (517, 72, 328)]
NARROW = [torch.float16, torch.bfloat16]


def operands(tokens, layer, dtype):
    sides = layer.in_features, layer.out_features
    return [torch.randn(tokens, side, device="cuda").to(dtype) for side in sides]


def kernels_of_backward(layer, x, grad):
    y = layer(x := x.detach().requires_grad_())
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(y, [x, *layer.parameters()], grad)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(("tokens", "rows", "cols"), SHAPES)
def test_a_fixed_pattern(tokens, rows, cols, dtype):
    layer, _, mask = layer_and_twin("2:4", rows, cols, "cuda", dtype)
    layer.values.data[spare_slots(mask, layer)] = torch.nan
    x, grad = operands(tokens, layer, dtype)
    assert layer._plans(tokens, dtype)["sampled"] == "small gradients"
    found = check(layer, x, grad, mask)
    assert not found["values"][spare_slots(mask, layer)].any()
    assert_same(list(step(layer, x, grad).values()), list(found.values()))
    check(layer, x.t().contiguous().t(), grad.t().contiguous().t(), mask)


@pytest.mark.parametrize("stored", [None, torch.float32])
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(("tokens", "rows", "cols"), SHAPES)
def test_a_semi_sparse_layer(tokens, rows, cols, dtype, stored):
    layer = thinly.SemiSparseLinear(cols, rows, device="cuda", dtype=stored or dtype)
    check(layer, *operands(tokens, layer, dtype), autocast=stored and dtype)


def both_kinds():
    fixed = layer_and_twin("2:4", 72, 136, "cuda", torch.bfloat16)[0]
    return fixed, thinly.SemiSparseLinear(136, 72, device="cuda", dtype=torch.bfloat16)


def test_each_gradient_is_the_same_whichever_others_are_asked_for():
    for layer in both_kinds():
        x, grad = operands(70, layer, torch.bfloat16)
        leaves = [x.requires_grad_(), *layer.parameters()]
        whole = torch.autograd.grad(layer(x), leaves, grad)
        for places in (0,), (2,), *itertools.combinations(range(3), 2):
            for place, leaf in enumerate(leaves):
                leaf.requires_grad_(place in places)
            found = torch.autograd.grad(layer(x), [leaves[place] for place in places], grad)
            assert_same(list(found), [whole[place] for place in places])


def test_only_a_small_backward_is_one_launch():
    for layer in both_kinds():
        (name,) = kernels_of_backward(layer, *operands(256, layer, torch.bfloat16))
        assert "small_gradients" in name
        names = kernels_of_backward(layer, *operands(8192, layer, torch.bfloat16))
        assert not any("small_gradients" in name for name in names)
