"""The options and the console that several commands share."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console


class Device(Enum):
    cpu = "cpu"
    cuda = "cuda"


class Precision(Enum):
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"


DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DeviceOption = Annotated[Device | None, typer.Option(help="By default the GPU, if there is one.")]
DtypeOption = Annotated[Precision | None, typer.Option(help="By default, the model's own.")]
ModelArgument = Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")]
OutOption = Annotated[Path, typer.Option(help="A new or empty folder for the result.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the model in --out.")]
ContextOption = Annotated[
    int | None,
    typer.Option(min=2, help="Tokens in a window. By default the model's most, up to 2048."),
]


def new_console() -> Console:
    # A log has no width of its own, and tables read best unfolded.
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)


def chosen_dtype(choice: Precision | None) -> torch.dtype | None:
    return None if choice is None else DTYPES[choice.value]


def chosen_device(choice: Device | None) -> torch.device:
    if choice is Device.cuda and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device; use --device cpu")
    return torch.device("cuda" if choice is not Device.cpu and torch.cuda.is_available() else "cpu")
