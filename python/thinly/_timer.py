"""The one timer, of every benchmark and of `tune`.

A GPU at its power limit runs a kernel faster or slower for what ran just before. So the variants
take turns in a shuffled order, each burst follows an untimed one in which the clock settles, and
each variant reports its median burst.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

# Takes the number of the call, so that it can rotate its inputs out of the cache.
Variant = Callable[[int], object]
_FINALISTS = 3


@dataclass(frozen=True)
class Timer:
    device: torch.device
    burst_seconds: float = 0.2
    rounds: int = 3

    def measure(
        self, variants: Mapping[str, Variant], *, calls: int = 1, graph: bool = True
    ) -> dict[str, float]:
        """Microseconds per call. With `graph`, a GPU replays each variant's calls from a graph."""
        runs = {name: self._prepare(variant, calls, graph) for name, variant in variants.items()}
        repeats = {
            name: max(1, round(self.burst_seconds / self._seconds(run, 1)))
            for name, run in runs.items()
        }
        bursts: dict[str, list[float]] = {name: [] for name in runs}
        order = random.Random(0)
        for _ in range(self.rounds):
            for name in order.sample(list(runs), len(runs)):
                self._seconds(runs[name], repeats[name] // 2)
                bursts[name].append(self._seconds(runs[name], repeats[name]) / calls)
        return {name: 1e6 * statistics.median(seconds) for name, seconds in bursts.items()}

    def race(self, variants: Mapping[str, Variant]) -> dict[str, float]:
        """Like `measure` for many variants, of which only the fastest few are timed at length."""
        calls = 4 if self.device.type == "cuda" else 1
        if len(variants) <= _FINALISTS:
            return self.measure(variants, calls=calls)
        brief = replace(self, burst_seconds=self.burst_seconds / 10, rounds=1)
        times = brief.measure(variants, calls=calls)
        best = sorted(times, key=times.__getitem__)[:_FINALISTS]
        final = self.measure({name: variants[name] for name in best}, calls=calls)
        # A brief burst runs at a higher clock, which must not put a loser ahead.
        return {name: final.get(name, max(time, *final.values())) for name, time in times.items()}

    def _prepare(self, variant: Variant, calls: int, graph: bool) -> Callable[[], None]:
        def run() -> None:
            for call in range(calls):
                variant(call)

        if not graph or self.device.type != "cuda":
            run()
            run()
            return run
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, stream=stream):
            run()
        captured.replay()
        return captured.replay

    def _seconds(self, run: Callable[[], None], repeats: int) -> float:
        if self.device.type != "cuda":
            began = time.perf_counter()
            for _ in range(repeats):
                run()
            return (time.perf_counter() - began) / max(repeats, 1)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(repeats):
            run()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / max(repeats, 1)
