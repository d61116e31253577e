"""The tables of the GPU's suites."""

from markup import cases_table, limited, over, paragraph, sentence_case, span, table, taken
from runs import Runs, amounts, case, starting


def product(runs: Runs) -> str:
    plain, fp8 = runs["product"], runs["fp8"]
    rows = []
    for one in plain.cases:
        other = case(fp8, one.name)
        rows.append(
            [one.name, taken(one), over(one, "dense"), over(one), taken(other), over(other)]
        )
    headings = ["Tokens, out, in", "bf16", "Over dense", "Over cuSPARSELt", "FP8", "Over dense FP8"]
    return table(headings, rows, plain, fp8)


def tile(runs: Runs) -> str:
    rows = [[c.name, taken(c), taken(c, "copy"), over(c)] for c in runs["tile"].cases]
    return table(["Matrix", "thinly", "A copy", "Over torch's tile kernel"], rows, runs["tile"])


def mlps(runs: Runs) -> str:
    entries = runs["mlp"], runs["recipes"]
    rows = [
        [c.name, taken(c), *(over(c, peer) for peer in ("dense", "compiled", "compiled FP8"))]
        for entry in entries
        for c in entry.cases
    ]
    headings = ["Case", "thinly", "Over dense", "Over compiled dense", "Over compiled FP8"]
    return table(headings, rows, *entries)


def step(runs: Runs) -> str:
    return cases_table(runs["step"].cases, runs["step"])


def few_tokens(runs: Runs) -> str:
    cells: dict[str, dict[int, str]] = {}
    for one in runs["few-tokens"].cases:
        row, _, tokens = one.name.partition(", tokens ")
        cells.setdefault(row, {})[int(tokens)] = over(one)
    counts = sorted({tokens for row in cells.values() for tokens in row})
    rows = [[name, *(row.get(tokens, "") for tokens in counts)] for name, row in cells.items()]
    headings = ["Over dense", *(f"{n} token{'s' * (n > 1)}" for n in counts)]
    return table(headings, rows, runs["few-tokens"])


def decode(runs: Runs) -> str:
    entry = runs["decode"]
    rows = [[c.name, taken(c, "dense"), taken(c), over(c)] for c in entry.cases]
    rows[0] += [limited(amount) for amount in entry.amounts]
    headings = ["Case", "Dense", "thinly", "Over dense", *map(sentence_case, amounts(entry))]
    return table(headings, rows, entry)


def weak_spots(runs: Runs) -> str:
    return cases_table(runs["weak-spots"].cases, runs["weak-spots"])


def blocks(runs: Runs) -> str:
    entry = runs["block"]
    products = [c for c in entry.cases if "Triton BSR" in c.microseconds]
    rows = [
        [sentence_case(c.name), taken(c), over(c, "dense"), over(c, "Triton BSR")] for c in products
    ]
    layers = [c for c in entry.cases if c not in products and (c.floor or c.speedup < 1)]
    kernel = table(["The kernel alone", "thinly", "Over dense", "Over Triton"], rows)
    return f"{kernel}\n\n{cases_table(layers, entry)}"


def tuning(runs: Runs) -> str:
    cells: dict[str, list[str]] = {}
    for amount in runs["tuning"].amounts:
        cells.setdefault(amount.name.rpartition(", ")[0], []).append(limited(amount))
    rows = [[sentence_case(name), *times] for name, times in cells.items()]
    return table(["Pattern", "The first time", "From the cache"], rows, runs["tuning"])


def fixed(runs: Runs) -> str:
    entry = runs["fixed"]
    rows = [[sentence_case(c.name), over(c), "", c.note] for c in starting(entry, "unstructured")]
    for prefix, name in (("2:4", "2:4, forward"), ("portable", "The portable 2:4 product alone")):
        *shapes, mean = starting(entry, prefix)
        rows.append([f"{name}, geometric mean", over(mean), span(c.speedup for c in shapes), ""])
    return table(["Case", "Over dense", "Across the nine shapes", "Kernel"], rows, entry)


def csr(runs: Runs) -> str:
    entry = runs["csr"]
    rows = [
        [a.name.removeprefix("SpMM, "), taken(a), over(a), taken(b), over(b)]
        for a, b in zip(starting(entry, "SpMM"), starting(entry, "SDDMM"), strict=True)
    ]
    text = table(["Sparsity", "SpMM", "Over Sputnik", "SDDMM", "Over Sputnik"], rows, entry)
    if real := [c for c in entry.cases if c.baseline == "cuSPARSE"]:
        *each, mean = real
        text += "\n\n" + paragraph(
            f"On {len(each)} DLMC patterns at 2048 tokens, SpMM's speed over cuSPARSE is "
            f"{span(c.speedup for c in each)}, with a geometric mean of {over(mean)}."
        )
    return text


FIGURES = [product, tile, mlps, step, few_tokens, decode, weak_spots, blocks, tuning, fixed, csr]
