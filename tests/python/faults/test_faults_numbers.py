"""Numbers must not be wrong without a warning: each kind of layer on the awkward ones."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import thinly
from layer_kinds import Subject, convert, dense_model, every_kind, kinds, mask_of
from pattern_kernels import each_way_once
from reference import assert_same, every_legal_tile


def weight_of(kind, layer):
    """A dense or semi-sparse layer's weight, as an (out, in) view."""
    return layer.weight.data.t() if kind.conv1d else layer.weight.data


@kinds(lambda kind: kind.pattern and kind.masks == "weight")
def test_negative_zeros_are_not_kept(device, dtype, kind):
    subject, model = Subject(kind, device, dtype), dense_model(kind).to(device, dtype)
    signs = torch.randint(2, subject.mask.shape).to(device, dtype) * 2 - 1
    weight = weight_of(kind, model[0]).copy_(signs * subject.mask)
    model[0].bias.data.zero_()
    thinly.prune(model)
    assert model[0].format == subject.layer.format
    assert torch.equal(model[0].mask(), subject.mask)
    assert_same(model(torch.eye(128).to(weight)), weight.t())


@kinds(lambda kind: not kind.mlp and (kind.recipe or kind.pattern in ("2:4", "tiles")))
def test_a_matrix_that_is_two_four_both_ways_survives_magnitude_pruning(backend, dtype, kind):
    """Every legal tile, with negative zeros. Its numbers are exact even in FP8."""
    mask = every_legal_tile().to(backend)
    matrix = (torch.randint(1, 8, mask.shape) * (torch.randint(2, mask.shape) * 2 - 1)).to(backend)
    matrix, identity = matrix.to(dtype) * mask, torch.eye(mask.shape[1]).to(backend, dtype)
    x, weight = (matrix, identity) if kind.masks == "input" else (identity, matrix)
    model = dense_model(kind, *weight.shape).to(backend, dtype)
    weight_of(kind, model[0]).copy_(weight)
    model[0].bias.data.zero_()
    recipe = kind.recipe and dataclasses.replace(kind.recipe, algorithm="magnitude")
    convert(dataclasses.replace(kind, recipe=recipe), model, mask)
    # The scales of FP8 are not exact.
    rtol = 1e-6 if recipe and recipe.fp8 else 0
    torch.testing.assert_close(model(x), x @ weight.t(), rtol=rtol, atol=0)


@every_kind
def test_zero_input_gives_the_bias(backend, kind):
    subject = Subject(kind, backend, shape=(64, 192))
    for name, bias in subject.model.named_parameters():
        if name.endswith("bias"):
            bias.data = torch.arange(len(bias)).to(bias) * (len(bias) == 64)
    for tokens in 1, 16, 64:
        x, expected = subject.operands(tokens)[0].zero_(), torch.arange(64, device=backend)
        expected = expected * subject.mask if kind.masks == "output" else expected
        assert_same(subject.layer(x), expected.expand(tokens, 64).to(x))


@every_kind
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_inf_and_nan_reach_every_result(device, kind, poison):
    subject = Subject(kind, device)
    x, grad = subject.operands()
    # One entry, which meets a kept weight.
    token, row, col = 0, 0, 0
    if kind.pattern:
        first, second = subject.mask.nonzero()[-1].tolist()
        places = {"weight": (0, first, second), "input": (first, 0, second)}
        token, row, col = places.get(kind.masks, (first, second, 0))
    grad[token, row] = poison
    for name, result in subject.step(x, grad).items():
        assert result.isfinite().all() == (name == "y"), name
    x[token, col] = poison
    assert not subject.layer(x)[token].isfinite().all()


def keep_only_the_end(matrix):
    """An offset that wraps around would find zeros. Sums stay short, and their bounds tight."""
    matrix[:, :-256] = 0
    return matrix


@every_kind
@pytest.mark.parametrize("shape", [(8, 66_048), (66_048, 8)], ids=["in", "out"])
def test_an_index_over_65535(device, kind, shape):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    subject = Subject(kind, device, dtype, shape, tokens=3, hidden=8)
    for tokens in (3, 40) if device.type == "cuda" else (9,):
        subject.check(*map(keep_only_the_end, subject.operands(tokens)))


@kinds(lambda kind: kind.pattern == "block")
def test_over_32767_blocks(device, kind):
    side, dtype = 16 * 184, torch.float16 if device.type == "cuda" else torch.float32
    mask = mask_of("block", side, side, share=1.95)
    shape = {"weight": (side, side), "input": (8, side), "output": (side, 8)}[kind.masks]
    subject = Subject(kind, device, dtype, shape, side if kind.masks != "weight" else 8, mask=mask)
    assert len(subject.layer.column_indices) > 2**15
    # The dense product would be the plan for so full a mask.
    for _ in each_way_once(subject.layer._pattern(), dtype, 8):
        subject.check(*subject.operands())
        if device.type == "cpu":
            break


def check_after_many_tokens(kind, device, shape, hidden=40):
    """64 tokens that follow 65,536 of zeros give the results that they would give alone."""
    start, on_tokens = 2**16, kind.pattern and kind.masks != "weight"
    subject = Subject(kind, device, shape=shape, tokens=64, hidden=hidden)
    x, grad = map(keep_only_the_end, subject.operands())
    layer = subject.layer
    if on_tokens:
        layer = type(layer)(layer.weight, layer.bias, F.pad(subject.mask, (0, 0, start, 0)))
    subject.check(x, grad, model=[layer], expands=True, after=start)


@every_kind
def test_over_65535_tokens(device, kind):
    check_after_many_tokens(kind, device, (16, 16), hidden=8)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("wide", ["output", "input"])
def test_a_result_of_over_two_to_the_31_elements(much_memory, kind, wide):
    """The output, or else the input's gradient or an MLP's hidden values."""
    shape = (33_024, 64) if wide == "output" else (64, 64) if kind.mlp else (64, 33_024)
    check_after_many_tokens(kind, "cuda", shape, 33_024 if wide == "input" else 40)
