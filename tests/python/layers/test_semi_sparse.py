"""What one call of SemiSparseLinear computes, keeps and refuses."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from cases import Case
from layer_reference import check
from recorded import Calls
from reference import MaskedLinear, assert_product, tile_mask
from thinly import Recipe, SemiSparseLinear
from two_four_kernels import check_column_sums


@pytest.mark.parametrize("shape", [(5000, 456), (513, 4100), (70_000, 72), (900, 1001)], ids=str)
def test_the_bias_gradient_over_many_tokens(backend, dtype, shape):
    check_column_sums(Case(*shape, 1, str(dtype).removeprefix("torch.")), backend)


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        y = SemiSparseLinear(100, 36).double()(torch.randn(70, 100).double())
    assert y.dtype is torch.float64


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_autocast_from_one_narrow_dtype_to_the_other(backend, dtypes):
    layer, low = SemiSparseLinear(136, 200, device=backend, dtype=dtypes[0]), dtypes[1]
    x = torch.randn(600, 136, device=backend)
    with torch.autocast(backend.type, low):
        y = layer(x)
    assert_product(y, x.to(low), (layer.weight * tile_mask(layer.weight)).to(low).t(), layer.bias)


def test_a_step_makes_one_operator_call_for_each_direction(device):
    layer = SemiSparseLinear(36, 10, device=device, dtype=torch.bfloat16)
    x, grad = (torch.randn(7, n).to(device, torch.bfloat16) for n in (36, 10))
    with Calls() as calls:
        layer(input=x).backward(grad)
    names = [name for name in calls.names if hasattr(torch.ops.thinly, name)]
    assert names == ["semi_sparse_forward", "semi_sparse_backward"]
    assert calls.results[0][1] is None, "the transpose was packed in vain"


@pytest.mark.parametrize("frozen", [None, "weight", "bias"])
def test_an_eager_step_equals_a_traced_one_and_its_backward_can_be_traced(device, frozen):
    layer = SemiSparseLinear(36, 10, device=device, dtype=torch.bfloat16)
    if frozen:
        getattr(layer, frozen).requires_grad_(False)
    x, grad = (torch.randn(2, 7, n).to(device, torch.bfloat16) for n in (36, 10))
    leaves = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
    with Calls():
        y = layer(x)
    traced = y, *torch.autograd.grad(y, leaves, grad)
    y = layer(x)
    with Calls() as calls:
        eager = y, *torch.autograd.grad(y, leaves, grad)
    assert all(torch.equal(a, b) for a, b in zip(eager, traced, strict=True))
    arguments = calls.arguments[calls.names.index("plain_layer_backward")]
    operator = torch.ops.thinly.plain_layer_backward
    torch.library.opcheck(operator, arguments, test_utils=["test_schema", "test_faketensor"])


def test_autocast_ranks_in_the_weights_own_dtype(backend):
    layer = SemiSparseLinear(64, 64, bias=False, device=backend)
    layer.weight.data = 1 + 1e-4 * torch.rand(64, 64, device=backend)
    with torch.autocast(backend.type, torch.bfloat16):
        y = layer(torch.eye(64, device=backend))
    assert torch.equal(y.t() != 0, tile_mask(layer.weight))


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
    check(layer, x, torch.randn(8, 100).to(x))


def twins():
    layer = SemiSparseLinear(9, 6, dtype=torch.float64)
    twin = MaskedLinear(9, 6, dtype=torch.float64)
    twin.load_state_dict(dict(layer.named_parameters()))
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
