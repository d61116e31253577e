"""`thinly inspect`."""

from collections.abc import Iterable
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from thinly import checkpoint
from thinly._paths import expanded
from thinly._printing import printable
from thinly.cli.options import new_console
from thinly.cli.source import Source
from thinly.layers import ExpertMatrix, is_linear, named_layers, parameter_bytes, weight_and_mask
from thinly.records import size_text

# A layer's name, format, shape, dtype, sparsity and bytes.
Row = tuple[str, str, tuple[int, ...], torch.dtype, float, int]


def inspect(
    model: Annotated[
        str, typer.Argument(help="A file or folder that thinly saved, or any transformers model.")
    ],
) -> None:
    """List a model's layers, with their formats and sizes."""
    console, path = new_console(), expanded(model)
    if not (path.is_file() or checkpoint.is_checkpoint(path)):
        source = Source(model)
        if source.folder is None or not source.is_sparse:
            console.print(_table(_dense_rows(source.model(torch.device("cpu")))))
            console.print("The model is dense. Sparsity here is the share of zeros.")
            return
        path = source.folder
    contents = checkpoint.describe(path)
    rows = [(x.name, x.format, _shape(x), x.dtype, x.sparsity, x.bytes) for x in contents.layers]
    if rows:
        console.print(_table(rows))
    print_summary(console, contents)


def print_summary(
    console: Console, contents: checkpoint.Contents, before: int | None = None
) -> None:
    """`before` is the size of the model that it was made from."""
    layers = contents.layers
    if dense := sum(layer.dense_bytes for layer in layers):
        size = sum(layer.bytes for layer in layers)
        console.print(
            f"Sparse layers: {len(layers)}, in {size_text(size)}, "
            f"which is {size / dense:.1%} of their dense {size_text(dense)}."
        )
    else:
        console.print("No sparse layers.")
    whole = size_text(contents.bytes)
    if before:
        whole = f"{size_text(before)} before, and now {whole}"
    console.print(f"The whole model: {whole}, in format version {contents.version}.")


def _shape(layer: checkpoint.StoredLayer) -> tuple[int, ...]:
    if layer.experts:
        return layer.experts, layer.out_features // layer.experts, layer.in_features
    return layer.out_features, layer.in_features


def _dense_rows(model: Any) -> Iterable[Row]:
    for name, layer in named_layers(model):
        if is_linear(layer) or isinstance(layer, ExpertMatrix):
            if isinstance(layer, ExpertMatrix):
                weight = layer.oriented(layer.weight)
            else:
                weight = weight_and_mask(f"layer {name!r}", layer)[0]
            zeros = 1 - int(weight.count_nonzero()) / max(weight.numel(), 1)
            yield name, "dense", weight.shape, weight.dtype, zeros, parameter_bytes(layer)


def _table(rows: Iterable[Row]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("layer", "format", "out x in", "dtype"):
        table.add_column(heading, overflow="fold")
    for heading in ("sparsity", "size"):
        table.add_column(heading, justify="right")
    for name, format, shape, dtype, sparsity, size in rows:
        cells = [
            printable(name) or "(model)",
            format,
            " x ".join(map(str, shape)),
            str(dtype).split(".")[-1],
        ]
        table.add_row(*cells, f"{sparsity:.1%}", size_text(size))
    return table
