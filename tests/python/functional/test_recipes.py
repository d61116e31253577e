"""Recipes under compilers and transforms, and the layer with a sparse input."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import thinly
from layer_kinds import KINDS, Kind, Subject, every_kind, kinds
from recipe_reference import token_mask
from recorded import Calls, peak_memory
from reference import Gated, assert_same, mlp
from thinly import Recipe, SemiSparseActivationLinear
from training import results


def converted(model, recipe, fuse):
    thinly.sparsify(model, recipe, fuse=fuse)
    return model


def is_plain(recipe):
    return recipe.weight_grad == "dense" and not recipe.fp8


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


def test_a_program_exported_without_gradients_still_trains():
    model, x = converted(mlp(), Recipe(weight_grad="mvue"), False), torch.randn(7, 16)
    with torch.no_grad():
        exported = torch.export.export(model, (x,)).module()
    assert_same(seeded(results, exported, x), seeded(results, model, x))


WITH_RECIPES = {name: kind for name, kind in KINDS.items() if kind.recipe} | {
    "none_fp8": Kind(recipe=Recipe(fp8=True, operand="none"))
}


@pytest.mark.parametrize("kind", WITH_RECIPES.values(), ids=WITH_RECIPES)
def test_each_direction_is_one_operator_whose_shapes_compilers_know(device, kind):
    subject = Subject(kind, device, torch.bfloat16, tokens=13)
    x, grad = subject.operands()
    leaves = [x, *subject.model.parameters()]
    for frozen in ((), (0,), (1, 3), range(len(leaves) - 2), "eval"):
        if frozen == "eval":
            subject.model.eval()
            frozen = ()
        for index, leaf in enumerate(leaves):
            leaf.requires_grad_(index not in frozen)
        with Calls() as calls:
            subject.model(x).backward(grad)
        ours = [i for i, name in enumerate(calls.names) if hasattr(torch.ops.thinly, name)]
        assert [calls.names[i] for i in ours] == ["semi_sparse_forward", "semi_sparse_backward"]
        for i in ours:
            on_meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), calls.arguments[i])
            fake = getattr(torch.ops.thinly, calls.names[i])(*on_meta)
            layouts = (
                tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), list(each))
                for each in (fake, calls.results[i])
            )
            assert next(layouts) == next(layouts)


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(weight_grad="mvue", fp8=True)], ids=str)
def test_backward_frees_what_it_has_used_unless_the_graph_is_retained(recipe, monkeypatch):
    model, x = converted(Gated(16, 512, 16), recipe, True), torch.randn(256, 16, requires_grad=True)

    def peak(worth_freeing):
        monkeypatch.setattr("thinly.functional._semi_sparse._WORTH_FREEING", worth_freeing)
        with peak_memory(x.device) as memory:
            model(x).sum().backward()
        return memory.bytes

    assert peak(2**60) - peak(0) > 256 * 512
    y = model(x).sum()
    first = seeded(lambda: torch.autograd.grad(y, [x, *model.parameters()], retain_graph=True))
    assert_same(seeded(lambda: torch.autograd.grad(y, [x, *model.parameters()])), first)


@kinds(
    lambda kind: kind.recipe and (kind.mlp or kind.masks == "input" or not is_plain(kind.recipe))
)
def test_a_second_derivative_raises(device, kind):
    subject = Subject(kind, device)
    x = subject.operands()[0].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(subject.model(x).sum(), x, create_graph=True)


@every_kind
def test_a_transform_is_right_or_raises(kind):
    subject = Subject(kind, dtype=torch.float64)
    model, x = subject.model, subject.operands()[0]
    gradient = torch.func.grad(lambda x: model(x).square().sum() / 2)
    if kind.pattern or is_plain(kind.recipe):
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
    assert torch.equal(y != 0, token_mask(x))
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)


def test_a_sparse_input_layer_converts_both_ways():
    linear = nn.Linear(8, 4)
    model = nn.Sequential(SemiSparseActivationLinear.from_dense(linear))
    assert model[0].weight is linear.weight
    assert_same(copy.deepcopy(model)[0].to_dense().state_dict(), linear.state_dict())
    with pytest.raises(ValueError, match="pass masked=False"):
        thinly.densify(model)
    thinly.densify(model, masked=False)
    assert (type(model[0]), model[0].weight is linear.weight) == (nn.Linear, True)


@pytest.mark.parametrize("algorithm", ["magnitude", "tiled"])
def test_by_default_no_token_affects_another(device, algorithm):
    layer = SemiSparseActivationLinear(16, 8, device=device, recipe=Recipe(algorithm))
    x = torch.randn(8, 16, device=device)
    before = layer(x)
    x[[0, 3, 6]] *= 100
    same = torch.equal(layer(x)[[1, 2, 4, 5, 7]], before[[1, 2, 4, 5, 7]])
    assert same == (algorithm == "magnitude")
    assert copy.deepcopy(layer).recipe.algorithm == algorithm
