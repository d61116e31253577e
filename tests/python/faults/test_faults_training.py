"""Training must not break: each kind of layer among autograd, optimizers, compilers and threads."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinly
from layer_kinds import Subject, every_kind, kinds
from patterns import spare_slots
from recorded import DENSE_PRODUCTS, Calls
from reference import assert_same
from training import OPTIMIZERS, train


def needed_products(needs):
    """One for each trained weight, and one for each layer that passes a gradient on."""
    weights = [name for name in needs if name.endswith(("weight", "values"))]
    last = "down." if "down.weight" in needs else "2."
    earlier = len(weights) > 1 and any(needs[name] for name in needs if not name.startswith(last))
    return sum(needs[name] for name in weights) + needs["x"] * max(len(weights) - 1, 1) + earlier


@every_kind
def test_every_choice_of_gradients_computes_just_those(device, kind):
    subject = Subject(kind, device)
    x, grad = subject.operands()
    subject.check(x, grad)
    # While calls are recorded a small layer's products run one by one, and add in another order.
    with Calls():
        expected = subject.step(x, grad)
    leaves = {"x": x, **dict(subject.layer.named_parameters())}
    for choice in itertools.product([False, True], repeat=len(leaves)):
        needs = dict(zip(leaves, choice, strict=True))
        for name, leaf in leaves.items():
            leaf.requires_grad_(needs[name]).grad = None
        y = subject.layer(x)
        assert torch.equal(y, expected["y"])
        assert y.requires_grad == any(choice)
        with Calls() as calls:
            if y.requires_grad:
                y.backward(grad)
        for name, leaf in leaves.items():
            assert torch.equal(leaf.grad, expected[name]) if needs[name] else leaf.grad is None
        products, sums = calls.products_and_sums()
        biases = sum(needs[name] for name in needs if name.endswith("bias"))
        # A bias's gradient may be a thin product.
        assert needed_products(needs) <= products <= needed_products(needs) + biases - sums, needs


@every_kind
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_train_it_and_leave_pruned_weights_at_zero(device, kind, optimizer):
    subject = Subject(kind, device, torch.float32)
    model, (x, grad) = subject.model, subject.operands(dtype=torch.float16)
    losses = train(model, optimizer(model.parameters()), x, -model(x).detach(), 20, torch.float16)
    assert losses[-1] < 0.6 * losses[0]
    subject.check(x, grad, autocast=torch.float16)
    if kind.pattern and kind.masks == "weight":
        assert not subject.layer.to_dense().weight[~subject.mask].any()
        assert not subject.layer.values[spare_slots(subject.mask, subject.layer)].any()


@every_kind
def test_an_overflow_makes_the_scaler_skip_the_step(device, kind):
    subject = Subject(kind, device, torch.float32)
    model, (x, target) = subject.model, subject.operands()
    before = copy.deepcopy(model.state_dict())
    train(model, OPTIMIZERS["sgd"](model.parameters()), x, target, 1, torch.float16, scale=1e12)
    assert_same(model.state_dict(), before)


@every_kind
@pytest.mark.parametrize("shape", [(5, 4), (48, 128)], ids=str)
def test_autocast_with_backward_outside_it(device, kind, shape):
    subject = Subject(kind, device, torch.float32, shape)
    found = subject.check(*subject.operands(dtype=torch.bfloat16), autocast=torch.bfloat16)
    assert found.pop("y").dtype is torch.bfloat16
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}


@every_kind
def test_backward_inside_autocast_keeps_the_forward_dtype(device, kind):
    subject = Subject(kind, device, torch.float32)
    x, grad = subject.operands()
    expected = subject.step(x, grad)
    y = subject.layer(x.requires_grad_())
    with torch.autocast(device.type, torch.bfloat16):
        y.backward(grad)
    for name, leaf in ("x", x), *subject.layer.named_parameters():
        assert_same(leaf.grad, expected[name])


@every_kind
def test_compiled_equals_eager(device, kind):
    torch.compiler.reset()
    subject = Subject(kind, device, shape=(32, 64))
    compiled = torch.compile(subject.model, fullgraph=True, backend="aot_eager")
    for tokens in 1, 7, 64:
        x, grad = subject.operands(tokens)
        found = subject.check(x, grad, call=compiled)
        # Only in eager mode does a GPU sum a fixed pattern's bias gradient by its own kernels.
        exact = not (kind.pattern and device.type == "cuda")
        tolerance = 0 if exact else 2e-3
        torch.testing.assert_close(found, subject.step(x, grad), rtol=tolerance, atol=tolerance)


@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, kind, reentrant):
    subject = Subject(kind, device)
    x, grad = subject.operands()
    expected = subject.step(x, grad)
    checkpoint(subject.layer, x.requires_grad_(), use_reentrant=reentrant).backward(grad)
    for name, leaf in ("x", x), *subject.layer.named_parameters():
        assert_same(leaf.grad, expected[name])


@every_kind
def test_a_retained_graph_and_an_output_changed_in_place(device, kind):
    subject = Subject(kind, device)
    x, grad = subject.operands(2, 48)
    expected = subject.step(x, 2 * grad)["x"].view(x.shape)
    y = subject.layer(x.requires_grad_()).mul_(2)
    for retain in True, False:
        assert_same(torch.autograd.grad(y, x, grad, retain_graph=retain)[0], expected)


@kinds(lambda kind: kind.recipe)
def test_packing_again_as_under_fsdp_gives_the_same_gradients(device, kind):
    subject = Subject(kind, device)
    x, grad = subject.operands()
    expected = subject.step(x, grad)
    for module in subject.model.modules():
        module._is_fsdp_managed_module = True
    assert_same(subject.step(x, grad), expected)


@every_kind
def test_two_threads_on_their_own_streams(device, kind):
    subject = Subject(kind, device, tokens=300)
    operands = [[operand.clone() for operand in subject.operands()] for _ in range(2)]
    expected = [subject.check(*pair) for pair in operands]
    # The threads share a pattern of which nothing has been derived yet.
    first = copy.deepcopy(subject.model)
    second = copy.deepcopy(first, {id(buffer): buffer for buffer in first.buffers()})
    if device.type == "cuda":
        torch.cuda.synchronize()

    def work(model, pair):
        if device.type == "cpu":
            return [subject.step(*pair, model) for _ in range(5)]
        with torch.cuda.stream(torch.cuda.Stream()):
            found = []
            for _ in range(5):
                # A kernel on any other stream would read the operands before they are there.
                late = [torch.zeros_like(operand) for operand in pair]
                torch.cuda._sleep(10_000_000)
                found.append(subject.step(*map(torch.Tensor.copy_, late, pair), model))
            torch.cuda.current_stream().synchronize()
        return found

    with ThreadPoolExecutor(2) as pool:
        for runs, wanted in zip(pool.map(work, (first, second), operands), expected, strict=True):
            assert_same(runs, [wanted] * 5)


@pytest.mark.gpu
@every_kind
def test_a_cuda_graph_follows_the_weights(kind):
    subject = Subject(kind, "cuda", tokens=300)
    (x, grad), graph, stream = subject.operands(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        subject.step(x, grad)
    with torch.cuda.graph(graph, stream=stream):
        captured = subject.step(x, grad)
    for _ in range(2):
        x.normal_()
        for parameter in subject.model.parameters():
            parameter.data.normal_(std=0.1)
        graph.replay()
        assert_same(captured, subject.step(x, grad))


@kinds(lambda kind: not (kind.mlp or kind.conv1d))
@pytest.mark.parametrize("place", ["linear1", "self_attn.out_proj"])
def test_a_layer_put_where_torch_reads_its_weight_is_never_unmasked_in_silence(device, kind, place):
    subject = Subject(kind, device, torch.float32, (32, 32))
    block = nn.TransformerEncoderLayer(32, 2, 32, 0, batch_first=True, device=device)
    block.set_submodule(place, subject.layer)
    x = subject.operands(2, 48)[0]
    if kind.masks != "weight" and place != "linear1":
        with pytest.raises(ValueError, match="bypass the mask"):
            block(x)
        return
    # A hook keeps the block off its fast path, on which it reads the weights.
    with torch.no_grad(), block.eval().norm1.register_forward_hook(lambda *_: None):
        expected = block(x)
    with torch.no_grad():
        torch.testing.assert_close(block(x), expected)
        if place != "linear1":
            block.set_submodule(place, subject.layer.to_dense())
            torch.testing.assert_close(block(x), expected)


@every_kind
def test_the_report_gives_a_reason_for_what_runs_dense(device, dtype, kind):
    subject = Subject(kind, device, dtype, tokens=512)
    records = thinly.report(subject.model).layers
    with Calls() as calls:
        subject.layer(subject.operands()[0])
    if DENSE_PRODUCTS.intersection(calls.names):
        assert records[0].kernel == "expand"
    for record in records:
        assert record.reason or (record.kernel != "expand" and record.fused == bool(kind.mlp))
    if kind.recipe and (device.type == "cpu" or dtype.itemsize == 2):
        assert all(record.kernel != "expand" for record in records)
