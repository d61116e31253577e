"""Recipe(fp8=True), on the FP8 tensor cores and emulated."""

import pytest
import torch
from torch import nn

import thinly
from recipe_reference import assert_fp8_product, masked, relative_error, through_fp8
from reference import assert_product, laid_out
from test_mvue import sampled
from thinly import Recipe, SemiSparseLinear
from thinly.ops import _two_four_native as native
from thinly.recipes import _steps as steps
from thinly.recipes._arithmetic import Fp8, Wanted

FP8 = Recipe(fp8=True)
SHAPES = [(1, 10, 4), (7, 64, 128), (257, 1000, 100), (700, 136, 328)]


def one_step(device, dtype, shape, recipe, layout="contiguous"):
    tokens, out_features, in_features = shape
    layer = SemiSparseLinear(in_features, out_features, True, device, dtype, recipe)
    layer.weight = nn.Parameter(laid_out(layer.weight.detach(), layout))
    x = laid_out(torch.randn(tokens, in_features).to(device, dtype), layout).requires_grad_()
    y = layer(x)
    grad = torch.randn_like(y)
    torch.manual_seed(3)
    y.backward(grad)
    return layer, x, y, grad


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
def test_the_sparse_products_round_their_operands(backend, dtype, shape, layout):
    layer, x, y, grad = one_step(backend, dtype, shape, FP8, layout)
    w = through_fp8(masked(layer.weight))
    assert_fp8_product(y, through_fp8(x.detach()), w.t(), layer.bias)
    assert_fp8_product(x.grad, through_fp8(grad), w)
    assert_product(layer.weight.grad, grad.t(), x)
    assert_product(layer.bias.grad, torch.ones(len(x), device=backend), grad)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_with_mvue_the_weight_gradient_does_too(backend, dtype, shape, layout):
    layer, x, _, grad = one_step(
        backend, dtype, shape, Recipe(weight_grad="mvue", fp8=True), layout
    )
    torch.manual_seed(3)
    sample = sampled(grad.float(), torch.randint(2**63 - 1, (1,), device=backend).item())
    rounded = through_fp8(sample, 4 * grad.float().abs().max())
    assert_fp8_product(layer.weight.grad, rounded.t(), through_fp8(x.detach()))
    assert_fp8_product(x.grad, through_fp8(grad), through_fp8(masked(layer.weight)))
    assert_product(layer.bias.grad, torch.ones(len(x), device=backend), grad)


@pytest.mark.parametrize("in_features", [64, 14336])
def test_one_product_is_within_five_percent(device, in_features):
    layer, x, y, _ = one_step(device, torch.bfloat16, (64, 128, in_features), FP8)
    exact = x.double() @ masked(layer.weight).double().t() + layer.bias.double()
    assert 0.02 < relative_error(y, exact) < 0.05


def test_scales_come_from_this_calls_data(device):
    layer = SemiSparseLinear(64, 64, False, device, torch.bfloat16, FP8)
    x = torch.randn(32, 64).to(device, torch.bfloat16)
    expected = layer(x)
    for factor in (2.0**40, 2.0**-40, 0):
        assert torch.equal(layer(x * factor), expected * factor)
    layer.weight.data *= 1024
    assert torch.equal(layer(x), expected * 1024)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("fuse", [False, True])
def test_inf_and_nan_reach_every_result(device, poison, fuse):
    model = nn.Sequential(nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 8)).to(device, torch.half)
    thinly.sparsify(model, Recipe(weight_grad="mvue", fp8=True), fuse=fuse)
    x = torch.randn(131, 16).to(device, torch.half).requires_grad_()
    grad = torch.ones(131, 8).to(device, torch.half)
    grad[-1, -1] = poison
    model(x).backward(grad)
    for leaf in (x, *model.parameters()):
        assert not leaf.grad.isfinite().all()
    x.data[-1, -1] = poison
    assert not model(x).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(264, 328, 200), (5000, 4424, 128), (5000, 4424, 900)], ids=str)
def test_every_setting(shape, transposed):
    tokens, out_features, in_features = shape
    x, w = (torch.randn(n, in_features, device="cuda").bfloat16() for n in (tokens, out_features))
    if steps.fp8_obstacle(x.device, x.dtype):
        pytest.skip("needs a Hopper card")
    math, bias = Fp8(x.dtype), torch.randn(out_features, device="cuda")
    operands = *math.forms(x, None, Wanted()).plain, *math.pack(w, 0, True, False).plain
    x, w = through_fp8(x), through_fp8(masked(w))
    for choice in range(len(native.plans(x.device, math.dtype, shape, transposed).sparse)):
        y = steps.fp8_linear(*operands, *w.shape, math.dtype_number, bias, transposed, choice)
        assert_fp8_product(y.t() if transposed else y, x, w.t(), bias)
        y.fill_(torch.nan)


def test_the_report_says_where_it_is_emulated(backend, dtype):
    record = thinly.report(SemiSparseLinear(8, 8, True, backend, dtype, FP8)).layers[0]
    if record.kernel == "hopper":
        assert (record.reason, dtype.itemsize) == (None, 2)
    else:
        assert record.reason.startswith("FP8 is emulated")
