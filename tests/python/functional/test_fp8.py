"""Recipe(fp8=True), on the FP8 tensor cores and on the CPU."""

import copy
import dataclasses

import pytest
import torch

import thinly
from backends import forced
from cases import Case
from layer_kinds import Kind, Subject, kinds
from recipe_reference import fp8_bounds, input_mask, masked, relative_error, through_fp8
from reference import Gated, assert_same, assert_within, mlp
from thinly import Recipe, SemiSparseLinear
from two_four_kernels import check_fp8_product

FP8 = Recipe(fp8=True)


@pytest.mark.parametrize("in_features", [64, 14336])
def test_one_product_is_within_five_percent(device, in_features):
    layer = SemiSparseLinear(in_features, 128, True, device, torch.bfloat16, FP8)
    x = torch.randn(64, in_features).to(device, torch.bfloat16)
    exact = x.double() @ masked(layer.weight).double().t() + layer.bias.double()
    assert 0.02 < relative_error(layer(x), exact) < 0.05


def test_scales_come_from_this_calls_data(device):
    layer = SemiSparseLinear(64, 64, False, device, torch.bfloat16, FP8)
    x = torch.randn(32, 64).to(device, torch.bfloat16)
    expected = layer(x)
    for factor in (2.0**40, 2.0**-40, 0):
        assert torch.equal(layer(x * factor), expected * factor)
    layer.weight.data *= 1024
    assert torch.equal(layer(x), expected * 1024)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("in_features", [128, 900])
def test_every_setting_over_many_waves(in_features, transposed):
    with forced("hopper") as device:
        check_fp8_product(Case(5000, 4424, in_features, variant=int(transposed)), device)


def test_the_report_says_where_it_has_no_kernel(backend, dtype):
    record = thinly.report(SemiSparseLinear(8, 8, True, backend, dtype, FP8)).layers[0]
    has_kernel = backend.type == "cpu" or (record.kernel == "hopper" and dtype.itemsize == 2)
    assert ("without FP8" in (record.reason or "")) != has_kernel


NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def needs_fp8(device):
    if thinly._two_four.fp8_obstacle(device, torch.bfloat16):
        pytest.skip("FP8 has no kernel here")


@NARROW
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize(
    "shape", [(48, 128, 70), (21, 30, 5), (16, 16, 0), (16, 16, 8300)], ids=str
)
def test_with_nothing_sparse_all_three_products_are_rounded(device, dtype, conv1d, shape):
    kind = Kind(recipe=Recipe(fp8=True, operand="none"), conv1d=conv1d)
    subject = Subject(kind, device, dtype, shape[:2], shape[2])
    subject.check(*subject.operands())


def uneven_tokens(tokens, features, like):
    """Their sizes differ by more than one scale could hold."""
    return (torch.randn(tokens, features) * 2 ** (16 * torch.rand(tokens, 1) - 10)).to(like)


def each_row(x):
    return through_fp8(x, x.abs().amax(1, keepdim=True))


@NARROW
@pytest.mark.parametrize("operand", ["weights", "none", "magnitude", "tiled"])
@pytest.mark.parametrize("shape", [(1, 16, 32), (70, 21, 30), (1100, 1040, 600)], ids=str)
@torch.no_grad()
def test_in_eval_mode_each_token_has_a_scale(device, dtype, operand, shape):
    needs_fp8(device)
    tokens, out_features, in_features = shape
    if device.type == "cpu":
        tokens, out_features = min(tokens, 130), min(out_features, 70)
    prunes_input = operand not in ("weights", "none")
    cls = thinly.SemiSparseActivationLinear if prunes_input else SemiSparseLinear
    recipe = Recipe(operand, fp8=True) if prunes_input else Recipe(fp8=True, operand=operand)
    layer = cls(in_features, out_features, True, device, dtype, recipe).eval()
    layer.weight *= torch.rand_like(layer.weight[:, :1]) + 0.1
    layer.bias *= 2**-10
    x, weight = uneven_tokens(tokens, in_features, layer.weight), layer.weight.detach()
    if operand == "weights":
        weight = through_fp8(masked(weight), weight.abs().max())
    else:
        weight = each_row(weight)
    rounded = each_row(x * input_mask(x, operand) if prunes_input else x)
    bounds = fp8_bounds(dtype, rounded, weight.t(), layer.bias, rounded_first=True)
    assert_within({"y": layer(x)}, bounds)
    assert "FP8" not in (thinly.report(layer).layers[0].reason or "")


@pytest.mark.parametrize("operand", ["weights", "activations"])
@torch.no_grad()
def test_in_eval_mode_a_fused_mlp_equals_its_layers_in_turn(device, operand):
    needs_fp8(device)
    model = Gated(128, 320, 48, torch.relu).to(device, torch.bfloat16).eval()
    thinly.sparsify(model, Recipe(fp8=True, operand=operand), fuse=True)
    x = uneven_tokens(300, 128, model.up.weight)
    for layer in model.children():
        layer.bias.zero_()
    fused = model(x).double()
    model.up.register_forward_hook(lambda *_: None)
    unfused = model(x).double()
    assert ((fused - unfused).norm(dim=1) / unfused.norm(dim=1)).median() < 0.01
    assert ((fused - unfused).norm(dim=1) / unfused.norm(dim=1)).max() < 0.15


@kinds(lambda kind: kind.recipe and kind.recipe.fp8 and not kind.mlp)
def test_in_eval_mode_backward_runs_without_fp8(device, kind):
    subject = Subject(kind, device)
    plain = copy.deepcopy(subject.model)
    plain[0].recipe = dataclasses.replace(kind.recipe, fp8=False)
    x, grad = subject.operands()
    ours, theirs = (subject.step(x, grad, model.eval()) for model in (subject.model, plain))
    assert_same({**ours, "y": None}, {**theirs, "y": None})


@pytest.mark.parametrize("operand", ["weights", "activations", "none", "input"])
@pytest.mark.parametrize("poison", [1e5, torch.inf, torch.nan])
def test_in_eval_mode_no_sample_spoils_another(device, operand, poison):
    model, x = mlp(16, 48, 16).to(device, torch.bfloat16), torch.randn(8, 16)
    if operand == "input":
        model = thinly.SemiSparseActivationLinear.from_dense(model[0], FP8)
    else:
        thinly.sparsify(model, Recipe(fp8=True, operand=operand), fuse=True)
    x = x.to(device, torch.bfloat16).requires_grad_()

    def results():
        y = model.eval()(x)
        return y, *torch.autograd.grad(y, x, y)

    expected = results()
    x.data[0] *= poison
    found = results()
    assert_same([t[1:] for t in found], [t[1:] for t in expected])
    assert found[0][0].isfinite().all() == (poison == 1e5)


@pytest.mark.parametrize("operand", ["weights", "activations", "none"])
def test_compiled_code_follows_a_change_of_mode(device, operand):
    model = Gated(16, 48, 16, torch.relu).to(device, torch.bfloat16)
    thinly.sparsify(model, Recipe(fp8=True, operand=operand), fuse=True)
    x = uneven_tokens(70, 16, model.up.weight).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

    def results(call):
        y = call(x)
        return y, *torch.autograd.grad(y, [x, *model.parameters()], y)

    for training in True, False:
        model.train(training)
        assert_same(results(compiled), results(model))
