"""The tables of the CPU's suites, on every processor."""

import math

from markup import machine, over, ratio, sentence_case, spread, table
from runs import Runs, amounts, matching

from thinly.bench.cases import Case
from thinly.bench.results import Entry
from thinly.bench.suites.int8 import INT8

# What is timed, the suite, and its cases.
_ROWS = [
    ("Unstructured 99%", "cpu", r"unstructured 99%, .*backward"),
    ("Unstructured 90%", "cpu", r"unstructured 90%, .*backward"),
    ("Unstructured 80%", "cpu", r"unstructured 80%, .*backward"),
    ("Unstructured 60%", "cpu", r"unstructured 60%, .*backward"),
    ("Blocks of 32 at 80%", "cpu", r"blocks of 32, .*backward"),
    ("2:4, and lower sparsities", "cpu", r"(.* (5|20|40)%|fixed 2:4|SemiSparseLinear), .*backward"),
    ("Unstructured 80%, one token's output", "cpu", r".*, 1 token"),
    ("Real pruned networks' outputs, in the mean", "cpu", r"DLMC.*"),
    ("DistilBERT at 90%, inference", "encoder", r".*"),
]


def cpu_layers(runs: Runs) -> str:
    entries = [entry for suite in ("cpu", "encoder") for entry in runs.every(suite)]
    processors, rows = list(dict.fromkeys(map(machine, entries))), []
    for words, suite, pattern in _ROWS:
        cells: dict[str, list[Case]] = {name: [] for name in processors}
        for entry in runs.every(suite):
            cells[machine(entry)] += matching(entry, pattern)
        peers = sorted({one.baseline for cases in cells.values() for one in cases})
        if peers:
            rows.append([words, " or ".join(peers), *map(spread, cells.values())])
    return table(["Case", "Peer", *processors], rows, *entries)


def as_good_as_int8(entry: Entry) -> str | None:
    """The name of the sparsest model that agrees with dense as well as int8 does."""
    scores = {a.name.partition(": ")[0]: a.value for a in entry.amounts}
    aim = scores.pop(INT8, math.inf)
    return next((name for name, score in scores.items() if score >= aim), None)


def int8(runs: Runs) -> str:
    entry = runs["int8"]
    scores, equal = amounts(entry), as_good_as_int8(entry)
    timed = {one.name: one for one in entry.cases}

    def row(words: str, name: str, speeds: list[str]) -> list[str]:
        return [words, f"{scores[f'{name}: agreement'].value:.3f}", *speeds]

    names = dict.fromkeys(name.partition(", ")[0] for name in timed)
    *_, last = names
    sizes = [name.partition(", ")[2] for name in timed if name.startswith(f"{last},")]
    times = [timed[f"{last}, {size}"].microseconds for size in sizes]
    rows = [row(INT8, INT8, [ratio(each["dense"] / each[INT8]) for each in times])]
    for name in reversed(names):
        if name == last or int(name[-3:-1]) >= 50:
            words = sentence_case(name) + ", at equal quality" * (name == equal)
            rows.append(row(words, name, [over(timed[f"{name}, {s}"], "dense") for s in sizes]))
    return table(["Over dense fp32", "Agreement", *map(sentence_case, sizes)], rows, entry)


FIGURES = [cpu_layers, int8]
