"""The README's figures, the state of the floors, and the machines."""

import contextlib
from collections.abc import Iterator

from cpu import as_good_as_int8
from equal_loss import PEERS, WIDE, steps_needed, to_equal_loss
from markup import age, is_current, limited, machine, over, paragraph, span, spread, table
from quality import scores
from runs import NotRun, Runs, fp8_over_bf16, matching, means, starting

from thinly.bench.cases import Amount, Case
from thinly.bench.suites import SUITES

_UNKNOWN = "not measured"


def headline(runs: Runs) -> str:
    rows: list[list[str]] = []
    for part in (_training, _serving, _decoding, _experts):
        with contextlib.suppress(NotRun):
            rows.extend(part(runs))
    headings = ["2:4 in FP8", "Over dense FP8", "Over dense bf16", "Cost in quality", "Card"]
    return table(headings, rows)


def _training(runs: Runs) -> Iterator[list[str]]:
    card = machine(runs["llama"])
    for operand in ("activations", "weights"):
        for step in matching(runs["llama"], f"{WIDE}, {operand}"):
            needed = steps_needed(runs, operand)
            cost = f"{needed.value:.2f}x the steps" if needed else "more steps"
            speeds = [over(step, peer) or _UNKNOWN for peer in PEERS]
            yield [f"A Llama training step, sparse {operand}", *speeds, cost, card]
            if needed:
                speeds = [to_equal_loss(runs, operand, peer) or _UNKNOWN for peer in PEERS]
                yield ["The same to equal loss, estimated", *speeds, "none", card]
            if steps_needed(runs, finished := f"{operand}:0.8,none:0.2"):
                speeds = [to_equal_loss(runs, finished, peer) or _UNKNOWN for peer in PEERS]
                yield ["The same, with the last fifth dense", *speeds, "none", card]
    # The share of those gains that is not sparsity's.
    for step in matching(runs["llama"], f"{WIDE}, none"):
        speeds = [over(step, peer) or _UNKNOWN for peer in PEERS]
        yield ["The step in thinly's FP8, without sparsity", *speeds, "none", card]


def _serving(runs: Runs) -> Iterator[list[str]]:
    entry = runs["serving"]
    if found := means(entry, "FP8"):
        words = f"Serving Llama-8B's layers, {min(found)} to {max(found)} tokens"
        wide = fp8_over_bf16(entry).values()
        speeds = [spread([*found.values()]), span(wide) if wide else _UNKNOWN]
        yield [words, *speeds, _perplexity(runs), machine(entry)]


def _decoding(runs: Runs) -> Iterator[list[str]]:
    entry = runs["serving"]
    if steps := starting(entry, "Llama-8B"):
        batches = " and ".join(one.name.rpartition(" ")[2] for one in steps)
        words = f"Decoding with the whole model, batch {batches}"
        yield [words, spread(steps), _UNKNOWN, "the same", machine(entry)]


def _experts(runs: Runs) -> Iterator[list[str]]:
    entry = runs["experts"]
    if cases := starting(entry, "FP8"):
        products = spread(starting(entry, "products, FP8"))
        speeds = [f"{products}, products alone" if products else _UNKNOWN, spread(cases)]
        yield [
            "Serving experts, beside torch's and transformers' own",
            *speeds,
            _UNKNOWN,
            machine(entry),
        ]


def _perplexity(runs: Runs) -> str:
    found, entries = scores(runs, "perplexity")
    dense, served, distilled = (
        f"{found[f'{row}: packed'].value:.1f}"
        for row in ("dense", "refit-2of4-fp8", "refit-2of4-distilled-fp8")
    )
    rise = f"from {dense} to {served}, or {distilled} if distilled"
    return f"GPT-2's perplexity rises {rise}{age(entries[-1])}"


# The words, the suite and its cases. The slowest of these is shown if it loses, and the last word
# of its name fills any {}.
_WEAKEST = [
    ("A small layer, trained eagerly", "weak-spots", r".*"),
    ("An MLP that trains with a sparse input in bf16", "recipes", r".*sparse activation"),
    ("A Llama training step", "llama", r".*(weights|activations)"),
    ("Serving 2:4 in FP8, at the worst shape and batch", "serving", r"FP8, \d.*"),
    ("Serving 2:4 in bf16, at the worst shape and batch", "serving", r"bf16, \d.*"),
    ("Serving 2:4 at an awkward batch size, such as {} tokens", "sweep", r".*"),
    ("Experts, at the worst shape and batch", "experts", r"(?!products).*"),
    ("Unstructured sparsity on a GPU, at {} tokens", "few-tokens", r"\d+%.*"),
]


def losses(runs: Runs) -> str:
    found = [
        (words, runs[suite], matching(runs[suite], pattern))
        for words, suite, pattern in _WEAKEST
        if suite in runs
    ]
    if "int8" in runs and (equal := as_good_as_int8(runs["int8"])):
        words = f"An encoder on a CPU, at equal quality ({equal})"
        found.append((words, runs["int8"], starting(runs["int8"], f"{equal},")))
    rows = []
    for words, entry, cases in found:
        if cases and round((worst := min(cases, key=lambda c: c.speedup)).speedup, 2) < 1:
            label = words.format(worst.name.split()[-1])
            rows.append([label, worst.baseline, over(worst), machine(entry)])
    return table(["Worst case", "Beside", "Speed", "Machine"], rows)


def cpu_headline(runs: Runs) -> str:
    entries = runs.every("encoder")
    speeds = spread([one for entry in entries for one in entry.cases])
    text = (
        f"On a CPU, DistilBERT with random weights at 90% sparsity runs at {speeds} the speed of "
        f"dense fp32, on {' and '.join(map(machine, entries))}."
    )
    if "int8" in runs and (equal := as_good_as_int8(runs["int8"])):
        text += f" At int8's quality, the pretrained MiniLM is only {equal.split()[-1]} sparse."
    return paragraph(text)


def floors(runs: Runs) -> str:
    verdicts: dict[bool, list[bool | None]] = {True: [], False: []}
    rows = []
    for entry in runs.shown():
        judged = [figure for figure in entry.figures if figure.held is not None]
        verdicts[is_current(entry)] += [figure.held for figure in judged]
        if missed := [figure for figure in judged if not figure.held]:
            worst = min(missed, key=_share_of_floor)
            outcome = f"{worst.name}: {over(worst) if isinstance(worst, Case) else limited(worst)}"
            rows.append(
                [f"{entry.suite}, {machine(entry)}", f"{len(missed)}/{len(judged)}", outcome]
            )
    sentences = [
        words.format(held.count(True), len(held))
        for words, held in (
            ("On this version, {} of {} floors hold.", verdicts[True]),
            (
                "On older code, {} of {} held, and have not been measured since.",
                verdicts[False],
            ),
        )
        if held
    ]
    if never := [f"`{suite}`" for suite in SUITES if suite not in runs]:
        sentences.append(f"There is no run of {', '.join(never)}.")
    if failed := [entry.suite for entry in runs.shown() if entry.failures]:
        sentences.append(f"Cases that failed to run are missing from {', '.join(failed)}.")
    text = paragraph(" ".join(sentences))
    return f"{text}\n\n{table(['Suite', 'Missed', 'The worst miss'], rows)}" if rows else text


def _share_of_floor(figure: Case | Amount) -> float:
    if isinstance(figure, Case):
        return figure.speedup / figure.floor
    return figure.limit / figure.value


def machines(runs: Runs) -> str:
    """With the versions of each one's runs."""
    versions: dict[str, dict[str, dict[str, None]]] = {}
    for entry in runs.shown():
        known = versions.setdefault(str(entry.machine), {})
        for name, version in entry.versions.items():
            known.setdefault(name, {})[version] = None
    return "\n".join(
        f"- {name}: {', '.join(f'{part} ' + '/'.join(each) for part, each in known.items())}"
        for name, known in versions.items()
    )


FIGURES = [headline, losses, cpu_headline, floors, machines]
