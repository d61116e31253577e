"""What a suite is, and what it yields."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from thinly._timer import Timer

SUBJECT = "thinly"


@dataclass(frozen=True)
class Case:
    """One measurement: thinly beside a baseline, and any other peers.

    `floor` and `target` are the speedups that the project requires and aims for, on an H100 unless
    the suite is for the CPU.
    """

    name: str
    microseconds: dict[str, float]
    baseline: str = "dense"
    floor: float | None = None
    target: float | None = None
    note: str = ""

    @property
    def speedup(self) -> float:
        return self.microseconds[self.baseline] / self.microseconds[SUBJECT]


@dataclass(frozen=True)
class Suite:
    summary: str
    run: Callable[[Timer], Iterator[Case]]
    device: str = "cuda"


class BenchmarkError(Exception):
    """A result was wrong, or a suite cannot run here."""


def geometric_mean(name: str, cases: Sequence[Case], floor: float, target: float) -> Case:
    means = {
        variant: statistics.geometric_mean(case.microseconds[variant] for case in cases)
        for variant in cases[0].microseconds
    }
    return Case(name, means, cases[0].baseline, floor, target)
