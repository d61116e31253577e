"""Following writes to a pattern before a CUDA graph's replay, which itself runs no Python.

The older of the supported torches have no hook for that, and cannot say which graph is being
captured. So two of CUDAGraph's methods are wrapped.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

_version_of = operator.attrgetter("_version")


class Reads:
    """The patterns that one graph reads."""

    # torch allows one capture at a time, and a backward pass joins it from another thread.
    latest: Callable[[], "Reads | None"] = staticmethod(lambda: None)
    # How often a pattern has been handed to someone who may write to it unseen.
    doubts = 0

    def __init__(self) -> None:
        self._checks: dict[Hashable, Callable[[], None]] = {}
        self._arrays: list[Tensor] = []
        self._checked_at: list[int] = []

    def add(self, key: Hashable, arrays: Iterable[Tensor], check: Callable[[], None]) -> None:
        if self._checks.setdefault(key, check) is check:
            self._arrays += [array for array in arrays if not array.is_inference()]

    def follow(self) -> None:
        """Reading all versions in one pass takes a tenth of the time of the checks."""
        now = [Reads.doubts, *map(_version_of, self._arrays)]
        if now != self._checked_at:
            for check in self._checks.values():
                check()
            self._checked_at = now


@functools.cache
def watch(graphs: Any = torch.cuda.CUDAGraph) -> None:
    """Call it before a capture begins."""
    plain_begin, plain_replay = graphs.capture_begin, graphs.replay

    @functools.wraps(plain_begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = plain_begin(graph, *args, **kwargs)
        graph._thinly_reads = Reads()
        Reads.latest = weakref.ref(graph._thinly_reads)
        return result

    @functools.wraps(plain_replay)
    def replay(graph: Any) -> Any:
        if graph._thinly_reads is not None:
            graph._thinly_reads.follow()
        return plain_replay(graph)

    graphs.capture_begin, graphs.replay, graphs._thinly_reads = capture_begin, replay, None
