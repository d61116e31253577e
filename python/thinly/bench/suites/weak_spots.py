"""Small eager layers, where the host is the limit."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

import thinly
from thinly._timer import Timer
from thinly.bench.attempts import attempt
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.fixed_layers import layers, time_both_ways
from thinly.bench.passes import Passes

SIDE = 256


def run(timer: Timer) -> Iterator[Case]:
    like = torch.empty(0, device=timer.device, dtype=torch.bfloat16)
    # The host's speed drifts, so the two sides take many short turns.
    turns = replace(timer, burst_seconds=timer.burst_seconds / 10, rounds=10 * timer.rounds)
    passes = Passes.random(like, (SIDE, SIDE, SIDE))
    how = f"forward and backward, {SIDE} tokens, eager"

    def beside(dense: nn.Module, recipe: thinly.Recipe | None = None) -> dict[str, float]:
        dense.to(like.device, like.dtype)
        sparse = passes.sparse_copy(dense, recipe, fuse=recipe is not None)
        return passes.measure(turns, {"dense": dense, SUBJECT: sparse}, graph=False)

    with attempt(name := f"fixed 2:4, {SIDE} x {SIDE}, {how}"):
        pair = layers(like, (SIDE, SIDE), thinly.NM(2, 4), bias=True)
        yield Case(name, time_both_ways(turns, *pair, SIDE, graph=False), floor=0.9, target=1.0)
    with attempt(name := f"SemiSparseLinear, {SIDE} x {SIDE}, {how}"):
        yield Case(name, beside(nn.Sequential(nn.Linear(SIDE, SIDE))))
    with attempt(name := f"a fused MLP of width {SIDE} with MVUE and FP8, {how}"):
        mlp = nn.Sequential(nn.Linear(SIDE, 4 * SIDE), nn.GELU(), nn.Linear(4 * SIDE, SIDE))
        times = beside(mlp, thinly.Recipe(weight_grad="mvue", fp8=True))
        yield Case(name, times, floor=0.9, target=1.1)
