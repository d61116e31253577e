"""`thinly demo`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from thinly._paths import expanded
from thinly.cli.options import DeviceOption, chosen_device, new_console


def demo(
    data: Annotated[
        Path | None, typer.Option(help="A text file. By default, Python's standard library.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps for each run.")] = None,
    plot: Annotated[Path, typer.Option(help="Where the plot goes.")] = Path("thinly-demo.png"),
    device: DeviceOption = None,
) -> None:
    """Train a small transformer dense and 2:4 from the same seed, and compare them."""
    # matplotlib takes a while to import, and only this command needs it.
    from thinly.demo import show, text, training

    plot = expanded(plot)
    if not plot.parent.is_dir() or plot.is_dir() or plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {plot}; name a .png, .svg or .pdf in a folder that exists")
    where = chosen_device(device)
    size = training.SIZES[where.type]
    content = text.standard_library() if data is None else text.read_file(expanded(data))
    show.show(new_console(), where, replace(size, steps=steps or size.steps), content, plot)
