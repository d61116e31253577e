"""Finding figures in the results."""

import re

from thinly.bench.cases import SUBJECT, Amount, Case
from thinly.bench.results import UNFINISHED, Entry

PRECISIONS = ("bf16", "FP8")


class NotRun(Exception):
    """A suite or a case that a figure needs is not in the results."""


class Runs:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries

    def every(self, suite: str) -> list[Entry]:
        """On each machine, with the newest last. Settings may follow a suite's name."""
        found = [entry for entry in self.entries if entry.suite.partition(",")[0] == suite]
        if not found:
            raise NotRun(f"run of `{suite}`")
        return found

    def __getitem__(self, suite: str) -> Entry:
        return self.every(suite)[-1]

    def __contains__(self, suite: str) -> bool:
        return any(entry.suite == suite for entry in self.entries)

    def any_of(self, *suites: str) -> list[Entry]:
        found = [self[suite] for suite in suites if suite in self]
        if not found:
            raise NotRun(f"run of `{suites[0]}`")
        return found

    def shown(self) -> list[Entry]:
        """What the docs show: every processor, and for each suite the latest card."""
        latest = {entry.suite: entry for entry in self.entries}
        shown = [e for e in self.entries if e.machine.threads or latest[e.suite] is e]
        return [entry for entry in shown if not entry.suite.startswith(UNFINISHED)]


def case(entry: Entry, name: str) -> Case:
    for found in entry.cases:
        if found.name == name:
            return found
    raise NotRun(f"case `{name}` in `{entry.suite}` on {entry.machine}")


def amounts(entry: Entry) -> dict[str, Amount]:
    return {amount.name: amount for amount in entry.amounts}


def amount(entry: Entry, name: str) -> Amount:
    if name not in (found := amounts(entry)):
        raise NotRun(f"figure `{name}` in `{entry.suite}` on {entry.machine}")
    return found[name]


def starting(entry: Entry, prefix: str | tuple[str, ...]) -> list[Case]:
    return [found for found in entry.cases if found.name.startswith(prefix)]


def matching(entry: Entry, pattern: str) -> list[Case]:
    return [found for found in entry.cases if re.fullmatch(pattern, found.name)]


def by_tokens(entry: Entry, precision: str) -> dict[int, list[Case]]:
    """The serving cases of one precision."""
    cases: dict[int, list[Case]] = {}
    for one in starting(entry, precision):
        cases.setdefault(int(one.name.rpartition(" ")[2]), []).append(one)
    return cases


def means(entry: Entry, precision: str) -> dict[int, Case]:
    """Over the serving shapes, by tokens."""
    cases = by_tokens(entry, f"{precision}, geometric mean")
    return {tokens: mean for tokens, (mean,) in cases.items()}


def fp8_over_bf16(entry: Entry) -> dict[int, float]:
    """2:4 in FP8 over dense bf16, which the suite times on the same shapes just before it."""
    wide = means(entry, "bf16")
    return {
        tokens: wide[tokens].microseconds["dense"] / mean.microseconds[SUBJECT]
        for tokens, mean in means(entry, "FP8").items()
        if tokens in wide
    }
