"""SemiSparseLinear among the rest of torch: optimizers, compilers, graphs and threads."""

import copy
import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import thinly
from reference import make_masked_twin, mlp

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.3, momentum=0.9, weight_decay=1e-3),
    "foreach": lambda p: torch.optim.AdamW(p, lr=0.02, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, lr=0.02, fused=True),
}


def sparse_mlp(device, dtype=torch.float32, **sizes):
    model = mlp(**sizes).to(device, dtype)
    thinly.sparsify(model)
    return model


def results(model, x, call=None):
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    return y.detach(), *torch.autograd.grad(y, (x, *model.parameters()), y.detach())


def train(model, optimizer, x, target, steps, autocast=None):
    scaler = torch.amp.GradScaler(x.device.type, 1024.0, enabled=autocast is torch.float16)
    losses = []
    for _ in range(steps):
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            loss = F.mse_loss(model(x).to(target.dtype), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def problem(device):
    x = torch.randn(64, 16, device=device)
    return x, (x @ torch.randn(16, 10, device=device) / 4).tanh()


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_trains_like_a_masked_dense_twin(device, optimizer):
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    model = mlp().to(device, dtype)
    twin = make_masked_twin(copy.deepcopy(model).double())
    existing = optimizer(model.parameters())
    thinly.sparsify(model)
    first_mask, (x, target) = model[0].mask(), problem(device)

    losses = train(model, existing, x.to(dtype), target.to(dtype), 30)
    expected = train(twin, optimizer(twin.parameters()), x.double(), target.double(), 30)
    assert losses[-1] < 0.5 * losses[0]
    assert not torch.equal(model[0].mask(), first_mask)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(model[0].weight.double(), twin[0].weight, rtol=0, atol=1e-4)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_it_trains_like_its_twin_in_mixed_precision(device, low):
    model = mlp().to(device)
    twin = make_masked_twin(copy.deepcopy(model))
    thinly.sparsify(model)
    x, target = problem(device)
    losses, expected = (
        train(m, OPTIMIZERS["sgd"](m.parameters()), x, target, 30, low) for m in (model, twin)
    )
    assert losses[-1] < 0.5 * losses[0]
    torch.testing.assert_close(losses[:3], expected[:3], rtol=0.01, atol=0)
    # Rounding flips a few near ties in the masks, after which the runs only stay alike.
    torch.testing.assert_close(losses.mean(), expected.mean(), rtol=0.05, atol=0)


def test_an_overflow_makes_the_scaler_skip_the_step(device):
    model = sparse_mlp(device)
    before = model[0].weight.clone()
    optimizer, scaler = (
        OPTIMIZERS["sgd"](model.parameters()),
        torch.amp.GradScaler(device.type, 1e9),
    )
    with torch.autocast(device.type, torch.float16):
        loss = model(problem(device)[0]).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model[0].weight, before)
    assert scaler.get_scale() < 1e9


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model = sparse_mlp(device, torch.bfloat16)
    x = torch.randn(7, 16).to(device, torch.bfloat16).requires_grad_()
    _, *expected = results(model, x)
    y = checkpoint(model, x, use_reentrant=reentrant)
    y.backward(y.detach())
    actual = [leaf.grad for leaf in (x, *model.parameters())]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
def test_compiled_equals_eager(device, autocast):
    torch.compiler.reset()
    layer = thinly.SemiSparseLinear(64, 32, device=device)
    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (1, 7, 64):
        x = torch.randn(tokens, 64, device=device)
        run = torch.autocast(device.type, torch.bfloat16, enabled=autocast)
        actual, expected = results(layer, x, run(compiled)), results(layer, x, run(layer))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_exported_model_still_trains(device):
    model, x = sparse_mlp(device), torch.randn(7, 16, device=device)
    exported = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(results(exported, x), results(model, x), rtol=0, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_traceable_operator_keeps_torchs_rules(device, dtype, transposed):
    x, w, b = (torch.randn(shape).to(device, dtype) for shape in ((2, 5, 36), (10, 36), (10,)))
    w = w.t().contiguous().t() if transposed else w
    arguments = (x.requires_grad_(), w.requires_grad_(), b.requires_grad_(), 0, True)
    torch.library.opcheck(torch.ops.thinly.semi_sparse_linear, arguments)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_weights():
    model = sparse_mlp("cuda", torch.bfloat16, width=128, hidden=256, out=100)
    x = torch.randn(700, 128, device="cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results(model, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = results(model, x)
    for _ in range(2):
        x.normal_()
        model[0].weight.data.normal_(std=0.1)
        graph.replay()
        torch.testing.assert_close(captured, results(model, x), rtol=0, atol=0)


def test_two_threads_on_their_own_streams(device):
    models = [sparse_mlp(device, torch.bfloat16, width=128, hidden=256, out=64) for _ in range(2)]
    xs = [torch.randn(600, 128).to(device, torch.bfloat16) for _ in range(2)]
    expected = list(map(results, models, xs))
    if device.type == "cuda":
        torch.cuda.synchronize()

    def work(model, x):
        if device.type == "cpu":
            return [results(model, x) for _ in range(10)]
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would read the input before it is there.
            late = torch.zeros_like(x)
            torch.cuda._sleep(20_000_000)
            found = [results(model, late.copy_(x)) for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return found

    with ThreadPoolExecutor(2) as pool:
        for runs, wanted in zip(pool.map(work, models, xs), expected, strict=True):
            torch.testing.assert_close(runs, [wanted] * 10, rtol=0, atol=0)


def test_memory_is_flat_over_a_thousand_steps(device):
    layer = thinly.SemiSparseLinear(256, 256, device=device)
    x = torch.randn(64, 256, device=device, requires_grad=True)

    def memory_after(steps):
        for _ in range(steps):
            with torch.autocast(device.type, enabled=device.type == "cuda"):
                layer(x).sum().backward()
        gc.collect()
        if device.type == "cuda":
            return torch.cuda.memory_allocated()
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * resource.getpagesize()

    before = memory_after(100)
    # Leaking the smallest tensor of a step, the bitmask, would add 8 MB.
    assert memory_after(1000) - before <= (0 if device.type == "cuda" else 4e6)
