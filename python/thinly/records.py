"""What the whole-model calls return."""

import io
from dataclasses import dataclass, field

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from thinly._printing import printable


@dataclass(frozen=True)
class LayerReport:
    """One layer.

    Attributes:
        name: Its qualified name.
        format: "2:4", "block" or "unstructured", or "dense" where nothing is pruned.
        sparsity: The share of weights that is pruned.
        bytes: What its parameters and pattern take.
        kernel: The back end that multiplies, or "expand" for torch's dense product.
        fused: Whether it runs as part of a fused MLP.
        reason: Why it expands, or runs unfused or without FP8, else None.
        speedup: Its measured speed over dense, else None.
    """

    name: str
    format: str
    sparsity: float
    bytes: int
    kernel: str
    fused: bool = False
    reason: str | None = None
    speedup: float | None = None


@dataclass
class Report:
    """Prints as a table.

    Attributes:
        layers: thinly's layers.
        skipped: The names of what holds matrix weights and was not converted, with the reasons.
        coverage: The share of the whole model's matrix weights that is converted. Experts and
            convolutions count, and embeddings do not.
    """

    layers: list[LayerReport] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    coverage: float = 0.0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        reasons = list(dict.fromkeys(layer.reason for layer in self.layers if layer.reason))
        timed = any(layer.speedup is not None for layer in self.layers)
        table = Table(box=None, pad_edge=False)
        table.add_column("layer", overflow="fold")
        table.add_column("format")
        for heading in ("sparsity", "size", *(["speedup"] if timed else [])):
            table.add_column(heading, justify="right")
        table.add_column("kernel")
        for layer in self.layers:
            kernel = layer.kernel + (", fused" if layer.fused else "")
            note = f" ({reasons.index(layer.reason) + 1})" if layer.reason else ""
            speedup = "" if layer.speedup is None else f"{layer.speedup:.2f}x"
            cells = [layer.name or "(model)", layer.format, f"{layer.sparsity:.0%}"]
            cells += [size_text(layer.bytes), *([speedup] if timed else []), kernel + note]
            table.add_row(*map(_plain, cells))
        yield table if self.layers else Text("No sparse layers.")
        for number, reason in enumerate(reasons, 1):
            yield _plain(f"({number}) {reason}")
        for name, reason in self.skipped.items():
            yield _plain(f"Skipped {name}: {reason}")
        yield Text(f"Coverage: {self.coverage:.1%} of the model's matrix weights are converted.")

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _plain(words: str) -> Text:
    """The console may be the user's own, which reads markup in a string."""
    return Text(printable(words))


def size_text(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
