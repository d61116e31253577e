"""The `thinly` command."""

import sys
import warnings
from typing import Any

import torch
import typer

from thinly.bench.cases import BenchmarkError
from thinly.cli import benchmarking, demonstration, densifying, evaluation, inspection, pruning

app = typer.Typer(
    help="Sparse linear layers that are faster than dense.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("prune")(pruning.prune)
app.command("eval")(evaluation.evaluate)
app.command("inspect")(inspection.inspect)
app.command("densify")(densifying.densify)
app.command("demo")(demonstration.demo)
app.command("bench")(benchmarking.bench)


def _one_line(message: object) -> str:
    return "thinly: " + " ".join(str(message).split())


def main() -> None:
    # typer exports only a subclass of the error that it raises for a bad command line.
    usage_error: Any = typer.BadParameter.__base__
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(_one_line(message), file=sys.stderr)
            status = app(sys.argv[1:] or ["--help"], standalone_mode=False)
    except usage_error as error:
        print(_one_line(error.format_message()), file=sys.stderr)
        status = error.exit_code
    except (ValueError, OSError, BenchmarkError, torch.OutOfMemoryError) as error:
        status = _one_line(error)
    sys.exit(status or 0)
