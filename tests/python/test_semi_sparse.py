"""What one call of SemiSparseLinear computes, keeps and refuses."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import thinly
from reference import MaskedLinear, assert_product, laid_out, tile_mask
from thinly import Recipe, SemiSparseLinear


def check_both_directions(layer, x, dtype, y=None, grad_layout="contiguous"):
    """Output and all three gradients against fp64, for products that run in `dtype`."""
    masked = (layer.weight * tile_mask(layer.weight, layer.recipe.algorithm)).to(dtype)
    y = layer(x) if y is None else y
    grad = torch.randn_like(y)
    grad = laid_out(grad, grad_layout) if grad.dim() > 1 else grad
    dx, dw, db = torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)

    assert (y.dtype, dx.dtype, dw.dtype) == (dtype, x.dtype, layer.weight.dtype)
    assert y.is_contiguous()
    assert_product(y, x.to(dtype), masked.t(), layer.bias)
    assert_product(dx.to(dtype), grad, masked)
    tokens, grads = x.to(dtype).reshape(-1, layer.in_features), grad.reshape(-1, layer.out_features)
    assert_product(dw.to(dtype), grads.t(), tokens)
    assert_product(db, torch.ones(len(grads), device=x.device), grads)


@pytest.mark.parametrize("shape", [(5000, 456), (513, 4100), (70_000, 72), (900, 1001)], ids=str)
def test_the_bias_gradient_over_many_tokens(backend, dtype, shape):
    layer = SemiSparseLinear(4, shape[1], device=backend, dtype=dtype)
    y = layer(torch.zeros(shape[0], 4, device=backend, dtype=dtype))
    grad = torch.randn_like(y)
    first, again = (
        torch.autograd.grad(y, layer.bias, grad, retain_graph=True)[0] for _ in range(2)
    )
    assert_product(first, torch.ones(len(y), device=backend), grad)
    assert torch.equal(first, again)


def test_float64():
    layer = SemiSparseLinear(100, 36, dtype=torch.float64)
    x = torch.randn(70, 100, dtype=torch.float64, requires_grad=True)
    check_both_directions(layer, x, torch.float64)
    with torch.autocast("cpu"):
        assert layer(x).dtype is torch.float64


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3, 5, 4), (600, 200, 136)], ids=str)
def test_autocast_with_backward_outside_it(backend, dtype, low, shape):
    tokens, out_features, in_features = shape
    layer = SemiSparseLinear(in_features, out_features, device=backend, dtype=dtype)
    x = torch.randn(tokens, in_features, device=backend, requires_grad=True)
    with torch.autocast(backend.type, low):
        y = layer(x)
    if dtype in (torch.float32, low):
        check_both_directions(layer, x, low, y)
    else:
        masked = (layer.weight * layer.mask()).to(low)
        torch.testing.assert_close(
            y, x.to(low) @ masked.t() + layer.bias.to(low), atol=0.03, rtol=0
        )


def test_autocast_ranks_in_the_weights_own_dtype(backend):
    layer = SemiSparseLinear(64, 64, bias=False, device=backend)
    layer.weight.data = 1 + 1e-4 * torch.rand(64, 64, device=backend)
    with torch.autocast(backend.type, torch.bfloat16):
        y = layer(torch.eye(64, device=backend))
    assert torch.equal(y.t() != 0, tile_mask(layer.weight))


def test_backward_inside_autocast_keeps_the_forward_dtype(device):
    layer = SemiSparseLinear(36, 10, device=device)
    x = torch.randn(7, 36, device=device, requires_grad=True)
    y = layer(x)
    expected = torch.autograd.grad(y.sum(), (x, layer.weight), retain_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        actual = torch.autograd.grad(y.sum(), (x, layer.weight))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "thinly":
            self.results.append(result)
        return result


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3)), ids=str)
def test_only_the_needed_gradients_are_computed(device, needs):
    layer = SemiSparseLinear(36, 10, device=device, dtype=torch.bfloat16)
    x = torch.randn(7, 36).to(device, torch.bfloat16)
    leaves = (x.requires_grad_(), layer.weight, layer.bias)
    expected = torch.autograd.grad(layer(x).sum(), leaves)
    for leaf, need in zip(leaves, needs, strict=True):
        leaf.requires_grad_(need)

    with Calls() as calls:
        y = layer(x)
        assert y.requires_grad == any(needs)
        if any(needs):
            y.sum().backward()
    assert len(calls.results) == 1 + any(needs), "one operator call for each direction"
    assert needs[0] or calls.results[0][1].numel() == 2 * 5 * 8, "the transpose was packed in vain"
    assert not any(needs) or tuple(g is not None for g in calls.results[1]) == needs
    for leaf, need, gradient in zip(leaves, needs, expected, strict=True):
        assert torch.equal(leaf.grad, gradient) if need else leaf.grad is None


def saved_bytes(layer, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    known = {x.data_ptr(), layer.weight.data_ptr()}
    return sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in known)


def test_it_keeps_no_dense_copy_for_backward(backend):
    layer = SemiSparseLinear(256, 128, device=backend, dtype=torch.bfloat16)
    x = torch.randn(8, 256).to(backend, torch.bfloat16).requires_grad_()
    weights = 256 * 128
    assert saved_bytes(layer, x) <= weights + weights // 8 + weights // 8


def test_a_sharded_layer_keeps_only_the_bitmask_and_packs_again(backend, dtype):
    layer = SemiSparseLinear(256, 100, device=backend, dtype=dtype)
    layer._is_fsdp_managed_module = True
    x = torch.randn(8, 256).to(backend, dtype).requires_grad_()
    assert saved_bytes(layer, x) == 256 * 104 // 8
    check_both_directions(layer, x, dtype)


def test_grad_modes_agree(device, dtype):
    layer = SemiSparseLinear(100, 10, device=device, dtype=dtype)
    x = torch.randn(7, 100).to(device, dtype)
    expected = layer(input=x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(layer(x), expected)


def test_the_output_can_be_changed_in_place(device):
    layer = SemiSparseLinear(8, 8, device=device)
    x = torch.randn(2, 3, 8, device=device, requires_grad=True)
    expected = torch.autograd.grad(layer(x).relu().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(layer(x).relu_().sum(), x), expected)


def test_the_next_call_sees_every_kind_of_change(device):
    layer = SemiSparseLinear(36, 12, device=device)
    x = torch.randn(7, 36, device=device, requires_grad=True)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1.0, fused=True)
    changes = [
        lambda: layer.weight.data.normal_(),
        lambda: layer.load_state_dict(nn.Linear(36, 12).state_dict()),
        lambda: (layer(x).square().sum().backward(), optimizer.step()),
    ]
    for change in changes:
        before = layer.mask()
        layer(x)
        change()
        assert not torch.equal(layer.mask(), before)
        check_both_directions(layer, x, torch.float32)


def twins():
    layer = SemiSparseLinear(9, 6, dtype=torch.float64)
    twin = MaskedLinear(9, 6, dtype=torch.float64)
    twin.load_state_dict(layer.state_dict())
    return layer, twin, torch.randn(2, 3, 9, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("outer", [torch.sum, lambda y: y.sin().sum()], ids=["linear", "curved"])
def test_a_second_derivative_is_right(outer):
    layer, twin, x = twins()

    def penalty_gradients(model):
        leaves = (x, model.weight, model.bias)
        first = torch.autograd.grad(outer(model(x)), leaves, create_graph=True)
        penalty = sum(g.square().sum() for g in first)
        return torch.autograd.grad(penalty, leaves, materialize_grads=True)

    torch.testing.assert_close(penalty_gradients(layer), penalty_gradients(twin))


def test_function_transforms_are_right():
    layer, _, x = twins()
    dense, x, tangent = layer.to_dense(), x.detach(), torch.randn_like(x)
    func = torch.func

    def per_sample_gradients(model):
        def loss(parameters, sample):
            return func.functional_call(model, parameters, sample).sin().sum()

        return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    def dual(model):
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent

    for transform in (
        per_sample_gradients,
        dual,
        lambda model: func.jvp(model, (x,), (tangent,)),
        lambda model: func.grad(lambda x: func.vmap(model)(x).sin().sum())(x),
    ):
        torch.testing.assert_close(transform(layer), transform(dense))


def test_nested_and_meta_inputs():
    layer = SemiSparseLinear(8, 4)
    parts = [torch.randn(2, 8), torch.randn(5, 8)]
    nested = layer(torch.nested.nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(list(nested.unbind()), [layer(part) for part in parts])
    x = torch.empty(3, 8, device="meta", requires_grad=True)
    layer.to("meta")(x).sum().backward()
    assert (x.grad.shape, layer.mask().shape) == ((3, 8), (4, 8))


def test_from_dense_shares_and_to_dense_copies(device):
    linear = nn.Linear(10, 7, device=device).eval()
    layer = SemiSparseLinear.from_dense(linear, Recipe("signed"))
    assert isinstance(layer, nn.Linear)
    assert (layer.weight is linear.weight, layer.bias is linear.bias) == (True, True)
    assert torch.equal(layer.mask(), tile_mask(linear.weight, "signed"))
    dense = layer.to_dense()
    assert (type(dense), dense.training) == (nn.Linear, False)
    assert torch.equal(dense.weight, linear.weight * layer.mask())
    assert dense.bias.data_ptr() != linear.bias.data_ptr()
    assert SemiSparseLinear.from_dense(nn.Linear(4, 4, bias=False)).to_dense().bias is None


def test_it_is_copied_saved_and_moved_whole(device):
    layer = SemiSparseLinear(36, 10, recipe=Recipe("causal"))
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    loaded = SemiSparseLinear(36, 10, device="meta", recipe=layer.recipe)
    loaded.load_state_dict(torch.load(file, weights_only=True), assign=True)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert torch.equal(other.to(device).mask().cpu(), layer.mask())
        x = torch.randn(7, 36).to(device, torch.half).requires_grad_()
        check_both_directions(other.half(), x, torch.half)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x[:, :5], ValueError, r"shape \(3, 5\); its last dimension must be 8"),
        (lambda x: x[0, 0], ValueError, "its last dimension must be 8"),
        (lambda x: x.half(), TypeError, "input is torch.float16, but the layer computes in"),
        (lambda x: x.long(), TypeError, "input is torch.int64"),
        (lambda x: x.to("meta"), ValueError, "the input is on meta"),
        (lambda x: x.tolist(), TypeError, "not list"),
    ],
)
def test_bad_input_names_the_layer(device, spoil, error, message):
    model = nn.ModuleDict({"up": nn.Linear(8, 4, device=device)})
    thinly.sparsify(model)
    with pytest.raises(error, match=rf"SemiSparseLinear\(8, 4\) 'up'.*{message}"):
        model["up"](spoil(torch.randn(3, 8, device=device)))


def test_bad_parts_are_named():
    with pytest.raises(ValueError, match="unknown algorithm 'abs'; use one of 'magnitude'"):
        Recipe(algorithm="abs")
    with pytest.raises(TypeError, match=r"pass a thinly\.Recipe"):
        SemiSparseLinear(4, 4, recipe="magnitude")
    with pytest.raises(TypeError, match="not Conv1d"):
        SemiSparseLinear.from_dense(nn.Conv1d(4, 4, 1))
    with pytest.raises(TypeError, match=r"the weight is torch\.complex64"):
        SemiSparseLinear(4, 4, dtype=torch.complex64)(torch.ones(4, dtype=torch.complex64))
    layer = SemiSparseLinear(4, 4)
    layer.bias = nn.Parameter(torch.zeros(5))
    with pytest.raises(ValueError, match=r"SemiSparseLinear\(4, 4\): the bias has 5 elements"):
        layer(torch.ones(4))
