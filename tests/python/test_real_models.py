"""Pruning transformers' models."""

import copy

import pytest
import torch
from torch import nn

import thinly
from test_calibration import assert_same_weights, prune_by_hand
from thinly.convert.selection import is_linear

hf = pytest.importorskip("transformers")

from tiny_models import tiny  # noqa: E402

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "vocab_size": 50}
T5 = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 3, "num_heads": 2, "vocab_size": 50}
DEEP = {
    "gpt2": lambda: hf.GPT2Model(hf.GPT2Config(**SIZES)),
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, intermediate_size=24)),
    "opt": lambda: hf.OPTModel(hf.OPTConfig(**SIZES, ffn_dim=24)),
    "t5": lambda: hf.T5Model(hf.T5Config(**T5)),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_padded_batch_calibrates_as_its_sequences_do_one_by_one(name):
    model, ids = DEEP[name]().double(), torch.randint(2, 50, (2, 2, 12))
    twin, lengths = copy.deepcopy(model).eval(), torch.tensor([[12, 5], [3, 9]])
    masks = (torch.arange(12) < lengths[..., None]).long()
    sides = list(enumerate(["", "decoder_"] if name == "t5" else [""]))
    batch = {f"{side}input_ids": ids[i] for i, side in sides}
    batch |= {f"{side}attention_mask": masks[i] for i, side in sides}

    def run():
        for row in range(2):
            twin(**{f"{side}input_ids": ids[i, None, row, : lengths[i, row]] for i, side in sides})

    stacks = [m for m in twin.modules() if isinstance(m, nn.ModuleList) and len(m) == 3]
    blocks = [b for stack in stacks for b in stack if not type(b).__name__.startswith("T5Layer")]
    groups = [list(filter(is_linear, block.modules())) for block in blocks]
    prune_by_hand(twin, thinly.SparseGPT(0.5), groups, run)
    calls = []
    first = next(m for m in model.modules() if is_linear(m))
    first.register_forward_hook(lambda *_: calls.append(1))
    thinly.prune(model, thinly.SparseGPT(0.5), calibration=[hf.BatchEncoding(batch)])
    # Norms and softmaxes are in fp32, whatever the model's dtype.
    assert_same_weights(model, twin, 1e-5)
    assert len(calls) == 5, "finished blocks are replayed, not run again"


def test_a_mask_may_be_given_by_position():
    model, ids = tiny("llama")
    twin, mask = copy.deepcopy(model), (torch.arange(9) < 4).expand(2, 9)
    thinly.prune(model, thinly.Wanda(0.5), calibration=[(ids, mask)])
    thinly.prune(twin, thinly.Wanda(0.5), calibration=[ids[:, :4]])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("rule", [None, thinly.Transposable(), thinly.SparseGPT(0.5)], ids=str)
def test_weights_mapped_from_a_file_may_start_at_any_byte(rule):
    model, x = tiny("gpt2")
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        data = bytearray(b"\0" + parameter.detach().numpy().tobytes())
        parameter.data = torch.frombuffer(data, dtype=torch.float32, offset=1).view_as(parameter)
    for each in (model, twin):
        thinly.sparsify(each) if rule is None else thinly.prune(each, rule, calibration=[x])
    torch.testing.assert_close(model(x).logits, twin(x).logits)
