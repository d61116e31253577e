"""Refit, `keep_dense`, and the patterns and inputs that all calibrated methods share."""

import copy
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinly
from test_calibration import Network, backwards, chain, correlated, pruned, skips, twice
from thinly import Refit, SparseGPT, Wanda
from thinly.calibration import fitting

ALL = pytest.mark.parametrize("method", [Wanda, SparseGPT, Refit])


def error_of(model, dense, inputs):
    with torch.no_grad():
        return sum(
            (model.eval()(x.clone()) - dense.eval()(x.clone())).square().sum() for x in inputs
        )


def pruned_copy(dense, rule, inputs, **more):
    model = copy.deepcopy(dense)
    thinly.prune(model, rule, calibration=inputs, **more)
    return model


@pytest.fixture
def untrained(monkeypatch):
    def prune(dense, inputs):
        monkeypatch.setattr(fitting, "_RATE", 0)
        return pruned_copy(dense, Refit("2:4", 1), inputs)

    return prune


@pytest.mark.parametrize("pattern", [0.6, "2:4"])
def test_admm_comes_near_the_best_values_for_its_mask_and_beats_sparsegpt(device, pattern):
    weight, x = torch.randn(16, 64), correlated(500, 64, torch.float32)
    layer = pruned(weight.to(device), Refit(pattern, passes=0), x)
    hessian = (x.double().t() @ x.double()).numpy()
    hessian += 0.08 * np.diag(hessian.diagonal())
    dense, best = weight.double().numpy(), np.zeros(weight.shape)
    for row, kept in enumerate(layer.mask().cpu().numpy()):
        best[row, kept] = np.linalg.solve(hessian[kept][:, kept], (hessian @ dense[row])[kept])

    def loss(w):
        return np.trace((w - dense) @ hessian @ (w - dense).T)

    ours, theirs = (
        each.to_dense().weight.detach().cpu().double().numpy()
        for each in (layer, pruned(weight, SparseGPT(pattern), x))
    )
    assert loss(best) <= loss(ours) < 1.02 * loss(best)
    assert loss(ours) < loss(theirs)


def test_admm_comes_near_the_best_of_all_masks():
    weight, x = torch.randn(200, 8).double(), correlated(500, 8)
    hessian = x.t() @ x
    hessian += 0.08 * hessian.diag().diag()

    def losses(w):
        return ((w - weight) @ hessian * (w - weight)).sum(1)

    def best_with(kept):
        w = torch.zeros_like(weight)
        w[:, kept] = torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ weight.t()).t()
        return losses(w)

    fours = map(list, itertools.combinations(range(8), 4))
    masks = [kept for kept in fours if kept[1] < 4 <= kept[2]]
    best = torch.stack([best_with(kept) for kept in masks]).amin(0).sum()
    ours = losses(pruned(weight, Refit("2:4", passes=0), x).to_dense().weight.detach()).sum()
    assert best <= ours < 1.05 * best


@ALL
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 3), (4, 8), (50, 200)])
def test_any_n_of_m(device, method, n, m):
    mask = pruned(torch.randn(5, 301).to(device), method(f"{n}:{m}"), torch.randn(40, 301)).mask()
    for group in mask.split(m, 1):
        assert group.sum(1).tolist() == [min(n, group.shape[1])] * 5


@pytest.mark.parametrize("wiring", [chain, skips, backwards, twice])
def test_training_the_blocks_wins_more_back(wiring, untrained):
    dense, inputs = Network(wiring, 3).double(), [correlated(30, 8) for _ in range(6)]
    model = pruned_copy(dense, Refit("2:4"), inputs)
    assert error_of(model, dense, inputs) < 0.99 * error_of(untrained(dense, inputs), dense, inputs)


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [(torch.float16, ""), (torch.bfloat16, "inference"), (torch.float32, "autocast")],
)
def test_training_changes_only_kept_weights(device, dtype, mode, untrained):
    dense = Network(depth=2).to(device, dtype)
    inputs = [correlated(30, 8).to(device, dtype) for _ in range(6)]
    model = copy.deepcopy(dense)
    with (
        torch.autocast(device.type, torch.bfloat16, mode == "autocast"),
        torch.inference_mode(mode == "inference"),
    ):
        thinly.prune(model, Refit("2:4"), calibration=inputs)
    assert error_of(model, dense, inputs) < 0.97 * error_of(untrained(dense, inputs), dense, inputs)
    assert all(p.grad is None and p.dtype == dtype for p in model.parameters())
    assert torch.equal(model.blocks[1].up.bias, dense.blocks[1].up.bias)
    assert {layer.format for layer in thinly.report(model).layers} == {"2:4"}


@pytest.mark.parametrize("rate", [100.0, float("inf")])
def test_a_block_that_training_made_worse_keeps_its_values(monkeypatch, rate):
    monkeypatch.setattr(fitting, "_RATE", rate)
    weight, x = torch.randn(8, 16).double(), correlated(50, 16)
    assert torch.equal(*(pruned(weight, Refit(0.5, passes), x).values for passes in (4, 0)))


def test_work_is_linear_in_depth_and_few_outputs_are_held():
    most = []
    for depth in (2, 6):
        model, held, counts = Network(depth=depth), weakref.WeakSet(), []
        calls = dict.fromkeys(model.blocks, 0)
        for block in model.blocks:

            def forward(x, block=block, own=block.forward, note=(calls, held, counts)):
                note[0][block] += 1
                note[1].add(y := own(x))
                note[2].append(len(note[1]))
                return y

            block.forward = forward
        thinly.prune(model, Refit(0.5, 2), calibration=[torch.randn(9, 8)] * 5)
        most.append((max(calls.values()), max(counts)))
    assert most[0] == most[1]


@pytest.mark.parametrize("method", [SparseGPT, Refit])
@pytest.mark.parametrize("pattern", [0.3, 0.8, "2:4"])
def test_zeros_stay_zero(method, pattern):
    weight = torch.randn(12, 32) * (torch.rand(12, 32) < 0.4)
    layer = pruned(weight, method(pattern), correlated(99, 32, torch.float32))
    assert not layer.mask()[weight == 0].any()
    assert pattern != 0.3 or torch.allclose(layer.to_dense().weight, weight, atol=0.05)


@ALL
def test_a_sparsified_layers_hidden_weights_stay_hidden(method):
    model = nn.Sequential(nn.Linear(16, 16))
    thinly.sparsify(model)
    mask = model[0].mask()
    thinly.prune(model, method("2:4"), calibration=[torch.randn(40, 16)])
    assert torch.equal(model[0].mask(), mask)


@ALL
def test_a_source_may_reuse_its_buffer(method):
    dense, inputs = Network(depth=2), [torch.randn(9, 8) for _ in range(3)]
    buffer = torch.empty(9, 8)
    reused = pruned_copy(dense, method(0.5), (buffer.copy_(x) for x in inputs))
    expected = pruned_copy(dense, method(0.5), inputs)
    assert_close(reused.state_dict(), expected.state_dict(), atol=0, rtol=0)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)) for _ in range(2)
        )

    def forward(self, x):
        rows, y = x.flatten(0, -2), torch.zeros_like(x)
        for which, expert in enumerate(self.experts):
            chosen = ((rows[:, 0] > 0) == which).nonzero()[:, 0].flip(0)
            y.view_as(rows)[chosen] = expert(rows[chosen])
        return y


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Experts() for _ in range(2))

    def forward(self, x, attention_mask=None):
        for block in self.blocks:
            x = x + block(x)
        return x


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Routed()

    def forward(self, features):
        if "lengths" in features:
            return self.inner(features["x"], torch.arange(20) < features["lengths"])
        return self.inner(features["x"])


@ALL
@pytest.mark.parametrize("key", ["attention_mask", "lengths"])
def test_padding_counts_neither_inside_a_dict_nor_for_experts(method, key):
    dense, x, lengths = (
        Embedder().double(),
        torch.randn(2, 20, 8).double(),
        torch.tensor([[15], [7]]),
    )
    mask = torch.arange(20) < lengths
    features = {"x": x, key: lengths if key == "lengths" else mask}
    padded = pruned_copy(dense, method(0.5), [(features,)])
    expected = pruned_copy(dense, method(0.5), [({"x": x[mask]},)])
    assert_close(padded.state_dict(), expected.state_dict(), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("rule", "share"), [(thinly.NM(2, 4), 0.25), (Wanda(0.5), 0.2), (Refit("2:4"), 0.6)], ids=str
)
def test_keep_dense_spares_the_layers_where_pruning_hurts_most(device, rule, share):
    class Sum(nn.ModuleList):
        def forward(self, x):
            return sum(size * layer(x) for size, layer in zip((1, 30, 0.1, 6), self, strict=True))

    model = Sum(nn.Linear(16, 16) for _ in range(4)).to(device)
    inputs = [torch.randn(50, 16)]
    report = thinly.prune(model, rule, calibration=inputs, keep_dense=share)
    assert set(report.skipped) == set(["1", "3"][: int(4 * share)])
    assert all("keep_dense" in reason for reason in report.skipped.values())
    assert [layer.sparsity for layer in report.layers] == [0.5] * (4 - len(report.skipped))


def test_methods_mix_and_each_sees_the_layers_before_it_pruned():
    dense, inputs = Network(depth=2).double(), [correlated(30, 8)]
    first = {"stem": thinly.Magnitude(0.8), "blocks.0.*": Wanda("2:4")}
    mixed = pruned_copy(dense, first | {"blocks.1.*": SparseGPT(0.5)}, inputs)
    for glob, rule in itertools.chain(first.items(), [("blocks.1.*", SparseGPT(0.5))]):
        thinly.prune(dense, rule, include=glob, calibration=inputs)
    assert_close(mixed.state_dict(), dense.state_dict(), atol=1e-9, rtol=0)


@ALL
def test_an_offloaded_model_is_pruned_as_a_loaded_one(method):
    accelerate = pytest.importorskip("accelerate")
    dense, inputs = Network(depth=2), [torch.randn(20, 8) for _ in range(2)]
    dense.blocks[1].drop = nn.LayerNorm(12)
    expected = pruned_copy(dense, method("2:4"), inputs, keep_dense=0.2)
    model = accelerate.cpu_offload(dense, torch.device("cpu"))
    thinly.prune(model, method("2:4"), calibration=inputs, keep_dense=0.2)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert error_of(model, expected, inputs) < 1e-10
