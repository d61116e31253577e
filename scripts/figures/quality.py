"""The tables of what pruning costs a model."""

from markup import limited, paragraph, source, table
from runs import NotRun, Runs, amount, amounts

from thinly.bench import Amount
from thinly.bench.results import Entry

_METHODS = {
    "dense": "Dense",
    "magnitude": "Magnitude",
    "wanda": "Wanda",
    "sparsegpt": "SparseGPT",
    "refit": "Refit",
}
_PATTERNS = {"": "", "50": "50%", "80": "80%", "2of4": "2:4"}
_STEPS = {
    "": "",
    "fp8": ", in FP8",
    "distilled": ", distilled",
    "distilled-fp8": ", distilled, in FP8",
    "keep10": ", `keep_dense=0.1`",
    "keep25": ", `keep_dense=0.25`",
}
_HEADINGS = ["Pattern", "WikiText-2", "Python's documentation"]


def scores(runs: Runs, suite: str) -> tuple[dict[str, Amount], list[Entry]]:
    """A model's figures. Rows take long, so they may come from several machines."""
    entries = [entry for entry in runs.entries if entry.suite == suite]
    if not entries:
        raise NotRun(f"run of `{suite}`")
    return {name: one for entry in entries for name, one in amounts(entry).items()}, entries


def _table(runs: Runs, suite: str, title: str) -> str:
    """By pattern, and then by method."""
    found, entries = scores(runs, suite)
    digits = 2 if suite.startswith("perplexity") else 3

    def order(parts: list[str]) -> tuple[int, int, int]:
        method, pattern, step = parts
        return (
            list(_PATTERNS).index(pattern),
            list(_METHODS).index(method),
            list(_STEPS).index(step),
        )

    def cell(amount: Amount | None) -> str:
        if amount is None:
            return ""
        return limited(amount) if amount.held is False else f"{amount.value:.{digits}f}"

    names = (name.removesuffix(": packed") for name in found if name.endswith(": packed"))
    rows = []
    for parts in sorted(([*name.split("-", 2), "", ""][:3] for name in names), key=order):
        (method, pattern, step), name = parts, "-".join(filter(None, parts))
        cells = [cell(found.get(f"{name}: {column}")) for column in ("packed", "other")]
        rows.append([_METHODS[method] + _STEPS[step], _PATTERNS[pattern], *cells])
    return table([title, *_HEADINGS], rows, *entries)


def perplexity(runs: Runs) -> str:
    found, _ = scores(runs, "perplexity")
    text = _table(runs, "perplexity", "GPT-2")
    notes = []
    if gap := found.get("the largest gap to a twin"):
        share = f"{gap.limit:g}%" if gap.held else limited(gap)
        notes.append(f"`densify` changes a pruned model's perplexity by at most {share}.")
    if cost := found.get("refit-2of4 over sparsegpt-2of4: seconds"):
        notes.append(f"Refit takes {limited(cost)} SparseGPT's processor time, on shared cores.")
    return "\n\n".join([text, *map(paragraph, notes)])


def other_models(runs: Runs) -> str:
    parts = []
    for suite in dict.fromkeys(entry.suite for entry in runs.entries):
        measure, _, model = suite.partition(", ")
        if model and measure in ("perplexity", "agreement"):
            parts.append(_table(runs, suite, f"{model}, {measure}"))
    if not parts:
        raise NotRun("run on another model")
    return "\n\n".join(parts)


def refit_cost(runs: Runs) -> str:
    entry = runs["refit"]
    time, memory = (limited(amount(entry, name)) for name in ("time", "memory"))
    cost = (
        f"Refit takes {time} and {memory} for one block of Llama-8B's shape, with 128 windows of "
        "2048 tokens."
    )
    return paragraph(f"{cost} {source(entry)}")


FIGURES = [perplexity, other_models, refit_cost]
