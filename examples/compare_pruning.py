"""What pruning costs a language model: the quality tables of docs/performance.md.

A row is a method, a pattern and any further steps, as in refit-2of4-distilled-fp8. Figures and
pruned weights are kept in --out, so a run that is started again does only what is missing. The
figures also go into a results file of `thinly bench`.

    python examples/compare_pruning.py --train valid.txt --test test.txt --out comparison
"""

import contextlib
import copy
import json
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from finetune_pruned import fine_tune
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import thinly
from thinly import language
from thinly.bench import Amount, ResultsFile

GPT2 = "openai-community/gpt2"
METHODS = {"wanda": thinly.Wanda, "sparsegpt": thinly.SparseGPT, "refit": thinly.Refit}
ROW = re.compile(
    r"(magnitude|wanda|sparsegpt|refit)-(\d\d|2of4)(?:-(keep\d\d|distilled))?(?:-fp8)?"
)
ROWS = ["dense"] + [f"{m}-{p}" for p in ("50", "2of4") for m in ("magnitude", *METHODS)]
# The packed model, its masked dense twin, the model after a short fine-tune, and the packed model
# on --other. A model that is not causal is scored by its agreement with the dense one.
COLUMNS = ["packed", "twin", "fine-tuned", "other"]
# The most that one row's figure may be over another's.
RATIOS = [
    ("sparsegpt-50", "dense", "packed", 1.5),
    ("refit-2of4-fp8", "refit-2of4", "packed", 1.02),
    ("refit-2of4-distilled-fp8", "refit-2of4-distilled", "packed", 1.02),
    ("refit-2of4", "sparsegpt-2of4", "seconds", 5.0),
] + [
    (f"{method}-{pattern}", f"magnitude-{pattern}", "packed", 1.0)
    for method in METHODS
    for pattern in ("50", "2of4")
]
# The most that GPT-2's perplexity on WikiText-2 may be, with the default settings.
CEILINGS = {"refit-2of4": 33.5, "refit-2of4-distilled": 31.0, "refit-50": 31.0}


@dataclass
class Pruner:
    """Makes each row's model once, and notes the time that took in `scores`."""

    dense: Any
    calibration: list[torch.Tensor]
    lessons: list[torch.Tensor]
    folder: Path
    scores: dict[str, Any]

    def model(self, row: str) -> Any:
        model, stored = copy.deepcopy(self.dense), self.folder / f"{row}.safetensors"
        if row == "dense":
            return model
        if row.endswith("-fp8"):
            model = self.model(row.removesuffix("-fp8"))
            thinly.quantize(model, "fp8")
            return model
        if stored.exists():
            thinly.load(model, stored)
            return model
        method, pattern, extra = ROW.fullmatch(row).groups("")
        if extra == "distilled":
            model = self.model(f"{method}-{pattern}")
        # On a CPU, the time of all threads, which other programs do not change.
        clock = time.process_time if model.device.type == "cpu" else time.perf_counter
        began = clock()
        if extra == "distilled":
            with in_bf16(model, self.dense):
                thinly.distil(
                    model,
                    self.dense,
                    self.lessons,
                    steps=len(self.lessons),
                    checkpoint=self.folder / f"{row}.state",
                )
        else:
            thinly.prune(
                model,
                sparsifier(method, "2:4" if pattern == "2of4" else int(pattern) / 100),
                exclude=lambda name, m: "pooler" in name or m is model.get_output_embeddings(),
                calibration=self.calibration,
                keep_dense=int(extra.removeprefix("keep") or 0) / 100,
            )
        self.scores.setdefault(row, {})["seconds"] = round(clock() - began, 1)
        thinly.save(model, stored)
        return model


@contextlib.contextmanager
def in_bf16(*models: Any) -> Iterator[None]:
    """Autocast, with logits centred. GPT-2's lie around -100, where bf16 has steps of a half."""
    heads = {head: head.weight for m in models if (head := m.get_output_embeddings()) is not None}
    for head, weight in heads.items():
        head.weight = torch.nn.Parameter(weight - weight.mean(0), requires_grad=False)
    with torch.autocast(models[0].device.type, torch.bfloat16):
        yield
    for head, weight in heads.items():
        head.weight = weight


def sparsifier(method: str, pattern: float | str) -> Any:
    if method == "magnitude":
        return thinly.NM(2, 4) if pattern == "2:4" else thinly.Magnitude(pattern)
    return METHODS[method](pattern)


def amounts(scores: dict[str, dict[str, float]], causal: bool, usual: bool) -> Iterator[Amount]:
    """Every figure, and the limits that the project holds them to."""
    for row, figures in scores.items():
        for column, value in figures.items():
            limit = CEILINGS.get(row) if usual and column == "packed" else None
            yield Amount(f"{row}: {column}", value, " s" if column == "seconds" else "", limit)
    if not causal:
        return
    for row, other, column, limit in RATIOS:
        if column in scores.get(row, {}) and scores.get(other, {}).get(column):
            name = f"{row} over {other}" + ("" if column == "packed" else f": {column}")
            yield Amount(name, scores[row][column] / scores[other][column], "x", limit)
    packed = {row: figures["packed"] for row, figures in scores.items() if "packed" in figures}
    if {"dense", "sparsegpt-2of4", "refit-2of4"} <= packed.keys():
        ours, theirs = (
            math.log(packed[f"{m}-2of4"] / packed["dense"]) for m in ("refit", "sparsegpt")
        )
        yield Amount(
            "the share of SparseGPT's loss that Refit leaves", 100 * ours / theirs, "%", 70
        )
    if gaps := [abs(packed[r] / scores[r]["twin"] - 1) for r in packed if "twin" in scores[r]]:
        yield Amount("the largest gap to a twin", 100 * max(gaps), "%", limit=0.1)


def main(
    train: Annotated[Path, typer.Option(help="Text to calibrate and train on.")],
    test: Annotated[Path, typer.Option(help="Text to score.")],
    out: Annotated[Path, typer.Option(help="A folder for the figures and the pruned weights.")],
    model_name: Annotated[str, typer.Option("--model")] = GPT2,
    rows: Annotated[list[str], typer.Option("--row")] = ROWS,
    columns: Annotated[list[str], typer.Option("--column")] = COLUMNS,
    other: Annotated[Path | None, typer.Option(help="Text of another kind to score.")] = None,
    test_tokens: int = 32768,
    other_tokens: int = 8192,
    calibration_windows: int = 16,
    context: int = 1024,
    steps: Annotated[int, typer.Option(help="Of the fine-tune.")] = 24,
    distil_tokens: int = 259072,
    json_path: Annotated[Path | None, typer.Option("--json")] = None,
) -> None:
    for row in rows:
        if row != "dense" and not ROW.fullmatch(row):
            raise typer.BadParameter(f"the row {row} is neither dense nor {ROW.pattern}")
    if unknown := {*columns} - {*COLUMNS}:
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(COLUMNS)}")
    settings = {
        "model": model_name,
        "train": train.name,
        "test": test.name,
        "other": other and other.name,
        "test-tokens": test_tokens,
        "other-tokens": other_tokens,
        "calibration-windows": calibration_windows,
        "context": context,
        "steps": steps,
        "distil-tokens": distil_tokens,
    }
    progress = out / "perplexity.json"
    stored = json.loads(progress.read_text()) if progress.exists() else {"settings": settings}
    if stored.pop("settings") != settings:
        raise typer.BadParameter(f"{out} holds a run with other settings; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    results = ResultsFile(json_path)
    began = time.perf_counter()
    # Attention makes numbers so small that a CPU would spend much of its time on them.
    torch.set_flush_denormal(True)

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    config = AutoConfig.from_pretrained(model_name)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function, in one kernel.
    causal = config.architectures[0].endswith(("CausalLM", "LMHeadModel"))
    kind = AutoModelForCausalLM if causal else AutoModel
    dense = kind.from_pretrained(model_name, config=config, dtype="float32")
    dense.to("cuda" if torch.cuda.is_available() else "cpu")
    context = min(context, language.context_of(dense.config, tokenizer))

    def windows(path: Path, size: int, limit: int | None = None) -> list[torch.Tensor]:
        tokens = language.tokenize(tokenizer, language.read_text(path), limit)
        return language.windows(tokenizer, tokens, size, closed=not causal)

    def score(model: Any, scored: list[torch.Tensor]) -> float:
        if causal:
            return language.perplexity(model, scored)
        return language.agreement(model, dense, [ids[None] for ids in scored]).value

    def save() -> None:
        progress.write_text(json.dumps({"settings": settings} | stored, indent=1) + "\n")

    whole = [ids[None] for ids in windows(train, context)]
    lessons = language.spread(whole, math.ceil(distil_tokens / context))
    lessons = [lessons[i] for i in torch.randperm(len(lessons), generator=torch.manual_seed(0))]
    pruner = Pruner(dense, language.spread(whole, calibration_windows), lessons, out, stored)
    texts = dict.fromkeys(COLUMNS[: 3 if causal else 2], windows(test, context, test_tokens))
    if other is not None:
        texts["other"] = windows(other, context, other_tokens)

    for row in rows:
        figures = stored.setdefault(row, {})
        for column in columns:
            if column in figures or column not in texts or (row, column) == ("dense", "twin"):
                continue
            model = pruner.model(row)
            save()
            if column == "twin":
                thinly.densify(model)
            if column == "fine-tuned":
                fine_tune(
                    model,
                    windows(train, context // 2),
                    out,
                    max_steps=steps,
                    per_device_train_batch_size=1,
                    learning_rate=1e-4,
                    save_strategy="no",
                )
            figures[column] = score(model, texts[column])
            save()
        print(row, *(f"{column} {value:.3f}" for column, value in figures.items()), sep="   ")
    torch.set_flush_denormal(False)

    name = "FOLDER" if Path(model_name).exists() else model_name
    given = " ".join(f"--{key} {x}" for key, x in (settings | {"model": name}).items() if x)
    suite = "perplexity" if causal else "agreement"
    usual = (model_name, test_tokens, calibration_windows, context) == (GPT2, 32768, 16, 1024)
    results.record(
        suite if model_name == GPT2 else f"{suite}, {name.rpartition('/')[2]}",
        dense.device,
        f"python examples/compare_pruning.py {given} --out comparison",
        time.perf_counter() - began,
        amounts(stored, causal, usual),
    )


if __name__ == "__main__":
    typer.run(main)
