"""Recipe(operand="activations") and "none"."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinly
from recipe_reference import ACTIVATIONS, relative_error, token_mask
from reference import Gated, assert_same, mlp
from thinly import Recipe
from training import results

EXACT = Recipe(operand="activations")
FASTEST = Recipe(weight_grad="mvue", fp8=True, operand="activations")


class Plain(nn.Module):
    def __init__(self, in_features, hidden, out_features, activation):
        super().__init__()
        self.up, self.down = nn.Linear(in_features, hidden), nn.Linear(hidden, out_features)
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


def twin_of(model):
    """In fp64, from torch's own operations."""
    twin = copy.deepcopy(model).double()
    twin.down.register_forward_pre_hook(lambda _, hidden: hidden[0] * token_mask(hidden[0]))
    return twin


def converted(model, recipe):
    thinly.sparsify(model, recipe)
    return model


def seeded(call, *arguments):
    torch.manual_seed(5)
    return call(*arguments)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("build", [Plain, Gated])
@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
def test_it_equals_a_dense_mlp_that_keeps_two_of_four(device, activation, build, hooked):
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    model = build(24, 150, 10, activation).to(device, dtype)
    twin, x = twin_of(model), 3 * torch.randn(2, 35, 24).to(device, dtype)
    report = thinly.sparsify(model, EXACT)
    assert all(layer.fused and layer.format == "2:4" for layer in report.layers)
    if hooked:
        model.up.register_forward_hook(lambda *_: None)
    for ours, exact in zip(results(model, x), results(twin, x.double()), strict=True):
        allowed = 200 * torch.finfo(dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=allowed)


@pytest.mark.parametrize("shape", [(0, 8), (1, 3), (67, 130), (700, 3208)], ids=str)
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_each_kept_element_and_its_gradient(backend, dtype, shape, gated):
    """Identities around ReLU show the passes' own results, and small integers make many ties."""
    # A GPU's blocks take several turns only in a large matrix.
    hidden = shape[1] if backend.type == "cuda" else min(shape[1], 136)
    shape = shape[0], hidden
    model = (Gated if gated else Plain)(hidden, hidden, hidden, torch.relu).to(backend, dtype)
    for layer in model.children():
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    x, grad = (torch.randint(-3, 5, shape).to(backend, dtype) for _ in range(2))
    found = []
    for each in (twin_of(model), converted(model, EXACT)):
        leaf = x.to(each.up.weight.dtype).requires_grad_()
        y = each(leaf)
        found.append([y, *torch.autograd.grad(y, leaf, grad.to(y))])
    assert_same([t.double() for t in found[1]], found[0])


@pytest.mark.parametrize("build", [Plain, Gated])
@pytest.mark.parametrize("fp8", [False, True])
def test_sampled_weight_gradients_average_to_the_exact_ones(device, build, fp8):
    model = build(32, 136, 16, ACTIVATIONS["silu"]).to(device, torch.bfloat16)
    twin, x = twin_of(model), torch.randn(200, 32).to(device, torch.bfloat16)
    exact = results(converted(model, Recipe(fp8=fp8, operand="activations")), x)
    # Rounding decides some near ties otherwise.
    for ours, theirs in zip(exact, results(twin, x.double()), strict=True):
        assert relative_error(ours, theirs) < (0.2 if fp8 else 0.07)
    converted(model, Recipe(weight_grad="mvue", fp8=fp8, operand="activations"))
    names = ["y", "x", *dict(model.named_parameters())]
    draws = zip(*(results(model, x) for _ in range(64)), strict=True)
    for name, each, expected in zip(names, draws, exact, strict=True):
        mean = torch.stack(each).float().mean(0)
        if name.endswith("weight"):
            one = relative_error(each[0], expected.double())
            assert relative_error(mean, expected.double()) < min(one / 6 + 0.035 * fp8, 0.09)
        else:
            assert relative_error(mean, expected.double()) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_devices_sample_a_packed_matrix_alike(dtype, fp8, monkeypatch):
    if fp8 and thinly._two_four.fp8_obstacle(torch.device("cuda"), dtype):
        pytest.skip("FP8 has no kernel here")
    model = Gated(144, 144, 144, torch.relu).to(dtype)
    for layer in model.children():
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    converted(model, Recipe(weight_grad="mvue", fp8=fp8, operand="activations"))
    x, grad = (torch.randint(-2, 3, (300, 144)).to(dtype) for _ in range(2))
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor([7], device=device))
    found = [
        torch.autograd.grad(m(x.to(device)), list(m.parameters()), grad.to(device))
        for m, device in ((model, "cpu"), (copy.deepcopy(model).cuda(), "cuda"))
    ]
    for on_cpu, on_gpu in zip(*found, strict=True):
        assert relative_error(on_gpu.cpu(), on_cpu.double()) < 0.02


def test_no_token_affects_another(device):
    model = converted(Gated(16, 40, 8), EXACT).to(device, torch.bfloat16)
    x = torch.randn(8, 16).to(device, torch.bfloat16)
    before = model(x)
    x[0], x[5] = 100 * x[0], torch.nan
    assert torch.equal(model(x)[[1, 2, 3, 4, 6, 7]], before[[1, 2, 3, 4, 6, 7]])
    assert model(x)[5].isnan().all()


def test_it_keeps_less_for_backward_than_the_dense_mlp():
    model = Gated(16, 512, 16).bfloat16()

    def saved_bytes():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(torch.randn(512, 16).bfloat16())
        return sum(tensor.nbytes for tensor in saved)

    dense = saved_bytes()
    converted(model, FASTEST)
    assert saved_bytes() < 0.45 * dense


def test_a_layer_outside_an_mlp_is_dense():
    model = mlp(16, 40, 16).extend([nn.Tanh(), nn.Linear(16, 4)])
    x, plain = torch.randn(7, 16), copy.deepcopy(model[4])
    record = thinly.sparsify(model, EXACT).layers[-1]
    assert (record.format, record.sparsity, record.kernel) == ("dense", 0, "dense")
    assert_same(results(model[4], x), results(plain, x))
    assert model[4].mask().all()


def test_densify_refuses_to_change_the_outputs():
    model, x = mlp(), torch.randn(7, 16)
    dense = model(x)
    converted(model, EXACT)
    sparse = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), sparse)
    with pytest.raises(ValueError, match="pass masked=False"):
        thinly.densify(model)
    assert torch.equal(model(x), sparse)
    assert "outputs change" in thinly.densify(model, masked=False).layers[-1].reason
    assert torch.equal(model(x), dense)
    thinly.densify(converted(model, Recipe(fp8=True, operand="none")))
    assert torch.equal(model(x), dense)


def test_recipes_switch_in_the_middle_of_a_run(device):
    model, x = Gated(16, 48, 16).to(device), torch.randn(64, 16, device=device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    scaler = torch.amp.GradScaler(device.type)
    thinly.masked_decay(model, optimizer)
    for operand in ("none", "weights", "activations", "none"):
        recipe = Recipe(weight_grad="mvue", fp8=True, operand=operand)
        fresh = copy.deepcopy(model)
        thinly.densify(fresh, masked=False) if losses else None
        for each in (model, fresh):
            thinly.sparsify(each, recipe, fuse=True)
        assert torch.equal(model(x), fresh(x))
        for _ in range(10):
            with torch.autocast(device.type, torch.float16):
                loss = (model(x) - x.tanh()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[3] < losses[2] < 0.7 * losses[0]


def test_compiled_and_checkpointed_steps_follow_a_switch_of_recipe(device):
    model = converted(Gated(16, 48, 16, torch.relu), FASTEST).to(device, torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for recipe in FASTEST, Recipe(fp8=True, operand="none"):
        converted(model, recipe)
        for tokens in (70, 130):
            x = torch.randn(tokens, 16).to(device, torch.bfloat16)
            expected = seeded(results, model, x)
            for call in compiled, lambda x: checkpoint(model, x, use_reentrant=False):
                assert_same(seeded(results, model, x, call), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [FASTEST, Recipe(fp8=True, operand="none")], ids=str)
def test_a_cuda_graph_draws_anew_and_follows_the_weights(recipe):
    model = converted(Gated(128, 320, 48), recipe).to("cuda", torch.bfloat16)
    x = torch.randn(300, 128).to("cuda", torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results(model, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = results(model, x)
    for seed in range(2):
        model.up.weight.data.normal_(std=0.1 + seed)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_same(captured, results(model, x))


def test_an_algorithm_for_tiles_is_refused():
    with pytest.raises(ValueError, match="leave that at its default"):
        Recipe("signed", operand="activations")
    layer = thinly.SemiSparseActivationLinear(8, 8, recipe=Recipe(operand="none"))
    with pytest.raises(ValueError, match="always prunes its input"):
        layer(torch.ones(8))
