"""The FP8 2:4 product alone, with both sides' operands already quantised."""

from collections.abc import Iterator

import torch

from thinly import ops
from thinly._timer import Timer
from thinly.bench import dense_fp8
from thinly.bench.cases import SUBJECT, BenchmarkError, Case, geometric_mean
from thinly.bench.checks import check_alike
from thinly.bench.passes import rotation
from thinly.bench.workloads import NINE_SHAPES
from thinly.recipes._arithmetic import Fp8, Wanted
from thinly.recipes._steps import fp8_obstacle

_PEER = "dense FP8"


def run(timer: Timer) -> Iterator[Case]:
    if obstacle := fp8_obstacle(timer.device, torch.bfloat16):
        raise BenchmarkError(obstacle)
    cases = [_measure(timer, *shape) for shape in NINE_SHAPES]
    yield from cases
    yield geometric_mean("geometric mean", cases, floor=1.4, target=1.6)


def _measure(timer: Timer, tokens: int, out_features: int, in_features: int) -> Case:
    w = torch.randn(out_features, in_features, device=timer.device, dtype=torch.bfloat16)
    xs = [w.new_empty(tokens, in_features).normal_() for _ in range(rotation(tokens * in_features))]
    math = Fp8(w.dtype)
    ours = [math.forms(x, None, Wanted()).plain for x in xs], math.pack(w, 0, True, False).plain
    theirs = [dense_fp8.quantised(x) for x in xs], dense_fp8.quantised(w)
    variants = {
        _PEER: lambda i: dense_fp8.multiply(theirs[0][i], theirs[1]),
        SUBJECT: lambda i: math.multiply(ours[0][i], ours[1], (out_features, in_features)),
    }
    for name, weight in ((_PEER, w), (SUBJECT, ops.tile(w).to_dense())):
        check_alike(name, [variants[name](0)], [xs[0] @ weight.t()], tolerance=0.05)
    times = timer.measure(variants, calls=len(xs))
    return Case(f"{tokens}, {out_features}, {in_features}", times, _PEER)
