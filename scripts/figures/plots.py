"""The README's plot. The image holds a digest of what it shows, by which a stale one is known."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from markup import age
from matplotlib.figure import Figure
from runs import NotRun, Runs, fp8_over_bf16, means


@dataclass(frozen=True)
class Plot:
    """Speeds over dense, against tokens."""

    file: str
    title: str
    lines: dict[str, dict[int, float]]

    def markdown(self, folder: str) -> str:
        return f"![{self.title}]({folder}{self.file})"

    def is_in(self, image: Path) -> bool:
        return image.exists() and self._digest().encode() in image.read_bytes()

    def draw(self, image: Path) -> None:
        figure = Figure(figsize=(8, 3.8), layout="constrained")
        axes = figure.subplots()
        for label, speeds in self.lines.items():
            axes.plot(*zip(*sorted(speeds.items()), strict=True), "o-", label=label, markersize=4)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted({tokens for speeds in self.lines.values() for tokens in speeds}))
        axes.set(title=self.title, xlabel="tokens in a call", ylabel="speed over dense")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.axhline(1, color="black", linewidth=1)
        axes.axhspan(0, 1, color="red", alpha=0.07)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        figure.legend(fontsize="small", loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(image, dpi=100, metadata={"Comment": self._digest(), "Software": None})

    def _digest(self) -> str:
        points = {
            label: [f"{t} {s:.3f}" for t, s in line.items()] for label, line in self.lines.items()
        }
        return hashlib.sha256(repr((self.title, points)).encode()).hexdigest()


def serving_plot(runs: Runs) -> Plot:
    entry = runs["serving"]
    fp8, bf16 = ({t: c.speedup for t, c in means(entry, p).items()} for p in ("FP8", "bf16"))
    lines = {
        "2:4 in FP8, over dense FP8": fp8,
        "2:4 in FP8, over dense bf16": fp8_over_bf16(entry),
        "2:4 in bf16, over dense bf16": bf16,
    }
    if not (lines := {label: speeds for label, speeds in lines.items() if speeds}):
        raise NotRun("means in `serving`")
    return Plot("serving.png", f"Serving Llama-8B's layers on {entry.machine}{age(entry)}", lines)


FIGURES = [serving_plot]
