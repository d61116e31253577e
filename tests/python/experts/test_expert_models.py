"""Converted mixtures of experts beside their masked dense twins."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import thinly
from reference import tile_mask

hf = pytest.importorskip("transformers")

from expert_models import (  # noqa: E402
    COUNT,
    EXPERTS,
    FAMILIES,
    INNER,
    KEYS,
    WIDTH,
    close,
    experts,
    ids,
    laid_out_as,
    masks_of,
    moe,
    routed,
    twin_of,
)

TWO_FOUR = thinly.NM(2, 4)
CONVERSIONS = {"prune": lambda model, **how: thinly.prune(model, TWO_FOUR, **how)}
CONVERSIONS["sparsify"] = thinly.sparsify
BOTH = pytest.mark.parametrize("how", CONVERSIONS)
LAYOUTS = pytest.mark.parametrize("family", ["Mixtral", "GptOss"])


def tolerance(device):
    """A GPU multiplies fp32 2:4 matrices in TF32."""
    return 1e-4 if device.type == "cpu" else 5e-3


def check_gradients(model, twin, masks, within):
    for name, expected in twin.named_parameters():
        layer = dict(model.named_modules()).get(name.removesuffix(".weight"))
        if isinstance(layer, thinly.SparseLinear):
            dense = torch.zeros(masks[name].shape).masked_scatter(
                masks[name], layer.values.grad.cpu()
            )
            kept = expected.grad * laid_out_as(masks[name], twin, name)
            close(laid_out_as(dense, twin, name), kept, within)
        else:
            close(model.get_parameter(name).grad, expected.grad, within)


@BOTH
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_its_masked_twin(family, how, device, tmp_path):
    dense, x = moe(family, device), ids(device)
    report = CONVERSIONS[how](model := copy.deepcopy(dense))
    records = {layer.name: layer for layer in report.layers}
    assert [(records[f"{EXPERTS}.{key}"].format) for key in KEYS] == ["2:4", "2:4"]
    assert "expand" not in {records[f"{EXPERTS}.{key}"].kernel for key in KEYS}
    assert 0.9 < report.coverage < 1
    assert {name.rpartition(".")[2] for name in report.skipped} <= {"gate", "router", "lm_head"}

    masks, rule = masks_of(model), TWO_FOUR if how == "prune" else tile_mask
    for key in KEYS:
        stored = dense.get_parameter(f"{EXPERTS}.{key}").detach().cpu()
        expected = [rule(matrix) for matrix in (stored.mT if family == "GptOss" else stored)]
        assert torch.equal(masks[f"{EXPERTS}.{key}"], torch.cat(expected))

    twin = twin_of(dense, masks)
    ours, theirs = model(x, labels=x), twin(x.cpu(), labels=x.cpu())
    close(ours.logits, theirs.logits, tolerance(device))
    ours.loss.backward()
    theirs.loss.backward()
    check_gradients(model, twin, masks, 3 * tolerance(device))

    thinly.save_pretrained(model, tmp_path)
    loaded = thinly.from_pretrained(tmp_path, device=device)
    assert thinly.report(loaded) == thinly.report(model)
    with torch.no_grad():
        close(loaded(x).logits, theirs.logits, tolerance(device))
        thinly.densify(model)
        assert [type(m) for m in model.modules()] == [type(m) for m in dense.modules()]
        assert list(model.state_dict()) == list(dense.state_dict())
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert torch.equal(ours.cpu().double(), theirs)


def in_fp8(matrix):
    scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (matrix / scales).float().to(torch.float8_e4m3fn).double() * scales


@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_experts_round_each_row_and_each_token(family, device, monkeypatch):
    monkeypatch.setattr("thinly.layers.quantized._PART_VALUES", 1000)
    dense = experts(family, device)
    thinly.prune(module := copy.deepcopy(dense), TWO_FOUR)
    twin, (x, indices, shares) = twin_of(dense, masks_of(module)), routed(device=device)
    report = thinly.quantize(module, "fp8")
    assert [layer.name for layer in report.layers] == list(KEYS)
    assert module.down_proj.values.dtype is torch.float8_e4m3fn

    def product(key, expert, token):
        weight = getattr(twin, key)[expert]
        y = in_fp8(weight.t() if twin.is_transposed else weight) @ in_fp8(token)
        return y + getattr(twin, f"{key}_bias")[expert] if twin.has_bias else y

    expected = [
        sum(
            share * product(KEYS[1], expert, twin._apply_gate(product(KEYS[0], expert, token)))
            for expert, share in zip(chosen.tolist(), weights.tolist(), strict=True)
        )
        for token, chosen, weights in zip(x.cpu().double(), indices, shares, strict=True)
    ]
    # A hidden value on the edge may round the other way.
    close(module(x, indices, shares), torch.stack(expected), 0.02)
    thinly.densify(module)
    rounded = in_fp8(twin.down_proj.mT).mT if twin.is_transposed else in_fp8(twin.down_proj)
    close(module.down_proj, rounded, 1e-6)


@BOTH
@LAYOUTS
def test_an_index_out_of_range_adds_nothing_and_gets_no_gradient(family, how, device):
    dense = experts(family, device)
    CONVERSIONS[how](module := copy.deepcopy(dense))
    masks, (x, indices, shares) = masks_of(module), routed(device=device)
    outside = torch.rand(indices.shape, device=device) < 0.4
    outside[0] = True
    wrong = torch.tensor([COUNT, -1, 2**40], device=device)[torch.randint(3, indices.shape)]
    twin, grad = twin_of(dense, masks), torch.randn(x.shape)
    inputs = [each.cpu().double().requires_grad_() for each in (x, shares)]
    expected = twin(inputs[0], indices.cpu(), inputs[1] * ~outside.cpu())
    expected.backward(grad.double())

    call = x.requires_grad_(), torch.where(outside, wrong, indices), shares.requires_grad_()
    module(*call).backward(grad.to(device))
    with torch.no_grad():
        close(y := module(*call), expected, tolerance(device))
    assert not y[0].any()
    assert not x.grad[0].any()
    assert not shares.grad[outside].any()
    for ours, theirs in zip((x, shares), inputs, strict=True):
        close(ours.grad, theirs.grad, tolerance(device))
    check_gradients(module, twin, masks, tolerance(device))


@BOTH
@LAYOUTS
@pytest.mark.parametrize("key", KEYS)
def test_one_matrix_may_stay_dense(family, how, key, device):
    dense, call = experts(family, device), routed(device=device)
    report = CONVERSIONS[how](module := copy.deepcopy(dense), exclude=key)
    assert [layer.name for layer in report.layers] == [other for other in KEYS if other != key]
    twin = twin_of(dense, masks := masks_of(module))
    expected = twin(call[0].cpu().double(), call[1].cpu(), call[2].cpu().double())
    close(y := module(*call), expected, tolerance(device))
    y.square().sum().backward()
    expected.square().sum().backward()
    check_gradients(module, twin, masks, tolerance(device))


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_sixteen_bits_and_autocast(device, tokens):
    dense, call = experts("GptOss", device).bfloat16(), routed(tokens, device, torch.bfloat16)
    thinly.prune(module := copy.deepcopy(dense), TWO_FOUR)
    twin = twin_of(dense, masks_of(module))
    with torch.no_grad():
        narrow = module(*call)
    with torch.autocast(device.type, torch.bfloat16):
        cast = module.float()(call[0].float(), call[1], call[2].float())
    assert (narrow.dtype, cast.dtype) == (torch.bfloat16, torch.float32)
    assert narrow.shape == cast.shape == (tokens, WIDTH)
    for y in (narrow, cast) if tokens else ():
        close(y, twin(call[0].cpu().double(), call[1].cpu(), call[2].cpu().double()), 0.02)


@BOTH
def test_no_choice_of_implementation_loses_the_masks(how):
    dense, x = moe("Mixtral"), ids()
    CONVERSIONS[how](model := copy.deepcopy(dense))
    expected = twin_of(dense, masks_of(model))(x).logits
    for name in ("eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(name)
        close(model(x).logits, expected)
    for other in (copy.deepcopy(model.model), pickle.loads(pickle.dumps(model.model))):
        close(model.lm_head(other(x)[0]), expected)


@LAYOUTS
def test_a_forward_that_reads_the_weights_gets_them_masked(family):
    class Reader(nn.Module):
        def forward(self, module):
            return module.down_proj * 1

    dense = experts(family)
    thinly.sparsify(module := copy.deepcopy(dense))
    close(Reader()(module), twin_of(dense, masks_of(module)).down_proj, 0)
    assert torch.equal(module.down_proj, dense.down_proj)
    thinly.prune(module)
    with pytest.raises(TypeError, match="SparseExperts"):
        Reader()(module)


def test_another_library_cannot_take_training_experts_over():
    class Theirs(nn.Module):
        def __init__(self):
            super().__init__()
            self.down_proj = nn.Buffer(torch.zeros(COUNT, WIDTH, INNER, dtype=torch.int8))

    thinly.sparsify(model := moe("Mixtral"))
    with pytest.raises(TypeError, match="would lose its mask with a Theirs in its place"):
        model.model.layers[0].mlp.experts = Theirs()


@pytest.mark.parametrize("change", ["activation", "hook", "gate", "ungated"])
def test_whatever_lies_between_the_products_runs(change):
    dense, call = experts("Mixtral", hidden_act="gelu"), routed()
    if change == "ungated":
        dense.has_gate, dense.up_proj = False, nn.Parameter(torch.randn(COUNT, INNER, WIDTH))
        del dense.gate_up_proj
    thinly.prune(module := copy.deepcopy(dense), TWO_FOUR)
    twin = twin_of(dense, masks_of(module))
    twin.config._experts_implementation = "batched_mm"
    for each in (module, twin):
        if change == "activation":
            each.act_fn = nn.Tanh()
        elif change == "hook":
            each.act_fn.register_forward_hook(lambda _, x, y: y + 1)
        elif change == "gate":
            each._apply_gate = lambda h: h[:, ::2] * h[:, 1::2]
    with torch.no_grad():
        close(module(*call), twin(call[0].double(), call[1], call[2].double()))


@pytest.mark.parametrize(
    "rule",
    [thinly.Magnitude(0.5), thinly.Global(0.5), thinly.NM(1, 4), thinly.Wanda("4:8"), None],
    ids=repr,
)
def test_another_pattern_is_skipped_and_listed(rule):
    model = moe("Mixtral")
    before = dict(model.get_submodule(EXPERTS).named_parameters())
    data = {"calibration": [ids()]} if isinstance(rule, thinly.Wanda) else {}
    report = thinly.prune(model, rule, **data)
    assert all("only a 2:4 pattern" in report.skipped[f"{EXPERTS}.{key}"] for key in KEYS)
    assert len(report.layers) == 4
    assert type(module := model.get_submodule(EXPERTS)).__name__ == "MixtralExperts"
    assert all(getattr(module, key) is before[key] for key in KEYS)


@pytest.mark.parametrize(
    ("include", "keys"),
    [("*.experts", KEYS), (EXPERTS, KEYS), (thinly.mlp_layers, KEYS), ("*down_proj", KEYS[1:])],
)
def test_experts_are_chosen_by_either_name(include, keys):
    report = thinly.prune(moe("Mixtral"), TWO_FOUR, include=include)
    assert [layer.name for layer in report.layers] == [f"{EXPERTS}.{key}" for key in keys]


def test_experts_that_compute_otherwise_are_skipped():
    class Doubling(type(experts("Mixtral"))):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    model = moe("Mixtral")
    model.get_submodule(EXPERTS).__class__ = Doubling
    assert thinly.sparsify(model).skipped[f"{EXPERTS}.down_proj"] == "Doubling has its own forward"


def test_a_bad_call_is_explained():
    thinly.prune(model := moe("Mixtral"), TWO_FOUR)
    module, (x, indices, shares) = model.get_submodule(EXPERTS), routed()
    with pytest.raises(ValueError, match=rf"'{EXPERTS}'.* must be \(tokens, 32\)"):
        module(x[:, :8], indices, shares)
    with pytest.raises(ValueError, match="the indices have shape"):
        module(x, indices[:3], shares)
    with pytest.raises(ValueError, match="only a 2:4 pattern"):
        module.down_proj.update_mask(torch.ones(COUNT * WIDTH, INNER))


def test_nothing_keeps_the_dense_weights_alive():
    module = experts("GptOss")
    dense = weakref.ref(module.gate_up_proj)
    gc.disable()
    try:
        thinly.prune(module, TWO_FOUR)
        assert dense() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("how", "backward"), [("prune", False), ("sparsify", True)])
def test_tune_times_a_module_as_a_whole(how, backward, device):
    CONVERSIONS[how](module := experts("GptOss", device))
    before = module(*(call := routed(device=device)))
    report = thinly.tune(module, call, backward=backward)
    assert report.layers[0].speedup == report.layers[1].speedup > 0
    assert all(parameter.grad is None for parameter in module.parameters())
    close(module(*call), before, tolerance(device))


@pytest.mark.gpu
@BOTH
def test_tune_takes_gradients_that_no_graph_can_hold(how):
    CONVERSIONS[how](module := experts("Mixtral", "cuda").half())
    before = module(*(call := routed(device="cuda", dtype=torch.float16)))
    report = thinly.tune(module, call, backward=True)
    assert all(layer.speedup > 0 for layer in report.layers)
    close(module(*call), before, 5e-3)
