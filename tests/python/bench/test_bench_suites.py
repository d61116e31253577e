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
