"""Each expert is calibrated as a linear layer would be on the tokens routed to it."""

import copy
import weakref

import pytest
import torch
from torch import nn

import thinly

hf = pytest.importorskip("transformers")

from expert_models import (  # noqa: E402
    COUNT,
    EXPERTS,
    INNER,
    KEYS,
    close,
    experts,
    ids,
    masks_of,
    moe,
    routed,
)

METHODS = [thinly.Wanda("2:4"), thinly.SparseGPT("2:4"), thinly.Refit("2:4", passes=0)]


def matrix(module, key, expert):
    stored = getattr(module, key)[expert].detach()
    return stored.t() if module.is_transposed else stored


def alone(weight, method, tokens):
    """What `method` makes of a linear layer with this weight and these inputs."""
    model = nn.Sequential(nn.Linear(*weight.shape[::-1], bias=False))
    model[0].weight = nn.Parameter(weight.clone())
    thinly.prune(model, method, calibration=[tokens])
    return model[0].to_dense().weight


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_an_expert_sees_its_own_tokens(family, method):
    dense, (x, indices, shares) = (
        experts(family).double(),
        routed(150, dtype=torch.float64, count=3),
    )
    x *= torch.rand(COUNT, x.shape[1])[indices[:, 0]]
    indices[:5, 0], indices[5:9, 1] = 3, COUNT - 1
    dense.config._experts_implementation = "eager"
    batches = list(zip(x.chunk(2), indices.chunk(2), shares.chunk(2), strict=True))
    report = thinly.prune(module := copy.deepcopy(dense), method, calibration=batches)
    assert all("were pruned by magnitude: 1 of 4" in layer.reason for layer in report.layers)

    for expert in range(COUNT):
        tokens = x[(indices == expert).any(1)]
        hidden = tokens @ matrix(dense, KEYS[0], expert).t()
        hidden += dense.gate_up_proj_bias[expert].detach() if dense.has_bias else 0
        for key, inputs in zip(KEYS, (tokens, dense._apply_gate(hidden)), strict=True):
            weight = matrix(dense, key, expert)
            expected = alone(weight, method if expert < 3 else thinly.NM(2, 4), inputs)
            close(getattr(module, key).to_dense()[expert], expected, 1e-9)


@pytest.mark.parametrize("method", [METHODS[0], thinly.Refit("2:4", passes=1)], ids=repr)
def test_padding_does_not_count(method):
    dense, x = moe("Qwen3Moe", experts_implementation="eager").double(), ids(shape=(8, 32))
    real, found = (torch.arange(32) < 16).repeat(8, 1), []
    for pad in (0, 2):
        sample = {"input_ids": x.masked_fill(~real, pad), "attention_mask": real.long()}
        report = thinly.prune(model := copy.deepcopy(dense), method, calibration=[sample])
        assert not any("4 of 4" in (layer.reason or "") for layer in report.layers)
        found.append(model.get_submodule(EXPERTS))
    for key in KEYS:
        close(*(getattr(each, key).to_dense() for each in found), 1e-6)


def test_refit_trains_the_experts(device):
    dense = moe("GptOss", device, num_hidden_layers=2)
    data, errors = [ids(device, (2, 32)) for _ in range(8)], []
    for method in (thinly.NM(2, 4), thinly.Refit("2:4", passes=0), thinly.Refit("2:4", passes=2)):
        model = copy.deepcopy(dense)
        thinly.prune(model, method, include="*.experts", calibration=data)
        with torch.no_grad():
            errors.append(sum(float((model(x).logits - dense(x).logits).norm()) for x in data))
    assert errors[0] > errors[1] > errors[2]


def test_keep_dense_may_spare_a_matrix_of_experts():
    model = moe("Mixtral")
    options = {"include": "*.experts", "calibration": [ids(shape=(4, 32))], "keep_dense": 0.4}
    report = thinly.prune(model, METHODS[0], **options)
    assert "keep_dense spared it" in report.skipped[f"{EXPERTS}.down_proj"]
    assert list(masks_of(model)) == [f"{EXPERTS}.gate_up_proj"]


def test_one_statistic_is_held_at_a_time_among_128_experts():
    held, most = weakref.WeakSet(), []

    class Watched(thinly.Wanda):
        def _observe(self, total, tokens):
            total = super()._observe(total, tokens)
            total.mark = getattr(total, "mark", nn.Module())
            held.add(total.mark)
            most.append(len(held))
            return total

    module = experts("Mixtral", num_local_experts=128)
    thinly.prune(module, Watched("2:4"), calibration=[routed(4096, count=128)])
    assert (len(most), max(most)) == (256, 1)
    assert module.down_proj.values.shape == (128 * 32, INNER // 2)
