"""Remakes the docs' tables and plots from benchmarks/results.json.

    python scripts/figures            # rewrites what is out of date
    python scripts/figures FILE...    # first merges those results files into it
    python scripts/figures --check    # only lists it, and exits with 1 if there is any

In a page, what stands between `<!-- figure: NAME -->` and `<!-- end -->` is written by the function
NAME of one of the modules here.
"""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

import cpu
import equal_loss
import gpu
import plots
import quality
import summary
from markup import paragraph
from runs import NotRun, Runs

from thinly.bench import results

RESULTS = "benchmarks/results.json"
REGION = re.compile(r"(<!-- figure: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WRITERS = {
    writer.__name__: writer
    for module in (cpu, equal_loss, gpu, plots, quality, summary)
    for writer in module.FIGURES
}


def remake(root: Path, write: bool) -> list[Path]:
    """The files that differ from what the results give."""
    runs, stale = Runs(results.read(root / RESULTS)), []

    def region(folder: str, match: re.Match[str]) -> str:
        try:
            figure = WRITERS[match[2]](runs)
        except NotRun as missing:
            figure = paragraph(f"The results file has no {missing}.")
        if isinstance(figure, plots.Plot):
            image = root / "docs" / figure.file
            if not figure.is_in(image):
                stale.append(image)
                if write:
                    figure.draw(image)
            figure = figure.markdown(folder)
        return f"{match[1]}{figure}\n{match[3]}"

    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        images = "docs/" if page.parent == root else ""
        if (made := REGION.sub(partial(region, images), text)) != text:
            stale.append(page)
            if write:
                page.write_text(made, encoding="utf-8")
    return stale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="results files to merge, oldest first")
    parser.add_argument("--check", action="store_true", help="change nothing")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="a checkout")
    options = parser.parse_args()
    if options.files and options.check:
        parser.error("--check changes nothing, so it takes no files")
    if options.files:
        try:
            merged = [entry for file in options.files for entry in results.read(file)]
        except ValueError as error:
            parser.error(str(error))
        results.record(options.root / RESULTS, merged)
    stale = remake(options.root, write=not options.check)
    for path in stale:
        print("Out of date:" if options.check else "Remade:", path.relative_to(options.root))
    sys.exit(1 if stale and options.check else 0)


if __name__ == "__main__":
    main()
