"""Masks on a layer's input and output."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thinly
from patterns import random_mask
from thinly import SparseInputLinear, SparseOutputLinear

CLASSES = [SparseInputLinear, SparseOutputLinear]


def make(cls, kind, tokens=70, device="cpu", dtype=torch.float32):
    mask = random_mask(kind, tokens, 100 if cls is SparseInputLinear else 90).to(device)
    return cls.from_dense(nn.Linear(100, 90, device=device, dtype=dtype), mask), mask


def check(layer, mask, x, call=None):
    """Every element of the output and the gradients, to the rounding of the terms of its sum."""

    def results(function, tensors, grad):
        y = function(*tensors)
        return [y, *torch.autograd.grad(y, tensors, grad)]

    def exact(x, weight, bias):
        if isinstance(layer, SparseInputLinear):
            return F.linear(x * mask, weight, bias).view(grad.shape)
        return (F.linear(x, weight, bias) * mask).view(grad.shape)

    tensors = [x.requires_grad_(), layer.weight, layer.bias]
    grad = torch.randn(*x.shape[:-1], layer.out_features).to(x)
    ours = results(lambda x, *_: (layer if call is None else call)(x), tensors, grad)
    theirs = results(exact, [t.double() for t in tensors], grad.double())
    sizes = results(exact, [t.double().abs() for t in tensors], grad.double().abs())
    assert ours[0].is_contiguous()
    for actual, expected, size in zip(ours, theirs, sizes, strict=True):
        assert actual.shape == expected.shape
        eps = torch.finfo(x.dtype).eps * (16 if x.dtype is torch.float32 else 2)
        assert ((actual - expected).abs() <= eps * size + 1e-7 * (size > 0)).all()


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("kind", ["csr", "bitmask", "crowded", "block", "full blocks"])
def test_output_and_gradients(backend, dtype, cls, kind):
    layer, mask = make(cls, kind, device=backend, dtype=dtype)
    for lead in (), (0,), (2, 1):
        check(layer, mask, torch.randn(*lead, 70, 100).to(backend, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("kind", ["block", "csr"])
def test_a_gpu_skips_the_masked_work_of_large_layers(dtype, cls, kind):
    mask = random_mask(kind, 4096, 4096, (128, 64)).cuda()
    mask[:, 2048:] = False
    layer = cls.from_dense(nn.Linear(4096, 4096, device="cuda", dtype=dtype), mask)
    x = torch.randn(2, 4096, 4096, device="cuda", dtype=dtype)
    assert not layer._batch_is_dense(x)
    if kind == "block" or dtype is torch.float32:
        assert thinly.report(layer).layers[0].reason is None
    check(layer, mask, x)


@pytest.mark.parametrize("cls", CLASSES)
def test_one_token_compilation_and_autocast(device, cls):
    layer, mask = make(cls, "bitmask", 1, device)
    check(layer, mask, torch.randn(100, device=device))
    layer, mask = make(cls, "block", device=device)
    assert thinly.report(layer).layers[0].format == "block"
    x = torch.randn(2, 70, 100, device=device)
    check(layer, mask, x, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    # A GPU builds the mask inside the compiled code.
    build = torch.compile(lambda: layer._pattern().mask(), fullgraph=True, backend="aot_eager")
    assert torch.equal(build(), mask)
    assert_close(torch.func.vmap(layer)(x), layer(x))
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(x).dtype is torch.bfloat16


@pytest.mark.parametrize("cls", CLASSES)
def test_checkpoints_copies_and_densify(cls):
    (layer, _), (saved, mask) = make(cls, "bitmask", 5), make(cls, "block")
    layer.load_state_dict(saved.state_dict())
    check(copy.deepcopy(layer), mask, torch.randn(70, 100))
    assert torch.equal(layer.to_dense().weight, saved.weight)
    model = nn.Sequential(layer)
    with pytest.raises(ValueError, match="masked=False"):
        thinly.densify(model)
    thinly.densify(model, masked=False)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("cls", CLASSES)
def test_shapes_that_do_not_fit_are_explained(cls):
    layer, _ = make(cls, "bitmask")
    with pytest.raises(ValueError, match=r"\(3, 69, 100\).*\(70, (90|100)\)"):
        layer(torch.ones(3, 69, 100))
    with pytest.raises(ValueError, match=r"must be \(tokens, (90|100)\)"):
        cls.from_dense(nn.Linear(100, 90), torch.ones(70, 7))
