"""What is converted by default, what only by name, and what the report says of the rest."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinly

hf = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
LLAMA = {**SIZES, "intermediate_size": 32, "num_key_value_heads": 2}
TOKENS = torch.arange(12).view(2, 6)


def prune(model, **choice):
    return thinly.prune(model, thinly.NM(2, 4), **choice)


def names(report):
    return [layer.name for layer in report.layers]


def llama(cls=hf.LlamaForCausalLM, **settings):
    return cls(hf.LlamaConfig(**LLAMA, **settings))


@pytest.mark.parametrize("convert", [thinly.sparsify, prune])
@pytest.mark.parametrize(
    ("choice", "converted", "listed"),
    [
        ({}, False, True),
        ({"include": "*"}, False, True),
        ({"include": "lm_*"}, False, True),
        ({"include": lambda name, layer: True}, False, True),
        ({"exclude": "lm_head"}, False, False),
        ({"include": "*.mlp.*"}, False, False),
        ({"include": ["*", "lm_head"]}, True, False),
        ({"include": "*lm_head"}, True, False),
    ],
)
def test_a_head_is_converted_only_by_its_own_name(convert, choice, converted, listed):
    report = convert(llama(), **choice)
    assert ("lm_head" in names(report), "lm_head" in report.skipped) == (converted, listed)


def test_the_heads_of_other_tasks_and_of_wrapped_models_stay_dense():
    model = nn.ModuleDict({"net": llama(hf.LlamaForSequenceClassification)})
    assert list(thinly.sparsify(model).skipped) == ["net.score"]
    assert list(thinly.report(model).skipped) == ["net.score"]
    assert names(thinly.prune(llama(), {"lm_head": thinly.NM(2, 4)})) == ["lm_head"]


def test_a_converted_head_takes_a_new_recipe():
    model = llama(tie_word_embeddings=True)
    assert "tied" in thinly.sparsify(model).skipped["lm_head"]
    thinly.sparsify(model, include="lm_head")
    assert thinly.sparsify(model, thinly.Recipe("signed")).skipped == {}
    assert model.lm_head.recipe.algorithm == "signed"


@pytest.mark.parametrize(
    ("include", "converted"), [(None, False), ("*.mlp.*", False), ("*.gate", True)]
)
def test_a_router_is_converted_only_by_its_own_name(include, converted):
    model = llama()
    mlp = model.model.layers[0].mlp
    mlp.experts, mlp.gate = nn.ModuleList([nn.Linear(16, 16)]), nn.Linear(16, 4)
    report = thinly.sparsify(model, include=include)
    gate = "model.layers.0.mlp.gate"
    assert (gate in names(report), gate in report.skipped) == (converted, not converted)


def test_the_report_counts_and_lists_experts():
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**LLAMA, num_local_experts=4))
    report = thinly.prune(copy.deepcopy(model), thinly.Magnitude(0.5))
    attention = 4 * 16 * 16
    assert report.coverage == attention / (attention + 4 * 3 * 16 * 32 + 4 * 16 + 50 * 16)
    skipped = [name.rpartition(".")[2] for name in report.skipped]
    assert skipped == ["gate", "gate_up_proj", "down_proj", "lm_head"]
    assert str(report).endswith("12.7% of the model's matrix weights are converted.")
    assert prune(model, exclude=["*.gate", "*.experts", "lm_head"]).skipped == {}
    assert thinly.report(model).coverage == report.coverage


def test_convolutions_count_and_embeddings_do_not():
    model = nn.Sequential(nn.Embedding(99, 9), nn.Conv2d(2, 5, 3), nn.Linear(5, 2))
    model.position_embeddings = nn.Parameter(torch.zeros(1, 7, 5))
    report = prune(model)
    assert (report.coverage, report.skipped) == (0.1, {"1": "it is a convolution"})
    assert prune(model, include="2").skipped == {}
    with pytest.raises(ValueError, match=r"no linear layer \(1: it is a convolution"):
        prune(model, include="1")


@pytest.mark.parametrize("convert", [thinly.sparsify, prune])
@pytest.mark.parametrize(
    "config",
    [
        lambda: hf.FalconConfig(**SIZES, bias=True),
        lambda: hf.BloomConfig(**SIZES),
        lambda: hf.BloomConfig(**SIZES, pretraining_tp=2, slow_but_exact=True),
    ],
)
def test_falcon_and_bloom_convert_whole(convert, config):
    model = hf.AutoModelForCausalLM.from_config(config()).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    twin, report = copy.deepcopy(model).double(), convert(model)
    assert (len(report.layers), list(report.skipped)) == (4, ["lm_head"])
    for name in names(report):
        twin.get_submodule(name).weight.data *= model.get_submodule(name).mask()
    assert_close(model(TOKENS).logits.double(), twin(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: llama(tie_word_embeddings=True),
        lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=32)),
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(**SIZES, d_ff=32, d_kv=8, num_decoder_layers=1, decoder_start_token_id=0)
        ),
    ],
)
def test_a_head_that_densify_unties_stays_untied(build, tmp_path):
    model = build().eval()
    head = next(n for n, m in model.named_modules() if m is model.get_output_embeddings())
    thinly.sparsify(model, include=head)
    expected = model(TOKENS, labels=TOKENS).logits
    thinly.densify(model)
    assert not model.config.tie_word_embeddings
    model.tie_weights()
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert_close(each(TOKENS, labels=TOKENS).logits, expected)
