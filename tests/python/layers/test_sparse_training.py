"""SparseLinear through new masks, under compilers, and loaded with another pattern."""

import gc
import io
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layer_reference import check_layer
from patterns import FORMATS, KINDS, layer_and_twin, random_mask, spread
from reference import assert_product
from thinly import SparseLinear
from thinly.weights import derived, forms

OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1),
    "foreach": lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
}


def shuffled(mask, kind):
    """Another mask of the same format and count."""
    return mask.roll(16, 0) if kind == "block" else mask.roll(4, 1)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_through_new_masks_follows_a_masked_twin(device, kind, optimizer):
    layer, twin, mask = layer_and_twin(kind, 48, 96, device)
    ours, theirs = (OPTIMIZERS[optimizer](m.parameters()) for m in (layer, twin))
    masks = [shuffled(mask, kind), random_mask(kind, 48, 96), random_mask("crowded", 48, 96), mask]
    for new in masks:
        for _ in range(2):
            x = torch.randn(9, 96, device=device)
            for model, steps in (layer, ours), (twin, theirs):
                steps.zero_grad()
                model(x).square().mean().backward()
                if model is twin:
                    twin.weight.grad *= mask
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                steps.step()
        assert_close(layer.to_dense().weight, twin.weight, atol=2e-5, rtol=1e-4)

        before, old, mask = layer.values, mask, new.to(device)
        average = layer.values.detach() * 2
        gradient = spread(layer.values.grad, old, layer)
        carry = layer.update_mask(new, ours)
        assert torch.equal(spread(layer.values.grad, mask, layer), gradient * mask)
        assert (layer.values is before) == (layer.values.shape == average.shape)
        assert torch.equal(carry(average), layer.values * 2)
        assert torch.equal(layer.mask(), mask)
        for tensor in twin.weight.data, *theirs.state[twin.weight].values():
            if tensor.dim() == 2:
                tensor *= old & mask


def test_a_failed_update_changes_nothing():
    layer, twin, mask = layer_and_twin("bitmask", 16, 32)
    with pytest.raises(ValueError, match="does not hold this layer's values"):
        layer.update_mask(~mask, torch.optim.SGD(twin.parameters(), 0.1))
    with pytest.raises(ValueError, match=r"must be \(16, 32\)"):
        layer.update_mask(mask.t())
    assert torch.equal(layer.to_dense().weight, twin.weight)
    with pytest.raises(ValueError, match="shaped like the old values"):
        layer.update_mask(mask)(torch.zeros(3))


def test_a_new_mask_between_forward_and_backward_is_an_error():
    layer, _, mask = layer_and_twin("bitmask", 16, 32)
    y = layer(torch.randn(3, 32))
    layer.update_mask(shuffled(mask, "bitmask"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_dense_grad_adds_up_the_unmasked_gradient(device, kind):
    layer, _, mask = layer_and_twin(kind, 32, 200, device)
    x, grad = torch.randn(12, 200, device=device), torch.randn(12, 32, device=device)
    early = layer(x[:5])
    with layer.dense_grad() as total:
        early.backward(grad[:5])
        layer(x[5:]).backward(grad[5:])
    assert_close(spread(layer.values.grad, mask, layer), total * mask)
    layer(x).backward(grad)
    assert_product(total, grad.t(), x)
    assert not derived(layer._pattern().first).users.watchers


@pytest.mark.parametrize(
    ("kind", "compiler"), [("csr", "aot_eager"), ("2:4", "aot_eager"), ("block", "inductor")]
)
def test_compiled_equals_fp64_also_after_a_new_mask(device, kind, compiler):
    torch.compiler.reset()
    layer, twin, mask = layer_and_twin(kind, 32, 192, device)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for tokens in 1, 7, 64:
        check_layer(layer, twin.weight, mask, torch.randn(tokens, 192, device=device), compiled)
    new = shuffled(mask, kind)
    layer.update_mask(new)
    x = torch.randn(64, 192, device=device, requires_grad=True)
    check_layer(layer, twin.weight * new, new, x, compiled)
    with layer.dense_grad() as total:
        compiled(x).sum().backward()
    assert_product(total, x.new_ones(32, 64), x)


def test_export(device):
    layer, _, _ = layer_and_twin("bitmask", 32, 64, device)
    x = torch.randn(6, 64, device=device)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_the_constructor_gives_a_layer_to_fill(device):
    layer, twin, mask = layer_and_twin("block", 40, 250, device)
    empty = SparseLinear(250, 40, device="meta").to_empty(device=device)
    empty.load_state_dict(layer.state_dict())
    check_layer(empty, twin.weight, mask, torch.randn(40, 250, device=device))


@pytest.mark.parametrize("kind", FORMATS)
def test_second_derivatives_and_transforms_are_right(kind):
    layer, twin, mask = layer_and_twin(kind, 18, 34, dtype=torch.float64)
    x = torch.randn(3, 34, dtype=torch.float64, requires_grad=True)
    for model in layer, twin:
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_close(spread(layer.values.grad, mask, layer), twin.weight.grad * mask)

    def call(values, x):
        return torch.func.functional_call(layer, {"values": values}, (x,))

    assert torch.autograd.gradgradcheck(call, (layer.values, x), fast_mode=True)
    assert_close(torch.func.jacfwd(layer)(x[0]), twin.weight)
    assert_close(torch.func.vmap(layer)(x), twin(x))
    of_values = torch.func.grad(lambda values: call(values, x).sum())(layer.values)
    assert_close(spread(of_values, mask, layer), x.sum(0) * mask)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_graphs_see_new_values_and_masks(kind):
    layer, _, mask = layer_and_twin(kind, 64, 256, "cuda")
    x, graph, stream = (
        torch.randn(8, 256, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(layer(x).sum(), layer.values)
    with torch.cuda.graph(graph, stream=stream):
        y = layer(x)
        torch.autograd.grad(y.sum(), layer.values)
    layer.update_mask(mask.roll(16, 0))
    layer.values.data += 1
    graph.replay()
    assert_product(y, x, layer.to_dense().weight.t(), layer.bias)


def test_derived_forms_are_built_once_and_die_with_the_layer():
    gc.collect()
    known = len(forms._known)
    layer, twin, mask = layer_and_twin("bitmask", 48, 64)
    check_layer(layer, twin.weight, mask, torch.randn(40, 64))
    built = {number: form._version for number, form in derived(layer.bitmask)._forms.items()}
    layer.bitmask.copy_(layer.bitmask.clone())
    check_layer(layer, twin.weight, mask, torch.randn(40, 64))
    assert built
    assert built == {n: form._version for n, form in derived(layer.bitmask)._forms.items()}
    del layer
    gc.collect()
    assert len(forms._known) == known


def test_memory_limits(device):
    def pattern_bytes(layer):
        tensors = [*layer.buffers(), *derived(layer._pattern().first)._forms.values()]
        return sum(t.nbytes for t in tensors if t.device.type == device.type)

    layer, twin, _ = layer_and_twin("2:4", 256, 512, device, torch.bfloat16)
    for tokens in 1, 100:
        layer(torch.randn(tokens, 512, device=device).bfloat16())
    assert layer.values.nbytes + pattern_bytes(layer) <= 0.57 * twin.weight.nbytes
    layer, twin, _ = layer_and_twin(
        "bitmask", 2048, 2048, device, mask=torch.rand(2048, 2048) < 0.1
    )
    layer(
        torch.randn(1024 if device.type == "cuda" else 70, 2048).to(device).requires_grad_()
    ).sum().backward()
    assert 4 * layer.values.nbytes + pattern_bytes(layer) < 0.2 * 4 * twin.weight.nbytes


@pytest.mark.parametrize(
    ("kind", "saved_kind"), list(itertools.permutations(KINDS[:2] + KINDS[3:5], 2))
)
def test_a_checkpoint_brings_its_own_pattern(device, kind, saved_kind):
    layer, _, _ = layer_and_twin(kind, 40, 250, device)
    saved, _, mask = layer_and_twin(saved_kind, 40, 250)
    saved.values.data.view(-1)[0] = 0
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    x, values = torch.randn(40, 250, device=device), layer.values
    graph_of_the_old_shape = layer(x)
    layer.load_state_dict(torch.load(file, weights_only=True))
    assert layer.values is values
    assert layer.state_dict().keys() == saved.state_dict().keys()
    check_layer(layer, saved.to_dense().weight.to(device), mask.to(device), x)
    layer(x).sum().backward()
    assert values.grad.shape == saved.values.shape
    del graph_of_the_old_shape


@pytest.mark.parametrize(
    ("kind", "key", "damage", "words"),
    [
        ("csr", "column_indices", lambda t: t + 400, "has the column index"),
        ("csr", "row_offsets", lambda t: t[:-1], "row_offsets has 40 elements"),
        ("csr", "row_offsets", lambda t: t.float(), "must be a tensor of torch.int64"),
        ("csr", "values", lambda t: t[1:], "its pattern needs"),
        ("csr", "pattern_shape", lambda t: t * torch.tensor([1, 2, 1, 1]), "weight of shape"),
        ("bitmask", "bitmask", lambda t: t & 1, "the bitmask keeps"),
        ("bitmask", "bitmask", lambda t: t | 128, "past its 250 columns"),
        ("2:4", "bitmask", lambda t: t.index_fill(1, torch.tensor(3), 0x70), "columns from 28"),
        ("block", "pattern_shape", lambda t: t - torch.tensor([0, 0, 16, 0]), "in the checkpoint"),
        ("block", "column_indices", None, "lacks"),
    ],
)
def test_a_damaged_checkpoint_is_refused(kind, key, damage, words):
    layer, twin, _ = layer_and_twin("crowded", 40, 250)
    state = layer_and_twin(kind, 40, 250)[0].state_dict()
    tensor = state.pop(key)
    if damage:
        state[key] = damage(tensor)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)
    assert torch.equal(layer.to_dense().weight, twin.weight)


def test_damaged_indices_never_reach_a_kernel(device):
    layer, _, _ = layer_and_twin("csr", 40, 400, device)
    layer(torch.randn(1, 400, device=device))
    layer.column_indices[-1] = 2**30
    with pytest.raises(ValueError, match="stored pattern is malformed"):
        layer(torch.randn(1, 400, device=device))
