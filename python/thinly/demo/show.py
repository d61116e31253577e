"""Runs the demo and presents its outcome."""

import copy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table

import thinly
from thinly._machine import device_name
from thinly._two_four import fp8_obstacle
from thinly.demo import text
from thinly.demo.model import ByteGPT
from thinly.demo.training import Run, Size

_TURNS = 20


def show(console: Console, device: torch.device, size: Size, data: bytes, plot: Path) -> None:
    train, held_out = (part.to(device) for part in text.split(data, size.context))
    torch.manual_seed(0)
    with device:
        dense = ByteGPT(size.width, size.depth, size.context)
    sparse = copy.deepcopy(dense)
    # The recipe for the same loss, sooner. A CPU would gain nothing from its rounding.
    dense_fp8 = thinly.Recipe(fp8=True, operand="none")
    thinly.sparsify(sparse, dense_fp8 if device.type == "cuda" else None, exclude="head")
    if device.type == "cuda":
        sooner = thinly.Recipe(weight_grad="mvue", fp8=True, operand="activations")
        thinly.sparsify(sparse, sooner, include=thinly.mlp_layers)
    models = {"dense": dense}
    if device.type == "cuda" and not fp8_obstacle(device, torch.bfloat16):
        rounded = models["dense FP8"] = copy.deepcopy(dense)
        thinly.sparsify(rounded, dense_fp8, exclude="head")
    runs = {name: Run(m, size, train, held_out) for name, m in (models | {"2:4": sparse}).items()}
    console.print(
        f"A byte-level GPT ({size.depth} layers, width {size.width}) on {len(data):,} bytes: "
        f"{size.steps} steps of {size.batch * size.context:,} tokens on {device_name(device)}."
    )

    # The runs take turns, so that a machine whose speed drifts treats them alike.
    turns = [len(part) for part in torch.arange(size.steps).tensor_split(_TURNS) if len(part)]
    for steps in track(turns, "Training dense and 2:4", console=console):
        for run in runs.values():
            run.advance(steps)

    with runs["2:4"].precision():
        console.print("", thinly.report(sparse), "", _table(runs), "")
    peer = min(models, key=lambda name: runs[name].step_time)
    console.print(verdict(runs[peer], runs["2:4"], peer))
    _figure(runs).savefig(plot, format=plot.suffix[1:] or "png", dpi=120)
    console.print(f"The plot is in {plot}.")


def verdict(dense: Run, sparse: Run, peer: str = "dense") -> str:
    speedup, gap = dense.step_time / sparse.step_time, sparse.loss - dense.loss
    loss = f"Its held-out loss is {abs(gap):.3f} {'higher' if gap >= 0 else 'lower'}."
    if speedup >= 1:
        return f"A 2:4 step is {speedup:.2f}x as fast as a {peer} one here. {loss}"
    return (
        f"2:4 is slower here: its step takes {1 / speedup:.2f}x as long as a {peer} one. {loss} "
        "It pays for wide layers on a Hopper GPU."
    )


def _table(runs: dict[str, Run]) -> Table:
    table = Table("", "held-out loss", "step time", box=None, pad_edge=False)
    for name, run in runs.items():
        table.add_row(name, f"{run.loss:.3f}", f"{1e3 * run.step_time:.1f} ms")
    return table


def _figure(runs: dict[str, Run]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        steps, seconds, losses = zip(*run.curve, strict=True)
        by_step.plot(steps, losses, marker=".", label=name)
        by_time.plot(seconds, losses, marker=".")
    by_step.set(xlabel="steps", ylabel="held-out loss, nats per byte")
    by_time.set(xlabel="seconds of training")
    by_step.legend()
    return figure
