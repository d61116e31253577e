"""QuantizedSparseLinear against an fp64 product of the rounded operands."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinly
from patterns import layer_and_twin
from quantized_kernels import bounds, every_way, quantized, rounded
from reference import Bounds, assert_product, assert_within, laid_out, mlp, rounding
from thinly import QuantizedSparseLinear


@pytest.mark.parametrize("shape", [(10, 4), (37, 100), (136, 384)], ids=str)
@torch.no_grad()
def test_every_kernel_equals_fp64(backend, dtype, shape):
    layer, weight = quantized(*shape, backend, dtype, change=lambda values: values[1].zero_())
    for tokens, layout in (
        (1, "contiguous"),
        (7, "misaligned"),
        (33, "transposed"),
        (257, "contiguous"),
    ):
        # Their sizes differ by 1e6, and one is all zeros.
        x = torch.randn(tokens, shape[1]) * torch.logspace(-3, 3, tokens)[:, None]
        x[2:3] = 0
        x = laid_out(x.to(backend, dtype), layout)
        assert_within(every_way(layer, x), bounds(layer, weight, x))
    assert layer(x[:0]).shape == (0, shape[0])
    assert torch.equal(layer(x[:6].reshape(2, 3, -1)).flatten(0, 1), layer(x[:6]))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 1024), (520, 4224)], ids=str)
@torch.no_grad()
def test_every_kernel_at_a_language_models_sizes(shape):
    layer, weight = quantized(*shape, "cuda", torch.bfloat16)
    for tokens in 1, 8, 30, 64, 200, 1100:
        x = torch.randn(tokens, shape[1], device="cuda", dtype=torch.bfloat16)
        results = every_way(layer, x)
        assert_within(results, bounds(layer, weight, x))
        assert_close(every_way(layer, x), results, rtol=0, atol=0)


@torch.no_grad()
def test_a_long_sum_of_positive_numbers_does_not_shrink(device):
    layer, weight = quantized(16, 28672, device, torch.bfloat16, False, torch.Tensor.abs_)
    for tokens in (1, 40, 300)[: 3 if device.type == "cuda" else 2]:
        x = (torch.rand(tokens, 28672, device=device) + 0.5).bfloat16()
        exact = bounds(layer, weight, x).exact
        assert_within(every_way(layer, x), Bounds(exact, 0.02 * exact))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@torch.no_grad()
def test_a_token_that_is_not_finite_reaches_its_own_result_alone(backend, bad):
    layer, _ = quantized(72, 256, backend, torch.bfloat16)
    for tokens in 2, 19, 140:
        x = torch.randn(tokens, 256).to(backend, torch.bfloat16)
        clean = every_way(layer, x)
        x[1, 77] = bad
        for way, y in every_way(layer, x).items():
            assert not y[1].isfinite().any(), way
            y[1] = clean[way][1]
            assert torch.equal(y, clean[way]), way


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_input_and_the_bias(device, compiled):
    torch.compiler.reset()
    compiler = compiled and ("inductor" if device.type == "cuda" else "aot_eager")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    layer, weight = quantized(40, 128, device, dtype)
    call = torch.compile(layer, backend=compiler, fullgraph=True) if compiler else layer
    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    for tokens in (1, 7, 64)[: 2 if compiled else 3]:
        x = torch.randn(tokens, 128).to(device, dtype).requires_grad_()
        y, grad = call(x), torch.randn(tokens, 40).to(device, dtype)
        of_x, of_bias = torch.autograd.grad(y, [x, layer.bias], grad)
        assert_within(y, bounds(layer, weight, x))
        assert_product(of_x, grad, weight.to(dtype))
        assert_product(of_bias, grad.new_ones(tokens), grad)


def test_autocast_and_a_wrong_input(device):
    layer, weight = quantized(40, 128, device)
    x = torch.randn(5, 128, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_within(layer(x), bounds(layer, weight, x.bfloat16()))
    with pytest.raises(TypeError, match="computes in"):
        layer(x.half())
    with pytest.raises(ValueError, match="last dimension must be 128"):
        layer(x[:, :64])
    with pytest.raises(ValueError, match="to_dense"):
        torch.func.vmap(layer)(x)


def test_it_takes_a_third_of_the_dense_bytes_in_any_dtype(device):
    layer, weight = quantized(256, 512, bias=False)
    state = copy.deepcopy(layer.state_dict())
    for change in nn.Module.double, lambda m: m.to(device, torch.bfloat16), nn.Module.half:
        change(layer)
        assert_close(layer.state_dict(), state, rtol=0, atol=0, check_device=False)
    x = torch.randn(3, 512, device=device).half()
    assert_within(layer(x), bounds(layer, weight.to(device), x))
    assert layer.weight.dtype is layer.to_dense().weight.dtype is torch.float16
    assert thinly.report(layer).layers[0].bytes <= 0.33 * 2 * weight.numel()
    assert not thinly.weights.derived(layer.bitmask)._forms


def test_copies_and_state_dicts(device):
    layer, _ = quantized(40, 128, device)
    x = torch.randn(5, 128, device=device)
    empty = QuantizedSparseLinear(128, 40, device="meta").to_empty(device=device)
    empty.load_state_dict(layer.state_dict())
    for other in empty, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(other(x), layer(x))
    plain = layer_and_twin("2:4", 40, 128, device)[0]
    for target, source in (layer, plain), (plain, layer):
        with pytest.raises(RuntimeError, match="quantized"):
            target.load_state_dict(source.state_dict(), strict=False)
    assert torch.equal(empty(x), layer(x))


def test_whole_models(device, monkeypatch):
    model = nn.Sequential(*mlp(32, 64, 32), nn.Linear(32, 8)).to(device, torch.bfloat16)
    thinly.prune(model, {"0": thinly.NM(2, 4), "2": thinly.Magnitude(0.9)})
    mask, weight = model[0].mask(), rounded(model[0].to_dense().weight)
    result = thinly.quantize(model, "fp8")
    assert [(layer.name, layer.format) for layer in result.layers] == [("0", "2:4")]
    assert "FP8" in f"{result.layers[0].kernel} {result.layers[0].reason}"
    assert list(result.skipped) == ["2", "3"]
    assert torch.equal(model[0].mask(), mask)
    assert thinly.quantize(model, "fp8") == result

    monkeypatch.setattr("thinly._timer.Timer.measure", lambda _, ways, **__: dict.fromkeys(ways, 1))
    x = torch.randn(4, 32).to(device, torch.bfloat16)
    assert thinly.tune(model, x, backward=True).layers[0].speedup == 1
    thinly.densify(model)
    assert type(model[0]) is nn.Linear
    assert list(model[0].state_dict()) == ["weight", "bias"]
    assert_within(model[0].weight.cpu(), Bounds(weight, rounding(weight, torch.bfloat16)))


def test_a_weight_that_is_not_finite_is_named_and_nothing_changes():
    model = mlp(32, 64, 32)
    with pytest.raises(ValueError, match="no layer can be quantized"):
        thinly.quantize(model, "fp8")
    thinly.prune(model, thinly.NM(2, 4))
    with pytest.raises(ValueError, match="unknown encoding"):
        thinly.quantize(model, "int8")
    model[2].values.data[5, 3] = torch.inf
    with pytest.raises(ValueError, match="layer '2': row 5 of its weight is not finite"):
        thinly.quantize(model, "fp8")
    assert type(model[0]) is type(model[2]) is thinly.SparseLinear
