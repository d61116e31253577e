"""What holds for every recipe, fused or not, and for the layer with a sparse input."""

import copy

import pytest
import torch
from torch import nn

import thinly
from reference import Gated, assert_same, mlp, tile_mask
from thinly import Recipe, SemiSparseActivationLinear
from training import results

BOTH = Recipe(weight_grad="mvue", fp8=True)


def converted(model, recipe, fuse):
    thinly.sparsify(model, recipe, fuse=fuse)
    return model


MODELS = {
    "mvue": lambda: converted(mlp(16, 40, 8), Recipe(weight_grad="mvue"), False),
    "fp8": lambda: converted(mlp(16, 40, 8), Recipe(fp8=True), False),
    "fused": lambda: converted(mlp(16, 40, 8), None, True),
    "fused-both": lambda: converted(mlp(16, 40, 8), BOTH, True),
    "gated": lambda: converted(Gated(16, 40, 8), None, True),
    "gated-both": lambda: converted(Gated(16, 40, 8), BOTH, True),
    "input": lambda: mlp(16, 40, 24).append(SemiSparseActivationLinear(24, 8)),
    "input-fp8": lambda: mlp(16, 40, 24).append(SemiSparseActivationLinear(24, 8, recipe=BOTH)),
}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request, device):
    return request.param().to(device, torch.bfloat16)


def inputs(model, *lead):
    return torch.randn(*lead, 16).to(next(model.parameters()))


def seeded(call, *arguments):
    torch.manual_seed(5)
    return call(*arguments)


@pytest.mark.parametrize("fuse", [False, True])
def test_equal_blocks_are_compiled_once(fuse):
    torch.compiler.reset()
    blocks, graphs = converted(nn.ModuleList(mlp(16, 40, 16) for _ in range(3)), None, fuse), []
    call = torch.compile(
        lambda block, x: block(x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    for block in blocks:
        call(block, torch.randn(7, 16))
    assert len(graphs) == 1


def test_inductor_and_export_keep_a_fused_recipe(device):
    model = converted(Gated(16, 40, 8), Recipe(weight_grad="mvue"), True).to(device, torch.bfloat16)
    x = inputs(model, 70).requires_grad_()
    expected = seeded(results, model, x)
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):
        assert_same(seeded(results, model, x, torch.compile(model, fullgraph=True)), expected)
    assert_same(seeded(results, torch.export.export(model, (x.detach(),)).module(), x), expected)


def test_a_program_exported_without_gradients_refuses_to_train():
    model, x = MODELS["mvue"](), torch.randn(7, 16)
    with torch.no_grad():
        exported = torch.export.export(model, (x,)).module()
    with pytest.raises(RuntimeError, match="exported under no_grad"):
        exported(x).sum().backward()


def test_a_second_derivative_raises(model):
    x = inputs(model, 4).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_transform_is_right_or_raises(name):
    model, x = MODELS[name]().double(), torch.randn(6, 16, dtype=torch.float64)
    gradient = torch.func.grad(lambda x: model(x).square().sum() / 2)
    if name in ("fused", "gated", "input"):
        torch.testing.assert_close(gradient(x), results(model, x)[1])
    else:
        with pytest.raises(ValueError, match="use the default recipe"):
            gradient(x)


def test_an_unknown_recipe_lists_the_choices():
    with pytest.raises(
        ValueError, match="unknown weight_grad 'sparse'; use one of 'dense', 'mvue'"
    ):
        Recipe(weight_grad="sparse")
    with pytest.raises(TypeError, match="use True or False"):
        Recipe(fp8="e4m3")


def test_a_sparse_input_is_ranked_before_autocast_rounds_it(device):
    layer = SemiSparseActivationLinear(64, 64, bias=False, device=device)
    nn.init.eye_(layer.weight)
    x = (1 + 1e-4 * torch.rand(64, 64, device=device)).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert torch.equal(y != 0, tile_mask(x))
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)


def test_a_sparse_input_layer_converts_both_ways():
    linear = nn.Linear(8, 4)
    model = nn.Sequential(SemiSparseActivationLinear.from_dense(linear))
    assert model[0].weight is linear.weight
    assert_same(copy.deepcopy(model)[0].to_dense().state_dict(), linear.state_dict())
    thinly.densify(model)
    assert (type(model[0]), model[0].weight is linear.weight) == (nn.Linear, True)
