"""The tables of the GPU's suites."""

import re

from markup import (
    age,
    limited,
    machine,
    over,
    paragraph,
    sentence_case,
    source,
    span,
    spread,
    table,
    taken,
)
from runs import PRECISIONS, NotRun, Runs, by_tokens, matching, starting

from thinly.bench.cases import Case
from thinly.bench.results import Entry
from thinly.bench.suites.serving import DENSE_FP8


def mlps(runs: Runs) -> str:
    entry = runs["recipes"]
    rows = [
        [sentence_case(c.name), *(over(c, peer) for peer in ("compiled FP8", "compiled", "dense"))]
        for c in entry.cases
        if c.floor or c.name.startswith("Llama")
    ]
    return table(["Case", "Over compiled FP8", "Over compiled bf16", "Over eager"], rows, entry)


def eager(runs: Runs) -> str:
    entry = runs["weak-spots"]
    rows = [
        [sentence_case(c.name.partition(", forward")[0]), taken(c), over(c)] for c in entry.cases
    ]
    return table(["Case", "Time", "Over dense"], rows, entry)


def serving(runs: Runs) -> str:
    entry, rows = runs["serving"], []
    cells = [by_tokens(entry, precision) for precision in PRECISIONS]
    for tokens in sorted({tokens for each in cells for tokens in each}):
        row = [str(tokens)]
        for cases in (each.get(tokens, []) for each in cells):
            shapes = sorted((c for c in cases if "mean" not in c.name), key=lambda c: c.speedup)
            row += [spread([c for c in cases if "mean" in c.name]), spread(shapes[:1])]
        rows.append(row)
    headings = ["Tokens", "bf16, over dense bf16", "Worst", "FP8, over dense FP8", "Worst"]
    return table(headings, rows, entry)


def sweep(runs: Runs) -> str:
    entry, sentences = runs["sweep"], []
    for precision in PRECISIONS:
        if cases := starting(entry, precision):
            worst = min(cases, key=lambda one: one.speedup).name.partition(", ")[2]
            sentences.append(f"In {precision} the range is {spread(cases)}, lowest at {worst}.")
    return paragraph(" ".join([*sentences, source(entry)]))


def decode(runs: Runs) -> str:
    entries, rows = runs.any_of("serving", "decode"), []
    for entry in entries:
        size = "".join(limited(a) for a in entry.amounts if "on the card" in a.name)
        for one in starting(entry, "Llama-8B"):
            name = one.name.partition(", ")[2].replace("2:4,", "2:4 in bf16,") + age(entry)
            rows.append([name, taken(one), over(one, DENSE_FP8), over(one, "dense"), size])
    return table(["Case", "A step", "Over dense FP8", "Over dense bf16", "Bytes"], rows, *entries)


def experts(runs: Runs) -> str:
    entry, rows = runs["experts"], []
    counts = sorted({int(c.name.rpartition(" ")[2]) for c in starting(entry, PRECISIONS)})
    for words, prefix in (("The module", ""), ("Its products", "products, ")):
        for precision in PRECISIONS:
            cells = by_tokens(entry, prefix + precision)
            peers = {one.baseline for cases in cells.values() for one in cases}
            name = f"{words} in {precision}, over {' or '.join(sorted(peers))}"
            rows += [[name, *(spread(cells.get(n, [])) for n in counts)]] if cells else []
    text = table(["Tokens", *map(str, counts)], rows)
    training = [f"Training runs at {over(c)} the speed of dense." for c in starting(entry, "spars")]
    return f"{text}\n\n{paragraph(' '.join([*training, source(entry)]))}"


def few_tokens(runs: Runs) -> str:
    return _grid(runs["few-tokens"], "Tokens", r"(?P<row>\d+%), .*, tokens (?P<column>\d+)")


def blocks(runs: Runs) -> str:
    return _grid(runs["block"], "Block side", r"blocks of (?P<column>\d+), (?P<row>\d+%), tuned")


def _grid(entry: Entry, corner: str, pattern: str) -> str:
    cells: dict[str, dict[str, list[Case]]] = {}
    for one in entry.cases:
        if match := re.fullmatch(pattern, one.name):
            cells.setdefault(match["row"], {}).setdefault(match["column"], []).append(one)
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [[name, *(spread(row.get(c, [])) for c in columns)] for name, row in cells.items()]
    return table([corner, *columns], rows, entry)


# What is timed, the suite, its cases, and the peer if it is not their baseline.
_SUMMARIES = [
    ("The 2:4 product in FP8", "fp8", r"\d.*", None),
    ("The same in bf16", "product", r"\d.*", "dense"),
    ("The same", "product", r"\d.*", None),
    ("The same with the portable kernel", "fixed", r"portable product.*", None),
    ("Unstructured 50% to 99%, training", "fixed", r"unstructured.*", None),
    ("Blocks of 128 at 90%, training", "block", r".*forward and backward", None),
    ("The block kernel", "block", r"blocks of \d+, \d+%", "Triton BSR"),
    ("Unstructured products in fp32", "csr", r"(?!.*mean).*", None),
]


def kernels(runs: Runs) -> str:
    rows = []
    for words, suite, pattern, peer in _SUMMARIES:
        if suite in runs and (cases := matching(runs[suite], pattern)):
            speeds = spread(cases) if peer is None else span(c.over(peer) for c in cases)
            where = f"`{suite}`, {machine(runs[suite])}"
            rows.append([words, peer or cases[0].baseline, speeds, where])
    if not rows:
        raise NotRun("run of a kernel")
    return table(["Case", "Peer", "Speed", "Suite"], rows)


def tuning(runs: Runs) -> str:
    entry = runs["tuning"]
    first, cached = (
        limited(max((a for a in entry.amounts if a.name.endswith(kind)), key=lambda a: a.value))
        for kind in ("first time", "cache")
    )
    return paragraph(
        f"`tune` takes up to {first} for 100 layers of five shapes, or {cached} from its cache. "
        + source(entry)
    )


FIGURES = [mlps, eager, serving, sweep, decode, experts, few_tokens, blocks, kernels, tuning]
