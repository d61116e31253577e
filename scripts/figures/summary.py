"""The README's headline figures, and the state of the floors."""

import contextlib

from markup import over, paragraph, span, table
from quality import scores, to_equal_loss
from runs import NotRun, Runs, case

# The words, the suite and the case. The last two are where thinly is weakest.
_HEADLINES = [
    ("A Llama training step, width 4096, 2:4 weights", "llama", "width 4096, weights"),
    ("The same with 2:4 activations", "llama", "width 4096, activations"),
    ("Llama-8B's layers, 2:4 in FP8, 128 tokens", "serving", "FP8, geometric mean, tokens 128"),
    ("Decoding with that model, batch 32", "serving", "Llama-8B, 2:4 in FP8, batch 32"),
    (
        "Decoding with a Llama-8B-shaped model, 2:4 in bf16, batch 1",
        "decode",
        "Llama-8B, 2:4, batch 1",
    ),
    ("A ViT-L MLP, forward and backward, plain 2:4", "mlp", "ViT-L, bf16"),
    (
        "Blocks of 128 at 90%, forward and backward",
        "block",
        "blocks of 128, 90%, forward and backward",
    ),
    ("Unstructured 90%, 1 token", "few-tokens", "90%, 14336 x 4096, tokens 1"),
    ("Unstructured 90%, 32 tokens", "few-tokens", "90%, 14336 x 4096, tokens 32"),
    (
        "A small 2:4 layer, trained eagerly",
        "weak-spots",
        "SemiSparseLinear, 256 x 256, forward and backward, 256 tokens, eager",
    ),
]
_BEST_RECIPE = "all layers, MVUE, FP8"


def headline(runs: Runs) -> str:
    gpt, encoders = runs["time-to-loss"], runs.every("encoder")
    model = f"a GPT of {gpt.suite.partition(', ')[2]}"
    rows = [
        [
            f"Training {model} to equal loss, with MVUE and FP8",
            "dense bf16",
            to_equal_loss(gpt)[_BEST_RECIPE],
        ]
    ]
    cards = {gpt.machine.name}
    for words, suite, name in _HEADLINES:
        with contextlib.suppress(NotRun):
            one = case(runs[suite], name)
            rows.append(
                [words, "dense bf16" if one.baseline == "dense" else one.baseline, over(one)]
            )
            cards.add(runs[suite].machine.name)
    processors = " and ".join(entry.machine.name for entry in encoders)
    speeds = span(entry.cases[0].speedup for entry in encoders)
    rows.append(["DistilBERT at 90%, inference in fp32 on two CPU cores", "dense fp32", speeds])
    found = scores(runs, "perplexity")[0]
    dense, pruned = (found[f"{row}: packed"].value for row in ("dense", "refit-2of4"))
    note = paragraph(
        f"On an {' or '.join(sorted(cards))}, with all packing counted; the "
        f"CPU row on {processors}. Losses are in bold. Pruning costs quality: `Refit` at 2:4 "
        f"takes GPT-2's perplexity from {dense:.1f} to {pruned:.1f}."
    )
    return f"{table(['Case', 'Beside', 'Speed'], rows)}\n\n{note}"


def floors(runs: Runs) -> str:
    judged = [(e, f) for e in runs.shown() for f in e.figures if f.held is not None]
    missed = [
        [str(e.machine), e.suite, f.name, f"**{f.outcome}**", f.requirement]
        for e, f in judged
        if not f.held
    ]
    text = f"On this page's machines, {len(judged) - len(missed)} of {len(judged)} floors hold."
    if failed := [e.suite for e in runs.shown() if e.failures]:
        text += f" Cases that failed to run are missing from {', '.join(failed)}."
    if not missed:
        return text
    headings = ["Machine", "Suite", "Case", "Result", "Floor"]
    return f"{text} These are missed:\n\n{table(headings, missed)}"


FIGURES = [headline, floors]
