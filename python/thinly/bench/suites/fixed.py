"""Unstructured and 2:4 `SparseLinear` layers at training sizes, in bf16, beside dense."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from thinly import NM, Magnitude, ops
from thinly._library import forced_backend
from thinly._timer import Timer
from thinly.bench import workloads
from thinly.bench.attempts import attempt, each_and_mean
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.checks import check_product
from thinly.bench.fixed_layers import layers, time_both_ways, time_forward
from thinly.bench.internals import kernel_of

SIDE = 4096


def run(timer: Timer) -> Iterator[Case]:
    like = torch.empty(0, device=timer.device, dtype=torch.bfloat16)
    for sparsity in (0.5, 0.7, 0.9, 0.95, 0.99):
        with attempt(name := f"unstructured {sparsity:.0%}, forward and backward"):
            dense, sparse = layers(like, (SIDE, SIDE), Magnitude(sparsity), bias=True)
            times = time_both_ways(timer, dense, sparse, SIDE)
            target, kernel = 1.25 if sparsity >= 0.9 else 0.95, kernel_of(sparse, SIDE, like.dtype)
            yield Case(name, times, floor=0.8, target=target, note=kernel)
    shapes, whole = workloads.NINE_SHAPES, partial(_two_four, timer, like)
    yield from each_and_mean(whole, shapes, "2:4, forward, geometric mean", floor=1.25, target=1.5)
    # It has no floor, so a rougher time does.
    portable = partial(_portable, replace(timer, burst_seconds=timer.burst_seconds / 4), like)
    yield from each_and_mean(portable, shapes, "portable, geometric mean", floor=None, target=1.0)


def _two_four(timer: Timer, like: Tensor, shape: tuple[int, int, int]) -> Case:
    times = time_forward(timer, *layers(like, shape[1:], NM(2, 4)), shape[0])
    return Case("2:4, forward, {}, {}, {}".format(*shape), times)


def _portable(timer: Timer, like: Tensor, shape: tuple[int, int, int]) -> Case:
    """The product alone, on a weight that is already packed."""
    weight = like.new_empty(shape[1:]).normal_()
    x, packed = like.new_empty(shape[0], shape[2]).normal_(), ops.tile(weight).t()
    with forced_backend("portable"):
        check_product("portable", x @ packed, x, packed.t().to_dense())
        times = timer.measure({"dense": lambda _: x @ weight.t(), SUBJECT: lambda _: x @ packed})
    return Case("portable product, {}, {}, {}".format(*shape), times)
