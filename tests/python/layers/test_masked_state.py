"""The state_dict of a converted model, in a plain model and back."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils import parametrize

import thinly
from reference import assert_same, mlp


def sparsified(operand="weights"):
    model = mlp()
    thinly.sparsify(model, thinly.Recipe(operand=operand))
    return model


def test_a_plain_model_refuses_it_or_computes_the_same():
    model, plain, x = sparsified(), mlp(), torch.randn(5, 16)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.unmasked"):
        plain.load_state_dict(model.state_dict())
    plain.load_state_dict(model.state_dict(), strict=False)
    torch.testing.assert_close(plain(x), model(x))
    plain.load_state_dict(sparsified("none").state_dict())


def test_no_plain_model_loads_a_layer_that_prunes_its_input():
    by_hand = nn.Sequential(thinly.SemiSparseActivationLinear(16, 8))
    for model, plain in (
        (sparsified("activations"), mlp()),
        (by_hand, nn.Sequential(nn.Linear(16, 8))),
    ):
        with pytest.raises(RuntimeError, match="size mismatch"):
            plain.load_state_dict(model.state_dict(), strict=False)


@pytest.mark.parametrize("quantized", [False, True])
def test_pruned_and_dense_models_refuse_each_others_state_even_if_not_strict(quantized):
    model = mlp()
    thinly.prune(model, thinly.NM(2, 4))
    if quantized:
        thinly.quantize(model, "fp8")
    gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    for state in model.state_dict(), gathered:
        for other in mlp(), sparsified():
            with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
                other.load_state_dict(state, strict=False)
            with pytest.raises(RuntimeError, match=r"0\.weight is pruned here"):
                model.load_state_dict(other.state_dict(), strict=False)
        model.load_state_dict(state)
    # An older distributed checkpoint lacks that key.
    assert "0.weight" not in get_model_state_dict(model)
    model.load_state_dict(get_model_state_dict(model))


@pytest.mark.parametrize("saved", ["weights", "activations", "none", "dense"])
@pytest.mark.parametrize("loading", ["weights", "activations", "none"])
def test_every_recipe_loads_every_other_whole(saved, loading):
    source, model = mlp() if saved == "dense" else sparsified(saved), sparsified(loading)
    state = source.state_dict()
    keys = list(state)
    model.load_state_dict(state)
    assert_same(list(model.parameters()), list(source.parameters()))
    assert list(state) == keys


def test_writes_through_it_reach_the_parameters():
    average, model = sparsified(), sparsified()
    for ours, theirs in zip(*(m.state_dict().values() for m in (average, model)), strict=True):
        ours.copy_(theirs)
    assert_same(list(average.parameters()), list(model.parameters()))


def test_a_change_to_only_the_masked_weight_is_not_dropped_in_silence():
    model = sparsified()
    state, before = model.state_dict(), copy.deepcopy(model)
    model.load_state_dict({key: value.half() for key, value in state.items()})
    state = before.state_dict() | {"0.weight": torch.ones_like(state["0.weight"])}
    with pytest.raises(RuntimeError, match="delete the key"):
        model.load_state_dict(state)
    del state["0.unmasked"]
    model.load_state_dict(state)
    assert model[0].weight.eq(1).all()


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_parametrized_layer_runs_and_is_not_densified(name):
    model, plain, x = sparsified(), mlp(), torch.randn(5, 16)
    for each in (model, plain):
        parametrize.register_parametrization(each[0], name, nn.Tanh())
    torch.testing.assert_close(model[0](x), model[0].to_dense()(x))
    with pytest.raises(ValueError, match="remove the parametrization"):
        thinly.densify(model)
    with pytest.raises(RuntimeError, match=r"0\.unmasked"):
        plain.load_state_dict(model.state_dict())
