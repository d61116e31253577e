"""The tables of whole training runs: a step's speed, and the steps that a recipe needs."""

from markup import limited, over, ratio, sentence_case, source, table, taken
from runs import NotRun, Runs, amounts

from thinly.bench.cases import Amount
from thinly.bench.results import Entry
from thinly.bench.suites.llama import FLOAT8, MODELS

PEERS = (FLOAT8, "dense")
WIDE = f"width {max(MODELS)}"
# For the best recipe's speed to equal loss, beside dense FP8.
_FLOOR = 1.10
_NEEDED = ": steps needed"
_ACTIVATIONS = {"squared_relu": "squared ReLU", "swiglu": "SwiGLU", "gelu": "GELU"}


def llama(runs: Runs) -> str:
    entry = runs["llama"]
    rows = [[sentence_case(c.name), taken(c), *(over(c, p) for p in PEERS)] for c in entry.cases]
    headings = ["Model and operand", "A step", "Over dense FP8", "Over dense bf16"]
    return table(headings, rows, entry)


def _narrow_runs(runs: Runs) -> list[Entry]:
    """The latest of each model."""
    return [*{entry.suite: entry for entry in runs.every("time-to-loss")}.values()]


def steps_needed(runs: Runs, recipe: str) -> Amount | None:
    """With Llama's activation."""
    try:
        entries = [entry for entry in _narrow_runs(runs) if entry.suite.endswith("swiglu")]
    except NotRun:
        return None
    return amounts(entries[-1]).get(recipe + _NEEDED) if entries else None


def _phases(recipe: str) -> list[tuple[str, float]]:
    parts = (part.partition(":") for part in recipe.split(","))
    return [(operand, float(share or 1)) for operand, _, share in parts]


def _speed(runs: Runs, recipe: str, peer: str) -> float | None:
    """None unless every phase was timed beside that peer."""
    needed, time = steps_needed(runs, recipe), 0.0
    if needed is None or "llama" not in runs:
        return None
    steps = {one.name: one for one in runs["llama"].cases if peer in one.microseconds}
    for operand, share in _phases(recipe):
        if (step := steps.get(f"{WIDE}, {operand}")) is None:
            return None
        time += share / step.over(peer)
    return 1 / (time * needed.value)


def to_equal_loss(runs: Runs, recipe: str, peer: str) -> str:
    speed = _speed(runs, recipe, peer)
    return "" if speed is None else ratio(speed)


def time_to_loss(runs: Runs) -> str:
    entries = _narrow_runs(runs)
    found = [amounts(entry) for entry in entries]
    names = (name for each in found for name in each if name.endswith(_NEEDED))

    def cell(each: dict[str, Amount], recipe: str) -> str:
        if (needed := each.get(recipe + _NEEDED)) is None:
            return "not measured"
        error = each.get(f"{recipe}: standard error")
        steps = limited(needed) if needed.held is False else f"{needed.value:.2f}x"
        return steps + (f" ±{error.value:.2f}" if error else ", one seed")

    recipes = (name.removesuffix(_NEEDED) for name in names)
    speeds = {recipe: _speed(runs, recipe, FLOAT8) for recipe in recipes}
    cells = {recipe: ratio(speed) for recipe, speed in speeds.items() if speed}
    if cells and (speed := speeds[best := max(cells, key=speeds.get)]) < _FLOOR:
        cells[best] = f"**{speed:.2f}x (floor {_FLOOR:.2f}x)**"

    rows = []
    for recipe in speeds:
        phases = [name + f" {share:.0%}" * (share < 1) for name, share in _phases(recipe)]
        steps = [cell(each, recipe) for each in found]
        rows.append([", ".join(phases), *steps, cells.get(recipe, "")])
    models = (entry.suite.rpartition(" ")[2] for entry in entries)
    columns = [f"Steps with {_ACTIVATIONS.get(model, model)}" for model in models]
    text = table(["Operands in turn", *columns, "Speed to equal loss"], rows)
    return f"{text}\n\n{source(*entries)}"


FIGURES = [llama, time_to_loss]
