"""Each of the GPU's suites from end to end, at a tiny size and uncompiled."""

import importlib.util

import pytest
import torch

from thinly._timer import Timer
from thinly.bench import decoder, fixed_layers, running, workloads
from thinly.bench.suites import (
    SUITES,
    block,
    csr,
    experts,
    few_tokens,
    fixed,
    int8,
    llama,
    product,
    recipes,
    serving,
    step,
    tile,
    weak_spots,
)

FEW_EXPERTS = experts.Shape(4, 64, 32, 2)
SMALL = {
    workloads: {"NINE_SHAPES": [(48, 64, 128)], "VIT_MLP": (64, 64, 128)},
    fixed_layers: {"_WEIGHT_COPIES": 2},
    decoder: {"BLOCKS": 2, "WIDTH": 128, "HIDDEN": 128, "VOCABULARY": 32, "CACHED_TOKENS": 8}
    | {"HEADS": 4, "CACHED_HEADS": 2},
    block: {"SIDE": 384, "TRAINING_TOKENS": 384, "tune": lambda *_: None},
    csr: {"SIDE": 64},
    experts: {"SHAPES": [FEW_EXPERTS], "TOKENS": (1, 32), "TRAINING": (FEW_EXPERTS, 16)},
    few_tokens: {"LLAMA_SHAPES": [(64, 128)]},
    fixed: {"SIDE": 64},
    llama: {"MODELS": {128: (256, 1)}, "BATCHES": 1, "SEQUENCES": 2, "TOKENS": 64, "HEADS": 4}
    | {"VOCABULARY": 64},
    recipes: {"MLPS": {n: (m, (128, 64, 128), r) for n, (m, _, r) in recipes.MLPS.items()}},
    serving: {"SHAPES": [(64, 128), (128, 64)], "TOKENS": (1, 32), "ROTATED_BYTES": 0}
    | {"SWEEP_SHAPES": [(64, 64)], "SWEEP_TOKENS": (1, 5), "BATCHES": (2,)},
    step: {"BATCH": 1, "WIDTH": 64, "BLOCKS": 1, "PIXELS": 56},
    tile: {"SHAPES": [(64, 128)]},
    weak_spots: {"SIDE": 64},
}
# The cases that each gives. The peers of `tile` run only on a GPU.
CASES = {
    "product": 2,
    "mlp": 3,
    "fp8": 2,
    "recipes": 9,
    "step": 3,
    "llama": 3,
    "serving": 13,
    "sweep": 4,
    "experts": 13,
    "csr": 10,
    "fixed": 9,
    "few-tokens": 12,
    "weak-spots": 3,
    "block": 22,
    "decode": 1,
}


def widened_groups(x, w, of_x, of_w, ends):
    return torch._grouped_mm(x.float() * of_x[:, None], w.float() * of_w[:, None], ends)


@pytest.mark.parametrize("name", CASES)
def test_a_suite_checks_and_times_every_case(name, monkeypatch):
    if name in ("step", "llama", "experts"):
        pytest.importorskip("transformers")
    for module, settings in SMALL.items():
        for setting, value in settings.items():
            monkeypatch.setattr(module, setting, value)
    # Dense products stand in for the peers that have no CPU kernel.
    monkeypatch.setattr(product, "_best_cusparselt", lambda _, xs, w: lambda i: xs[i] @ w.t())
    monkeypatch.setattr(block, "_best_triton", lambda _, w, side: lambda x: x @ w.t())
    monkeypatch.setattr(experts, "_scaled_product", widened_groups)
    with torch.compiler.set_stance("force_eager"):
        timer = Timer(torch.device("cpu"), burst_seconds=1e-9, rounds=1)
        entry = running.run(name, SUITES[name], timer, "", lambda _: None)
    lacks_peer = name == "llama" and importlib.util.find_spec("torchao") is None
    assert ["needs torchao" in failure or failure for failure in entry.failures] == (
        [True] * lacks_peer
    )
    assert (entry.suite, len(entry.cases)) == (name, CASES[name])


def test_int8_is_met_by_the_sparsest_model_that_is_as_good(tmp_path, monkeypatch):
    for needed in ("transformers", "onnxruntime", "onnx"):
        pytest.importorskip(needed)
    from tiny_models import letter_tokenizer, tiny

    model = tiny("bert")[0].bert
    for name, parameter in model.encoder.named_parameters():
        if "LayerNorm" not in name:
            # So that the layers, and not only the embeddings, decide the output.
            torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    small = {"MODEL": str(tmp_path), "topics": {"": "a lazy dog, 12 quick foxes. " * 20}}
    small |= {"CALIBRATION_WINDOWS": 2, "BATCH": 2, "TOKENS": 32, "SPARSITIES": (0.9, 0.01, 0.005)}
    for setting, value in small.items():
        monkeypatch.setattr(int8, setting, value)
    timer = Timer(torch.device("cpu"), burst_seconds=0, rounds=1)
    entry = running.run("int8", SUITES["int8"], timer, "", lambda _: None)
    assert entry.failures == []
    aim, worse, equal = (amount.value for amount in entry.amounts)
    assert worse < aim <= equal
    assert [case.baseline for case in entry.cases] == [int8.INT8] * 4
