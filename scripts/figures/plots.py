"""The plots. Each image holds a digest of what it shows, by which a stale one is known."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from markup import source
from matplotlib.figure import Figure
from runs import PRECISIONS, Runs, by_tokens, case

from thinly.bench.results import Entry

Lines = dict[str, list[tuple[float, float]]]
_SPEED = "speed over dense"


@dataclass(frozen=True)
class Plot:
    file: str
    title: str
    labels: tuple[str, str]
    lines: Lines
    entries: list[Entry]

    def markdown(self, folder: str) -> str:
        return f"![{self.title}]({folder}{self.file})\n\n{source(*self.entries)}"

    def is_in(self, image: Path) -> bool:
        return image.exists() and self._digest().encode() in image.read_bytes()

    def draw(self, image: Path) -> None:
        figure = Figure(figsize=(8, 4.8), layout="constrained")
        axes = figure.subplots()
        for label, points in self.lines.items():
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=label, markersize=4)
        axes.set(title=self.title, xlabel=self.labels[0], ylabel=self.labels[1])
        if self.labels[0] == "tokens":
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        if self.labels[1] == _SPEED:
            if max(y for points in self.lines.values() for _, y in points) > 2.5:
                axes.set_yscale("log", base=2)
            axes.yaxis.set_major_formatter("{x:g}x")
            axes.axhline(1, color="black", linewidth=1)
            bottom = min(axes.get_ylim()[0], 0.5)
            axes.axhspan(bottom, 1, color="red", alpha=0.07, label="slower than dense")
            axes.set_ylim(bottom=bottom)
        axes.grid(alpha=0.3)
        figure.legend(fontsize="small", loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(image, dpi=100, metadata={"Comment": self._digest(), "Software": None})

    def _digest(self) -> str:
        return hashlib.sha256(repr((self.title, self.labels, self.lines)).encode()).hexdigest()


def _lines(entry: Entry, pattern: str, label: str) -> Lines:
    """Of the cases that match: the group `x` against the speed, with `label` as a template."""
    lines: Lines = {}
    for one in entry.cases:
        if match := re.fullmatch(pattern, one.name):
            point = float(match["x"]), round(one.over("dense"), 3)
            lines.setdefault(match.expand(label), []).append(point)
    return lines


def _cards(entries: list[Entry]) -> str:
    return " and ".join(dict.fromkeys(entry.machine.name for entry in entries))


def tokens_plot(runs: Runs) -> Plot:
    entries = [runs["few-tokens"]]
    lines = _lines(entries[0], r"(.*, 14336 x 4096), tokens (?P<x>\d+)", r"\1")
    title = f"A pruned layer's output in bf16, on {_cards(entries)}"
    return Plot("gpu-tokens.png", title, ("tokens", _SPEED), lines, entries)


def serving_plot(runs: Runs) -> Plot:
    entry, lines = runs["serving"], {}
    for precision in PRECISIONS:
        lines[f"2:4 in {precision}, over dense {precision}"] = [
            (tokens, round(one.speedup, 3))
            for tokens, cases in by_tokens(entry, precision).items()
            for one in cases
            if "mean" in one.name
        ]
    title = f"Llama-8B's four layers, geometric mean, on {entry.machine}"
    shown = {label: points for label, points in lines.items() if points}
    return Plot("serving.png", title, ("tokens", _SPEED), shown, [entry])


def sparsity_plot(runs: Runs) -> Plot:
    block, fixed = entries = [runs["block"], runs["fixed"]]
    lines = _lines(block, r"(blocks of \d+), (?P<x>\d+)%", r"\1, the kernel alone")
    lines |= _lines(
        fixed, r"unstructured (?P<x>\d+)%, forward and backward", "unstructured, both ways"
    )
    lines["2:4, forward"] = [(50, round(case(fixed, "2:4, forward, geometric mean").speedup, 3))]
    title = f"Thousands of tokens in bf16, on {_cards(entries)}"
    return Plot("gpu-sparsity.png", title, ("sparsity, %", _SPEED), lines, entries)


def cpu_plot(runs: Runs) -> Plot:
    entries, lines = runs.every("cpu"), {}
    for entry in entries:
        lines |= _lines(
            entry, r"unstructured (?P<x>\d+)%, 3072 x 768, forward and backward", entry.machine.name
        )
    title = "Unstructured, forward and backward in fp32: 512 tokens, 3072 x 768"
    return Plot("cpu-sparsity.png", title, ("sparsity, %", _SPEED), lines, entries)


def loss_plot(runs: Runs) -> Plot:
    entry = runs["time-to-loss"]
    lines: Lines = {}
    for run, (*_, (seconds, loss)) in entry.curves.items():
        lines.setdefault(run.partition(": ")[0], []).append((seconds, loss))
    title = f"Where each run ends, on {entry.machine}"
    labels = ("seconds of training", "held-out loss, nats per byte")
    return Plot("time-to-loss.png", title, labels, lines, [entry])


FIGURES = [serving_plot, tokens_plot, sparsity_plot, cpu_plot, loss_plot]
