"""A mask must not be lost, nor a result be stale: each kind of layer changed, copied and saved."""

import copy
import io
import pickle

import pytest
import torch

import thinly
from layer_kinds import Subject, dense_model, every_kind
from reference import assert_same


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_kind
def test_the_next_call_uses_a_weight_changed_through_data(device, kind):
    subject = Subject(kind, device)
    x, grad = subject.operands()
    for change in torch.Tensor.neg_, lambda data: data.mul_(torch.rand(data.shape).to(data)):
        before = subject.step(x, grad)
        with torch.no_grad():
            subject.layer(x)
        for parameter in subject.model.parameters():
            change(parameter.data)
        with torch.no_grad():
            unrecorded = subject.layer(x)
        assert_same(unrecorded, subject.check(x, grad)["y"])
        assert not torch.equal(unrecorded, before["y"])


@every_kind
@pytest.mark.parametrize("share", [1.0, 0.5], ids=["same count", "other count"])
def test_a_state_dict_brings_its_own_weights_and_pattern(device, kind, share):
    subject, saved = Subject(kind, device), Subject(kind, device, share=share)
    parameters, operands = list(subject.model.parameters()), subject.operands()
    subject.check(*operands)
    subject.model.load_state_dict(through_a_file(saved.model.state_dict()))
    assert all(a is b for a, b in zip(subject.model.parameters(), parameters, strict=True))
    assert_same(saved.check(*operands, subject.model), saved.step(*operands))


@every_kind
def test_a_pattern_overwritten_through_a_state_dict_is_followed(device, kind):
    """As distributed checkpoints load: through the tensors, with no call to the layer."""
    subject, other = Subject(kind, device), Subject(kind, device)
    operands = subject.operands()
    subject.check(*operands)
    for name, tensor in subject.model.state_dict().items():
        tensor.data.copy_(other.model.state_dict()[name])
    assert_same(other.check(*operands, subject.model), other.step(*operands))


@every_kind
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "assign", "to_empty", "thinly.load"])
def test_it_is_copied_and_moved_whole(tmp_path, device, kind, way):
    subject = Subject(kind, "cpu", torch.float32)
    model, operands = subject.model, subject.operands()
    subject.step(*operands)
    if way in ("deepcopy", "pickle"):
        other = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    elif way == "thinly.load":
        thinly.save(model, tmp_path / "model.safetensors")
        thinly.load(other := dense_model(kind).to("meta"), tmp_path / "model.safetensors")
    else:
        other = Subject(kind, share=0.5, dtype=torch.float32).model.to("meta")
        assert other(operands[0].to("meta")).shape == operands[1].shape
        other = other if way == "assign" else other.to_empty(device="cpu")
        other.load_state_dict(through_a_file(model.state_dict()), assign=way == "assign")
    assert_same(subject.step(*operands, other), subject.step(*operands))
    assert thinly.report(other) == thinly.report(model)

    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for tensor in model.state_dict().values():
        tensor.zero_()
    for name, tensor in other.to(device).half().state_dict().items():
        if name.removesuffix("weight") + "unmasked" in state:
            continue  # Its mask is chosen anew from the rounded weight.
        if tensor.shape == (0, 0):
            continue  # It only stands in for a dense weight.
        expected = state[name].half() if state[name].is_floating_point() else state[name]
        assert_same(tensor, expected.to(device))
    subject.mask = None if subject.mask is None else subject.mask.to(device)
    subject.check(*(operand.to(device).half() for operand in operands), other)


@every_kind
def test_a_kept_weight_that_is_zero_still_trains_after_save_and_load(tmp_path, device, kind):
    subject = Subject(kind, device)
    weights = [p for name, p in subject.model.named_parameters() if not name.endswith("bias")]
    weights[0].data.zero_()
    thinly.save(subject.model, tmp_path / "model.safetensors")
    thinly.load(model := dense_model(kind).to(device).half(), tmp_path / "model.safetensors")
    operands = subject.operands()
    found = subject.check(*operands, model)
    assert_same(found, subject.step(*operands))
    assert any(found[name].any() for name, p in model[0].named_parameters() if not p.any())
