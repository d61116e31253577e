"""The tables of what sparsity costs a model."""

from markup import limited, paragraph, ratio, sentence_case, table
from runs import Runs, amounts

from thinly.bench.results import Entry

_METHODS = {"dense": "Dense", "magnitude": "Magnitude", "wanda": "Wanda", "sparsegpt": "SparseGPT"}
_PATTERNS = {"": "", "50": "50%", "2of4": "2:4"}


def to_equal_loss(entry: Entry) -> dict[str, str]:
    """Each recipe's speed to its baseline's loss."""
    found = amounts(entry)
    recipes = [name.partition(": ")[0] for name in found if name.endswith(": step speed")]
    speeds = {recipe: found.get(f"{recipe}: speed to equal loss") for recipe in recipes}
    return {name: ratio(s.value) if s else "**not reached**" for name, s in speeds.items()}


def time_to_loss(runs: Runs) -> str:
    parts = []
    for entry in {e.suite: e for e in runs.every("time-to-loss")}.values():
        found, rows = amounts(entry), []
        for recipe, speed in to_equal_loss(entry).items():
            steps = found.get(f"{recipe}: steps needed")
            step = ratio(found[f"{recipe}: step speed"].value)
            rows.append(
                [sentence_case(recipe), step, f"{steps.value:.2f}x" if steps else "", speed]
            )
        model = sentence_case(entry.suite.partition(", ")[2])
        parts.append(
            table([model, "Step speed", "Steps needed", "Speed to equal loss"], rows, entry)
        )
        if noise := found.get("loss between the dense seeds"):
            parts.append(f"The two dense seeds end {noise.value:.3f} apart in loss.")
    return "\n\n".join(parts)


def perplexity(runs: Runs) -> str:
    entry = runs["perplexity"]
    found, rows = amounts(entry), []
    for row in [name.removesuffix(": packed") for name in found if name.endswith(": packed")]:
        method, _, pattern = row.partition("-")
        packed, tuned = found[f"{row}: packed"].value, found.get(f"{row}: fine-tuned")
        cells = [f"{packed:.2f}", f"{packed / found['dense: packed'].value:.2f}x"]
        cells.append(f"{tuned.value:.2f}" if tuned else "")
        rows.append([_METHODS[method], _PATTERNS[pattern], *cells])
    headings = ["Method", "Pattern", "Perplexity", "Over dense", "After a short fine-tune"]
    text = table(headings, rows, entry)
    if gap := found.get("the largest gap to a twin"):
        text += "\n\n" + paragraph(
            f"A packed model's perplexity is within {limited(gap)} of its masked dense twin's."
        )
    return text


FIGURES = [time_to_loss, perplexity]
