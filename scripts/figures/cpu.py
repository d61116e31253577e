"""The tables of the CPU's suites, on every processor."""

import re

from markup import over, sentence_case, table, taken
from runs import Runs, amounts

from thinly.bench.cases import Case


def cpu_layers(runs: Runs) -> str:
    """Cases that differ only in the layer's shape share a cell."""
    entries = runs.every("cpu")
    groups: dict[str, list[list[Case]]] = {}
    for column, entry in enumerate(entries):
        for one in entry.cases:
            if one.floor is not None:
                name = re.sub(r", \d+ x \d+", "", one.name)
                groups.setdefault(name, [[] for _ in entries])[column].append(one)
    rows = []
    for name, cells in groups.items():
        cases = [one for cell in cells for one in cell]
        baseline = " or ".join(sorted({one.baseline for one in cases}))
        results = [" / ".join(map(over, cell)) for cell in cells]
        rows.append([sentence_case(name), baseline, f"{cases[0].floor:.2f}x", *results])
    return table(["Case", "Over", "Floor", *(e.machine.name for e in entries)], rows, *entries)


def cpu_kernels(runs: Runs) -> str:
    entries, rows = runs.every("cpu-kernels"), []
    products = ("output", "input gradient", "weight gradient")
    for entry in entries:
        rates = amounts(entry)
        peak = rates.pop("FMA peak", None)
        shares = {
            name: f"{rate.value / peak.value:.0%}" if peak else rate.outcome
            for name, rate in rates.items()
        }
        machine = f"{entry.machine.name}, {peak.outcome if peak else 'no peak'}"
        for pattern in dict.fromkeys(name.rpartition(", ")[0] for name in rates):
            cells = [shares.get(f"{pattern}, {product}", "expands") for product in products]
            rows.append([machine, sentence_case(pattern), *cells])
            machine = ""
    return table(["Processor and peak", "Pattern", *map(sentence_case, products)], rows, *entries)


def encoder(runs: Runs) -> str:
    return _by_processor(runs, "encoder", "Dense")


def registry(runs: Runs) -> str:
    return _by_processor(runs, "registry", "`autograd.Function`")


def _by_processor(runs: Runs, suite: str, baseline: str) -> str:
    entries = runs.every(suite)
    rows = [
        [e.machine.name, taken(c, c.baseline), taken(c), over(c)] for e in entries for c in e.cases
    ]
    return table(["Processor", baseline, "thinly", "Ratio"], rows, *entries)


FIGURES = [cpu_layers, cpu_kernels, encoder, registry]
