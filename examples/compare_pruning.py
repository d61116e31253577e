"""What pruning costs a language model: the perplexity table of docs/performance.md.

Each pruned model is scored packed, as its masked dense twin, and after a short fine-tune. Figures
and pruned weights are kept in --out, so a run that is started again does only what is missing.
The figures also go into a results file of `thinly bench`.

    python examples/compare_pruning.py --train valid.txt --test test.txt --out comparison
"""

import copy
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from finetune_pruned import fine_tune
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinly
from thinly.bench import results
from thinly.bench.cases import Amount
from thinly.language import context_of, perplexity, read_text, spread, tokenize, windows

ROWS = {
    "dense": None,
    "magnitude-50": thinly.Magnitude(0.5),
    "wanda-50": thinly.Wanda(0.5),
    "sparsegpt-50": thinly.SparseGPT(0.5),
    "magnitude-2of4": thinly.NM(2, 4),
    "wanda-2of4": thinly.Wanda("2:4"),
    "sparsegpt-2of4": thinly.SparseGPT("2:4"),
}
COLUMNS = ["packed", "twin", "fine-tuned"]
# The most that one row's perplexity may be over another's.
LIMITS = [("sparsegpt-50", "dense", 1.5)] + [
    (f"{method}-{pattern}", f"magnitude-{pattern}", 1.0)
    for method in ("wanda", "sparsegpt")
    for pattern in ("50", "2of4")
]


def pruned(dense: Any, row: str, calibration: list[torch.Tensor], folder: Path) -> Any:
    model, sparsifier, stored = copy.deepcopy(dense), ROWS[row], folder / f"{row}.pt"
    if sparsifier is None:
        return model
    head = model.get_output_embeddings()
    if stored.exists():
        thinly.prune(model, exclude=lambda _, layer: layer is head)
        model.load_state_dict(torch.load(stored, weights_only=True))
    else:
        thinly.prune(model, sparsifier, exclude=lambda _, m: m is head, calibration=calibration)
        torch.save(model.state_dict(), stored)
    return model


def amounts(scores: dict[str, dict[str, float]]) -> Iterator[Amount]:
    """Every perplexity, and the limits that the project holds them to."""
    for row, figures in scores.items():
        yield from (Amount(f"{row}: {column}", value) for column, value in figures.items())
    packed = {row: figures["packed"] for row, figures in scores.items() if "packed" in figures}
    for row, other, limit in LIMITS:
        if row in packed and other in packed:
            yield Amount(f"{row} over {other}", packed[row] / packed[other], "x", limit)
    if gaps := [abs(packed[r] / scores[r]["twin"] - 1) for r in packed if "twin" in scores[r]]:
        yield Amount("the largest gap to a twin", 100 * max(gaps), "%", limit=0.1)


def command_of(model: str, train: str, test: str, tokens: int, windows: int, steps: int) -> str:
    model = "FOLDER" if Path(model).exists() else model
    return (
        f"python examples/compare_pruning.py --model {model} --train {train} --test {test} "
        f"--test-tokens {tokens} --calibration-windows {windows} --steps {steps} --out comparison"
    )


def main(
    train: Annotated[Path, typer.Option(help="Text to calibrate and fine-tune on.")],
    test: Annotated[Path, typer.Option(help="Text to score.")],
    out: Annotated[Path, typer.Option(help="A folder for the figures and the pruned weights.")],
    model_name: Annotated[str, typer.Option("--model")] = "openai-community/gpt2",
    rows: Annotated[list[str], typer.Option("--row")] = list(ROWS),  # noqa: B006
    columns: Annotated[list[str], typer.Option("--column")] = COLUMNS,
    test_tokens: int = 32768,
    calibration_windows: int = 16,
    steps: int = 24,
    json_path: Annotated[Path, typer.Option("--json")] = results.DEFAULT_PATH,
) -> None:
    if unknown := {*rows} - {*ROWS} | {*columns} - {*COLUMNS}:
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join([*ROWS, *COLUMNS])}")
    settings = [model_name, train.name, test.name, test_tokens, calibration_windows, steps]
    progress = out / "perplexity.json"
    stored = json.loads(progress.read_text()) if progress.exists() else {"settings": settings}
    if stored["settings"] != settings:
        raise typer.BadParameter(f"{out} holds a run with other settings; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    results.read_for_update(json_path)
    began = time.perf_counter()

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    dense = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    dense.to("cuda" if torch.cuda.is_available() else "cpu")
    context, tokens = context_of(dense.config, tokenizer), tokenize(tokenizer, read_text(train))
    whole = [ids[None] for ids in windows(tokenizer, tokens, context)]
    scored = windows(tokenizer, tokenize(tokenizer, read_text(test), test_tokens), context)

    for row in rows:
        figures = stored.setdefault(row, {})
        for column in columns:
            if column in figures or (row, column) == ("dense", "twin"):
                continue
            progress.write_text(json.dumps(stored, indent=1) + "\n")
            model = pruned(dense, row, spread(whole, calibration_windows), out)
            if column == "twin":
                thinly.densify(model)
            if column == "fine-tuned":
                fine_tune(
                    model,
                    windows(tokenizer, tokens, context // 2),
                    out,
                    max_steps=steps,
                    per_device_train_batch_size=1,
                    learning_rate=1e-4,
                    save_strategy="no",
                )
            figures[column] = perplexity(model, scored)
            progress.write_text(json.dumps(stored, indent=1) + "\n")
        print(row, *(f"{column} {value:.3f}" for column, value in figures.items()), sep="   ")
    seconds, done = time.perf_counter() - began, {row: stored[row] for row in ROWS if row in stored}
    entry = results.Entry.of(
        "perplexity", dense.device, command_of(*settings), seconds, [*amounts(done)]
    )
    results.record(json_path, [entry])


if __name__ == "__main__":
    typer.run(main)
