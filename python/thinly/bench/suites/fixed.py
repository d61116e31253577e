"""Unstructured and 2:4 `SparseLinear` layers at training sizes, in bf16, beside dense."""

from collections.abc import Iterator

import torch

from thinly._library import forced_backend
from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Case, geometric_mean
from thinly.bench.checks import check_product
from thinly.bench.fixed_layers import kernel_of, layers, time_both_ways, time_forward
from thinly.bench.workloads import NINE_SHAPES
from thinly.ops import tile
from thinly.sparsifiers import NM, Magnitude

_SIDE = 4096


def run(timer: Timer) -> Iterator[Case]:
    like = torch.empty(0, device=timer.device, dtype=torch.bfloat16)
    for sparsity in (0.5, 0.7, 0.9, 0.95, 0.99):
        dense, sparse = layers(like, (_SIDE, _SIDE), Magnitude(sparsity), bias=True)
        yield Case(
            f"unstructured {sparsity:.0%}, both ways",
            time_both_ways(timer, dense, sparse, _SIDE),
            floor=0.8,
            target=1.25 if sparsity >= 0.9 else 0.95,
            note=kernel_of(sparse, _SIDE),
        )
    shapes = [_two_four(timer, like, shape) for shape in NINE_SHAPES]
    whole, portable = zip(*shapes, strict=True)
    yield from whole
    yield geometric_mean("2:4, forward, geometric mean", whole, floor=1.25, target=1.5)
    yield from portable
    yield geometric_mean("portable, geometric mean", portable, floor=None, target=1.0)


def _two_four(timer: Timer, like: torch.Tensor, shape: tuple[int, int, int]) -> tuple[Case, Case]:
    """A whole layer call, and the portable product on a weight that is already packed."""
    dense, sparse = layers(like, shape[1:], NM(2, 4))
    name = ", ".join(map(str, shape))
    times = time_forward(timer, dense, sparse, shape[0])
    weight = torch.randn_like(dense.weight)
    x, packed = like.new_empty(shape[0], shape[2]).normal_(), tile(weight).t()
    with forced_backend("portable"):
        check_product("portable", x @ packed, x, packed.t().to_dense())
        alone = timer.measure({"dense": lambda _: x @ weight.t(), SUBJECT: lambda _: x @ packed})
    return Case(f"2:4, forward, {name}", times), Case(f"portable product, {name}", alone)
