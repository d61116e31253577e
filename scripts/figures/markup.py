"""Figures as Markdown. A loss, or a missed floor, is always in bold."""

import re
import textwrap
from collections.abc import Iterable, Sequence

import thinly
from thinly.bench.cases import SUBJECT, Amount, Case
from thinly.bench.results import Entry


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *entries: Entry) -> str:
    """With the source of the entries below it."""
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines) + (f"\n\n{source(*entries)}" if entries else "")


def is_current(entry: Entry) -> bool:
    return entry.versions.get("thinly") == thinly.__version__


def age(entry: Entry) -> str:
    """What follows a figure's machine, so that an old run never passes for a current one."""
    return "" if is_current(entry) else " (older code)"


def machine(entry: Entry) -> str:
    """A short name. The table of machines has the full one."""
    name = entry.machine.name
    short = re.search(r"\b[ABH]\d00\b", name) or re.search(r"(?<=\().+(?=\)$)", name)
    return (short[0] if short else name) + age(entry)


def source(*entries: Entry) -> str:
    """The commands, each with the machines that it ran on."""
    places: dict[str, list[str]] = {}
    for entry in entries:
        places.setdefault(entry.command, []).append(machine(entry))
    commands: dict[str, list[str]] = {}
    for command, where in places.items():
        commands.setdefault(", ".join(dict.fromkeys(where)), []).append(f"`{command}`")
    return paragraph(" ".join(f"From {', '.join(c)} on {where}." for where, c in commands.items()))


def ratio(value: float) -> str:
    return f"**{value:.2f}x**" if round(value, 2) < 1 else f"{value:.2f}x"


def over(case: Case, peer: str | None = None) -> str:
    """Over the baseline by default, and then with the floor if it is missed."""
    if peer is not None and peer != case.baseline:
        return ratio(case.over(peer)) if peer in case.microseconds else ""
    if case.held is False:
        # A near miss must not print as its floor.
        digits = 2 + (f"{case.speedup:.2f}" == f"{case.floor:.2f}")
        return f"**{case.speedup:.{digits}f}x (floor {case.floor:.2f}x)**"
    return ratio(case.speedup)


def span(values: Iterable[float]) -> str:
    low, *_, high = sorted([*values] * 2)
    return ratio(low) if ratio(low) == ratio(high) else f"{ratio(low)} to {ratio(high)}"


def spread(cases: Sequence[Case]) -> str:
    """From the slowest to the fastest, each over its baseline and with any floor that it missed."""
    if not cases:
        return ""
    low, *_, high = sorted([*cases] * 2, key=lambda one: one.speedup)
    return " to ".join(dict.fromkeys([over(low), over(high)]))


def taken(case: Case) -> str:
    time = case.microseconds[SUBJECT]
    return f"{time / 1e3:.2f} ms" if time >= 1e3 else f"{time:.0f} µs"


def limited(amount: Amount) -> str:
    if amount.held is False:
        limit = f"{amount.limit:g}{amount.unit}"
        outcome = f"{amount.value:.4g}{amount.unit}" if amount.outcome == limit else amount.outcome
        return f"**{outcome} (limit {limit})**"
    return amount.outcome


def sentence_case(name: str) -> str:
    return name if name.startswith(("fp", "bf")) else name[0].upper() + name[1:]
