"""Prunes a causal language model, and fine-tunes it under transformers' Trainer.

The pattern stays fixed, because only the kept weights are parameters. If a run is interrupted, the
same command with --resume goes on from the Trainer's last checkpoint.

    pip install transformers accelerate
    python examples/finetune_pruned.py distilbert/distilgpt2 --data book.txt --out tuned
    thinly eval tuned/final --data other.txt
"""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import thinly
from thinly.language import context_of, read_text, spread, tokenize, windows

CALIBRATION_WINDOWS = 32


def fine_tune(
    model: Any, data: list[Tensor], folder: Path, resume: str | None = None, **settings: Any
) -> None:
    """Nothing here knows that the model is sparse. `settings` go to TrainingArguments."""
    examples = [{"input_ids": ids, "labels": ids} for ids in data if len(ids) == len(data[0])]
    arguments = TrainingArguments(
        str(folder), warmup_steps=0.1, report_to="none", dataloader_pin_memory=False, **settings
    )
    Trainer(model, arguments, train_dataset=examples).train(resume_from_checkpoint=resume)


def last_checkpoint(folder: Path) -> str | None:
    """The Trainer writes its state last, so a checkpoint without one was cut short."""
    whole = [str(state.parent) for state in folder.glob("checkpoint-*/trainer_state.json")]
    return max(whole, key=lambda name: int(name.rpartition("-")[2]), default=None)


def main(
    model_name: Annotated[str, typer.Argument(metavar="MODEL")],
    data: Annotated[Path, typer.Option(help="Text to calibrate and train on.")],
    out: Annotated[Path, typer.Option(help="A folder for the checkpoints and the result.")],
    sparsity: Annotated[str, typer.Option(help="A share such as 0.5, or 2:4.")] = "2:4",
    steps: Annotated[int, typer.Option(min=1)] = 200,
    batch: Annotated[int, typer.Option(min=1)] = 4,
    context: Annotated[int | None, typer.Option(min=2)] = None,
    learning_rate: float = 1e-4,
    save_every: Annotated[int, typer.Option(min=1)] = 50,
    resume: bool = False,
) -> None:
    pruned = out / "pruned"
    if resume and not pruned.is_dir():
        raise typer.BadParameter(f"{out} holds no run to resume")
    if not resume and out.exists() and (out.is_file() or any(out.iterdir())):
        raise typer.BadParameter(f"{out} is not empty; pass --resume, or choose another --out")

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    if resume:
        # The Trainer loads its checkpoint into a model that is already pruned.
        model = thinly.from_pretrained(pruned)
    else:
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokens = tokenize(tokenizer, read_text(data))
    text = windows(tokenizer, tokens, context_of(model.config, tokenizer, context))

    if not resume:
        method = thinly.SparseGPT(sparsity if sparsity == "2:4" else float(sparsity))
        calibration = [ids[None] for ids in spread(text, CALIBRATION_WINDOWS)]
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        print(thinly.prune(model, method, calibration=calibration))
        thinly.save_pretrained(model, pruned)

    # After prune, so that the Trainer builds its optimizer on the new parameters.
    fine_tune(
        model,
        text,
        out,
        last_checkpoint(out),
        max_steps=steps,
        per_device_train_batch_size=batch,
        learning_rate=learning_rate,
        save_steps=save_every,
        save_total_limit=2,
        logging_steps=10,
    )
    thinly.save_pretrained(model, out / "final")
    tokenizer.save_pretrained(out / "final")
    print(f"The model is in {out / 'final'}.")


if __name__ == "__main__":
    typer.run(main)
