"""What pruning costs a language model: the perplexity table of docs/real-models.md.

Each pruned model is scored packed, as its masked dense twin, and after a short fine-tune. Figures
and pruned weights are kept in --out, so a run that is started again does only what is missing.

    python examples/compare_pruning.py --train valid.txt --test test.txt --out comparison
"""

import copy
import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from finetune_pruned import fine_tune
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinly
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
) -> None:
    if unknown := {*rows} - {*ROWS} | {*columns} - {*COLUMNS}:
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join([*ROWS, *COLUMNS])}")
    settings = [model_name, train.name, test.name, test_tokens, calibration_windows, steps]
    results = out / "perplexity.json"
    stored = json.loads(results.read_text()) if results.exists() else {"settings": settings}
    if stored["settings"] != settings:
        raise typer.BadParameter(f"{out} holds a run with other settings; choose another --out")
    out.mkdir(parents=True, exist_ok=True)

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
            results.write_text(json.dumps(stored, indent=1) + "\n")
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
            results.write_text(json.dumps(stored, indent=1) + "\n")
        print(row, *(f"{column} {value:.3f}" for column, value in figures.items()), sep="   ")


if __name__ == "__main__":
    typer.run(main)
